"""Finds the one GPU of a job that the others wait for."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from gpu_regime.core.gpus import GpuKey
from gpu_regime.core.ownership import users_of
from gpu_regime.core.regime.records import LatencyCause, Regime, Verdict
from gpu_regime.core.regime.rule import LOW_RATIO
from gpu_regime.core.snapshot import GpuStatus

_WORKING = (Regime.COMPUTE, Regime.MEMORY, Regime.BALANCED)
# GPUs whose owner is not known may run unrelated jobs, so more of them must wait.
_LEAST_WAITING_WITHOUT_OWNER = 3
# A GPU that works while another waits is this far ahead in some share, or draws this many times
# the power. Cards of one model differ by up to a tenth in power on the same work.
_LEAD_RATIO = 0.15
_POWER_LEAD = 1.25


class Straggler(NamedTuple):
    text: str  # one sentence, of the GPU as "it"
    owner_known: bool


def stragglers(gpus: Iterable[tuple[GpuStatus, bool]]) -> dict[GpuKey, Straggler]:
    """Each GPU comes with whether a fault holds its clock down."""
    jobs: dict[tuple[str | None, Hashable], list[tuple[GpuStatus, Verdict, bool]]] = defaultdict(
        list
    )
    for gpu, held_back in gpus:
        verdict = gpu.verdict
        # The data-parallel ranks of an engine do not wait for each other.
        independent = gpu.instance or any(engine.ranks > 1 for engine in gpu.engines)
        if verdict and verdict.regime is not Regime.IDLE and not independent:
            jobs[gpu.gpu.node, _job(gpu)].append((gpu, verdict, held_back))
    found = {}
    for (_, job), members in jobs.items():
        busy = [each for each in members if not _waits(each[1])]
        suspects = busy or [each for each in members if each[2]]
        if len(suspects) != 1 or len(members) <= (1 if job else _LEAST_WAITING_WITHOUT_OWNER):
            continue
        ((gpu, verdict, held_back),) = suspects
        others = [each for each in members if each[0] is not gpu]
        works = verdict.regime in _WORKING and all(_leads(verdict, each[1]) for each in others)
        if held_back or works:
            numbers = [each[0].gpu.index for each in others]
            found[gpu.key] = Straggler(_text(numbers, held_back, bool(job)), bool(job))
    return found


def _job(gpu: GpuStatus) -> tuple[Hashable, ...]:
    holders = tuple((each.namespace, each.pod) for each in users_of(gpu.workloads))
    return holders + tuple(engine.id for engine in gpu.engines)


def _waits(verdict: Verdict) -> bool:
    if verdict.regime is Regime.UNKNOWN:
        # On plain NVML, this is how a collective looks while it spins.
        return verdict.dram_ratio is not None and verdict.dram_ratio < LOW_RATIO
    return verdict.regime is Regime.LATENCY and verdict.cause is not LatencyCause.STALLS


def _leads(verdict: Verdict, other: Verdict) -> bool:
    """GPUs that do the same work can fall on either side of the threshold between two labels."""
    one, two = verdict.evidence, other.evidence
    if one is None or two is None:
        return False
    shares = (
        (one.compute_ratio, two.compute_ratio),
        (one.dram_ratio, two.dram_ratio),
        (one.sm_active_ratio, two.sm_active_ratio),
    )
    if any(own and theirs is not None and own - theirs >= _LEAD_RATIO for own, theirs in shares):
        return True
    return (one.power_watts or 0.0) >= _POWER_LEAD * (two.power_watts or math.inf)


def _text(others: list[int], held_back: bool, owner_known: bool) -> str:
    state = "is throttled" if held_back else "works"
    waiting = f"GPU {', '.join(map(str, others))} {'waits' if len(others) == 1 else 'wait'}"
    if owner_known:
        return f"It is the likely straggler of its job: it {state} while {waiting}."
    return f"It {state} while {waiting}, so if they run one job it is the likely straggler."
