"""The guard's readings of a GPU's clock. None of them may hold up an unlock for long."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import pynvml

from gpu_regime.clock_test.judging import readback
from gpu_regime.clock_test.judging.readback import ClockReading

# A clock that is changing, or that a power cap holds down, does not read the same for this long.
_READINGS = 5
PAUSE_SECONDS = 0.1
_GIVE_UP_SECONDS = 1.0

_Answer = TypeVar("_Answer")


def in_time(ask: Callable[[], _Answer]) -> _Answer | None:
    """The answer, or None if asking fails or hangs."""
    answers: list[_Answer] = []

    def run() -> None:
        with suppress(Exception):
            answers.append(ask())

    thread = threading.Thread(target=run, daemon=True)
    with suppress(RuntimeError):  # the process may start no more threads
        thread.start()
        thread.join(_GIVE_UP_SECONDS)
    return answers[0] if answers else None


def clock_mhz(device: object) -> int:
    mhz: int = pynvml.nvmlDeviceGetClockInfo(device, pynvml.NVML_CLOCK_SM)
    return mhz


def read_unless_at(device: object, expected_mhz: float) -> list[ClockReading]:
    """Several readings, which end as soon as one has the expected clock."""
    readings: list[ClockReading] = []
    for _ in range(_READINGS):
        if readings:
            time.sleep(PAUSE_SECONDS)
        mhz = clock_mhz(device)
        if readback.is_at(mhz, expected_mhz):
            return [*readings, ClockReading(mhz, None, None)]
        readings.append(ClockReading(mhz, _busy_ratio(device), _throttle_mask(device)))
    return readings


def _busy_ratio(device: object) -> float | None:
    with suppress(pynvml.NVMLError):
        return float(pynvml.nvmlDeviceGetUtilizationRates(device).gpu) / 100
    return None


def _throttle_mask(device: object) -> int | None:
    # Old drivers have only the second name.
    for read in (
        pynvml.nvmlDeviceGetCurrentClocksEventReasons,
        pynvml.nvmlDeviceGetCurrentClocksThrottleReasons,
    ):
        with suppress(pynvml.NVMLError):
            return int(read(device))
    return None
