"""What the config says about a workload."""

from collections.abc import Sequence

from gpu_regime.core.engines import Role
from gpu_regime.core.settings import WorkloadSettings
from gpu_regime.fleet.curve.load import Expectations, WorkloadKey


def expectations_of(key: WorkloadKey, entries: Sequence[WorkloadSettings]) -> Expectations | None:
    """Later entries win, key by key. None for a workload that is declared to only prefill."""
    role = target = since = None
    for each in entries:
        if each.matches(key.namespace, key.workload, key.model):
            role, target = each.role or role, each.token_time_target or target
            since = each.baseline_since or since
    return None if role is Role.PREFILL else Expectations(target, since)
