import json
import logging
import os

import pytest
import structlog

from gpu_regime.core.settings import LogSettings
from gpu_regime.server.logs import LogWriter, configure_logs


@pytest.fixture
def pipe(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    reading, writing = os.pipe()
    writer = LogWriter(writing)
    with os.fdopen(reading) as reader:
        yield reader, writer
    writer.close()
    os.close(writing)
    structlog.reset_defaults()


def test_a_blocked_pipe_drops_lines_instead_of_waiting_and_says_so(pipe):
    reader, writer = pipe
    configure_logs(LogSettings(format="json"), writer)
    for _ in range(3000):
        structlog.get_logger().info("x" * 200)
    assert writer.dropped > 0
    for _ in range(3000 - writer.dropped):
        reader.readline()
    structlog.get_logger().info("after")
    assert json.loads(reader.readline())["lines_dropped_so_far"] == writer.dropped


def test_a_librarys_warning_comes_out_as_json_too(pipe):
    reader, writer = pipe
    configure_logs(LogSettings(format="json"), writer, mode="demo")
    logging.getLogger("asyncio").warning("100%% of %s", "it")
    entry = json.loads(reader.readline())
    assert (entry["event"], entry["library"], entry["mode"]) == ("100% of it", "asyncio", "demo")


def test_on_a_console_other_peoples_text_cannot_move_the_cursor(pipe):
    reader, writer = pipe
    configure_logs(LogSettings(level="warning", format="console"), writer)
    structlog.get_logger().info("quiet")
    structlog.get_logger().warning("engine failing", name="\x1b[2J")
    line = reader.readline()
    assert "engine failing" in line
    assert "\x1b" not in line
