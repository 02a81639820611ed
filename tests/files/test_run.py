"""The installed `gpu-regime run`, on the stand-in driver."""

import contextlib
import json
import os
import pty
import select
import shlex
import signal
import subprocess
import sys

import pytest

from tests.standins import nvml
from tests.support.components import GPU_REGIME
from tests.support.waiting import LIMIT_SECONDS, wait_until

# Prints each signal that it gets, and ends at SIGUSR1.
COUNTER = """
import signal
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGUSR1:
    print("got", number.name, flush=True)
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    config = tmp_path / "config.yaml"
    config.write_text(f"state_dir: {tmp_path}/state\ninterval: 200ms\nwindow: 400ms\n")
    monkeypatch.setenv("GPU_REGIME_CONFIG", str(config))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.chdir(tmp_path)
    with nvml.FakeDriver(tmp_path, 2) as fake:
        fake.gpus[0].set(**nvml.GEMM)
        fake.gpus[1].set(**nvml.DECODE)
        yield fake.activate(monkeypatch)


def run(*arguments, launcher=(GPU_REGIME,), **options):
    command = [*launcher, "run", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def until_recorded(ticks, then="true"):
    """A command that lasts for this many samples, however slow the machine is."""
    script = f"while [ $(wc -l < kept) -le {ticks} ]; do sleep 0.1; done; {then}"
    return "--record", "kept", "--", "sh", "-c", script


class Terminal:
    """`run` as the foreground job of a pseudo-terminal."""

    def __init__(self, *arguments):
        self.keyboard, theirs = pty.openpty()
        self.screen = ""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", GPU_REGIME, "run", *arguments],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
        )
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self.keyboard)

    def expect(self, text):
        def shown():
            with contextlib.suppress(OSError):
                while select.select([self.keyboard], [], [], 0)[0]:
                    self.screen += os.read(self.keyboard, 4096).decode()
            return text in self.screen

        wait_until(shown, repr(text))


def test_it_judges_the_gpus_that_the_command_sees_and_keeps_what_analyze_reads(driver, tmp_path):
    arguments = ("--json-file", "out.json", *until_recorded(12, "cat; echo warning >&2; exit 7"))
    result = run(*arguments, input="data", env=os.environ | {"CUDA_VISIBLE_DEVICES": "1"})
    assert (result.returncode, result.stdout) == (7, "data")
    assert result.stderr.startswith("warning\n")
    for part in ("GPU 1", "memory, ", "timeline  |M", "helps"):
        assert part in result.stderr
    document = json.loads((tmp_path / "out.json").read_text())
    assert [(each["uuid"], each["regime"]) for each in document["gpus"]] == [
        (driver.gpus[1].uuid, "memory")
    ]
    analysed = json.loads(subprocess.check_output([GPU_REGIME, "analyze", "kept", "--json"]))
    assert analysed.keys() == document.keys()
    assert [each["regime"] for each in analysed["gpus"]] == ["memory"]
    assert driver.clock_setting_calls() == 0
    assert not driver.users()


def test_ctrl_c_ends_the_command_and_the_verdict_is_still_printed(driver, tmp_path):
    script = "test -t 0 && test -t 1 && read word && echo read $word && exec sleep 600"
    with Terminal(*until_recorded(8, script)) as terminal:
        os.write(terminal.keyboard, b"this\n")
        terminal.expect("read this")
        os.write(terminal.keyboard, b"\x03")
        terminal.expect("compute")
        assert terminal.process.wait(LIMIT_SECONDS) == -signal.SIGINT
        assert "Traceback" not in terminal.screen


def test_a_signal_arrives_once_from_the_keyboard_for_the_group_or_for_us_alone(driver):
    with Terminal("--", sys.executable, "-c", COUNTER) as terminal:
        terminal.expect("ready")
        os.write(terminal.keyboard, b"\x03")
        terminal.expect("got SIGINT")
        terminal.process.send_signal(signal.SIGTERM)
        terminal.expect("got SIGINT\r\ngot SIGTERM\r\n")
        os.killpg(terminal.process.pid, signal.SIGINT)
        terminal.expect("got SIGTERM\r\ngot SIGINT\r\n")
        terminal.process.send_signal(signal.SIGUSR1)
        assert terminal.process.wait(LIMIT_SECONDS) == 0
        terminal.expect("")
        assert terminal.screen.count("got") == 3


@pytest.mark.parametrize("number", [signal.SIGWINCH, signal.SIGPWR, signal.SIGRTMIN + 3])
def test_the_command_is_the_process_that_was_started_so_any_signal_is_its_own(driver, number):
    script = f"trap 'echo trapped; exit' {number:d}; echo pid $$; while :; do sleep 0.1; done"
    with Terminal("--", "sh", "-c", script) as terminal:
        terminal.expect(f"pid {terminal.process.pid}\r\n")
        terminal.process.send_signal(number)
        terminal.expect("trapped")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV, signal.SIGPIPE])
def test_a_death_by_signal_passes_through(driver, number):
    with Terminal("--", "sh", "-c", f"ulimit -c 0; kill -{number:d} $$") as terminal:
        assert terminal.process.wait(LIMIT_SECONDS) == -number


def test_a_command_that_cannot_start_exits_as_in_a_shell_and_leaves_no_file(driver, tmp_path):
    with Terminal("--record", "kept", "--", "no-such-command") as terminal:
        terminal.expect("gpu-regime: no-such-command: command not found")
        assert terminal.process.wait(LIMIT_SECONDS) == 127
    assert not (tmp_path / "kept").exists()
    (tmp_path / "script").write_text("echo $1")
    assert run("./script").returncode == 126
    (tmp_path / "script").chmod(0o755)
    assert run("./script", "--help").stdout == "--help\n"


def test_the_command_inherits_what_it_would_without_us(driver, tmp_path):
    script = "env; grep SigBlk /proc/self/status; ls /proc/$$/fd; yes | head -1"
    environment = {"PATH": os.environ["PATH"], "LANG": "C", **driver.env}
    with (tmp_path / "extra").open("w") as extra:
        options = {"env": environment, "pass_fds": [extra.fileno()]}
        direct = subprocess.check_output(["sh", "-c", script], text=True, **options)
        result = run("--", "sh", "-c", script, **options)
    assert sorted(result.stdout.splitlines()) == sorted(direct.splitlines())
    assert "Broken pipe" not in result.stderr


@pytest.mark.parametrize("setting", ["trap '' PIPE HUP INT;", "<&- >&-", "2>&-"])
def test_ignored_signals_and_closed_streams_stay_so(driver, tmp_path, setting):
    job = "exec 3>seen; grep SigIgn /proc/$$/status >&3 & ls /proc/$$/fd >&3 & wait"
    seen = []
    for launcher in ("env", f"{GPU_REGIME} run --"):
        script = f"{setting} {launcher} sh -c {shlex.quote(job)}; exit"
        subprocess.run(["sh", "-c", script], capture_output=True, check=True)
        seen.append(sorted((tmp_path / "seen").read_text().splitlines()))
    assert seen[0] == seen[1]


def test_a_systemd_service_keeps_sigpipe_ignored(driver):
    service = ("sh", "-c", 'SYSTEMD_EXEC_PID=$$ exec "$@"', "sh", GPU_REGIME)
    assert run("--", "sh", "-c", "kill -PIPE $$", launcher=service).returncode == 0


def test_the_command_has_no_child_that_it_did_not_start(driver):
    result = run("--", sys.executable, "-c", "import os; os.waitpid(-1, os.WNOHANG)")
    assert "ChildProcessError" in result.stderr


def test_what_the_command_closes_is_closed(driver):
    ours, theirs = os.pipe()
    job = f"exec >&- {theirs}>&-; cat >/dev/null"
    command = [GPU_REGIME, "run", "--", "bash", "-c", job]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, pass_fds=[theirs], **streams) as process:
        os.close(theirs)
        for descriptor in (process.stdout.fileno(), ours):
            assert select.select([descriptor], [], [], LIMIT_SECONDS)[0]
            assert os.read(descriptor, 1) == b""
        assert process.poll() is None
        process.communicate()
    os.close(ours)


def test_the_commands_pythonpath_is_not_ours(driver, tmp_path):
    for name in ("click", "yaml", "signal", "pynvml", "rich"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(99)")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = run(*until_recorded(8, "echo $PYTHONPATH"), env=environment)
    assert (result.returncode, result.stdout) == (0, f"{tmp_path}\n")
    assert "compute" in result.stderr


def test_the_json_file_holds_the_verdict_before_the_command_ends(driver):
    result = run("--json-file", "out.json", *until_recorded(12, "mv out.json taken; cat taken"))
    assert [each["regime"] for each in json.loads(result.stdout)["gpus"]] == ["compute", "memory"]


def test_json_for_a_pipe_is_written_once(driver):
    result = run("--json-file", "/dev/stdout", *until_recorded(8))
    assert len(json.loads(result.stdout)["gpus"]) == 2


def test_as_a_containers_first_process_it_passes_signals_on_and_stays_for_the_verdict(driver):
    container = ("unshare", "--pid", "--fork", "--mount-proc")
    if subprocess.run([*container, "true"], check=False).returncode:
        pytest.skip("a pid namespace cannot be made here")
    job = "trap 'exit 9' TERM; kill 1; while :; do sleep 0.1; done"
    result = run(*until_recorded(8, job), launcher=(*container, GPU_REGIME))
    assert result.returncode == 9
    assert "compute" in result.stderr


def test_with_no_driver_the_command_runs_and_one_line_says_why(driver, tmp_path):
    driver.fail(nvml.DRIVER_NOT_LOADED, nvml.INIT)
    result = run("--json-file", "out.json", *until_recorded(6, "echo done; exit 3"))
    assert (result.returncode, result.stdout) == (3, "done\n")
    (line,) = result.stderr.splitlines()
    assert line.startswith("gpu-regime: no verdict: cannot start NVML: NVIDIA's kernel driver")
    assert json.loads((tmp_path / "out.json").read_text())["gpus"] == []


def test_a_failure_of_our_own_does_not_reach_the_command(driver):
    script = """
from gpu_regime.core.pipeline import Pipeline
Pipeline.advance = lambda *_: 1 / 0
from gpu_regime.cli import main
main()"""
    waits = "until grep -q failed out.json; do sleep 0.1; done; echo done"
    launcher = (sys.executable, "-c", script)
    result = run("--json-file", "out.json", "--", "sh", "-c", waits, launcher=launcher)
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert result.stderr.splitlines() == [
        "gpu-regime: no verdict: sampling failed: ZeroDivisionError: division by zero"
    ]


def test_the_last_word_waits_neither_for_the_sampler_to_load_nor_for_the_driver(driver):
    script = f"""
import sys, threading
class NeverLoads:
    def find_spec(self, name, *_):
        if name.endswith("run.sampling"):
            threading.Event().wait({2 * LIMIT_SECONDS})
sys.meta_path.insert(0, NeverLoads())
from gpu_regime.cli import main
main()"""
    command = [sys.executable, "-c", script, "run", "--", "true"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert select.select([process.stderr], [], [], LIMIT_SECONDS)[0]
        assert "ended before its GPUs were sampled" in process.stderr.readline()


def test_a_hung_driver_does_not_hold_up_the_exit(driver):
    driver.hang(nvml.INIT)
    assert run("--", "false", timeout=LIMIT_SECONDS).returncode == 1
    driver.release()


def test_a_full_standard_error_does_not_change_the_status(driver):
    script = '"$0" run -- sh -c "exit 5" 2>/dev/full'
    assert subprocess.run(["sh", "-c", script, GPU_REGIME], check=False).returncode == 5


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--record", "config.yaml"), "already exists"),
        (("--record", "-"), "belongs to the command"),
        (("--json-file", "missing/out.json"), "there is no folder"),
    ],
)
def test_an_output_that_cannot_be_written_is_refused_before_the_command_starts(
    driver, flags, cause
):
    result = run(*flags, "--", "echo", "started")
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def test_a_fault_late_in_a_long_run_is_in_the_file_at_once(driver, tmp_path):
    script = """
from gpu_regime.files.run import sampling
sampling._MOST_STALE_SHARE = sampling._MOST_STALE_SECONDS = 1e9
from gpu_regime.cli import main
main()"""
    waits = "until grep -q 'samples are missing' out.json; do sleep 0.1; done"
    command = [sys.executable, "-c", script, "run", "--json-file", "out.json"]
    with subprocess.Popen([*command, *until_recorded(6, f"touch late; {waits}")]) as process:
        try:
            wait_until((tmp_path / "late").exists, "the first samples")
            driver.fail(nvml.GPU_IS_LOST)
            assert process.wait(LIMIT_SECONDS) == 0
        finally:
            process.kill()
