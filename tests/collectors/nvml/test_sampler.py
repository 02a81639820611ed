"""How the sampler bears a driver that fails, hangs or goes away."""

import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from gpu_regime.collectors.nvml.sampler import MOST_PROCESSES
from tests.standins import nvml
from tests.standins.nvml import INIT, FakeDriver
from tests.support.sampling import Sampling, read
from tests.support.waiting import eventually, wait_until

UTILISATION = "nvmlDeviceGetUtilizationRates"
HUNG = "a call to the driver has not returned"


@pytest.fixture
def sampling(tmp_path, monkeypatch):
    return partial(Sampling, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (None, "libnvidia-ml.so.1 was not found"),
        (nvml.DRIVER_NOT_LOADED, "kernel driver is not loaded"),
        (nvml.VERSION_MISMATCH, "different versions"),
        (nvml.UNKNOWN, "Unknown Error (NVML error 999)"),
    ],
)
async def test_no_driver_is_explained_and_waited_for(sampling, code, cause):
    async with sampling() as node:
        node.driver.fail(code, INIT) if code else node.driver.uninstall()
        report = await node.until(lambda report: report.fault)
        assert cause in report.fault
        assert "gpu-regime serve --demo" in report.fault
        assert (report.gpus, report.gpus_expected) == ((), None)

        node.driver.heal()
        node.driver.install()
        assert (await node.all_read()).fault is None


async def test_attempts_to_start_back_off_and_the_fault_keeps_its_text(sampling):
    async with sampling(interval_seconds=2) as node:
        node.driver.fail(nvml.DRIVER_NOT_LOADED, INIT)
        await node.until(lambda report: report.fault)
        assert len({(await node.tick()).fault for _ in range(40)}) == 1
        assert 2 <= node.driver.calls(INIT) <= 9


async def test_a_driver_with_no_gpu_is_a_fault_until_one_appears(sampling):
    async with sampling(0) as node:
        assert "shows no GPU" in (await node.until(lambda report: report.fault)).fault
        node.driver.add_gpu()
        assert (await node.all_read()).fault is None


async def test_a_lost_gpu_stays_listed_with_its_cause_and_recovers(sampling):
    async with sampling(3) as node:
        before = await node.all_read()
        lost = node.gpus[1]
        lost.fail(nvml.GPU_IS_LOST)
        report = await node.until(lambda each: lost.uuid in each.gpu_faults and each.samples[1:])
        assert report.gpu_faults == {lost.uuid: "GPU is lost (NVML error 15)"}
        assert (report.gpus, report.gpus_expected, report.fault) == (before.gpus, 3, None)

        lost.heal()
        assert (await node.all_read()).gpu_faults == {}


async def test_a_gpu_that_gives_no_figures_is_down_until_it_does(sampling):
    async with sampling(2) as node:
        gpu = node.gpus[0]
        figures = ("gpu_busy", "sm_clock_mhz", "memory_clock_mhz", "power_watts", "throttle_mask")
        gpu.set(**dict.fromkeys(figures), gpm_supported=False)
        report = await node.until(lambda report: gpu.uuid in report.gpu_faults)
        assert "gives no utilisation" in report.gpu_faults[gpu.uuid]
        assert report.gpus[0].name == "NVIDIA H100 80GB HBM3"

        gpu.set(gpu_busy=5)
        await node.all_read()


async def test_a_gpu_that_was_reset_is_found_again_by_a_new_worker(sampling):
    async with sampling(2) as node:
        await node.all_read()
        (first,) = node.driver.users()
        node.driver.reset(node.gpus[0])
        start = len(node.reports)
        await node.until(lambda _: first not in node.driver.users())
        await node.all_read()
        assert all(node.gpus[1].uuid in read(report) for report in node.reports[start:])
        assert len(node.driver.users()) == 1


async def ticks_to_return_after_a_reset(node, gpu):
    node.driver.reset(gpu)
    await node.until(lambda report: gpu.uuid not in read(report))
    start = len(node.reports)
    await node.until(lambda report: gpu.uuid in read(report))
    ticks = len(node.reports) - start
    await node.until(lambda _: len(node.driver.users()) == 1)
    return ticks


async def test_a_gpu_returns_as_soon_after_each_reset_as_after_the_first(sampling):
    async with sampling(2, interval_seconds=5) as node:
        await node.all_read()
        ticks = [await ticks_to_return_after_a_reset(node, node.gpus[0]) for _ in range(6)]
        assert max(ticks) <= 8, ticks


async def test_a_gpu_that_stays_lost_does_not_delay_anothers_return(sampling):
    async with sampling(3, interval_seconds=5) as node:
        await node.all_read()
        node.gpus[2].fail(nvml.GPU_IS_LOST)
        await node.until(lambda _: node.driver.calls(INIT) == 7)
        await node.until(lambda _: len(node.driver.users()) == 1)
        assert await ticks_to_return_after_a_reset(node, node.gpus[0]) <= 8


async def test_a_gpu_that_comes_and_goes_by_itself_is_tried_less_and_less(sampling):
    async with sampling(2, interval_seconds=2) as node:
        await node.all_read()
        for _ in range(12):
            node.gpus[0].fail(nvml.GPU_IS_LOST)
            for _ in range(6):
                await node.tick()
            node.gpus[0].heal()
            await node.rounds(4)
        assert node.driver.calls(INIT) <= 8


async def test_a_hung_gpu_costs_the_others_no_sample(sampling):
    async with sampling(3) as node:
        await node.all_read()
        (worker,) = node.driver.users()
        hung = node.gpus[0]
        hung.hang(UTILISATION)
        start = len(node.reports)
        report = await node.until(lambda report: report.gpu_faults)
        assert (report.gpu_faults, report.fault) == ({hung.uuid: HUNG}, None)
        assert hung.hung_calls() == 1
        assert [len(each.samples) for each in node.reports[start:]] == [2, 2, 2, 2]
        assert worker in node.driver.users()

        hung.release()
        await node.all_read()
        await node.until(lambda _: len(node.driver.users()) == 1)


async def test_a_hang_that_blocks_the_whole_library_is_quarantined(sampling):
    async with sampling(3, interval_seconds=0.4) as node:
        await node.all_read()
        (first,) = node.driver.users()
        hung = node.gpus[1]
        node.driver.serialise()
        hung.hang(UTILISATION)
        await node.until(lambda _: first not in node.driver.users())
        report = await node.until(lambda report: len(report.samples) == 2)
        assert report.gpu_faults == {hung.uuid: HUNG}
        assert len(report.gpus) == 3

        # The retry happens in another process, which may block without harm.
        (second,) = node.driver.users()
        await node.until(lambda each: hung.hung_calls() > 1 and len(each.samples) == 2)
        assert second in node.driver.users()

        hung.release()
        await node.all_read()


async def test_a_gpu_that_fails_slowly_is_left_to_rest(sampling):
    async with sampling(2, interval_seconds=0.2) as node:
        await node.all_read()
        slow = node.gpus[0]
        slow.delay(3.1, UTILISATION)
        slow.fail(nvml.GPU_IS_LOST, UTILISATION)
        node.clock.monotonic = lambda: 0.0  # no second worker comes due
        await node.until(lambda report: slow.uuid in report.gpu_faults)
        assert "GPU is lost" in (await node.tick()).gpu_faults[slow.uuid]
        assert slow.calls("nvmlDeviceGetHandleByIndex") == 1


async def test_a_slow_driver_is_not_a_hang(sampling):
    async with sampling(4, interval_seconds=0.2) as node:
        await node.all_read()
        (worker,) = node.driver.users()
        node.driver.delay(0.12, UTILISATION)
        for gpu in node.gpus * 2:
            await node.until(lambda report, gpu=gpu: gpu.uuid in read(report))
        assert worker in node.driver.users()


async def test_a_suspended_daemon_blames_no_gpu(sampling):
    async with sampling(2, interval_seconds=0.2) as node:
        await node.all_read()
        node.gpus[0].hang(UTILISATION)
        node.clock.now += 3600
        report = await node.tick()
        assert (report.gpu_faults, report.fault) == ({}, None)


async def test_a_worker_that_crashes_or_freezes_is_replaced(sampling):
    async with sampling(2, interval_seconds=0.2) as node:
        await node.all_read()
        for number in (signal.SIGKILL, signal.SIGSTOP):
            (worker,) = node.driver.users()
            os.kill(worker, number)
            await node.until(lambda _, worker=worker: worker not in node.driver.users())
            assert (await node.all_read()).fault is None
            await node.until(lambda _: len(node.driver.users()) == 1)


async def test_a_start_that_hangs_is_reported_and_outlasted(sampling):
    async with sampling(interval_seconds=0.2) as node:
        node.driver.hang(INIT)
        await node.tick()
        await eventually(node.driver.hung_calls, "the hang")
        assert "too long to start" in (await node.until(lambda report: report.fault)).fault
        node.driver.release()
        await node.all_read()


async def test_processes_that_cannot_be_killed_do_not_pile_up(sampling, monkeypatch):
    spawned = []

    class Unkillable(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            spawned.append(self)

        def poll(self):
            return None

    async with sampling(interval_seconds=5) as node:
        node.driver.crash(UTILISATION)
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "Popen", Unkillable)
            await node.until(lambda report: "reboot the node" in (report.fault or ""))
            for _ in range(100):
                await node.tick()
        assert len(spawned) == MOST_PROCESSES

        del Unkillable.poll
        node.driver.heal()
        await node.all_read()


async def test_a_worker_that_cannot_be_started_is_a_fault_and_no_exception(sampling, monkeypatch):
    async with sampling() as node:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", "/nonexistent/python")
            assert "cannot start a process" in (await node.tick()).fault
        await node.all_read()


async def test_release_lets_go_of_the_driver_until_the_next_sample(sampling):
    async with sampling(2) as node:
        await node.all_read()
        await node.sampler.release()
        await eventually(lambda: not node.driver.users(), "the worker to end")

        node.driver.install(version="580.65.06")
        assert {gpu.driver for gpu in (await node.all_read()).gpus} == {"580.65.06"}


def test_a_worker_stuck_in_the_driver_dies_with_its_parent(tmp_path):
    code = """
import asyncio
from gpu_regime.collectors.nvml.sampler import NvmlSampler
from gpu_regime.system.clock import Clock
async def main():
    sampler = NvmlSampler(Clock())
    await sampler.sample(gpm=True, interval_seconds=0.2)
    await asyncio.Event().wait()
asyncio.run(main())
"""
    with FakeDriver(tmp_path) as driver:
        driver.hang(INIT)
        with subprocess.Popen([sys.executable, "-c", code], env=os.environ | driver.env) as parent:
            try:
                wait_until(driver.hung_calls, "the hang")
            finally:
                parent.kill()
        wait_until(lambda: not driver.users(), "the worker to end")
