"""All that the daemon has to tell, as the web layer reads it."""

from enum import StrEnum

from msgspec import Struct

from gpu_regime.clock_test.records import ClockTestStatus
from gpu_regime.core.gpus import GpuKey
from gpu_regime.core.snapshot import Snapshot
from gpu_regime.server.trend import Trend


class Mode(StrEnum):
    LIVE = "live"
    DEMO = "demo"
    REPLAY = "replay"


class NodeReport(Struct, frozen=True):
    mode: Mode
    snapshot: Snapshot
    clock_test: ClockTestStatus = ClockTestStatus()
    reload_successful: bool = True
    unhealthy: str | None = None  # why only a new container would help
    tick_seconds: float | None = None  # how long the latest tick took
    read_seconds: dict[str, float | None] = {}  # how long each source's latest read took
    reloaded_at: float | None = None  # Unix time at which the config in force was loaded
    trends: dict[GpuKey, Trend] = {}  # of the GPUs that have an engine or a role
    replay_file: str | None = None  # its name, without its folder
    replay_notes: tuple[str, ...] = ()  # whole sentences on what the file does not hold

    @property
    def restore_pending(self) -> frozenset[str]:
        """GPUs that may have been left slow. A running test's lock is on record, and is not one."""
        on_record = self.snapshot.restore_pending - self.clock_test.phases.keys()
        return self.clock_test.restore_pending | on_record
