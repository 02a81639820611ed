"""Clients of the real vLLM. They post token ids and stream nothing, so they cost little CPU."""

import contextlib
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

_FIRST_ID, _LAST_ID = 100, 40_000
_MOST_IN_FLIGHT = 900


@dataclass(frozen=True)
class Users:
    """Each sends its next request `pause_seconds` after an answer. Lengths vary by half."""

    count: int
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int = 0  # every prompt begins with these, on top of `prompt_tokens`
    pause_seconds: float = 0.0
    patience_seconds: float | None = None  # after which a client disconnects


@dataclass(frozen=True)
class Arrivals:
    """Requests that come at random times, whatever the server's speed. Lengths vary by half."""

    per_second: float
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int = 0
    patience_seconds: float | None = None


@contextlib.contextmanager
def running(port, groups):
    """At the end, every client that still waits disconnects."""
    stop, sockets = threading.Event(), set()
    loops = [(_arrive, each) for each in groups if isinstance(each, Arrivals)]
    loops += [
        (_user, each) for each in groups if isinstance(each, Users) for _ in range(each.count)
    ]
    threads = [
        threading.Thread(target=loop, args=(port, each, stop, sockets)) for loop, each in loops
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            while thread.is_alive():
                for each in list(sockets):
                    with contextlib.suppress(OSError):
                        each.shutdown(socket.SHUT_RDWR)
                thread.join(0.2)


def _varied(mean):
    # Not seeded: a prompt that an earlier scenario had sent would be in the prefix cache.
    return mean * random.uniform(0.5, 1.5)


def _user(port, users, stop, sockets):
    stop.wait(random.uniform(0, 3))
    while not stop.is_set():
        _ask(port, users, sockets)
        stop.wait(_varied(users.pause_seconds))


def _arrive(port, arrivals, stop, sockets):
    due = time.monotonic()
    with ThreadPoolExecutor(_MOST_IN_FLIGHT) as pool:
        while not stop.wait(
            (due := due + random.expovariate(arrivals.per_second)) - time.monotonic()
        ):
            pool.submit(_ask, port, arrivals, sockets)
        pool.shutdown(cancel_futures=True)


def _ask(port, kind, sockets):
    first, rest = (random.randrange(_FIRST_ID, _LAST_ID) for _ in range(2))
    own = [first, *[rest] * round(_varied(kind.prompt_tokens))]
    request = {
        "model": "smol",
        "prompt": [_FIRST_ID] * kind.shared_tokens + own,
        "max_tokens": max(1, round(_varied(kind.output_tokens))),
        "ignore_eos": True,
    }
    body = json.dumps(request).encode()
    head = (
        "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", port)) as connection:
        sockets.add(connection)
        connection.settimeout(kind.patience_seconds and _varied(kind.patience_seconds))
        with contextlib.suppress(OSError):
            connection.sendall(head.encode() + body)
            while connection.recv(1 << 16):
                pass
        sockets.discard(connection)
