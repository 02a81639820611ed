"""Leaves out of each file what an earlier one has of the same GPUs and times."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice

from msgspec.structs import replace

from gpu_regime.core.gpus import Gpu
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation
from gpu_regime.files.logs.observations import MADE_UP_UUID_PREFIX
from gpu_regime.fleet.history.records import EARLIEST_DATE
from gpu_regime.fleet.prometheus.target import TimeRange

# Two hosts can have the same steady readings, but never the same ups and downs of power. Equal
# readings are a copy once their number, times that of their changes in power, reaches this.
_TELLING_PRODUCT = 200
_MOST_TICKS_HELD = 3600

Tick = tuple[Observation, Settings]


def is_named(gpu: Gpu) -> bool:
    """By its UUID, or by its host and its index."""
    return not gpu.uuid.startswith(MADE_UP_UUID_PREFIX) or gpu.node not in (None, "localhost")


class Repeats:
    def __init__(self) -> None:
        self.found = False  # in the latest file
        self.times: dict[str, list[TimeRange]] = defaultdict(list)  # of each GPU that is named
        self._readings: set[int] = set()  # a hash of each tick with other GPUs

    def left_out_of(self, ticks: Iterable[Tick]) -> Iterator[Tick]:
        self.found = False
        for observation, settings in self._without_copies(ticks):
            at, nvml = observation.wall_time, observation.nvml
            gpus = tuple(
                gpu
                for gpu in nvml.gpus
                if not any(EARLIEST_DATE <= x <= at < y for x, y in self.times.get(gpu.uuid, ()))
            )
            if len(gpus) == len(nvml.gpus):
                yield observation, settings
                continue
            self.found = True
            if gpus:
                yield replace(observation, nvml=replace(nvml, gpus=gpus)), settings

    def _without_copies(self, ticks: Iterable[Tick]) -> Iterator[Tick]:
        for were_seen, run in groupby(ticks, self._was_seen):
            held, changes = list[Tick](), 0
            for tick in islice(run, _MOST_TICKS_HELD * were_seen):
                changes += bool(held) and _watts(tick[0]) != _watts(held[-1][0])
                held.append(tick)
                if changes * len(held) >= _TELLING_PRODUCT:
                    self.found = True
                    break
            else:
                yield from chain(held, run)

    def _was_seen(self, tick: Tick) -> bool:
        observation, before = tick[0], len(self._readings)
        if all(map(is_named, observation.nvml.gpus)):
            return False
        busy = (each.gpu_busy_ratio for each in observation.nvml.samples)
        self._readings.add(hash((observation.wall_time, *_watts(observation), *busy)))
        return len(self._readings) == before


def _watts(observation: Observation) -> list[float | None]:
    return [each.power_watts for each in observation.nvml.samples]
