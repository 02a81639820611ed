"""Logging that can never hold up the loop: lines go out through a thread, or are dropped."""

import contextlib
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from gpu_regime.core.settings import LogSettings
from gpu_regime.terminal.printable import printable

_LINES_KEPT = 1000
_FLUSH_SECONDS = 0.2


class LogWriter:
    """What structlog calls a logger: it is handed each finished line."""

    def __init__(self, descriptor: int) -> None:
        self.dropped = 0
        self._descriptor = descriptor
        self._lines: queue.Queue[str | None] = queue.Queue(_LINES_KEPT)
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def msg(self, line: str) -> None:
        try:
            self._lines.put_nowait(line)
        except queue.Full:
            self.dropped += 1

    debug = info = warning = error = critical = msg

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put(None, timeout=_FLUSH_SECONDS)
            self._thread.join(_FLUSH_SECONDS)

    def _write(self) -> None:
        # Not through sys.stderr: a thread blocked there holds a lock that exit would wait for.
        while (line := self._lines.get()) is not None:
            data = f"{line}\n".encode(errors="backslashreplace")
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]


def configure_logs(settings: LogSettings, writer: LogWriter, **context: object) -> None:
    """`context` goes on every line."""
    terminal = sys.stderr.isatty()

    def add_context(_logger: object, _method: str, event: EventDict) -> EventDict:
        if writer.dropped:
            event["lines_dropped_so_far"] = writer.dropped
        return {**event, **context}

    rendering: list[Processor] = [structlog.processors.JSONRenderer()]
    if settings.format == "console" or (settings.format == "auto" and terminal):
        rendering = [_make_printable, structlog.dev.ConsoleRenderer(colors=terminal)]
    structlog.configure(
        processors=[
            add_context,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            *rendering,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(settings.level),
        logger_factory=lambda *_: writer,
    )
    logging.basicConfig(handlers=[_Libraries()], level=logging.WARNING, force=True)


@contextlib.contextmanager
def command_logs(settings: LogSettings) -> Iterator[None]:
    """Logging to standard error, for as long as a command watches the node."""
    writer = LogWriter(sys.stderr.fileno())
    configure_logs(settings, writer)
    try:
        yield
    finally:
        writer.close()


def _make_printable(_logger: object, _method: str, event: EventDict) -> dict[str, Any]:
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
