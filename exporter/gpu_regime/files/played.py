"""Opens GPU logs and recordings, whichever each file is, as ticks for the pipeline."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from gpu_regime.core.errors import InputError
from gpu_regime.core.settings import Settings, paced
from gpu_regime.core.snapshot import Observation
from gpu_regime.files.logs import Log, open_logs
from gpu_regime.files.logs.timestamps import LOCAL_TIME_NOTE
from gpu_regime.files.recording.format import is_recording, read_recording
from gpu_regime.system.textfiles import Progress, display_name, read_pieces, whole_lines

_DEFAULTS = Settings()


class Played(NamedTuple):
    ticks: Iterator[tuple[Observation, Settings]]
    notes: Callable[[], list[str]]  # what was assumed or left out; complete once all is read
    is_recording: bool
    name: str

    def notes_on_samples(self) -> list[str]:
        """For a reader that uses only the time between samples."""
        return [note for note in self.notes() if note != LOCAL_TIME_NOTE]


def play(
    path: str,
    settings: Callable[[], Settings] = lambda: _DEFAULTS,
    sample_interval_seconds: float | None = None,
    progress: Progress | None = None,
) -> Played:
    return next(play_all([path], settings, sample_interval_seconds, progress))


def play_all(
    paths: Sequence[str],
    settings: Callable[[], Settings] = lambda: _DEFAULTS,
    sample_interval_seconds: float | None = None,
    progress: Progress | None = None,
    columns: str | None = None,
) -> Iterator[Played]:
    """Each file in turn, but logs that hold different metrics of the same GPUs are played as one.

    `settings` are for logs: a recording has its own. This and the ticks raise InputError.
    """
    logs = []
    for path in paths:
        name = display_name(path)
        first, pieces = _peeked(read_pieces(path, progress))
        if is_recording(first):
            yield Played(read_recording(name, whole_lines(name, pieces)), list, True, name)
        else:
            logs.append((name, pieces))
    for log in open_logs(logs, sample_interval_seconds=sample_interval_seconds, columns=columns):
        yield Played(_with_settings(log, settings), log.notes, False, log.name)


def play_recording(
    path: str, progress: Progress | None = None
) -> Iterator[tuple[Observation, Settings]]:
    """For a command that needs an engine's samples, which no log has. Raises InputError."""
    name = display_name(path)
    first, pieces = _peeked(read_pieces(path, progress))
    if not is_recording(first):
        raise InputError(
            f"{name}: not a recording. `gpu-regime record` and `gpu-regime run --record` make "
            "them; for a log from nvidia-smi or DCGM there is `gpu-regime analyze`"
        )
    return read_recording(name, whole_lines(name, pieces))


def _peeked(pieces: Iterable[str]) -> tuple[str, Iterable[str]]:
    first = next(iter(pieces), "")
    return first, chain([first], pieces) if isinstance(pieces, Iterator) else pieces


def _with_settings(
    log: Log, current: Callable[[], Settings]
) -> Iterator[tuple[Observation, Settings]]:
    """The log sets the interval, or each row of a slow one would look like a gap."""
    given = own = None
    for observation in log.observations:
        if (latest := current()) is not given or own is None:
            given, own = latest, paced(latest, log.interval_seconds)
        yield observation, own
