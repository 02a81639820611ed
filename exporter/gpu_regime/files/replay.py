"""Plays a GPU log or a recording at its own pace, over and over."""

from collections.abc import AsyncIterator, Callable
from itertools import chain
from pathlib import Path

import structlog
from msgspec.structs import replace

from gpu_regime.core.errors import InputError
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation
from gpu_regime.files.played import Ticks, play_all
from gpu_regime.server.config.reload import Reloader
from gpu_regime.server.real_node import GpuSource
from gpu_regime.system.clock import Clock

log = structlog.get_logger()

# After a gap of this many intervals and seconds the pipeline judges each GPU afresh. Otherwise the
# end of one round and the start of the next would pass for work that comes in bursts.
_GAP_INTERVALS = 5
_LEAST_GAP_SECONDS = 5.0
# After a longer wait, the daemon would take its sampling loop for stopped and withdraw its figures.
_LONGEST_WAIT_INTERVALS = 3
_LONGEST_WAIT_SECONDS = 30.0


class Replay(GpuSource):
    def __init__(self, path: str, reloader: Reloader, clock: Clock) -> None:
        if path == "-" or Path(path).is_fifo() or Path(path).is_char_device():
            raise InputError("--replay plays its log over and over, so it needs a file, not a pipe")
        self._path = path
        self._reloader = reloader
        self._clock = clock
        self._file_notes: Callable[[], list[str]] = list
        self._round_seconds: float | None = None
        # So that a file that is no log is refused before anything listens.
        self._play_once()

    def notes(self) -> tuple[str, ...]:
        length = f", every {self._round_seconds:,.0f} s" if self._round_seconds else ""
        return (
            f"It starts over when it ends{length}, and each round is judged afresh.",
            # `serve` has none of the flags that a note may point to.
            *(f"Note: {note.partition(' (see --')[0]}." for note in self._file_notes()),
        )

    async def observations(self) -> AsyncIterator[tuple[Observation, Settings]]:
        log.info("replaying a file: no GPU is being read", file=self._path)
        at = due = self._clock.monotonic()
        while True:
            before, began = None, due
            for observation, settings in self._play_once():
                step = settings.interval if before is None else observation.at - before
                is_seam = before is None and self._round_seconds is not None
                at += max(_GAP_INTERVALS * step, _LEAST_GAP_SECONDS) if is_seam else step
                before = observation.at
                # Nobody wants to sit through the night that a log skips.
                wait = min(step, _LONGEST_WAIT_INTERVALS * settings.interval, _LONGEST_WAIT_SECONDS)
                now = self._clock.monotonic()
                due = max(due + wait, now)
                await self._clock.sleep(due - now)
                yield _moved(observation, at, self._clock.wall()), settings
            self._round_seconds = due - began
            log.debug("the replay starts over")

    def _play_once(self) -> Ticks:
        (played,) = play_all([self._path], settings=lambda: self._reloader.configuration.settings)
        self._file_notes = played.notes_on_samples
        if (head := next(played.ticks, None)) is None:
            raise InputError(f"{self._path}: holds no samples")
        return chain([head], played.ticks)


def _moved(observation: Observation, at: float, wall_time: float) -> Observation:
    shift = at - observation.at
    engines = tuple(replace(each, at=each.at + shift) for each in observation.engine_samples)
    dcgm = tuple(
        each if each.changed_at is None else replace(each, changed_at=each.changed_at + shift)
        for each in observation.dcgm
    )
    return replace(observation, at=at, wall_time=wall_time, engine_samples=engines, dcgm=dcgm)
