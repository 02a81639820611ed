"""A new file or standard output, written without blocking the event loop."""

import contextlib
import io
import os
import sys
import threading
import zlib
from typing import Self

from gpu_regime.core.errors import InputError
from gpu_regime.system.blocking import in_thread

# How long closing waits for a reader that has stopped reading.
_CLOSE_SECONDS = 1.0
_GZIP_WBITS = zlib.MAX_WBITS | 16


class OutputFile:
    """`-` is standard output, and a name that ends in .gz is compressed. Raises InputError.

    Each write goes out at once, so the file is readable however the process ends.
    """

    def __init__(self, path: str) -> None:
        self._name = "standard output" if path == "-" else path
        self._deflater = zlib.compressobj(wbits=_GZIP_WBITS) if path.endswith(".gz") else None
        self._writing = threading.Lock()
        if path == "-" and sys.stdout is None:
            raise InputError("standard output is closed")
        try:
            self._file = io.FileIO(1, "w", closefd=False) if path == "-" else io.FileIO(path, "x")
        except FileExistsError:
            raise InputError(f"{path}: already exists; choose another name") from None
        except OSError as error:
            raise self._cannot_write(error) from None

    async def write(self, data: bytes) -> None:
        """Waits for as long as a pipe is full, and can be cancelled meanwhile."""
        await in_thread(None, self._write, data)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(TimeoutError):
            await in_thread(_CLOSE_SECONDS, self._close)

    def _close(self) -> None:
        with self._file:
            self._write(b"", zlib.Z_FINISH)

    def _write(self, data: bytes, flush: int = zlib.Z_SYNC_FLUSH) -> None:
        with self._writing:
            if self._deflater:
                data = self._deflater.compress(data) + self._deflater.flush(flush)
            try:
                while data:
                    data = data[os.write(self._file.fileno(), data) :]
            except OSError as error:
                self._deflater = None  # an ending after a gap would make the file look damaged
                raise self._cannot_write(error) from None

    def _cannot_write(self, error: OSError) -> InputError:
        return InputError(f"{self._name}: cannot write: {error.strerror}")
