"""Small files in the shape of real ones, and real recordings of fleets, as `analyze` reads them."""

import json
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from gpu_regime.cli import main
from gpu_regime.files.played import play_all
from tests.support.components import recordings
from tests.support.logs import play

CASES = Path(__file__).with_name("cases")


def run(*arguments):
    return CliRunner().invoke(main, ["analyze", "--json", *map(str, arguments)])


def document(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("name", "regimes", "seconds", "note"),
    [
        ("mig-over-one.txt", ["compute"], 12, '"1.240" is not from 0 to 1'),
        ("mig-over-one.prom", ["compute"], 1, '"1.24" is not from 0 to 1'),
        ("per-pod-util.prom", ["memory"], 1, None),
        ("capacity.csv", ["latency"], 15, '"mem_util" equals used / total'),
        ("nul-padding.csv", ["memory"], 12, "NUL bytes"),
        ("gpu-blocks.csv", ["memory"] * 4, 10, None),
        ("srun-label.out", ["memory"], 10, None),
        ("slurm-interleaved.out", ["memory"], 10, 'line 9 is not a sample: "epoch 1: loss 0.52"'),
        ("quoted-newline.csv", ["latency"], 5, None),
        ("smi-table.log", ["latency"], 4, "does not show memory traffic"),
        ("smi-q.log", ["memory"], 4, None),
        ("prom-long.csv", ["memory"], 5, None),
        ("prom-range.json", ["memory"], 75, None),
        ("wandb.csv", ["memory"], 75, None),
        ("grafana-series.csv", ["memory", "idle"], 300, None),
    ],
)
def test_a_case_has_its_right_result(name, regimes, seconds, note):
    found = document(CASES / name)
    assert [gpu["regime"] for gpu in found["gpus"]] == regimes
    assert found["span_seconds"] == seconds
    assert note in " ".join(found["notes"]) if note else not found["notes"]


@pytest.mark.parametrize(
    ("name", "signal", "value"),
    [
        ("smi-table.log", "gpu_busy_ratio", 0.31),
        ("smi-table.log", "power_limit_watts", 165),
        ("per-pod-util.prom", "gpu_busy_ratio", 0.96),
        ("quoted-newline.csv", "power_watts", 120.5),
        ("wandb.csv", "memory_busy_ratio", 0.92),
        ("capacity.csv", "memory_busy_ratio", None),
    ],
)
def test_a_cases_figures(name, signal, value):
    observation, _ = next(play(str(CASES / name)).ticks)
    assert getattr(observation.nvml.samples[0], signal) == value


@pytest.mark.parametrize(
    ("name", "cause", "columns", "regimes"),
    [
        (
            "noheader.csv",
            "If there is none",
            "time,gpu,name,gpu_util,mem_util,other",
            ["memory"],
        ),
        (
            "grafana-legend.csv",
            "do not say which metric they hold",
            "time,gpu0_util,gpu1_util",
            ["unknown", "latency"],
        ),
    ],
)
def test_the_option_that_a_refusal_names_reads_the_file(name, cause, columns, regimes):
    refused = run(CASES / name)
    assert refused.exit_code == 2
    assert cause in refused.stderr
    assert "--columns " in refused.stderr
    found = document(CASES / name, "--columns", columns)
    assert [gpu["regime"] for gpu in found["gpus"]] == regimes


def test_files_that_are_not_parts_of_one_log_are_not_mixed():
    refused = run(CASES / "gpu-blocks.csv", CASES / "capacity.csv")
    assert refused.exit_code == 2
    assert "are not different metrics of the same GPUs" in refused.stderr


@pytest.mark.parametrize(("start", "logs"), [(0, 1), (2900, 1), (86_400, 2)])
def test_files_are_one_log_only_if_their_times_overlap(tmp_path, start, logs):
    for title, first in (("gpu_util", 0), ("mem_util", start)):
        rows = "".join(f"{1_800_000_000 + first + at},0,90\n" for at in range(3000))
        (tmp_path / title).write_text(f"time,gpu,{title}\n{rows}")
    assert len(list(play_all([str(each) for each in tmp_path.iterdir()]))) == logs


def test_files_in_shared_memory_are_not_taken_for_pipes():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for title in ("gpu_util", "mem_util"):
            Path(folder, title).write_text(f"time,gpu,{title}\n1800000000,0,90\n")
        assert len(document(*Path(folder).iterdir())["gpus"]) == 1


@pytest.mark.parametrize("metric", ["util", "mem-util", "power"])
def test_each_file_of_a_real_fleet_gives_its_gpus_and_hosts(metric):
    gpus = document(recordings("fleet") / f"fleet-247-h100-{metric}.csv")["gpus"]
    assert (len(gpus), len({gpu["node"] for gpu in gpus})) == (247, 31)


def test_a_real_fleets_three_files_are_one_snapshot():
    (played,) = play_all([str(path) for path in recordings("fleet").glob("fleet-247-*")])
    ((observation, _),) = played.ticks
    assert len(observation.nvml.samples) == 247
    for sample in observation.nvml.samples:
        assert None not in (sample.gpu_busy_ratio, sample.memory_busy_ratio, sample.power_watts)


def test_a_real_log_with_columns_for_each_gpu():
    ticks = list(play(str(recordings("fleet") / "a40x4-vllm-qwen7b-tp4.csv")).ticks)
    assert len(ticks) == 1500
    assert [each.memory_busy_ratio for each in ticks[0][0].nvml.samples] == [0.56, 0.62, 0.6, 0.62]


def test_a_real_logs_links_are_in_bytes_a_second():
    observation, _ = next(play(str(recordings("fleet") / "h100x8-tp-pp-nvlink.csv")).ticks)
    links = observation.nvml.samples[0].links
    assert 40e9 < links.nvlink_transmit < 70e9
    assert 1e9 < links.pcie_receive < 8e9
