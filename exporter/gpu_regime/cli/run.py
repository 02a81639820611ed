"""gpu-regime run: what limited the GPUs of one command."""

import contextlib
import errno
import json
import os
import shlex
import sys
from pathlib import Path

import click

from gpu_regime.cli.options import config_option
from gpu_regime.core.errors import InputError
from gpu_regime.core.profile.summary import Summary
from gpu_regime.files.analyze.json_output import document
from gpu_regime.files.analyze.text_output import render
from gpu_regime.files.run.child import Child, exit_as
from gpu_regime.files.run.sampling import Sampling, sampling_failed
from gpu_regime.server.config.checked import Configuration, load
from gpu_regime.system.output_file import OutputFile
from gpu_regime.terminal.printable import printable

# As a shell gives them.
_CANNOT_RUN_STATUS = 126
_NOT_FOUND_STATUS = 127
_LONGEST_TITLE = 72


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

    The verdict goes to standard error when the command ends. Input, output, signals and the exit
    status are the command's own. CUDA_VISIBLE_DEVICES picks the GPUs.
    """
    configuration = load(config_path)
    _check_outputs(record, json_file)
    recording = OutputFile(record) if record else None
    try:
        child = Child(arguments)
    except OSError as error:
        if record:
            Path(record).unlink()
        missing = error.errno == errno.ENOENT
        _say(f"{arguments[0]}: {'command not found' if missing else error.strerror}")
        exit_as(_NOT_FOUND_STATUS if missing else _CANNOT_RUN_STATUS)

    status, summary, notes = _watched(child, configuration, recording)
    if json_file:
        try:
            Path(json_file).write_text(json.dumps(document(summary, notes), indent=2) + "\n")
        except OSError as error:
            _say(f"{json_file}: cannot write: {error.strerror}")
    child.release_signals()
    if summary.gpus:
        line = shlex.join(arguments)
        title = line if len(line) <= _LONGEST_TITLE else f"{line[:_LONGEST_TITLE]}..."
        _write(f"\n{render(title, summary, notes)}")
    else:
        _say(f"no verdict: {notes[0]}")
    exit_as(status)


def _check_outputs(record: str | None, json_file: str | None) -> None:
    """Before the command starts, since it may run for days."""
    if "-" in (record, json_file):
        raise InputError("standard output belongs to the command: give a file's name, not -")
    if not json_file:
        return
    path = Path(json_file)
    if record and path.resolve() == Path(record).resolve():
        raise InputError(f"{json_file}: --record and --json-file need a file each")
    if not path.parent.is_dir():
        raise InputError(f"{json_file}: cannot write: there is no folder {path.parent}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"{json_file}: cannot write: it is a folder, or not ours to write")


def _watched(
    child: Child, configuration: Configuration, recording: OutputFile | None
) -> tuple[int, Summary, list[str]]:
    """Returns when the command has ended, whatever becomes of the sampling."""
    status = None
    try:
        sampling = Sampling(configuration, recording)
        status = child.wait()
        return status, *sampling.stop()
    except Exception as error:  # noqa: BLE001
        status = child.wait() if status is None else status
        return status, Summary(0.0, (), ()), [sampling_failed(error)]


def _say(line: str) -> None:
    _write(f"gpu-regime: {printable(line)}")


def _write(text: str) -> None:
    """A closed or full standard error must not change the exit status."""
    try:
        click.echo(text, err=True)
    except OSError:
        with contextlib.suppress(OSError):
            sys.stderr.close()
