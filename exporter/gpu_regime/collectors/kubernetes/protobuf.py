"""Reads the strings and nested messages of a protobuf message, which is all that we need of it."""

from collections.abc import Iterator

from gpu_regime.system.http import FetchError

_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_LONGEST_VARINT_BYTES = 10


def fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and content of each length-delimited field. Numeric fields are passed over."""
    position, end = 0, len(message)
    while position < end:
        tag, position = _varint(message, position)
        wire_type = tag & 7
        if wire_type == _VARINT:
            size, (_, position) = 0, _varint(message, position)
        elif wire_type == _LENGTH_DELIMITED:
            size, position = _varint(message, position)
        elif wire_type in (_FIXED64, _FIXED32):
            size = 8 if wire_type == _FIXED64 else 4
        else:
            raise FetchError("the reply is damaged: a field has an unknown wire type")
        if position + size > end:
            raise FetchError("the reply is damaged: a field runs past the end of its message")
        if wire_type == _LENGTH_DELIMITED:
            yield tag >> 3, message[position : position + size]
        position += size


def repeated(message: memoryview, number: int) -> Iterator[memoryview]:
    return (content for found, content in fields(message) if found == number)


def strings(message: memoryview, *numbers: int) -> list[str]:
    """Those fields as text. As in proto3, an absent one is empty and the last one counts."""
    found = {number: content for number, content in fields(message) if number in numbers}
    return [text(found[number]) if number in found else "" for number in numbers]


def text(content: memoryview) -> str:
    return str(content, "utf-8", "replace")


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[position : position + _LONGEST_VARINT_BYTES]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    raise FetchError("the reply is damaged: a number is cut short or too long")
