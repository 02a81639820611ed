"""The directory that outlives the process: whole-file writes, and one tester at a time."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

# The history, at its bounds, is about two thirds of this.
_LARGEST_FILE_BYTES = 2 << 20
# These say nothing about the file, which may well be read at the next try.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

_Schema = TypeVar("_Schema")


class StateFileError(Exception):
    """A file is there and cannot be understood."""


class NoAccessError(StateFileError):
    """This user may not look into the directory, so it is unknown whether a file is there."""


class _Versioned(msgspec.Struct):
    version: int


class StateDir:
    def __init__(self, path: str) -> None:
        self.path = Path(path).absolute()
        self._owned = False

    def create(self) -> None:
        """Whatever root's umask, an unprivileged daemon must be able to look into it."""
        for folder in reversed((self.path, *self.path.parents)):
            if not folder.exists():
                with suppress(FileExistsError):
                    folder.mkdir()
                    folder.chmod(0o755)

    def has(self, name: str) -> bool:
        """Needs no file descriptor. Raises StateFileError."""
        try:
            # Each tick asks, and building a Path costs more than the call itself.
            os.stat(f"{self.path}/{name}")  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError):
            return False
        except PermissionError:
            raise NoAccessError(
                f"this user may not look into {self.path}, so a lock that another user's test "
                "left would go unseen: give the directory and its parents mode 755"
            ) from None
        except OSError as error:
            raise StateFileError(f"{self.path / name} cannot be read: {error.strerror}") from None
        return True

    @contextmanager
    def ownership(self) -> Iterator[bool]:
        """True while no other process tests or recovers here. Never waits, and may be nested.

        The flock is on the directory itself, so it works on a full or read-only disk.
        """
        if self._owned:
            yield True
            return
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._owned = True
            yield self._owned
        finally:
            self._owned = False
            os.close(descriptor)

    def read(self, name: str, schema: type[_Schema], version: int) -> _Schema | None:
        """None if there is no such file. Raises StateFileError, or OSError for a shortage."""
        path = self.path / name
        if not self.has(name):
            return None
        try:
            with path.open("rb") as file:
                data = file.read(_LARGEST_FILE_BYTES)
            found = msgspec.json.decode(data, type=_Versioned).version
            if found != version:
                raise StateFileError(
                    f"{path} has format version {found}, and this release reads version {version}"
                )
            return msgspec.json.decode(data, type=schema)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            if error.errno in _SHORTAGES:
                raise
            raise StateFileError(f"{path} cannot be read: {error.strerror}") from None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise StateFileError(f"{path} is damaged: {error}") from None

    @contextmanager
    def written(self, name: str, document: object) -> Iterator[int]:
        """Replace a file, all at once and durably. Gives its descriptor, with a flock on it.

        This blocks the event loop for two fsyncs, a few times a window and never under a lock.
        """
        draft = self.path / f"{name}.new"
        try:
            draft.unlink(missing_ok=True)
            with draft.open("xb") as file:
                # Whatever root's umask, an unprivileged daemon must be able to read it.
                os.fchmod(file.fileno(), 0o644)
                file.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
                file.flush()
                os.fsync(file.fileno())
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.replace(self.path / name)
                self._sync()
                yield file.fileno()
        finally:
            with suppress(OSError):
                draft.unlink()

    def _sync(self) -> None:
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
