"""Runs a command as if nothing stood between it and whoever started us.

It shares our terminal, descriptors and process group, so job control needs nothing from us. A
signal that is sent to us alone is passed on, and one that the whole group got is not sent again.
"""

import contextlib
import errno
import os
import resource
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGXCPU,
}
_AWAITED = _PASSED_ON | {signal.SIGCHLD}
# Python ignores these for itself, and a child would inherit that.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
# Slurm and systemd signal a job's processes one after another.
_GROUP_DELAY_SECONDS = 0.02


class Child:
    """Make it before any thread, since threads inherit the signals that it blocks."""

    def __init__(self, arguments: Sequence[str]) -> None:
        """Raises OSError."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        try:
            self._pid = self._spawn(arguments)
        except OSError:
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            raise
        self._witness = _Witness()

    def wait(self) -> int:
        """Its exit status, or minus the signal that ended it. Signals stay blocked."""
        while True:
            number = signal.sigwaitinfo(_AWAITED).si_signo
            if number == signal.SIGCHLD:
                ended, status = os.waitpid(self._pid, os.WNOHANG)
                if ended:
                    self._witness.end()
                    return os.waitstatus_to_exitcode(status)
            elif not (self._group_got(number) and os.getpgid(self._pid) == os.getpgrp()):
                with contextlib.suppress(PermissionError):  # it may run as another user by now
                    os.kill(self._pid, number)

    def release_signals(self) -> None:
        """Those that came since it ended were meant for it, and are dropped."""
        while signal.sigtimedwait(_AWAITED, 0):
            pass
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _spawn(self, arguments: Sequence[str]) -> int:
        def spawn(*words: str) -> int:
            return os.posix_spawnp(
                words[0], words, _environment(), setsigmask=self._mask, setsigdef=_IGNORED_BY_PYTHON
            )

        if not arguments[0]:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        try:
            return spawn(*arguments)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        # Like a shell, take a file with no #! line for a shell script.
        return spawn("/bin/sh", shutil.which(arguments[0]) or arguments[0], *arguments[1:])

    def _group_got(self, number: int) -> bool:
        time.sleep(_GROUP_DELAY_SECONDS)
        witness, self._witness = self._witness, _Witness()
        status = witness.end()
        # Without a witness, assume that these two came from the keyboard.
        return number in (signal.SIGINT, signal.SIGQUIT) if status is None else status == -number


class _Witness:
    """An idle process in our group. A signal that ends it was not sent to us alone.

    The kernel does not tell whether a signal was sent to a group, and many programs take a second
    SIGINT or SIGTERM as an order to skip their clean-up.
    """

    def __init__(self) -> None:
        self._pid: int | None = None
        with contextlib.suppress(OSError):
            theirs, self._pipe = os.pipe()
            streams: list[tuple[int, ...]] = [(os.POSIX_SPAWN_DUP2, theirs, 0)]
            try:
                self._pid = os.posix_spawnp(
                    "cat", ["cat"], {}, file_actions=streams, setsigmask=(), setsigdef=_PASSED_ON
                )
            except OSError:
                os.close(self._pipe)
            else:
                resource.prlimit(self._pid, resource.RLIMIT_CORE, (0, 0))
            finally:
                os.close(theirs)

    def end(self) -> int | None:
        """Its exit status, as `Child.wait` gives it. None if it could not be started."""
        if self._pid is None:
            return None
        os.close(self._pipe)
        os.kill(self._pid, signal.SIGCONT)
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


def _environment() -> dict[bytes, bytes]:
    """Ours, without the LC_CTYPE that Python sets for itself in the C locale."""
    environment = dict(os.environb)
    with contextlib.suppress(OSError):
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
        original = dict(entry.partition(b"=")[::2] for entry in entries)
        environment.pop(b"LC_CTYPE", None)
        if b"LC_CTYPE" in original:
            environment[b"LC_CTYPE"] = original[b"LC_CTYPE"]
    return {name: value for name, value in environment.items() if name}


def exit_as(status: int) -> NoReturn:
    """A shell stops a loop at Ctrl-C only if its child died of the signal, so we die of it too."""
    if status < 0:
        # A core file of ours would replace the command's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError, ValueError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    # A container's first process survives that.
    sys.exit(status if status >= 0 else 128 - status)
