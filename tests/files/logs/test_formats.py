"""Each tool's own output, in samples written for these tests."""

import pytest

from gpu_regime.core.gpus import Counters, GpuKey, GpuSample
from tests.support.logs import open_log


def read(text, **options):
    return list(open_log("log", text.splitlines(keepends=True), **options).observations)


def test_nvidia_smi_csv():
    first, second = read(
        "timestamp, uuid, index, name, utilization.gpu [%], utilization.memory [%], "
        "clocks.current.sm [MHz], power.draw [W], enforced.power.limit [W], temperature.gpu, "
        "clocks_event_reasons.sw_power_cap, clocks_throttle_reasons.hw_slowdown\n"
        "2026/03/01 10:00:00.010, GPU-a, 3, L4, 97 %, 90 %, 1980 MHz, 71.5 W, 72.00 W, 61, "
        "Active, Active\n"
        "2026/03/01 10:00:05.012, GPU-a, 3, L4, [N/A], [Not Supported], [GPU is lost], [N/A], "
        "[N/A], N/A, Not Active, Not Active\n"
    )
    (gpu,) = first.nvml.gpus
    assert (gpu.uuid, gpu.index, gpu.name) == ("GPU-a", 3, "L4")
    assert first.nvml.samples == (
        GpuSample("GPU-a", 0.97, 0.9, 1980, None, 71.5, 72, 61, None, 12),
    )
    assert second.nvml.samples == (GpuSample("GPU-a", throttle_mask=0),)
    assert second.at - first.at == pytest.approx(5.002)
    assert first.wall_time == pytest.approx(1772359200.01)


def test_nvidia_smi_dmon_with_dates_and_gpm_columns():
    header = (
        "#Date      Time      gpu  pwr  sm  mem  pviol  gract smutil intutil mmaact  dram  enc\n"
        "#YYYYMMDD  HH:MM:SS  Idx    W   %    %      %  GPM:%  GPM:%   GPM:%  GPM:% GPM:%   %\n"
    )
    first, second = read(
        f"{header} 20261231  23:59:59    0  500  98   93     90      -      -    -    -    -    -\n"
        f"{header} 20270101  00:00:01    0  500   1    1      2      1      1    0    1    1    7\n"
    )
    assert first.nvml.samples == (GpuSample("log-0", 0.98, 0.93, power_watts=500, throttle_mask=4),)
    (sample,) = second.nvml.samples
    assert sample.gpm == Counters(0.01, 0.01, dram=0.01, tensor=0.01, integer=0)
    assert (sample.throttle_mask, second.at, second.dcgm) == (0, 2, ())


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("#Entity   SMACT   DRAMA   POWER\nID                        W", "GPU 2  0.9  0.7  300"),
        ("# Entity  SMACT  DRAMA  POWER\n      Id                  W", "   GPU 2  0.9  0.7  300"),
        ("#Entity   1002   1005   155\nID", "GPU 2  0.900  0.700  300.000"),
        ("# GPU  SMACT  DRAMA  POWER\n   Id", "   2  0.9  0.7  300"),
        ("#Entity DVNAM SMACT DRAMA POWER\nID", "GPU 2  NVIDIA H100 NVL  0.9  0.7  300"),
        ("10:00:00 #Entity SMACT DRAMA POWER\n10:00:00 ID W", "10:00:01 GPU 2  0.9  0.7  300"),
    ],
    ids=["current", "old", "field ids", "no entities", "names", "through ts"],
)
def test_dcgmi_dmon_headers(header, row):
    (observation,) = read(f"{header}\n{row}\n")
    assert observation.nvml.gpus[0].index == 2
    assert observation.nvml.samples[0].power_watts == 300
    assert observation.dcgm[0].counters == Counters(sm_active=0.9, dram=0.7)


def test_dcgmi_instances_belong_to_the_gpu_above_them():
    (observation,) = read(
        "#Entity GRACT DRAMA\nID\nGPU 1 0.4 0.3\nGPU-I 7 0.9 0.8\nGPU-CI 7 0.9 N/A\nGPU-I 8 0 0\n"
    )
    (gpu,) = observation.nvml.gpus
    assert [each.gpu_instance_id for each in gpu.mig_instances] == [7, 8]
    assert {each.key: each.counters.dram for each in observation.dcgm}[GpuKey(gpu.uuid, 7)] == 0.8


def test_dcgmi_instances_alone_find_their_gpu_by_number():
    (observation,) = read("#Entity GRACT DRAMA\nID\nGPU-I 0 0.9 0.8\nGPU-I 14 0 0\n")
    assert [gpu.index for gpu in observation.nvml.gpus] == [0, 2]


def test_dcgm_exporter_pages_one_after_another():
    labels = 'gpu="1",UUID="GPU-b",modelName="A {odd}, \\"name\\""'
    page = (
        "# HELP DCGM_FI_DEV_GPU_UTIL GPU utilization (in %).\n"
        f"DCGM_FI_DEV_GPU_UTIL{{{labels}}} 1\n"
        f'DCGM_FI_PROF_DRAM_ACTIVE{{{labels},GPU_I_ID="5"}} 0.5\n'
        f'DCGM_FI_PROF_TENSOR_UTIL_RATIO{{{labels},GPU_I_ID="5"}} 1\n'
        f"DCGM_FI_DEV_POWER_USAGE{{{labels}}} 140737488355330\n"
        f"DCGM_FI_DEV_XID_ERRORS{{{labels}}} 0\n"
    )
    first, second = read(page * 2, sample_interval_seconds=30)
    assert first.nvml.samples == (GpuSample("GPU-b", 0.01),)
    assert [(each.key, each.counters) for each in first.dcgm] == [
        (GpuKey("GPU-b", 5), Counters(dram=0.5, tensor=1))
    ]
    assert second.at == 30


@pytest.mark.parametrize(
    "text",
    [
        "sm_active,dram_active\n0.9,0.005\n",
        "sm_active,dram_active\n90,0.5\n",
        "SM active (%),DRAM active (%)\n90,0.5\n",
        "sm_active,dram_active_pct\n0.9,0.5\n",
        "sm_active,dram_active\n90%,0.5 %\n",
        "sm_active,dram_active\n%,%\n90,0.5\n",
        "DCGM_FI_PROF_SM_ACTIVE,DCGM_FI_PROF_DRAM_ACTIVE\n0.9,5e-3\n",
    ],
)
def test_percent_and_ratio_are_told_apart(text):
    counters = read(text)[0].dcgm[0].counters
    assert (counters.sm_active, counters.dram) == (0.9, 0.005)


def test_a_scale_found_from_the_values_is_announced_even_after_a_long_rest():
    lines = ["gpu_util,mem_util,dram_active\n", *["0,0,0\n"] * 2500, "0.97,0.9,70\n"]
    log = open_log("log", lines, sample_interval_seconds=1)
    *_, last = log.observations
    assert (last.nvml.samples[0].gpu_busy_ratio, last.dcgm[0].counters.dram) == (0.97, 0.7)
    assert log.notes() == [
        "utilisation read as ratios from 0 to 1, going by the values",
        "counters read as percent, going by the values",
    ]


def test_impossible_shares_are_absent_and_not_clamped():
    log = open_log("log", ["time,utilization.gpu [%],utilization.memory [%]\n", "0,6553,50\n"])
    assert next(log.observations).nvml.samples[0].gpu_busy_ratio is None
    assert '"6553" is not from 0 to 100%' in log.notes()[0]


def test_memory_in_use_is_not_taken_for_memory_traffic():
    log = open_log("log", ["gpu_util,mem_util\n", *["0,91\n"] * 3, "99,91\n"])
    assert {each.nvml.samples[0].memory_busy_ratio for each in log.observations} == {None}
    assert "memory in use" in log.notes()[0]


def test_gb10s_constant_zero_is_absent():
    (observation,) = read("name, utilization.gpu, utilization.memory\nNVIDIA GB10, 96, 0\n")
    assert observation.nvml.samples[0].memory_busy_ratio is None


def test_power_and_clocks_come_in_other_units():
    (observation,) = read('gpu_util,power,power_limit_mw,sm_clock\n99,250000,300000,"1,410"\n')
    (sample,) = observation.nvml.samples
    assert (sample.power_watts, sample.power_limit_watts, sample.sm_clock_mhz) == (250, 300, 1410)


def test_gpus_of_different_hosts_stay_apart():
    (observation,) = read("time,hostname,gpu,gpu_util\n0,a,0,99\n0,b,0,0\n")
    assert [sample.gpu_busy_ratio for sample in observation.nvml.samples] == [0.99, 0]


def test_a_column_of_row_numbers_is_not_a_gpu_index():
    observations = read("index,gpu_util\n" + "".join(f"{row},99\n" for row in range(20)))
    assert (len(observations), len(observations[-1].nvml.gpus)) == (20, 1)


def test_a_row_of_totals_does_not_set_the_scale():
    (observation,) = read("time,sm_active\n0,0.9\nTotal,9\nMean,9\n")
    assert observation.dcgm[0].counters.sm_active == 0.9


def test_joined_logs_each_have_their_own_scale():
    first, second = read("time,sm_active\n0,0.9\nts,sm_active\n1,90\n")
    assert first.dcgm[0].counters == second.dcgm[0].counters


def test_logs_with_different_columns_can_be_joined():
    first, second = read("time,gpu_util,mem_util\n0,99,50\ntime,mem_util,gpu_util\n1,50,99\n")
    assert first.nvml.samples == second.nvml.samples


def test_short_and_prefixed_column_names():
    (tick,) = read("nvidia_smi_utilization_gpu_ratio,dram_act,tensor_act\n0.98,0.71,0.12\n")
    assert tick.nvml.samples[0].gpu_busy_ratio == 0.98
    assert tick.dcgm[0].counters == Counters(dram=0.71, tensor=0.12)
