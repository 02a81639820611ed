"""Opens text as people save it: UTF-8 or UTF-16, any line ending, gzipped, or piped in as `-`."""

import codecs
import io
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, TypeAlias

from gpu_regime.core.errors import InputError
from gpu_regime.system.gunzip import Gunzip

# Called now and then with the bytes read so far and the file's size, which a pipe does not have.
Progress: TypeAlias = Callable[[int, int | None], None]

LONGEST_LINE_CHARACTERS = 1 << 20
# One line of a recording holds a whole tick: about 0.3 MB for each engine with 512 ranks.
LONGEST_JSON_LINE_CHARACTERS = 16 << 20
_CHUNK = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
# By their first bytes: what people hand over in place of text, and might be half read as text.
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save the sheet as CSV",
    b"\xfd7zX": "compressed with xz; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"BZh9": "compressed with bzip2; unpack it first",
    codecs.BOM_UTF32_LE: "text in UTF-32; save it as UTF-8",
    codecs.BOM_UTF32_BE: "text in UTF-32; save it as UTF-8",
}


def display_name(path: str) -> str:
    return "standard input" if path == "-" else path


def file_version(path: str | None) -> tuple[int, ...] | None:
    """Changes when the file does, also when Kubernetes swaps the link that leads to it."""
    try:
        status = os.stat(path) if path else None  # noqa: PTH116 - a Path costs more than this
    except OSError:
        return None
    return (status.st_ino, status.st_mtime_ns, status.st_size) if status else None


def read_text(path: str, limit_characters: int) -> str:
    """A whole small file. A larger one is refused without being read to its end."""
    with _open(path, None, errors="strict") as stream:
        text = stream.read(limit_characters + 1)
    if len(text) > limit_characters:
        raise InputError(f"{display_name(path)}: over the limit of {limit_characters:,} characters")
    return text


def read_lines(path: str, progress: Progress | None = None) -> Iterator[str]:
    """The lines of a file of any length, each with its "\\n" unless the file ends without one.

    Bytes that are not text become U+FFFD, since a degree sign from a Windows code page is no
    reason to refuse a log. A gzip stream that was cut short ends like a plain file cut short.
    """
    return whole_lines(display_name(path), _pieces(path, progress))


def read_pieces(path: str, progress: Progress | None = None) -> Iterable[str]:
    """As `read_lines`, but a line over the limit comes in pieces, and byte-order marks stay.

    The result can be iterated again, unless the path is a pipe.
    """
    is_file = (
        path != "-" and not path.startswith("/dev/") and file_version(path) and Path(path).is_file()
    )
    return _Rereadable(path, progress) if is_file else _pieces(path, progress)


def whole_lines(name: str, pieces: Iterable[str]) -> Iterator[str]:
    rest = iter(pieces)
    for number, piece in enumerate(rest, 1):
        line = piece
        if len(line) == LONGEST_LINE_CHARACTERS:
            limit = (
                LONGEST_JSON_LINE_CHARACTERS if line.startswith("{") else LONGEST_LINE_CHARACTERS
            )
            while not line.endswith("\n"):
                if len(line) >= limit:
                    raise InputError(
                        f"{name}: line {number} is over the limit of {limit:,} characters"
                    )
                if not (more := next(rest, "")):
                    break
                line += more
        # Files that were joined end to end each bring their own byte-order mark.
        yield line.removeprefix("\ufeff")


def _pieces(path: str, progress: Progress | None) -> Iterator[str]:
    with _open(path, progress, errors="replace") as stream, suppress(EOFError):
        yield from iter(partial(stream.readline, LONGEST_LINE_CHARACTERS), "")


class _Rereadable:
    def __init__(self, path: str, progress: Progress | None) -> None:
        self._path = path
        self._progress = progress

    def __iter__(self) -> Iterator[str]:
        """A second pass that starts during the first reports no progress."""
        progress, self._progress = self._progress, None
        try:
            yield from _pieces(self._path, progress)
        finally:
            self._progress = self._progress or progress


class _Counted(io.RawIOBase):
    """Reports progress, and fills each read so that a slow pipe's first bytes can be sniffed."""

    def __init__(self, stream: IO[bytes], progress: Progress | None) -> None:
        self._stream = stream
        self._progress = progress
        self._position = 0
        self._size = _size(stream)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        if self._progress:
            self._progress(self._position, self._size)
        return len(data)


def _size(stream: IO[bytes]) -> int | None:
    try:
        status = os.fstat(stream.fileno())
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


@contextmanager
def _open(path: str, progress: Progress | None, errors: str) -> Iterator[io.TextIOWrapper]:
    name = display_name(path)
    if "\0" in path:
        raise InputError(f"{name}: a file's name cannot hold a null byte")
    if path == "-" and sys.stdin is None:
        raise InputError(f"{name} is closed")
    try:
        with ExitStack() as stack:
            raw = sys.stdin.buffer if path == "-" else stack.enter_context(Path(path).open("rb"))
            stream: io.BufferedReader[io.RawIOBase]
            stream = io.BufferedReader(_Counted(raw, progress), _CHUNK)
            if stream.peek(2).startswith(_GZIP_MAGIC):
                stream = io.BufferedReader(Gunzip(stream), _CHUNK)
            head = stream.peek(4)[:4]
            if head in _OTHER_FORMATS:
                raise InputError(f"{name}: this is {_OTHER_FORMATS[head]}")
            yield io.TextIOWrapper(stream, _encoding(head), errors)
    except UnicodeError:
        raise InputError(f"{name}: not text in UTF-8 or UTF-16; save it as UTF-8") from None
    except (zlib.error, EOFError) as error:
        raise InputError(f"{name}: damaged gzip data ({error})") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}") from None


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no mark, ASCII in UTF-16 has a zero in every other byte.
    if head[1::2] == b"\0\0" and 0 not in head[::2]:
        return "utf-16-le"
    if head[::2] == b"\0\0" and 0 not in head[1::2]:
        return "utf-16-be"
    return "utf-8-sig"
