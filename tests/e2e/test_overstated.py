"""Small logs that once got a confident wrong answer, through `analyze`."""

import re
from pathlib import Path

import pytest

from gpu_regime.files.summary import analyze

CASES = Path(__file__).with_name("cases")


@pytest.mark.parametrize(
    ("name", "regime", "source", "highest_busy"),
    [
        ("trickle.csv", "latency", "nvml", 13),
        ("two-gpus-no-id-low.csv", "latency", "nvml", 35),
        ("power-glitch.csv", "latency", "nvml", 76),
        ("gb10-no-name.txt", "unknown", "nvml", 95),
        ("gpm-zero.txt", "memory", "nvml", 100),
    ],
)
def test_each_gets_a_modest_verdict(name, regime, source, highest_busy):
    (gpu,) = analyze([str(CASES / name)])[0].gpus
    assert (gpu.verdict.regime, gpu.verdict.source, gpu.verdict.confidence) == (
        regime,
        source,
        "low",
    )
    assert all(int(share) <= highest_busy for share in re.findall(r"(\d+)%", gpu.verdict.reason))


def test_an_impossible_power_reading_counts_as_no_energy():
    assert analyze([str(CASES / "power-glitch.csv")])[0].gpus[0].sums.device.joules is None


@pytest.mark.parametrize(("second", "confidence"), [("3g.40gb", "high"), ("1g.10gb", "low")])
def test_mig_instances_of_mixed_sizes_read_through_dcgm_are_never_sure(
    tmp_path, second, confidence
):
    page = "".join(
        f'DCGM_FI_PROF_{name}{{gpu="0",GPU_I_ID="{number}",GPU_I_PROFILE="{size}"}} {value}\n'
        for name, value in (
            ("GR_ENGINE_ACTIVE", 1),
            ("PIPE_TENSOR_ACTIVE", 0.9),
            ("DRAM_ACTIVE", 0.2),
        )
        for number, size in ((1, "3g.40gb"), (2, second))
    )
    (tmp_path / "log").write_text(page * 20)
    assert [gpu.verdict.confidence for gpu in analyze([str(tmp_path / "log")])[0].gpus] == [
        confidence
    ] * 2


def test_a_straggler_is_named_in_a_log(tmp_path):
    rows = (
        f"{at},{gpu},1,{'0.95,0.8,0.3' if gpu == 2 else '0.1,0.02,0.03'}\n"
        for at in range(20)
        for gpu in range(4)
    )
    (tmp_path / "log").write_text(
        "time,gpu,gr_engine_active,sm_active,tensor_active,dram_active\n" + "".join(rows)
    )
    gpus = analyze([str(tmp_path / "log")])[0].gpus
    assert [gpu.gpu.index for gpu in gpus if gpu.straggler] == [2]
