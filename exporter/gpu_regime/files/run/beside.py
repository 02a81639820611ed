"""The process beside the command: it samples, and has the verdict ready when the command ends.

Whoever waits for the command does not wait for us. A script goes on to read the JSON file, and
Slurm kills what a job leaves behind. So the file is kept up to date while the command runs, and
the text is drawn beforehand. At the end there is one write, which waits for nothing else.
"""

import asyncio
import contextlib
import os
import shlex
import threading
from collections.abc import Callable, Sequence

from gpu_regime.core.errors import InputError
from gpu_regime.files.analyze.json_output import as_json
from gpu_regime.files.summary import Summary
from gpu_regime.server.config.config_file import Configuration
from gpu_regime.system.output_file import OutputFile
from gpu_regime.system.whole_file import check_writable, is_stream, write_whole
from gpu_regime.terminal.printable import printable

_TOO_SHORT = "the command ended before its GPUs were sampled"
_LONGEST_TITLE = 72
# The longest that we outlive the command, behind a hung driver or a stuck disk.
_STOP_SECONDS = 3.0


class Outcome:
    """Make it before the command starts, since that may run for days. Raises InputError."""

    def __init__(self, arguments: Sequence[str], json_file: str | None) -> None:
        words = shlex.join(arguments)
        self._title = words if len(words) <= _LONGEST_TITLE else f"{words[:_LONGEST_TITLE]}..."
        self._json_file, self._stream = json_file, None
        self._failure = ""
        self.ended = threading.Event()
        if json_file:
            check_writable(json_file)
        if json_file and is_stream(json_file):  # It can be written only once, at the end.
            self._json_file, self._stream = None, _opened(json_file)
        self.update(Summary(), [_TOO_SHORT])
        if self._failure:
            raise InputError(self._failure)

    def update(self, summary: Summary, notes: list[str]) -> None:
        """With no GPU in the summary, the last note says why."""
        self.summary, self.notes, self._json = summary, notes, as_json(summary, notes) + "\n"
        # Once the command has ended, the file is its owner's to move or to change.
        if self._json_file and not self.ended.is_set():
            try:
                write_whole(self._json_file, self._json)
                self._failure = ""
            except InputError as error:
                self._failure = str(error)
        # After the file, since the first drawing waits for imports.
        self._text = self._drawn() if summary.gpus else _said(f"no verdict: {notes[-1]}")

    def _drawn(self) -> str:
        from gpu_regime.files.analyze.text_output import text_parts
        from gpu_regime.terminal.drawing import console, drawn

        return "\n" + drawn(text_parts(self._title, self.summary, self.notes), console(stderr=True))

    def tell(self) -> None:
        self.ended.set()
        _write_error(self._text + (self._failure and _said(self._failure)))
        if self._stream is not None:
            with contextlib.suppress(OSError), open(self._stream, "w") as stream:  # noqa: PTH123
                stream.write(self._json)


def watch_command(
    configuration: Configuration,
    recording: OutputFile | None,
    outcome: Outcome,
    wait_for_end: Callable[[], object],
) -> None:
    def sample() -> None:
        try:
            # The command has started by now, and does not wait for these imports.
            from gpu_regime.files.run.sampling import Sampling

            asyncio.run(Sampling(configuration, recording).run(outcome.update, outcome.ended))
        except Exception as error:  # noqa: BLE001 - whatever it is, it gets a note and no traceback
            notes = outcome.notes if outcome.summary.gpus else []
            failure = f"sampling failed: {type(error).__name__}: {error}"
            outcome.update(outcome.summary, [*notes, failure])

    sampler = threading.Thread(target=sample, name="sampling", daemon=True)
    sampler.start()
    wait_for_end()
    outcome.tell()
    sampler.join(_STOP_SECONDS)


def say(message: str) -> None:
    _write_error(_said(message))


def _write_error(text: str) -> None:
    """Standard error may be closed or full, and that must change nothing else."""
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stream:
        stream.write(os.fsencode(text))


def _said(message: str) -> str:
    return f"gpu-regime: {printable(message)}\n"


def _opened(path: str) -> int:
    try:
        return os.open(path, os.O_WRONLY | os.O_APPEND)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror}") from None
