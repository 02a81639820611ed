"""Where a fleet's GPU-hours went. The field names are the keys of `report --json`."""

from typing import NamedTuple

from msgspec import Struct

from gpu_regime.core.profile.records import Profile, ProfileKey
from gpu_regime.core.regime.records import Confidence, LatencyCause, Regime
from gpu_regime.core.roofline.models import Deployment
from gpu_regime.core.roofline.records import Gain

JSON_VERSION = 1
# An earlier time is not a date, but counts from the start of a log that has none.
EARLIEST_DATE = 10**9


class DataGap(Struct, frozen=True):
    """Something that the data cannot show."""

    id: str
    text: str
    fix: str | None = None


class WorkloadKey(NamedTuple):
    cluster: str | None
    namespace: str | None
    workload: str


class History(Struct, frozen=True, kw_only=True):
    """All that a source gives for a report."""

    source: str  # for people, and with no secret
    profiles: dict[str | None, Profile]  # by cluster, and kept by period
    start: float
    end: float
    period_seconds: float
    # Where each point stands for time that was not read: their spacing, and how many there were.
    step_seconds: float | None = None
    points: dict[WorkloadKey, int] = {}
    partial: bool = False  # some of the range could not be read
    deployments: dict[ProfileKey, Deployment] = {}  # where the source describes the model
    gaps: tuple[DataGap, ...] = ()
    simulated: bool = False


class Period(Struct, frozen=True):
    """One bucket of a plot."""

    start: float
    hours: dict[Regime, float]
    unallocated_gpu_hours: float = 0.0
    decode_dram_active_ratio: float | None = None
    token_seconds: float | None = None


class RevisionRow(Struct, frozen=True):
    revision: str | None
    first_seen: float
    last_seen: float
    gpu_hours: float
    decode_dram_active_ratio: float | None
    token_seconds: float | None  # a request's wait for each token
    batch_size: float | None


class WorkloadRow(Struct, frozen=True, kw_only=True):
    cluster: str | None  # None unless there are several
    namespace: str | None
    workload: str
    gpu_hours: float
    regime: Regime
    cause: LatencyCause | None
    confidence: Confidence
    hours: dict[Regime, float]
    latency_hours: dict[LatencyCause, float]
    gap_gpu_hours: float  # the part of its latency-bound hours in which no kernel ran
    reclaimable_gpu_hours: float  # idle hours and gap hours
    cost: float | None
    reclaimable_cost: float | None
    decode_dram_active_ratio: float | None
    token_seconds: float | None
    tokens_per_gpu_hour: float | None
    energy_kwh: float | None
    sampling_error_ratio: float | None  # of its hours in any regime, as a share of `gpu_hours`
    first_step: str | None
    gains: tuple[Gain, ...] = ()  # the largest first
    gpu_models: tuple[str, ...]
    models: tuple[str, ...]
    revisions: tuple[RevisionRow, ...]  # the oldest first
    periods: tuple[Period, ...]

    @property
    def title(self) -> str:
        return "/".join(filter(None, (self.cluster, self.namespace, self.workload)))


class Alert(Struct, frozen=True):
    """One of the shipped alerts, which this history would have set off."""

    alert: str
    cluster: str | None
    namespace: str | None
    workload: str
    text: str

    @property
    def title(self) -> str:
        return "/".join(filter(None, (self.cluster, self.namespace, self.workload)))


class FleetReport(Struct, frozen=True, kw_only=True):
    version: int = JSON_VERSION
    source: str
    simulated: bool
    partial: bool
    start: float  # Unix time, or seconds from the start of a log that has no dates
    end: float
    step_seconds: float | None
    period_seconds: float
    gpu_hours: float  # with the unallocated ones
    unallocated_gpu_hours: float
    reclaimable_gpu_hours: float  # without them
    cost: float | None
    unallocated_cost: float | None
    reclaimable_cost: float | None
    energy_kwh: float | None
    hours: dict[Regime, float]  # of all workloads
    workloads: tuple[WorkloadRow, ...]  # the most reclaimable hours first
    would_have_fired: tuple[Alert, ...]
    quiet_values: str | None  # YAML for the config or the chart
    data_gaps: tuple[DataGap, ...]
    periods: tuple[Period, ...]
