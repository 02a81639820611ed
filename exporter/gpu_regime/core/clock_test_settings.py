"""The config's `perturbation` section, which sets up the clock test."""

from gpu_regime.core.gpus import GpuSelector
from gpu_regime.core.scalars import Duration, Section

# A phase is how long a GPU is slow, so a slip such as 20m for 20s must not get through.
LONGEST_PHASE_SECONDS = 300.0
# NVML's utilisation looks back up to 1 s, and a queue takes a moment to find its new level.
_SETTLE_SECONDS = 2.0
# A phase's first quarter may be left out, and what remains needs three samples.
FEWEST_INTERVALS = 5
# Taking the permit, starting the guard and waiting for the first sample after each phase.
_OVERHEAD_SECONDS = 10.0


class MaintenanceWindow(Section, frozen=True):
    cron: str
    duration: Duration
    timezone: str = "UTC"


class ClockRange(Section, frozen=True):
    min_mhz: int
    max_mhz: int

    def __post_init__(self) -> None:
        if not 0 <= self.min_mhz <= self.max_mhz or not 100 <= self.max_mhz <= 10_000:
            raise ValueError(
                f"{self.min_mhz} to {self.max_mhz} is not a range of SM clocks in MHz, "
                "such as min_mhz: 1200 and max_mhz: 1410"
            )


class ClockTestSettings(Section, frozen=True):
    enabled: bool = False
    dry_run: bool = False
    phase: Duration = Duration(20)
    maintenance_windows: tuple[MaintenanceWindow, ...] = ()
    gpus: tuple[GpuSelector, ...] | None = None  # None is all of them
    # At 75% of the clock, wholly compute-bound steps take 1.33 times as long. More is not ours.
    max_slowdown: float = 1.5
    # An engine that keeps up has next to nothing waiting; this lets a small burst through.
    max_queue: int = 10
    pinned_clocks: ClockRange | None = None  # the operator's own lock, put back after a test
    assume_unpinned: bool = False  # for cards that work well under their highest clock

    def __post_init__(self) -> None:
        if not 1 <= self.phase <= LONGEST_PHASE_SECONDS:
            raise ValueError(f"phase is {self.phase:g}s and must be from 1s to 5m")
        if self.gpus == ():
            raise ValueError("gpus is empty: name some GPUs, or leave it out to test them all")
        for each in self.gpus or ():
            if not (each >= 0 if isinstance(each, int) else each.startswith("GPU-")):
                raise ValueError(
                    f"gpus has {each!r}, which is neither an index (a number, unquoted) "
                    "nor a whole GPU's UUID (GPU-...)"
                )
        if not 1 < self.max_slowdown <= 10:
            raise ValueError(
                f"max_slowdown is {self.max_slowdown:g} and must be a factor above 1, at most 10"
            )
        if self.assume_unpinned and self.pinned_clocks:
            raise ValueError(
                "assume_unpinned and pinned_clocks contradict each other: "
                "keep pinned_clocks only if you lock the clocks yourself"
            )
        if self.max_queue < 0:
            raise ValueError(f"max_queue is {self.max_queue} and must not be negative")

    @property
    def settle_seconds(self) -> float:
        """How much of a phase's start is left out."""
        return min(_SETTLE_SECONDS, self.phase / 4)

    @property
    def test_seconds(self) -> float:
        """How much of a window must be left for a test to start."""
        return 3 * self.phase + _OVERHEAD_SECONDS

    def phase_fault(self, interval_seconds: float) -> str | None:
        """What is wrong with a phase that holds too few samples for any test to run."""
        if self.phase >= FEWEST_INTERVALS * interval_seconds:
            return None
        return (
            f"is {self.phase:g}s, and needs {FEWEST_INTERVALS} intervals of {interval_seconds:g}s"
        )
