"""Where a fleet's GPU-hours went. The field names are the keys of `report --json`."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpu_regime.core.quantities import title_of
from gpu_regime.core.regime.records import Confidence, LatencyCause, Regime
from gpu_regime.core.roofline.gains import Gain
from gpu_regime.fleet.curve.load import WorkloadKey
from gpu_regime.fleet.curve.records import Assessment, Capacity
from gpu_regime.fleet.history.records import DataGap, Log, Period

JSON_VERSION = 1

Curves = Sequence[tuple[WorkloadKey, Assessment]]  # for each model and GPU model, the busiest first


class RevisionRow(Struct, frozen=True):
    revision: str | None
    first_seen: float
    last_seen: float
    gpu_hours: float | None
    decode_dram_active_ratio: float | None
    token_seconds: float | None  # a request's wait for each token
    batch_size: float | None
    inter_token_seconds: float | None = None
    current: bool = True  # it held a GPU when the workload was last seen


class Totals(Struct, frozen=True, kw_only=True):
    """What adds up from workloads to namespaces and to the fleet. Hours need a GPU's series."""

    gpu_hours: float | None
    reclaimable_gpu_hours: float | None  # idle hours and gap hours
    # On replicas that the traffic did not need. None of these hours is also reclaimable.
    spare_gpu_hours: float | None = None
    cost: float | None
    reclaimable_cost: float | None
    spare_cost: float | None = None
    energy_kwh: float | None = None

    @property
    def saving_gpu_hours(self) -> float:
        """An upper bound."""
        return (self.reclaimable_gpu_hours or 0.0) + (self.spare_gpu_hours or 0.0)

    @property
    def saving_cost(self) -> float | None:
        cost = self.reclaimable_cost
        return None if cost is None else cost + (self.spare_cost or 0.0)


class NamespaceRow(Totals, frozen=True, kw_only=True):
    cluster: str | None  # None unless there are several
    namespace: str | None

    @property
    def title(self) -> str:
        return title_of(self.cluster, self.namespace) or "(none)"


class WorkloadRow(NamespaceRow, frozen=True, kw_only=True):
    workload: str
    regime: Regime
    cause: LatencyCause | None
    confidence: Confidence
    hours: dict[Regime, float | None]
    latency_hours: dict[LatencyCause, float]
    gap_gpu_hours: float | None  # the part of its latency-bound hours in which no kernel ran
    decode_dram_active_ratio: float | None
    token_seconds: float | None
    tokens_per_gpu_hour: float | None
    sampling_error_ratio: float | None  # of its hours in any regime, as a share of `gpu_hours`
    first_step: str | None = None
    gains: tuple[Gain, ...] = ()  # the largest first
    gpu_models: tuple[str, ...]
    models: tuple[str, ...]
    revisions: tuple[RevisionRow, ...]  # the oldest first, and the current ones last
    periods: Iterable[Period]  # only those in which it held a GPU
    period_seconds: float = 0.0
    start: float = 0.0  # of the range, or of its own logs
    end: float = 0.0
    gpus: float | None = None  # the mean number, while it held any
    inter_token_seconds: float | None = None  # what users get, with the prefill that interrupts
    first_token_seconds: float | None = None
    cost_per_million_tokens: float | None = None
    energy_kwh_per_million_tokens: float | None = None
    capacity: Capacity | None = None
    no_capacity: str | None = None  # for an engine: why there is no figure, and what is needed
    assessments: Curves = ()  # they are left out of the JSON

    @property
    def title(self) -> str:
        return title_of(self.cluster, self.namespace, self.workload)


class Alert(Struct, frozen=True):
    """One of the shipped alerts, which this history would have set off."""

    alert: str
    cluster: str | None
    namespace: str | None
    workload: str
    text: str
    firing: bool = False  # its cause is still there at the end

    @property
    def title(self) -> str:
        return title_of(self.cluster, self.namespace, self.workload)


class FleetReport(Totals, frozen=True, kw_only=True):
    """Its hours, cost and energy include the unallocated GPUs'."""

    version: int = JSON_VERSION
    source: str
    simulated: bool
    partial: bool
    start: float  # Unix time, or seconds from the start of a log that has no dates
    end: float
    step_seconds: float | None
    period_seconds: float
    unallocated_gpu_hours: float | None
    unallocated_cost: float | None
    hours: dict[Regime, float | None]  # of all workloads
    workloads: tuple[WorkloadRow, ...]  # the largest saving first, in money where it is known
    would_have_fired: tuple[Alert, ...]
    quiet_values: str | None  # YAML for the config or the chart
    data_gaps: tuple[DataGap, ...]
    periods: Iterable[Period]  # only those that have data
    covered_seconds: float = 0.0  # the part of the range in which any GPU was seen
    gpus: int | None = None  # distinct ones
    currency: str | None = None  # the sign or code that was typed with a price
    prices: dict[str, float] = {}  # for an hour of each GPU model that has one
    namespaces: tuple[NamespaceRow, ...] = ()  # the largest first
    logs: tuple[Log, ...] = ()  # empty for a server

    @property
    def is_snapshot(self) -> bool:
        """It is known from single readings, which hold no duration."""
        return bool(self.logs) and all(each.snapshot for each in self.logs)
