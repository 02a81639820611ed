"""Opens text as people save it: UTF-8 or UTF-16, any line ending, gzipped, or piped in as `-`."""

import codecs
import gzip
import io
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TypeAlias, cast

from gpu_regime.core.errors import InputError

# Called now and then with the bytes read so far and the file's size. A pipe reports nothing.
Progress: TypeAlias = Callable[[int, int | None], None]

LONGEST_LINE_CHARACTERS = 1 << 20
_CHUNK = 1 << 16
_LINES_BETWEEN_PROGRESS = 256
_GZIP_MAGIC = b"\x1f\x8b"
# A whole gzip stream ends in its length, which has at most this many zero bytes.
_MOST_FINAL_ZEROS = 3
# By their first bytes: what people hand over in place of text, and might be half read as text.
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save the sheet as CSV",
    b"\xfd7zX": "compressed with xz; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"NVR\0": "a binary report; export it with ncu --import REPORT --csv --page raw",
    b"BZh9": "compressed with bzip2; unpack it first",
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
    with _open(path, errors="strict") as (_, stream):
        text = stream.read(limit_characters + 1)
    if len(text) > limit_characters:
        raise InputError(f"{display_name(path)}: over the limit of {limit_characters:,} characters")
    return text


def read_lines(path: str, progress: Progress | None = None) -> Iterator[str]:
    """The lines of a file of any length. One that is over the limit comes in pieces.

    Bytes that are not text become U+FFFD, since a degree sign from a Windows code page is no
    reason to refuse a log. A gzip stream that was cut short ends like a plain file cut short.
    """
    with _open(path, errors="replace") as (file, stream), suppress(EOFError):
        pieces = iter(partial(stream.readline, LONGEST_LINE_CHARACTERS), "")
        for piece in pieces:
            if progress and path != "-" and file.seekable():
                progress(file.tell(), os.fstat(file.fileno()).st_size)
            yield piece
            yield from islice(pieces, _LINES_BETWEEN_PROGRESS)


class _Unpadded(io.RawIOBase):
    """A file without the zeros that a crash can leave at its end. gzip would take them for data."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        start, size = file.tell(), file.seek(0, os.SEEK_END)
        end, tail = size, b""
        while end > start and not tail:
            length = min(_CHUNK, end - start)
            end = file.seek(end - length)
            tail = file.read(length).rstrip(b"\0")
        end += len(tail)
        self._end = end if size - end > _MOST_FINAL_ZEROS else size
        file.seek(start)

    def read(self, size: int = _CHUNK) -> bytes:
        return self._file.read(min(size, self._end - self._file.tell()))


@contextmanager
def _open(path: str, errors: str) -> Iterator[tuple[BinaryIO, io.TextIOWrapper]]:
    name = display_name(path)
    if "\0" in path:
        raise InputError(f"{name}: a file's name cannot hold a null byte")
    if path == "-" and sys.stdin is None:
        raise InputError(f"{name} is closed")
    try:
        with ExitStack() as stack:
            raw = sys.stdin.buffer if path == "-" else stack.enter_context(Path(path).open("rb"))
            if _is_device(raw):
                raise InputError(f"{name}: this is a device, and a file is needed")
            file = io.BufferedReader(cast("io.RawIOBase", raw), _CHUNK)
            stream: io.BufferedReader[io.RawIOBase] | gzip.GzipFile = file
            if file.peek(2).startswith(_GZIP_MAGIC):
                stream = gzip.GzipFile(
                    mode="rb", fileobj=_Unpadded(file) if file.seekable() else file
                )
            head = stream.peek(4)[:4]
            if head in _OTHER_FORMATS:
                raise InputError(f"{name}: this is {_OTHER_FORMATS[head]}")
            is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            yield file, io.TextIOWrapper(stream, "utf-16" if is_utf16 else "utf-8-sig", errors)
    except UnicodeError:
        raise InputError(f"{name}: not text in UTF-8 or UTF-16; save it as UTF-8") from None
    except (zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise InputError(f"{name}: damaged gzip data ({error})") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}") from None


def _is_device(file: BinaryIO) -> bool:
    """Such as /dev/zero, which never ends. A terminal and /dev/null are read like files."""
    try:
        status = os.fstat(file.fileno())
    except io.UnsupportedOperation:
        return False
    is_special = stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)
    return is_special and status.st_rdev != Path(os.devnull).stat().st_rdev and not file.isatty()
