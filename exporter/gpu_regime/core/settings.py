"""The config file, as a whole."""

import copy
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import structs

from gpu_regime.core.clock_test_settings import ClockTestSettings
from gpu_regime.core.cluster import KubernetesSettings, SlurmSettings
from gpu_regime.core.engines import EngineSettings, Role
from gpu_regime.core.gpus import GpuSelector
from gpu_regime.core.roofline.models import GpuPeakSettings
from gpu_regime.core.scalars import Duration, HttpUrl, ListenAddress, Ratio, Section, Timestamp

# GPM needs its two samples more than 100 ms apart.
SHORTEST_INTERVAL_SECONDS = 0.2
LONGEST_INTERVAL_SECONDS = 30.0
LONGEST_WINDOW_SECONDS = 600.0


class ServerTls(Section, frozen=True):
    cert_file: str
    key_file: str
    client_ca_file: str | None = None


class WebSettings(Section, frozen=True):
    listen: ListenAddress = ListenAddress(":10940")
    tls: ServerTls | None = None


class GpmSettings(Section, frozen=True):
    enabled: bool = True


class DcgmSettings(Section, frozen=True):
    url: HttpUrl | None = None
    refresh: Duration = Duration(30)  # dcgm-exporter's own default for --collect-interval

    def __post_init__(self) -> None:
        if self.refresh <= 0:
            raise ValueError("refresh must be longer than 0s")


class DecodeSettings(Section, frozen=True):
    threshold: Ratio = Ratio(0.7)
    stall_after: Duration = Duration(30)

    def __post_init__(self) -> None:
        if self.stall_after <= 0:
            raise ValueError("stall_after must be longer than 0s")


class GpuSettings(Section, frozen=True):
    match: tuple[GpuSelector, ...]
    role: Role | None = None
    threshold: Ratio | None = None


class WorkloadSettings(Section, frozen=True):
    """For the workloads that match every name given. In a name, `*` stands for any text."""

    namespace: str | None = None
    workload: str | None = None
    model: str | None = None
    role: Role | None = None
    threshold: Ratio | None = None
    token_time_target: Duration | None = None
    baseline_since: Timestamp | None = None

    def __post_init__(self) -> None:
        if (self.namespace, self.workload, self.model) == (None, None, None):
            raise ValueError("give a namespace, a workload or a model to match")
        if {self.role, self.threshold, self.token_time_target, self.baseline_since} == {None}:
            raise ValueError("give a threshold or a role, a token_time_target or a baseline_since")
        if self.token_time_target is not None and self.token_time_target <= 0:
            raise ValueError("token_time_target must be longer than 0s")

    def matches(self, namespace: str | None, workload: str | None, model: str | None) -> bool:
        return (
            _matches(self.namespace, namespace)
            and _matches(self.workload, workload)
            and _matches(self.model, model)
        )


def _matches(pattern: str | None, name: str | None) -> bool:
    if pattern is None:
        return True
    # Only the star is special, so that any other name can be written as it is.
    return name is not None and fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))


class LogSettings(Section, frozen=True):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["auto", "json", "console"] = "auto"


class Settings(Section, frozen=True):
    interval: Duration = Duration(1)
    window: Duration = Duration(10)
    state_dir: str = "/var/lib/gpu-regime"
    gpus_expected: int | None = None
    web: WebSettings = WebSettings()
    gpm: GpmSettings = GpmSettings()
    dcgm: DcgmSettings = DcgmSettings()
    decode: DecodeSettings = DecodeSettings()
    engines: tuple[EngineSettings, ...] = ()
    gpus: tuple[GpuSettings, ...] = ()
    workloads: tuple[WorkloadSettings, ...] = ()
    gpu_peaks: tuple[GpuPeakSettings, ...] = ()
    perturbation: ClockTestSettings = ClockTestSettings()
    kubernetes: KubernetesSettings = KubernetesSettings()
    slurm: SlurmSettings = SlurmSettings()
    log: LogSettings = LogSettings()

    def __post_init__(self) -> None:
        if not SHORTEST_INTERVAL_SECONDS <= self.interval <= LONGEST_INTERVAL_SECONDS:
            raise ValueError(f"interval is {self.interval:g}s and must be from 200ms to 30s")
        if not self.interval <= self.window <= LONGEST_WINDOW_SECONDS:
            raise ValueError(
                f"window is {self.window:g}s and must be from one interval "
                f"({self.interval:g}s) to 10m"
            )
        if self.gpus_expected is not None and self.gpus_expected < 0:
            raise ValueError(f"gpus_expected is {self.gpus_expected} and must not be negative")


def paced(settings: Settings, interval_seconds: float) -> Settings:
    """For a file or a history, whose samples may be further apart than a config may ask for."""
    slower = copy.copy(settings)
    structs.force_setattr(slower, "interval", Duration(interval_seconds))
    structs.force_setattr(slower, "window", Duration(max(settings.window, interval_seconds)))
    return slower
