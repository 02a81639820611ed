"""What every command has in common."""

import os
import signal
import subprocess

import pytest

from tests.support.components import GPU_REGIME
from tests.support.waiting import LIMIT_SECONDS


@pytest.mark.parametrize("command", ["compare {0} {0}", "analyze {0}"])
def test_ctrl_c_is_never_taken_for_an_answer(command, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    arguments = [GPU_REGIME, *command.format(pipe).split()]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE) as process, pipe.open("w"):
        process.send_signal(signal.SIGINT)
        assert process.wait(LIMIT_SECONDS) == -signal.SIGINT
        assert process.stderr.read() == b""


def test_a_reader_that_has_gone_is_never_taken_for_an_answer():
    ours, theirs = os.pipe()
    os.close(ours)
    done = subprocess.run(
        [GPU_REGIME, "analyze", "-"], input=b"gpu_util\n99\n", stdout=theirs, check=False
    )
    os.close(theirs)
    assert done.returncode == 128 + signal.SIGPIPE


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("$0 analyze /dev/zero", "this is a device"),
        ("$0 kernels - </dev/zero", "this is a device"),
        ("cat /dev/zero | $0 analyze -", "NUL bytes in a pipe"),
    ],
)
def test_input_with_no_end_is_refused(command, cause):
    arguments = ["sh", "-c", command, GPU_REGIME]
    done = subprocess.run(
        arguments, capture_output=True, text=True, check=False, timeout=LIMIT_SECONDS
    )
    assert done.returncode == 2
    assert cause in done.stderr
