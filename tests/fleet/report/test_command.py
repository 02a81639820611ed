import gzip
import json
import os
import pty
import resource
import subprocess
import sys

import pytest
from click.testing import CliRunner

from gpu_regime.cli import main
from tests.support.components import GPU_REGIME
from tests.support.history import START, run_report

QUICK_DEMO = ("--demo", "--since", "2d", "--step", "1h")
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
    assert "every figure is simulated" in (tmp_path / "report.html").read_text()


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
        (["--demo", "--html", "no-such-folder/report.html"], "cannot write"),
        (["--prometheus", "127.0.0.1:1", "--username", "me"], "needs --password-file"),
        (["--demo", "--token-time-target", "fast"], "--token-time-target"),
        (["--demo", "--config", "no-such.yaml"], "no-such.yaml"),
        (["--demo", "--price", "H100=$2", "--price", "1 EUR"], "one currency"),
        (
            ["--prometheus", "127.0.0.1:1", "--username", "me", "--password-file", "/dev/zero"],
            "--password-file",
        ),
        (["no-such.csv"], "no-such.csv"),
    ],
)
def test_bad_usage_exits_2_with_the_way_out(arguments, says):
    result = CliRunner().invoke(main, ["report", *arguments])
    assert (result.exit_code, says in result.stderr) == (2, True), result.output


@pytest.mark.parametrize("name", ["notes.txt", "index.html"])
def test_the_page_replaces_only_a_report(tmp_path, name):
    (tmp_path / name).write_text("<!doctype html><title>Mine</title>")
    result = CliRunner().invoke(main, ["report", *QUICK_DEMO, "--html", str(tmp_path / name)])
    assert (result.exit_code, "is no report" in result.stderr) == (2, True)
    assert "Mine" in (tmp_path / name).read_text()


def test_a_full_disk_leaves_the_last_good_page(log, tmp_path):
    page = tmp_path / "report.html"
    for _ in range(2):
        run_report(log, "--html", page)
    before = page.read_bytes()
    done = subprocess.run(
        [GPU_REGIME, "report", log, "--html", page],
        capture_output=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert (done.returncode, page.read_bytes()) == (2, before)


def test_a_file_counts_once_however_it_is_named_and_namesakes_stay_apart(log, tmp_path):
    (tmp_path / "link.csv").symlink_to(log)
    assert json.loads(run_report(log, log, tmp_path / "link.csv", "--json"))["gpu_hours"] == 4
    (tmp_path / "other").mkdir()
    (namesake := tmp_path / "other" / log.name).write_text(log.read_text())
    rows = json.loads(run_report(log, namesake, "--json"))["workloads"]
    assert {row["workload"]: row["gpu_hours"] for row in rows} == {str(log): 2, str(namesake): 2}


def test_a_compressed_copy_of_a_log_that_names_no_gpu_counts_once(tmp_path):
    for name, shift in ("a.csv", 0), ("b.csv", 1):
        rows = (f"{START + at},0,99,95,{400 + (at + shift) % 7}\n" for at in range(0, 3600, 10))
        (tmp_path / name).write_text(HEADER + "".join(rows))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress((tmp_path / "a.csv").read_bytes()))
    report = json.loads(run_report(*sorted(tmp_path.glob("*.csv*")), "--json"))
    assert {row["workload"] for row in report["workloads"]} == {"a.csv", "b.csv"}
    assert (report["gpu_hours"], report["gpus"]) == (2, 2)
    assert "a.csv.gz: what an earlier file has" in str(report["data_gaps"])


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize(
    ("watts", "other", "rows", "gpus"),
    [
        ((400, 401), (400, 401), 2, 1),
        (range(400, 410), range(400, 410), 10, 1),
        (range(400, 410), range(400, 405), 10, 1),
        ((400, 401, 402), (400, 401, 403), 6, 2),
        ((400,) * 5, (400,) * 5, 10, 2),  # two hosts can have the same steady readings
    ],
)
def test_a_short_log_that_is_all_in_another_counts_once(
    tmp_path, watts, other, rows, gpus, is_swapped
):
    for name, values in ("a.csv", watts), ("b.csv", other):
        lines = (f"{START + 10 * n},0,99,95,{each}\n" for n, each in enumerate(values))
        (tmp_path / name).write_text(HEADER + "".join(lines))
    report = json.loads(run_report(*sorted(tmp_path.iterdir(), reverse=is_swapped), "--json"))
    assert (report["gpu_hours"] * 360, report["gpus"]) == (pytest.approx(rows, abs=0.01), gpus)
    assert ("what an earlier file has" in str(report["data_gaps"])) == (gpus == 1)


def test_files_that_overlap_count_a_gpus_time_once(tmp_path):
    for name, first in (("a.csv", 0), ("b.csv", 1800)):
        rows = (f"{START + first + at},GPU-0a1b,99,95,400\n" for at in range(0, 3600, 10))
        (tmp_path / name).write_text(HEADER.replace(",gpu,", ",uuid,") + "".join(rows))
    report = json.loads(run_report(tmp_path / "a.csv", tmp_path / "b.csv", "--json"))
    assert (report["gpu_hours"], report["gpus"]) == (1.5, 1)


@pytest.mark.parametrize(
    ("host", "shift", "found"), [("", 0, (1.5, 1)), ("", 1, (2, 2)), ("n1", 1, (1.5, 1))]
)
def test_logs_with_no_uuids_overlap_where_host_or_readings_are_the_same(
    tmp_path, host, shift, found
):
    for name, first, late in (("a.csv", 1800, shift), ("b.csv", 0, 0)):
        times = range(first, first + 3600, 10)
        rows = (f"{host},{START + at},0,99,95,{400 + (at + late) % 7}\n" for at in times)
        (tmp_path / name).write_text(f"hostname,{HEADER}" + "".join(rows))
    report = json.loads(run_report(tmp_path / "a.csv", tmp_path / "b.csv", "--json"))
    assert (report["gpu_hours"], report["gpus"]) == found


def test_each_log_keeps_its_own_time(log, tmp_path):
    rows = (f"{START + 30 * 86400 + at},0,99,95,400\n" for at in range(120))
    (tmp_path / "later.csv").write_text(HEADER + "".join(rows))
    (tmp_path / "bare.csv").write_text("gpu_util_pct,mem_util_pct\n" + "99,95\n" * 60)
    paths = log, tmp_path / "later.csv", tmp_path / "bare.csv"
    report = json.loads(run_report(*paths, "--json"))
    assert [
        (x["gpus"], x["idle_gpus"], x["dated"], x["end"] - x["start"]) for x in report["logs"]
    ] == [
        (2, 1, True, 7200),
        (1, 0, True, 120),
        (1, 0, False, 60),
    ]
    for each in report["logs"]:
        for period in each["periods"][1:-1]:
            hours = sum(period["hours"].values()) + period["unallocated_gpu_hours"]
            assert 3600 * hours / each["period_seconds"] == pytest.approx(each["gpus"], rel=0.01)
    assert "2 h of data in 30 d" in run_report(*paths)
    result = CliRunner().invoke(main, ["report", str(paths[2]), "--until", str(START)])
    assert (result.exit_code, "no usable date" in result.stderr) == (2, True)


def test_one_reading_beside_a_longer_log_adds_gpus_and_no_time(log, tmp_path):
    (tmp_path / "once.csv").write_text(f"{HEADER}{START},0,99,95,400\n")
    report = json.loads(run_report(log, tmp_path / "once.csv", "--json"))
    assert (report["gpu_hours"], report["gpus"], len(report["workloads"])) == (4, 3, 1)


def test_a_few_busy_seconds_in_an_idle_log_are_no_workload(tmp_path):
    rows = (f"{START + at},0,{'60,5,150' if 50 < at < 56 else '0,0,70'}\n" for at in range(156))
    (tmp_path / "idle.csv").write_text(HEADER + "".join(rows))
    report = json.loads(run_report(tmp_path / "idle.csv", "--json"))
    assert (report["workloads"], report["logs"][0]["idle_gpus"]) == ([], 1)


def test_the_config_outranks_the_target_on_the_command_line(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        "workloads:\n- {workload: chat, token_time_target: 1ms}\n"
        "- {workload: autocomplete, threshold: 50%}"
    )
    options = "--token-time-target", "40ms", "--config", config
    report = json.loads(run_report(*QUICK_DEMO, *options, "--json"))
    rows = {row["workload"]: row for row in report["workloads"]}
    assert rows["translator"]["capacity"]["token_time_target_seconds"] == 0.04
    assert rows["chat"]["capacity"] is None
    assert "number of replicas" in rows["chat"]["no_capacity"]
    assert "autocomplete" not in [each["workload"] for each in report["would_have_fired"]]


def test_the_config_s_general_threshold_holds_unless_a_workload_has_its_own(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("decode: {threshold: 30%}\nworkloads: [{workload: chat, threshold: 95%}]")
    alerts = json.loads(run_report(*QUICK_DEMO, "--config", config, "--json"))["would_have_fired"]
    assert [each["workload"] for each in alerts if each["alert"] == "GpuDecodeDramLow"] == ["chat"]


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
for name in "fcntl grp pwd pty resource termios syslog pynvml".split():
    sys.modules[name] = None
from gpu_regime.cli import main
main(["report", *{QUICK_DEMO}])
"""
    assert b"GPU-hours" in subprocess.check_output([sys.executable, "-c", script])
