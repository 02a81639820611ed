"""What guards have done about one clock journal, kept on disk for whoever comes after them.

Each receipt is a JSON line, appended in one write. A receipt that is lost or damaged only causes
a reset that was not needed, so nothing here raises, and nothing needs fsync. The guard imports
this module, so it uses only the standard library.
"""

import json
import os
from contextlib import suppress
from typing import NamedTuple

VERSION = 1
# 64 GPUs, with a few receipts for each, take a tenth of this.
_LARGEST_FILE_BYTES = 1 << 19
# Root may be writing in a directory that another user owns, so no link is followed.
_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK


class Receipt(NamedTuple):
    state: str  # a GuardState's value
    mhz: int | None = None  # of a lock, once the clock was seen there
    note: str | None = None


def append(path: str, journal_id: str, uuid: str, receipt: Receipt) -> None:
    line = {"version": VERSION, "journal": journal_id, "uuid": uuid} | receipt._asdict()
    with suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | _FLAGS, 0o644)
        try:
            os.write(descriptor, json.dumps(line).encode() + b"\n")
        finally:
            os.close(descriptor)


def read(path: str, journal_id: str) -> dict[str, Receipt]:
    """By UUID. A receipt for the end of a lock is final, whatever follows it."""
    data = b""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | _FLAGS)
        try:
            data = os.read(descriptor, _LARGEST_FILE_BYTES)
        finally:
            os.close(descriptor)
    found: dict[str, Receipt] = {}
    for line in data.splitlines():
        with suppress(ValueError, RecursionError):
            match json.loads(line):
                case {
                    "version": version,
                    "journal": journal,
                    "uuid": str(uuid),
                    "state": "locked" | "restored" | "replaced" | "untouched" as state,
                    "mhz": int() | None as mhz,
                    "note": str() | None as note,
                } if (version, journal) == (VERSION, journal_id):
                    if uuid not in found or found[uuid].state == "locked":
                        found[uuid] = Receipt(state, mhz, note)
    return found
