"""Gives our process to the command, and starts another beside it that the command never meets.

The command keeps our pid, parent, process group and descriptors, so signals, job control and its
exit status need nothing from us.
"""

import contextlib
import errno
import fcntl
import os
import select
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
# These start a program with the signals that they ignore still ignored. Others, such as Python,
# Node and sshd, ignore SIGPIPE for themselves alone.
_PASS_ON_WHAT_THEY_IGNORE = {"sh", "bash", "dash", "busybox", "zsh", "timeout", "time", "xargs"}
# Slurm and systemd signal every process of a job, and the one beside it must see it to its end.
_MEANT_FOR_THE_COMMAND = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGALRM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)),
}
_POLL_SECONDS = 0.02


def become(arguments: Sequence[str]) -> NoReturn:
    """Undoes what Python did to the process as it started, and execs. Raises OSError."""
    if not arguments[0]:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    for number, stream in enumerate((sys.__stdin__, sys.__stdout__, sys.__stderr__)):
        if stream is None:  # It was closed, and what is there now is our /dev/null.
            os.set_inheritable(number, False)
    ignored = _ignored_by_caller()
    for each in _IGNORED_BY_PYTHON:
        signal.signal(each, signal.SIG_IGN if ignored >> (each - 1) & 1 else signal.SIG_DFL)
    try:
        os.execvpe(arguments[0], list(arguments), _first_environment())
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # Like a shell, take a file with no #! line for a shell script.
    script = shutil.which(arguments[0]) or arguments[0]
    os.execve("/bin/sh", ["/bin/sh", script, *arguments[1:]], _first_environment())


def start_beside(work: Callable[[Callable[[], object]], None]) -> None:
    """Calls `work` in a new process, with a function that waits for this one to end.

    The new process is no child of this one, and has a session of its own. Of the descriptors that
    we inherited, it keeps only standard error. Raises OSError.
    """
    if os.getpid() == 1:
        _leave_an_init_behind()
    wait_for_end = _waiter(os.getpid())
    if middle := os.fork():
        with contextlib.suppress(ChildProcessError):  # The caller may ignore SIGCHLD.
            os.waitpid(middle, 0)
        return
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for number in _MEANT_FOR_THE_COMMAND:
            signal.signal(number, signal.SIG_IGN)
        _release_inherited_descriptors()
        if not os.fork():
            work(wait_for_end)
    finally:
        os._exit(0)


def _waiter(pid: int) -> Callable[[], object]:
    """Call it in the process itself, while its pid cannot be another's."""

    def poll() -> None:
        with contextlib.suppress(OSError):
            while Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z":
                time.sleep(_POLL_SECONDS)

    ending = select.poll()
    try:
        ending.register(os.pidfd_open(pid))
    except (OSError, AttributeError):  # Linux before 5.3, which clusters still run, has no pidfd.
        return poll
    return ending.poll


def _leave_an_init_behind() -> None:
    """A container ends with its first process, so that one must stay until the verdict is out.

    This returns in a child. The parent does what tini does: it passes on every signal to a child
    that has a process group of its own, so that none arrives twice.
    """
    others_ended, held_by_others = os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        if child := os.fork():
            os.close(held_by_others)
            _be_init(child, others_ended)
        os.setpgid(0, 0)
        with contextlib.suppress(OSError), Path("/dev/tty").open("rb") as terminal:
            os.tcsetpgrp(terminal.fileno(), os.getpid())
    finally:
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _be_init(child: int, others_ended: int) -> NoReturn:
    _release_inherited_descriptors()
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == child:
            break
        if not ended and (number := signal.sigwait(signal.valid_signals())) != signal.SIGCHLD:
            with contextlib.suppress(PermissionError):  # It may run as another user by now.
                os.kill(child, number)
    os.read(others_ended, 1)
    code = os.waitstatus_to_exitcode(status)
    os._exit(code if code >= 0 else 128 - code)


def _release_inherited_descriptors() -> None:
    """Our own are told by their close-on-exec flag."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in (int(each.name) for each in Path("/dev/fd").glob("*")):
        with contextlib.suppress(OSError):
            if number != 2 and not fcntl.fcntl(number, fcntl.F_GETFD) & fcntl.FD_CLOEXEC:
                os.dup2(nothing, number)


def _ignored_by_caller() -> int:
    """A mask of signals. Python overwrites two of ours unread, so the parent's stand in."""
    if os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid()):
        return 1 << (signal.SIGPIPE - 1)  # A service's default is IgnoreSIGPIPE=yes.
    with contextlib.suppress(OSError):
        parent = Path(f"/proc/{os.getppid()}")
        if (parent / "exe").readlink().name in _PASS_ON_WHAT_THEY_IGNORE:
            return int((parent / "status").read_bytes().partition(b"\nSigIgn:")[2].split()[0], 16)
    return 0


def _first_environment() -> dict[bytes, bytes]:
    """As we were given it: in the C locale, Python adds LC_CTYPE to its own."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return dict(os.environb)
    return {name: value for name, _, value in (each.partition(b"=") for each in entries) if name}
