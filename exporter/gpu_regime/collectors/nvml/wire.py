"""How the daemon and its worker frame messages.

Both ends are the same program on the same interpreter, so marshal is safe here. It is built in,
which keeps the worker small.
"""

import marshal

HEADER_BYTES = 4


def pack(message: dict[str, object]) -> bytes:
    body = marshal.dumps(message)
    return len(body).to_bytes(HEADER_BYTES) + body


def unpack(buffer: bytearray) -> object | None:
    """Take the first message out of the buffer, if all of it has arrived."""
    end = HEADER_BYTES + int.from_bytes(buffer[:HEADER_BYTES])
    if len(buffer) < end:
        return None
    message: object = marshal.loads(buffer[HEADER_BYTES:end])
    del buffer[:end]
    return message
