"""The gpu-regime command. Each subcommand is the `command` of the module named after it."""

import gpu_regime.files.run.own_imports  # noqa: F401 - it must come before any other import

# isort: split
import contextlib
import errno
import importlib
import signal
import sys
from typing import Any, NoReturn, TextIO

import click

from gpu_regime import __version__
from gpu_regime.core.errors import InputError
from gpu_regime.system.descriptors import open_closed_standard_streams
from gpu_regime.terminal.printable import printable

COMMANDS = (
    "serve",
    "status",
    "doctor",
    "check-config",
    "fleet",
    "report",
    "analyze",
    "record",
    "run",
    "compare",
    "kernels",
    "roofline",
    "perturb",
    "restore-clocks",
)
BAD_INPUT_STATUS = 2
_OUTPUT_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EPIPE)


class _LazyGroup(click.Group):
    """Imports only the command that runs, so that the daemon carries none of the others."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"gpu_regime.cli.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            # click would exit with 1, which is an answer: from `compare` it means "slower". A
            # shell stops a loop at Ctrl-C only if its child died of the signal.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
            sys.exit(128 + signal.SIGINT)  # A container's first process survives the signal.
        except BrokenPipeError as error:
            _fail_to_write(error)  # click would exit with 1 here too.

    def main(self, *arguments: Any, **options: Any) -> Any:
        open_closed_standard_streams()
        try:
            try:
                return super().main(*arguments, **options)
            finally:
                if sys.stdout and not sys.stdout.closed:
                    sys.stdout.flush()
        except InputError as error:
            _fail(str(error))
        except OSError as error:
            if error.errno not in _OUTPUT_ERRORS:
                raise
            _fail_to_write(error)


def _fail_to_write(error: OSError) -> NoReturn:
    _discard(sys.stdout)
    if error.errno == errno.EPIPE:
        sys.exit(128 + signal.SIGPIPE)  # As other tools end when `head` has read enough.
    _fail(f"cannot write {error.filename or 'the output'}: {error.strerror}")


def _fail(cause: str) -> NoReturn:
    try:
        click.echo(f"gpu-regime: {printable(cause)}", err=True)
    except OSError:
        _discard(sys.stderr)
    sys.exit(BAD_INPUT_STATUS)


def _discard(stream: TextIO) -> None:
    """Python flushes the stream again as it exits, and a failure then changes the exit status."""
    with contextlib.suppress(OSError):
        stream.close()


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gpu-regime")
def main() -> None:
    """Tell whether each NVIDIA GPU is compute-, memory- or latency-bound."""
