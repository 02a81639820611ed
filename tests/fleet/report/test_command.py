import json
import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner

from gpu_regime.cli import main
from tests.support.components import GPU_REGIME
from tests.support.history import START, run_report

QUICK_DEMO = ("--demo", "--since", "2d", "--step", "4h")
HEADER = "timestamp,gpu,gpu_util_pct,mem_util_pct,power_w\n"


@pytest.fixture
def log(tmp_path):
    """Two hours of a decoding GPU beside an idle one."""
    rows = (f"{START + at},0,99,95,400\n{START + at},1,0,0,70\n" for at in range(0, 7200, 10))
    (tmp_path / "node.csv").write_text(HEADER + "".join(rows))
    return tmp_path / "node.csv"


def test_the_demo_says_that_it_is_simulated(tmp_path):
    assert run_report(*QUICK_DEMO).startswith("a simulated fleet")
    run_report(*QUICK_DEMO, "--html", tmp_path / "report.html")
    assert "Every figure in it is simulated" in (tmp_path / "report.html").read_text()


def test_a_round_step_does_not_keep_meeting_a_checkpoint():
    report = json.loads(run_report("--demo", "--step", "2h", "--until", START, "--json"))
    pretrain = next(row for row in report["workloads"] if row["workload"] == "pretrain")
    assert pretrain["hours"]["idle"] / pretrain["gpu_hours"] == pytest.approx(0.05, abs=0.03)


def test_a_log_is_read_whole_unless_a_range_is_given(log):
    report = json.loads(run_report(log, "--json", "--price", "3"))
    (row,) = report["workloads"]
    assert (row["workload"], row["regime"], row["confidence"]) == ("node.csv", "memory", "low")
    assert (row["gpu_hours"], row["cost"], row["energy_kwh"]) == (2, 6, 0.8)
    assert report["unallocated_gpu_hours"] == 2
    assert len(report["periods"]) < 100
    assert {"no_dram", "no_owner"} <= {each["id"] for each in report["data_gaps"]}
    half = json.loads(run_report(log, "--json", "--since", START + 3600))
    assert half["gpu_hours"] == 2


def test_logs_with_and_without_dates_share_a_report(log, tmp_path):
    (tmp_path / "bare.csv").write_text("99,95\n" * 360)
    columns = ("--columns", "utilization.gpu,utilization.memory", "--sample-interval", "10")
    assert json.loads(run_report(tmp_path / "bare.csv", *columns, "--json"))["gpu_hours"] == 1
    (tmp_path / "bare.csv").write_text("gpu_util_pct,mem_util_pct\n" + "99,95\n" * 360)
    report = json.loads(run_report(log, tmp_path / "bare.csv", "--json"))
    assert (report["gpu_hours"], report["start"], report["end"]) == (4.1, START, START + 7200)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([], "give one of"),
        (["--demo", "log.csv"], "give one of"),
        (["--demo", "--json", "--csv"], "only one of"),
        (["--demo", "--selector", "a=b"], "needs --prometheus"),
        (["--demo", "--step", "0s"], "at least 1s"),
        (["--demo", "--html", "no-such-folder/report.html"], "cannot write there"),
        (["--prometheus", "127.0.0.1:1", "--username", "me"], "needs --password-file"),
        (["no-such.csv"], "no-such.csv"),
    ],
)
def test_bad_usage_exits_2_with_the_way_out(arguments, says):
    result = CliRunner().invoke(main, ["report", *arguments])
    assert (result.exit_code, says in result.stderr) == (2, True), result.output


def test_a_log_is_not_overwritten_by_the_page(log):
    result = CliRunner().invoke(main, ["report", "--html", str(log), str(log)])
    assert result.exit_code == 2
    assert log.read_text().startswith(HEADER)


def test_the_progress_bar_goes_to_the_terminal_and_not_into_the_json():
    ours, theirs = pty.openpty()
    command = [GPU_REGIME, "report", *QUICK_DEMO, "--json"]
    environment = os.environ | {"TERM": "xterm"}
    printed = subprocess.check_output(command, stderr=theirs, env=environment)
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        assert b"reading" in terminal.read(4096)
    assert json.loads(printed)["simulated"]


def test_it_runs_without_the_modules_that_only_unix_has():
    script = f"""
import asyncio, subprocess, sys  # their own Unix branches are not ours
for name in "fcntl grp pwd pty resource termios syslog pynvml gpu_regime.server".split():
    sys.modules[name] = None
from gpu_regime.cli import main
main(["report", *{QUICK_DEMO}])
"""
    assert b"GPU-hours" in subprocess.check_output([sys.executable, "-c", script])
