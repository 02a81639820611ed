"""Logs that lack a column, or have one that is stuck, through `analyze`."""

import pytest

from tests.support.analyze import analyzed

A100, T4 = "NVIDIA A100-SXM4-40GB", "Tesla T4"


@pytest.fixture
def steady(tmp_path):
    def run(rows=20, **columns):
        cells = ",".join(map(str, columns.values()))
        lines = [f"time,{','.join(columns)}", *(f"{at},{cells}" for at in range(rows))]
        return analyzed(tmp_path, lines)[0]

    return run


@pytest.mark.parametrize(
    "columns",
    [
        {"name": A100, "dram_active": 0, "fp32_active": 0, "power": 298},
        {"dram_active": 0, "fp32_active": 0, "power": 298, "power_limit": 300},
        {"dram_active": 0, "power": 298},
        {"dram_active": 0.05, "fp32_active": 0.2, "power": 298, "power_limit": 300},
        {"name": A100, "dram_active": 0.002, "fp32_active": 0.001, "power": 89},
        {"name": T4, "sm_active": 0, "dram_active": 0, "power": 68},
        {"name": A100, "gpu_util": 0, "mem_util": 0, "power": 380},
        {"sm_active": 0, "dram_active": 0.13, "fp32_active": 0.003},
        {"gr_engine_active": 0, "dram_active": 0.6, "tensor_active": 0.1},
        {"gpu_util": 0, "gr_engine_active": 0.99, "dram_active": 0.6},
        {"tensor_active": 0},
        {"name": "NVIDIA A2", "dram_active": 0, "power": 58},
        {"name": "NVIDIA RTX A4000", "gpu_util": 0, "mem_util": 0, "power": 138},
        {"name": "NVIDIA GeForce RTX 2080 Ti", "gpu_util": 0, "mem_util": 0, "power": 248},
        {"utilization.memory [%]": 5},
    ],
)
def test_a_gpu_is_not_idle_while_anything_says_otherwise(steady, columns):
    assert steady(**columns)["seconds"]["unknown"] == 20


@pytest.mark.parametrize(
    "columns",
    [
        {"name": A100, "dram_active": 0, "fp32_active": 0, "power": 85},
        {"name": T4, "gpu_util": 0, "mem_util": 0, "power": 36},
        {"name": "NVIDIA GB300", "dram_active": 0, "power": 280},
        {"gpu_util": 0, "mem_util": 0, "power": 280},
        {"name": "NVIDIA H200", "gpu_util": 0, "power": 140, "power_limit": 200},
        {"gpu_util": 0, "mem_util": 23},
        {"gpu_util": 3, "dram_active": 0.01},
    ],
)
def test_a_gpu_that_rests_with_a_model_loaded_is_idle(steady, columns):
    assert steady(**columns)["seconds"]["idle"] == 20


def test_the_reason_names_the_sign_of_work(steady):
    assert "it draws 298 W" in steady(name=A100, dram_active=0, power=298)["reason"]


def test_one_stray_power_reading_does_not_end_idleness(tmp_path):
    lines = ["time,gpu_util,power,power_limit"]
    lines += [f"{at},0,{300 if at == 9 else 60},400" for at in range(20)]
    assert analyzed(tmp_path, lines)[0]["seconds"]["idle"] == 20


@pytest.mark.parametrize(
    ("other", "watts", "regime"), [(0, 380, "unknown"), (0, 90, "idle"), (0.9, 380, "idle")]
)
def test_a_mig_instance_is_idle_only_if_its_gpus_power_is_explained(tmp_path, other, watts, regime):
    lines = []
    for at in range(20):
        for instance, active in enumerate((0, other)):
            labels = f'gpu="0",UUID="GPU-a",modelName="{A100}",GPU_I_ID="{instance}"'
            figures = {"PROF_GR_ENGINE_ACTIVE": active, "PROF_DRAM_ACTIVE": active}
            for name, value in (figures | {"DEV_POWER_USAGE": watts}).items():
                lines.append(f"DCGM_FI_{name}{{{labels}}} {value} {1790000000 + at}000")
    assert analyzed(tmp_path, lines)[0]["regime"] == regime


@pytest.mark.parametrize(
    ("name", "limit", "watts", "memory", "regime"),
    [
        ("NVIDIA GB300", 1400, 551, 33, "unknown"),
        ("NVIDIA B200", 1000, 551, 33, "unknown"),
        ("NVIDIA B200", 1000, 950, 33, "compute"),
        ("NVIDIA H100 80GB HBM3", 700, 690, 58, "compute"),
        ("NVIDIA L4", 72, 71, 5, "compute"),
    ],
)
def test_a_known_model_is_judged_alike_with_and_without_its_limit(
    steady, name, limit, watts, memory, regime
):
    columns = {"name": name, "gpu_util": 100, "utilization.memory [%]": memory, "power": watts}
    assert steady(**columns)["regime"] == steady(**columns, power_limit=limit)["regime"] == regime


@pytest.mark.parametrize(
    ("name", "watts", "regime"),
    [
        ("Tesla V100-PCIE-32GB", 247, "unknown"),  # DGEMM
        ("Tesla V100-PCIE-32GB", 221, "memory"),  # a stencil
        (T4, 70, "memory"),  # decode
    ],
)
def test_busy_memory_does_not_rule_out_dgemm_on_a_v100_at_its_limit(steady, name, watts, regime):
    assert steady(name=name, gpu_util=99, mem_util=93, power=watts)["regime"] == regime


def test_power_far_over_the_models_limit_is_left_out(tmp_path):
    lines = ["time,name,gpu_util,power"]
    lines += [f"{at},NVIDIA L4,0,{752 if at % 4 == 0 else 12}" for at in range(20)]
    assert analyzed(tmp_path, lines)[0]["energy_joules"] <= 20 * 12


@pytest.mark.parametrize(
    "meter",
    [
        pytest.param(lambda at: 0, id="stuck"),
        pytest.param(lambda at: 400 * min(at, 100), id="sticks"),
        pytest.param(lambda at: 400 * (min(at, 100) + max(at - 400, 0)), id="sticks and resumes"),
        pytest.param(lambda at: 400 * (100 if 100 < at < 400 else at), id="sticks and catches up"),
        pytest.param(lambda at: 400 * (at - at % 30), id="refreshed every 30 s"),
        pytest.param(lambda at: 400 * (at % 250), id="wraps"),
        pytest.param(lambda at: 400 * at + 10_000 * (at > 300), id="jumps"),
        pytest.param(lambda at: 400 * at - 10_000 * (at == 300), id="dips once"),
        pytest.param(lambda at: 0.4 * at, id="in the wrong unit"),
    ],
)
def test_energy_is_right_whatever_the_meter_does(tmp_path, meter):
    lines = ["time,gpu_util,power,energy_mj"]
    lines += [f"{at},100,400,{(1e6 + meter(at)) * 1000:.0f}" for at in range(601)]
    assert analyzed(tmp_path, lines)[0]["energy_joules"] == pytest.approx(400 * 601, rel=0.01)


def test_a_stuck_meter_with_no_power_beside_it_gives_no_energy(steady):
    assert steady(gpu_util=100, energy_mj=5e9)["energy_joules"] is None


@pytest.mark.parametrize(("rate", "regime"), [(12e9, "unknown"), (2e6, "idle")])
def test_a_gpu_whose_link_is_busy_is_not_idle(steady, rate, regime):
    gpu = steady(
        gpu_util=0, mem_util=0, DCGM_FI_PROF_PCIE_RX_BYTES=rate, DCGM_FI_PROF_PCIE_TX_BYTES=rate
    )
    assert gpu["regime"] == regime
