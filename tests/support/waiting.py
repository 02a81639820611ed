"""Waiting on conditions. The time limits are generous: they only end a test that has failed."""

import asyncio
import socket
import time

LIMIT_SECONDS = 60
_POLL_SECONDS = 0.02


def wait_until(condition, what, limit=LIMIT_SECONDS):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + limit
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(_POLL_SECONDS)
    return value


async def eventually(condition, what, limit=LIMIT_SECONDS):
    """`wait_until` for a test that shares its event loop with the code under test."""
    deadline = time.monotonic() + limit
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(_POLL_SECONDS)
    return value


def free_port():
    """For programs that cannot be told to listen on port 0."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
