import contextlib
import json
import logging
import os

import pytest
import structlog

from gpu_regime.core.settings import LogSettings
from gpu_regime.server.logs import command_logs
from tests.support.waiting import wait_until

log = structlog.get_logger()


@pytest.fixture
def logs(monkeypatch):
    """Starts the log on a pipe, and gives its other end."""
    monkeypatch.setattr(logging.root, "handlers", [])
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as stderr, contextlib.ExitStack() as stack:

        def start(settings, blocking=True, **context):
            os.set_blocking(writing, blocking)
            with contextlib.redirect_stderr(stderr):
                stack.enter_context(command_logs(settings, **context))
            return stack.enter_context(os.fdopen(reading))

        yield start
    structlog.reset_defaults()


def test_a_blocked_pipe_drops_lines_instead_of_waiting_and_says_how_many(logs):
    reader = logs(LogSettings(format="json"))
    for _ in range(3000):
        log.info("x" * 200)
    # More than the pipe holds, so that there is room in the queue again.
    kept = [reader.readline() for _ in range(500)]
    log.info("after")
    while (entry := json.loads(reader.readline()))["event"] != "after":
        kept.append(entry)
    assert entry["lines_dropped_so_far"] == 3000 - len(kept) > 0


def test_a_line_that_a_full_pipe_refuses_counts_as_dropped(logs):
    reader = logs(LogSettings(format="json"), blocking=False)
    os.set_blocking(reader.fileno(), False)
    for _ in range(900):
        log.info("x" * 2000)

    def is_told():
        log.info("after")
        return b"lines_dropped_so_far" in (reader.buffer.read() or b"")

    wait_until(is_told, "the count")


def test_a_librarys_warning_comes_out_as_json_too(logs):
    reader = logs(LogSettings(format="json"), mode="demo")
    logging.getLogger("asyncio").warning("100%% of %s", "it")
    entry = json.loads(reader.readline())
    assert (entry["event"], entry["library"], entry["mode"]) == ("100% of it", "asyncio", "demo")


def test_on_a_console_other_peoples_text_cannot_move_the_cursor(logs):
    reader = logs(LogSettings(level="warning", format="console"))
    log.info("quiet")
    log.warning("engine failing", name="\x1b[2J")
    line = reader.readline()
    assert "engine failing" in line
    assert "\x1b" not in line
