"""What goes into one tick of the pipeline, and what comes out."""

from msgspec import Struct

from gpu_regime.core.cluster import ClusterView, Workload
from gpu_regime.core.decode.records import DecodeHealth
from gpu_regime.core.engines import EngineSample, EngineStatus, EngineTarget, Role
from gpu_regime.core.gpus import (
    DcgmSample,
    DeviceTotals,
    Gpu,
    GpuKey,
    GpuSample,
    Links,
    MigInstance,
    NvmlReport,
)
from gpu_regime.core.regime.records import Evidence, Regime, Verdict
from gpu_regime.core.roofline.models import LiveRoofline


class Observation(Struct, frozen=True):
    """All that the sources said in one tick: live, simulated or from a file."""

    at: float  # on the monotonic clock, which all durations come from
    wall_time: float  # Unix time, only ever shown
    nvml: NvmlReport
    dcgm: tuple[DcgmSample, ...] = ()
    engines: tuple[EngineTarget, ...] = ()
    engine_samples: tuple[EngineSample, ...] = ()  # those that finished since the tick before
    cluster: ClusterView = ClusterView()
    source_faults: dict[str, str | None] = {}  # each source in use; None when it is up
    under_test: frozenset[str] = frozenset()  # UUIDs whose clock was locked in this interval


class Span(Struct, frozen=True):
    """A stretch of time under one regime."""

    start: float
    end: float
    regime: Regime


class GpuStatus(Struct, frozen=True):
    """A GPU or a MIG instance. The parent of MIG instances has no verdict and no decode."""

    key: GpuKey
    gpu: Gpu
    up: bool
    instance: MigInstance | None = None
    fault: str | None = None
    sample: GpuSample | None = None  # device-wide, so None for an instance
    fresh: bool = False  # the sample and the evidence are from this very tick
    totals: DeviceTotals = DeviceTotals()  # device-wide too
    evidence: Evidence | None = None  # of the latest interval alone
    verdict: Verdict | None = None
    state_seconds: dict[Regime, float] = {}
    timeline: tuple[Span, ...] = ()  # on the monotonic clock
    decode: DecodeHealth | None = None
    threshold_ratio: float | None = None
    role: Role | None = None
    roofline: LiveRoofline | None = None
    engines: tuple[EngineStatus, ...] = ()
    workloads: tuple[Workload, ...] = ()
    under_test: bool = False
    links: Links | None = None
    gpm_fault: str | None = None  # why a GPU that has GPM is judged without it


class Snapshot(Struct, frozen=True):
    at: float
    wall_time: float
    last_sample_time: float | None = None  # Unix time at which a GPU last answered
    gpus: tuple[GpuStatus, ...] = ()
    engines: tuple[EngineStatus, ...] = ()
    source_faults: dict[str, str | None] = {}
    unplaced_engines: dict[str, str] = {}  # by id: why some of its GPUs are not to be found
    gpus_expected: int | None = None
    driver_work: str | None = None
    restore_pending: frozenset[str] = frozenset()  # as the cluster has it on record
