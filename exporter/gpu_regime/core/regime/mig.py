"""The sizes of MIG instances, and how far DCGM's counters can be trusted among mixed ones.

DCGM may cap an instance's ratios at the size of the GPU's smallest instance over its own. Beside a
1g instance, a fully busy 3g one then reads 33% (NVIDIA/DCGM issues 138 and 248).
"""

import re

from msgspec.structs import astuple, replace

from gpu_regime.core.gpus import Counters, Gpu, MigInstance
from gpu_regime.core.regime.records import Evidence
from gpu_regime.core.regime.rule import HOLD_RATIO, WORKING_BUSY_RATIO

_SLICES = re.compile(r"\b([1-9])g\b")
_FOUR_SLICES = re.compile(r"\bA30\b|RTX PRO 6000")  # every other GPU with MIG has seven


def among_instances(
    evidence: Evidence, counters: Counters, instance: MigInstance, gpu: Gpu
) -> Evidence:
    """Marks evidence from DCGM that the sizes of the GPU's instances cast doubt on."""
    sizes, own = {_slices(each.profile) for each in gpu.mig_instances}, _slices(instance.profile)
    if len(gpu.mig_instances) == 1 or (own and sizes == {own}):
        return evidence
    cap = min(filter(None, sizes)) / own if own else 1.0
    # A counter above the cap shows that this DCGM has none.
    highest = max(filter(None, astuple(counters)), default=0.0)
    capped = cap < 1 and WORKING_BUSY_RATIO * cap <= highest <= cap + HOLD_RATIO
    return replace(evidence, doubtful=True, may_be_capped=capped)


def _slices(profile: str | None) -> int | None:
    found = _SLICES.search(profile or "")
    return int(found[1]) if found else None


def mig_share(gpu_name: str | None, profile: str | None, instances: int) -> float:
    """How much of its GPU an instance is."""
    if slices := _slices(profile):
        return min(slices / (4 if _FOUR_SLICES.search(gpu_name or "") else 7), 1.0)
    return 1 / instances
