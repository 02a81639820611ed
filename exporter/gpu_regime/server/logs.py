"""Logging that can never hold up the loop: lines go out through a thread, or are dropped."""

import contextlib
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator

import structlog
from structlog.typing import EventDict, Processor

from gpu_regime.core.settings import LogSettings
from gpu_regime.terminal.printable import printable

_LINES_KEPT = 1000
_FLUSH_SECONDS = 0.2


@contextlib.contextmanager
def command_logs(settings: LogSettings, **context: object) -> Iterator[None]:
    """Log to standard error within this block. `context` goes on every line."""
    writer = _Writer(context)
    structlog.configure(logger_factory=lambda *_: writer)
    configure_logs(settings)
    logging.basicConfig(handlers=[_Libraries()], level=logging.WARNING, force=True)
    try:
        yield
    finally:
        with contextlib.suppress(queue.Full):
            writer.lines.put(None, timeout=_FLUSH_SECONDS)
            writer.join(_FLUSH_SECONDS)


def configure_logs(settings: LogSettings) -> None:
    """Change the level and the format of `command_logs`."""
    terminal, steps = sys.stderr.isatty(), structlog.processors
    rendering: list[Processor] = [steps.JSONRenderer()]
    if settings.format == "console" or (settings.format == "auto" and terminal):
        rendering = [_make_printable, structlog.dev.ConsoleRenderer(colors=terminal)]
    stamps = (_add_context, steps.add_log_level, steps.TimeStamper(fmt="iso"))
    structlog.configure(
        processors=[*stamps, steps.format_exc_info, *rendering],
        wrapper_class=structlog.make_filtering_bound_logger(settings.level),
    )


class _Writer(threading.Thread):
    """What structlog calls a logger: it is handed each finished line."""

    def __init__(self, context: dict[str, object]) -> None:
        super().__init__(name="log", daemon=True)
        self.fields = context
        self.lines: queue.Queue[str | None] = queue.Queue(_LINES_KEPT)
        self._dropped = 0
        self._descriptor = sys.stderr.fileno()
        self.start()

    def msg(self, line: str) -> None:
        try:
            self.lines.put_nowait(line)
        except queue.Full:
            self._drop()

    debug = info = warning = error = critical = msg

    def run(self) -> None:
        # Not through sys.stderr: a thread blocked there holds a lock that exit would wait for.
        while (line := self.lines.get()) is not None:
            data = f"{line}\n".encode(errors="backslashreplace")
            try:
                while data:
                    data = data[os.write(self._descriptor, data) :]
            except OSError:
                self._drop()

    def _drop(self) -> None:
        self.fields["lines_dropped_so_far"] = self._dropped = self._dropped + 1


def _add_context(writer: _Writer, _method: str, event: EventDict) -> EventDict:
    return {**event, **writer.fields}


def _make_printable(_writer: _Writer, _method: str, event: EventDict) -> EventDict:
    return {
        key: printable(value) if isinstance(value, str) and key != "exception" else value
        for key, value in event.items()
    }


class _Libraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = logging.ERROR if record.levelno >= logging.ERROR else logging.WARNING
        structlog.get_logger().log(
            level, record.getMessage(), library=record.name, exc_info=record.exc_info
        )
