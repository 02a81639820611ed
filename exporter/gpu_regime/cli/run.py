"""gpu-regime run: what limited the GPUs of one command."""

import errno
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import click

from gpu_regime.cli.options import config_option
from gpu_regime.core.errors import InputError
from gpu_regime.files.run.beside import Outcome, say, watch_command
from gpu_regime.files.run.processes import become, start_beside
from gpu_regime.server.config.config_file import load
from gpu_regime.system.output_file import OutputFile

# As a shell gives them.
_CANNOT_RUN_STATUS = 126
_NOT_FOUND_STATUS = 127


@click.command(context_settings={"allow_interspersed_args": False})
@config_option
@click.option("--record", metavar="FILE", help="Keep the samples in this new file, for `compare`.")
@click.option(
    "--json-file", metavar="FILE", help="Write what `analyze --json` prints to this file."
)
@click.argument("arguments", metavar="-- COMMAND...", nargs=-1, required=True)
def command(
    config_path: str | None, record: str | None, json_file: str | None, arguments: tuple[str, ...]
) -> None:
    """Run a command, and tell what limited its GPUs.

    The command takes this process's place, so input, output, signals and the exit status are its
    own. The verdict goes to standard error when it ends. CUDA_VISIBLE_DEVICES picks the GPUs.
    """
    configuration = load(config_path)
    if "-" in (record, json_file):
        raise InputError("standard output belongs to the command: give a file's name, not -")
    if record and json_file and os.path.realpath(record) == os.path.realpath(json_file):
        raise InputError(f"{json_file}: --record and --json-file need a file each")
    # A command that is not there leaves the files as they are.
    if shutil.which(arguments[0]):
        recording = OutputFile(record) if record else None
        try:
            outcome = Outcome(arguments, json_file)
            start_beside(partial(watch_command, configuration, recording, outcome))
        except InputError:
            if record:
                Path(record).unlink()
            raise
        except OSError as error:
            say(f"no verdict: cannot start sampling: {error.strerror}")
    try:
        become(arguments)
    except OSError as error:
        missing = error.errno == errno.ENOENT
        say(f"{arguments[0]}: {'command not found' if missing else error.strerror}")
        sys.exit(_NOT_FOUND_STATUS if missing else _CANNOT_RUN_STATUS)
