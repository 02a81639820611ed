"""Whose lock is on a GPU, judged from its clock, since NVML cannot read a lock back.

The guard imports this module, so it uses only the standard library.
"""

from collections.abc import Sequence
from typing import NamedTuple

# Clocks move in steps of 7.5 or 15 MHz; this is two or three of them.
CLOCK_TOLERANCE_RATIO = 0.03
# Under this a GPU may drop to its idle clock. The lightest recorded real job is 19% busy.
WORKING_RATIO = 0.05
# A faster reading is a fault of the driver, and says nothing about a lock.
_FASTEST_MHZ = 10_000
# The one clock event reason that means a setting, and not idleness, heat or power.
_APPLICATION_CLOCKS_MASK = 0x2


class ClockReading(NamedTuple):
    mhz: float
    busy_ratio: float | None
    throttle_mask: int | None


def is_at(mhz: float, wanted_mhz: float) -> bool:
    return abs(mhz - wanted_mhz) <= CLOCK_TOLERANCE_RATIO * wanted_mhz


def is_above(mhz: float, wanted_mhz: float) -> bool:
    return wanted_mhz * (1 + CLOCK_TOLERANCE_RATIO) < mhz <= _FASTEST_MHZ


def is_below(mhz: float, wanted_mhz: float) -> bool:
    return 0 < mhz < wanted_mhz * (1 - CLOCK_TOLERANCE_RATIO)


def held_below(readings: Sequence[ClockReading], mhz: float) -> bool:
    """Whether the GPU works at one clock under `mhz`, and the driver gives no reason for it."""
    return len({each.mhz for each in readings}) == 1 and all(
        is_below(each.mhz, mhz)
        and WORKING_RATIO <= (each.busy_ratio or 0) <= 1
        and each.throttle_mask is not None
        and not each.throttle_mask & ~_APPLICATION_CLOCKS_MASK
        for each in readings
    )


def lock_is_gone(readings: Sequence[ClockReading], locked_mhz: float) -> bool:
    """Whether a lock that was seen to hold the clock at `locked_mhz` no longer does.

    No GPU runs above its lock. Idleness, heat and a power cap can all put one below it.
    """
    above = bool(readings) and all(is_above(each.mhz, locked_mhz) for each in readings)
    return above or held_below(readings, locked_mhz)
