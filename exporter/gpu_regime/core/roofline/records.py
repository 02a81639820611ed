"""What a change would gain for a decode step."""

from msgspec import Struct

# A change that gains no more than this is not worth a rollout.
SMALL_SPEEDUP = 1.1


class Gain(Struct, frozen=True):
    """A speedup is tokens a second after the change, over those before it."""

    id: str
    change: str  # for people to read
    floor_speedup: float
    speedup: float  # the likely one. Without a measured step it is the floor's
    speedup_range: tuple[float, float] | None = None

    @property
    def line(self) -> str:
        times = "the same speed" if f"{self.speedup:.2f}" == "1.00" else f"{self.speedup:.2f}x"
        return f"{self.change}: {times}"

    @property
    def is_hidden_by_overhead(self) -> bool:
        """It would lower the floor by much, and the measured step by little."""
        return self.speedup <= SMALL_SPEEDUP < self.floor_speedup
