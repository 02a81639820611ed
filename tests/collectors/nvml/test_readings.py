"""What the sampler reads from a driver that answers, through the real pynvml."""

import math
import subprocess
import sys
from functools import partial

import pytest

from gpu_regime.core.gpus import Counters, Gpu, GpuSample, Links, MigInstance
from tests.standins import nvml
from tests.standins.nvml import A100, DECODE, GEMM, H100
from tests.support.sampling import Sampling


@pytest.fixture
def sampling(tmp_path, monkeypatch):
    return partial(Sampling, tmp_path, monkeypatch)


async def test_a_gpu_is_described_and_sampled_in_our_units(sampling):
    async with sampling() as node:
        gpu = node.gpus[0]
        gpu.set(**DECODE, sm_clock_mhz=1755, throttle_mask=0x4, temperature_celsius=61, minor=5)
        sample = await node.sample_where(lambda each: each.gpm)

        constants = ("NVIDIA H100 80GB HBM3", "570.133.20", 5, 81559 << 20, 1980, 2619, 5120)
        assert node.reports[-1].gpus == (Gpu(gpu.uuid, 0, *constants),)
        counters = Counters(1.0, 0.9, 0.78, 0.14, 0.0, 0.03, 0.0, 0.0)
        assert sample == GpuSample(
            gpu.uuid, 1.0, 0.97, 1755, 2619, 330, 700, 61, 1 << 30, 4, counters,
            default_power_limit_watts=700, encoder_busy_ratio=0, decoder_busy_ratio=0,
        )  # fmt: skip
        assert node.reports[-1].gpus_expected == 1
        assert node.driver.clock_setting_calls() == 0


async def test_links_come_from_gpm_and_energy_from_the_field_values(sampling):
    async with sampling() as node:
        node.gpus[0].set(nvlink_receive=2048, nvlink_transmit=1, energy_joules=1234.5)
        sample = await node.sample_where(lambda each: each.links)
        assert sample.links == Links(nvlink_transmit=1 << 20, nvlink_receive=2 << 30)
        assert sample.energy_joules == 1234.5


@pytest.mark.parametrize("bits", [32, 64])
async def test_without_gpm_links_are_the_growth_of_totals_that_cannot_have_wrapped(sampling, bits):
    start, moved = (1 << bits - 20), 12_000_000_000 if bits == 32 else 1 << 20
    async with sampling([A100]) as node:
        node.gpus[0].set(pcie_transmitted_bytes=start, nvlink_received_bytes=0)
        await node.sample_where(lambda each: each.links)
        node.gpus[0].set(
            pcie_transmitted_bytes=(start + moved) % (1 << bits), nvlink_received_bytes=1 << 20
        )
        links = (await node.sample_where(lambda each: each.links.nvlink_receive)).links
        assert links.pcie_transmit == (None if bits == 32 else links.nvlink_receive)


async def test_a_gpm_error_comes_with_the_sample(sampling):
    async with sampling() as node:
        node.gpus[0].fail(4, "nvmlGpmSampleGet")
        sample = await node.sample_where(lambda each: each.gpm_fault)
        assert "NVML error 4" in sample.gpm_fault
        assert (sample.gpm, sample.gpu_busy_ratio) == (None, 0)


async def test_eighty_gpus_are_all_read_in_order(sampling):
    async with sampling(80) as node:
        report = await node.all_read()
        assert [each.uuid for each in report.samples] == [gpu.uuid for gpu in node.gpus]


async def test_an_old_driver_is_read_through_the_calls_that_it_has(sampling):
    missing = [
        "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetTemperatureV",
        "nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetMemoryBusWidth", "nvmlDeviceGetMigMode",
        "nvmlGpmQueryDeviceSupport",
    ]  # fmt: skip
    async with sampling(missing=missing) as node:
        node.gpus[0].set(throttle_mask=0x20)
        report = await node.rounds(2)
        (sample,) = report.samples
        assert (sample.throttle_mask, sample.temperature_celsius) == (0x20, 45)
        assert (sample.memory_used_bytes, sample.gpm) == (1 << 30, None)
        assert report.gpus[0].bus_width_bits is None


async def test_values_out_of_range_are_absent_and_not_clamped(sampling):
    async with sampling([A100]) as node:
        garbage = 2**32 - 1
        node.gpus[0].set(
            gpu_busy=101, memory_busy=garbage, sm_clock_mhz=garbage, max_sm_clock_mhz=garbage,
            power_watts=4e6, power_limit_watts=0, temperature_celsius=511, throttle_mask=2**63,
            memory_used_bytes=2**50, name=b"\xf8\x95\x95", default_power_limit_watts=0,
            encoder_busy=101, decoder_busy=garbage, energy_joules=2**53,
        )  # fmt: skip
        report = await node.all_read()
        assert report.samples == (GpuSample(node.gpus[0].uuid, memory_clock_mhz=1593),)
        assert (report.gpus[0].max_sm_clock_mhz, report.gpus[0].name) == (None, None)


async def test_the_constant_zero_of_a_gpu_without_its_own_memory_is_absent(sampling):
    async with sampling([A100 | {"name": "NVIDIA GB10", "memory_total_bytes": None}, A100]) as node:
        for gpu in node.gpus:
            gpu.set(gpu_busy=96, memory_busy=0)
        shared, own = (await node.all_read()).samples
        assert (shared.gpu_busy_ratio, shared.memory_busy_ratio) == (0.96, None)
        assert own.memory_busy_ratio == 0


async def test_constants_are_read_once_and_unsupported_calls_are_seldom_repeated(sampling):
    async with sampling([A100]) as node:
        gpu = node.gpus[0]
        gpu.set(power_watts=None)
        await node.rounds(10)
        assert gpu.calls("nvmlDeviceGetPowerUsage") == 1

        gpu.set(power_watts=250)
        await node.sample_where(lambda each: each.power_watts == 250)
        assert gpu.calls("nvmlDeviceGetName") == gpu.calls("nvmlDeviceGetUUID") == 1
        assert gpu.calls("nvmlGpmSampleGet") == 0


async def test_a_passing_error_costs_one_figure_for_as_long_as_it_lasts(sampling):
    async with sampling() as node:
        node.gpus[0].fail(nvml.UNKNOWN, "nvmlDeviceGetPowerUsage")
        (sample,) = (await node.rounds(3)).samples
        assert (sample.power_watts, sample.gpu_busy_ratio) == (None, 0)
        assert node.gpus[0].calls("nvmlDeviceGetPowerUsage") >= 3


async def test_a_counter_that_fails_or_is_not_a_percentage_is_absent(sampling):
    async with sampling() as node:
        node.gpus[0].set(**DECODE | {"tensor": nvml.Error(), "fp32": math.nan, "fp64": -1})
        node.gpus[0].set(fp16=4000, graphics=100.2)
        sample = await node.sample_where(lambda each: each.gpm)
        assert sample.gpm == Counters(1.0, 0.9, 0.78, integer=0.0)


async def test_gpm_that_is_advertised_and_fails_is_given_up_for_that_gpu_and_tried_later(sampling):
    async with sampling(2) as node:
        broken = node.gpus[1]
        broken.fail(nvml.UNKNOWN, "nvmlGpmSampleGet")
        report = await node.rounds(10)
        assert report.samples[1].gpm is None
        # A second worker may have been tried by now.
        assert 3 <= broken.calls("nvmlGpmSampleGet") <= 3 * node.driver.calls(nvml.INIT)

        await node.sample_where(lambda each: each.gpm)
        broken.heal()
        await node.until(lambda report: report.samples[1:] and report.samples[1].gpm)


async def test_switching_gpm_off_stops_its_calls_and_frees_its_samples(sampling):
    async with sampling() as node:
        await node.sample_where(lambda each: each.gpm)
        node.gpm = False
        await node.sample_where(lambda each: each.gpm is None)
        calls = node.driver.calls("nvmlGpmSampleGet")
        await node.rounds(3)
        assert node.driver.calls("nvmlGpmSampleGet") == calls
        assert node.driver.calls("nvmlGpmSampleAlloc") == 2
        assert node.driver.calls("nvmlGpmSampleFree") == 2


async def test_each_mig_instance_has_its_own_counters_and_a_new_layout_is_picked_up(sampling):
    async with sampling([H100]) as node:
        gpu = node.gpus[0]
        whole, *halves = gpu.set_mig([(1, "3g.40gb"), (5, "1c.2g.20gb"), (5, "1c.2g.20gb")])
        gpu.set_instance(1, **DECODE)
        gpu.set_instance(5, **GEMM)
        sample = await node.sample_where(lambda each: len(each.mig_gpm) == 2)
        assert node.reports[-1].gpus[0].mig_instances == (
            MigInstance(1, "3g.40gb", (whole,)),
            MigInstance(5, "2g.20gb", tuple(halves)),
        )
        assert (sample.mig_gpm[1].dram, sample.mig_gpm[5].tensor) == (0.78, 0.95)
        assert (sample.gpu_busy_ratio, sample.gpm, sample.power_watts) == (None, None, 70)

        gpu.set_mig([(0, "7g.80gb")])
        await node.sample_where(lambda each: each.mig_gpm.keys() == {0})
        assert [each.profile for each in node.reports[-1].gpus[0].mig_instances] == ["7g.80gb"]

        gpu.set_mig(None)
        sample = await node.sample_where(lambda each: each.gpm)
        assert (sample.gpu_busy_ratio, sample.mig_gpm) == (0, {})
        assert not node.reports[-1].gpus[0].mig_enabled
        allocated = node.driver.calls("nvmlGpmSampleAlloc")
        assert allocated - node.driver.calls("nvmlGpmSampleFree") == 2


async def test_mig_whose_instances_we_may_not_list_is_still_known_as_mig(sampling):
    async with sampling() as node:
        node.gpus[0].set_mig([(1, "3g.40gb")])
        node.gpus[0].fail(nvml.NO_PERMISSION, "nvmlDeviceGetMaxMigDeviceCount")
        (gpu,) = (await node.all_read()).gpus
        assert (gpu.mig_enabled, gpu.mig_instances) == (True, ())


def test_the_worker_loads_no_clock_code_and_none_of_the_daemons_libraries():
    code = "import sys, gpu_regime.collectors.nvml.worker; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pynvml" in modules
    assert not {"asyncio", "msgspec", "structlog", "aiohttp"} & set(modules)
    assert not [name for name in modules if name.startswith("gpu_regime") and "clock" in name]
