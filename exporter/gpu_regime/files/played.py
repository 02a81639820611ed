"""Opens GPU logs and recordings, whichever each file is, as ticks for the pipeline."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, TypeAlias

from gpu_regime.core.settings import Settings, paced
from gpu_regime.core.snapshot import Observation
from gpu_regime.files.logs import Log, open_logs
from gpu_regime.files.logs.timestamps import LOCAL_TIME_NOTE
from gpu_regime.files.recording.format import is_recording, read_recording
from gpu_regime.system.textfiles import Progress, display_name, read_lines
from gpu_regime.system.whole_file import is_stream

Ticks: TypeAlias = Iterator[tuple[Observation, Settings]]


class Played(NamedTuple):
    name: str
    ticks: Ticks
    notes: Callable[[], list[str]] = list  # what was assumed or left out; complete once all is read

    def notes_on_samples(self) -> list[str]:
        """For a reader that uses only the time between samples."""
        return [note for note in self.notes() if note != LOCAL_TIME_NOTE]


def play_all(
    paths: Sequence[str],
    sample_interval_seconds: float | None = None,
    progress: Progress | None = None,
    columns: str | None = None,
    settings: Callable[[], Settings] = Settings,
) -> Iterator[Played]:
    """Each file in turn, but logs that hold different metrics of the same GPUs are played as one.

    `settings` are for logs: a recording has its own. This and the ticks raise InputError.
    """
    logs: list[tuple[str, Iterable[str]]] = []
    for path in paths:
        name, lines = display_name(path), read_lines(path, progress)
        first = next(lines, "")
        lines = chain([first], lines)
        if is_recording(first):
            yield Played(name, read_recording(name, lines))
        else:
            is_pipe = path == "-" or is_stream(path)
            logs.append((name, lines if is_pipe else _Rereadable(path, progress)))
    for log in open_logs(logs, sample_interval_seconds, columns):
        yield Played(log.name, _with_settings(log, settings), log.notes)


@dataclass
class _Rereadable:
    path: str
    progress: Progress | None

    def __iter__(self) -> Iterator[str]:
        return read_lines(self.path, self.progress)


def _with_settings(log: Log, current: Callable[[], Settings]) -> Ticks:
    """The log sets the interval, or each row of a slow one would look like a gap."""
    for observation in log.observations:
        yield observation, paced(current(), log.interval_seconds)
