"""Writes a file all at once, so that a full disk or a crash leaves the old one whole."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path

from gpu_regime.core.errors import InputError


def check_writable(path: str) -> None:
    """To be called before the work, which may take long. Raises InputError."""
    target = Path(os.path.realpath(path))
    if not os.path.isdir(target.parent):  # noqa: PTH112 - Path's raises without permission
        raise InputError(f"{path}: cannot write: there is no folder {Path(path).parent}")
    needed = [path] if is_stream(path) else filter(os.path.exists, (target, target.parent))
    if os.path.isdir(path) or not all(os.access(each, os.W_OK) for each in needed):  # noqa: PTH112
        raise InputError(f"{path}: cannot write: it is a folder, or not ours to write")


def write_whole(path: str, content: str) -> None:
    """A link is followed, and a replaced file keeps its permissions. Raises InputError."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".gpu-regime-{secrets.token_hex(8)}")
    try:
        if is_stream(path):
            with Path(path).open("a", encoding="utf-8", errors="replace") as stream:
                stream.write(content)
            return
        with draft.open("x", encoding="utf-8", errors="replace") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def is_stream(path: str) -> bool:
    """A pipe, a device or an open descriptor is written to, and must never be replaced."""
    is_special = os.path.exists(path) and not os.path.isfile(path)  # noqa: PTH110, PTH113
    return is_special or path.startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
