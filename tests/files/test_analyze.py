import gzip
import json
import re
import subprocess

import pytest
from click.testing import CliRunner

from gpu_regime.cli import main
from gpu_regime.core.engines import Role
from gpu_regime.core.gpus import Counters, Gpu, GpuSample, NvmlReport
from gpu_regime.core.settings import GpuSettings, Settings
from gpu_regime.core.snapshot import Observation
from gpu_regime.files.recording.format import TickEncoder, header_line
from tests.support.components import GPU_REGIME
from tests.support.demo import demo_observations, snapshots

HEADER = "timestamp,index,name,utilization.gpu [%],utilization.memory [%],power.draw [W]\n"
CLEAN = HEADER + "".join(
    f"2026/03/01 10:00:{second:02}.250,0,L4,98,95,70.5\n"
    f"2026/03/01 10:00:{second:02}.252,1,L4,0,0,16.5\n"
    for second in range(40)
)


@pytest.fixture
def analyze(tmp_path):
    def run(content, *options):
        path = tmp_path / "log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return CliRunner().invoke(main, ["analyze", str(path), *options], catch_exceptions=False)

    return run


def test_the_report_gives_verdict_reason_time_timeline_and_advice(analyze):
    output = analyze(CLEAN).stdout
    assert "GPU 0 (L4): memory, low confidence, from nvml" in output
    assert "DRAM at about 73% of peak" in output
    assert "memory 40 s (100%)" in output
    assert f"|{'M' * 40}|" in output
    assert f"|{'.' * 40}|" in output
    assert "Quantise the weights" in output


def test_json_has_a_version_and_ratios(analyze):
    document = json.loads(analyze(CLEAN, "--json").stdout)
    busy, idle = document["gpus"]
    assert document["version"] == 1
    assert busy.items() >= {"gpu": 0, "uuid": None, "regime": "memory", "source": "nvml"}.items()
    assert (busy["dram_active_ratio"], busy["compute_active_ratio"]) == (0.7315, None)
    assert (busy["seconds"]["memory"], busy["seconds"]["idle"]) == (40, 0)
    assert busy["timeline"] == [{"start_seconds": 0, "end_seconds": 40, "regime": "memory"}]
    assert (idle["regime"], idle["advice"]) == ("idle", None)


AS_SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "semicolons and decimal commas": re.sub(r"(\d)\.", r"\1,", CLEAN.replace(",", ";")),
    "tabs": CLEAN.replace(",", "\t"),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "upper case": CLEAN.upper(),
    "title rows": "GPU utilization log\nsep=,\nNode 7,,,,,\n\n" + CLEAN,
    "repeated headers": CLEAN.replace("16.5\n", "16.5\n" + HEADER),
    "blank lines": CLEAN.replace("16.5\n", "16.5\n\n,,,,,\n"),
    "trailing commas": CLEAN.replace(".5\n", ".5,\n"),
    "cut last line": CLEAN + "2026/03/01 10:00:40.250,0,L4,9",
    "no last newline": CLEAN.rstrip(),
    "other dates": CLEAN.replace("2026/03/01", "1 Mar 2026"),
    "units in cells": CLEAN.replace("98,95,70.5", "98 %,95%,70.5\xa0W"),
    "colours": CLEAN.replace("L4,98", "L4,\x1b[31m98\x1b[0m"),
    "messages and a total": CLEAN.replace("16.5\n", "16.5\nUnable to determine the device\n", 1)
    + "Total,,,3920,3800,3480\n",
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_gives_the_same_result(analyze, form):
    clean = json.loads(analyze(CLEAN, "--json").stdout)
    assert json.loads(analyze(AS_SAVED[form], "--json").stdout)["gpus"] == clean["gpus"]


def test_the_installed_command_reads_standard_input():
    command = [GPU_REGIME, "analyze", "-", "--sample-interval", "2"]
    log = "# gpu sm mem\n# Idx % %\n" + "0 99 90\n" * 5
    done = subprocess.run(command, input=log, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("standard input: 10 s\n\nGPU 0: memory")


def test_a_bad_log_exits_2_with_file_line_and_cause(analyze):
    result = analyze(CLEAN.replace("98", "high", 1))
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.endswith('log: line 2: utilization.gpu [%]: "high" is not a number\n')


def test_a_logs_text_cannot_act_on_the_terminal(analyze):
    output = analyze(CLEAN.replace("L4", "L4\x1b]0;title\x07")).stdout
    assert "\x1b" not in output
    assert r"L4\x1b]0;title\x07" in output


def test_a_recording_also_gives_decode_dram(analyze):
    settings = Settings(gpus=(GpuSettings((0,), Role.DECODE),))
    counters = Counters(1, 0.9, 0.78, 0.1, 0, 0, 0, 0)
    nvml = NvmlReport((Gpu("GPU-a", 0),), (GpuSample("GPU-a", 1, 1, gpm=counters),))
    encoder = TickEncoder()
    ticks = (encoder.line(Observation(500 + at, 1.8e9 + at, nvml)) for at in range(30))
    recording = header_line(settings) + b"".join(ticks)

    (gpu,) = json.loads(analyze(recording, "--json").stdout)["gpus"]
    assert (gpu["regime"], gpu["confidence"], gpu["uuid"]) == ("memory", "high", "GPU-a")
    assert (gpu["decode_dram_active_ratio"], gpu["seconds"]["memory"]) == (0.78, 30)
    assert "decode    DRAM at 78% over" in analyze(recording).stdout
    assert analyze(header_line(settings)).exit_code == 2


def test_two_hosts_gpus_are_told_apart(analyze):
    rows = "".join(f"{at},{host},0,98,95\n" for at in range(20) for host in ("b", "a"))
    log = "time,hostname,gpu,gpu_util,mem_util\n" + rows
    output = analyze(log).stdout
    assert re.findall(r"^GPU 0 on (\w): memory", output, re.MULTILINE) == ["a", "b"]
    assert "(GPU 0 on a, 0 on b)" in output
    assert [gpu["node"] for gpu in json.loads(analyze(log, "--json").stdout)["gpus"]] == ["a", "b"]


def test_a_recording_shows_its_workloads_with_their_speed(analyze):
    observations, encoder = demo_observations(40), TickEncoder()
    recording = header_line(Settings()) + b"".join(map(encoder.line, observations))
    live = snapshots(observations)[-1].gpus[0]
    (workload,) = (
        each
        for each in json.loads(analyze(recording, "--json").stdout)["workloads"]
        if each["workload"] == live.workloads[0].name
    )
    assert workload["step_seconds"] == pytest.approx(live.engines[0].step_seconds, rel=0.1)
    assert workload["tokens_per_second"] == pytest.approx(live.decode.generated_tokens / 40, 0.01)
    assert workload["energy_joules"] == pytest.approx(live.totals.joules, abs=0.1)
    assert re.search(r"speed +[\d.]+ ms a step, .* tokens a second", analyze(recording).stdout)


def test_a_links_rate_is_over_the_time_in_which_it_was_read(analyze):
    rows = "".join(f"{at},99,2e9,{'N/A' if at < 10 else 48e9}\n" for at in range(20))
    text = analyze(f"time,gpu_util,nvlink_tx,pcie_rx\n{rows}").stdout
    assert "pcie receive 48 GB/s" in text
    assert "nvlink transmit 2 GB/s" in text
