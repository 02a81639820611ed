"""Every reason not to lock, and every reason to unlock early."""

import errno
import os

import pytest
from msgspec.structs import replace

from gpu_regime.clock_test.journal import JOURNAL
from gpu_regime.clock_test.records import Reason
from gpu_regime.clock_test.state_dir import StateDir
from gpu_regime.core.clock_test_settings import ClockRange
from gpu_regime.core.cluster import Workload
from gpu_regime.core.engines import EngineSettings
from gpu_regime.core.regime.records import Regime, Source
from tests.support.clock_rig import Card, Engine, Rig

OPTED_OUT = (Workload("ml", "critical", (0,), allows_clock_test=False),)


async def assert_skipped(rig, reason):
    async with rig:
        assert await rig.stopped() == ({reason: 1}, {})
    assert not {"lock", "restore"} & {call[0] for call in rig.control.calls}
    assert not rig.status.restore_pending


@pytest.mark.parametrize(
    ("card", "reason"),
    [
        ({"regime": Regime.IDLE}, "idle"),
        ({"busy": 0.0}, "idle"),
        ({"mig": True}, "mig"),
        ({"natural_mhz": None}, "unsupported"),
        ({"throttle_mask": 0x20}, "thermal"),
        ({"throttle_mask": 0x8}, "thermal"),
        ({"natural_mhz": 1700}, "pinned"),
        ({"pipes": None, "source": Source.NVML}, "no_rate"),
        ({"busy": 0.6}, "no_rate"),
        ({"pipes": 0.001}, "no_rate"),
        ({"source": Source.DCGM}, "no_rate"),
        ({"source": Source.NVML}, "no_rate"),  # DCGM's pipes, beside NVML's estimate of dram
        ({"pipes": None, "engines": (Engine("a"), Engine("b"))}, "no_rate"),
        ({"up": False}, "source_lost"),
        ({"engines": (Engine(up=False),)}, "source_lost"),
        ({"engines": (Engine(waiting=11),)}, "queue"),
        ({"workloads": OPTED_OUT}, "opted_out"),
        ({"workloads": (Workload("ml", "wide", (0, "GPU-gone")),)}, "partial_group"),
    ],
)
async def test_a_gpu_that_is_unfit_is_skipped(tmp_path, card, reason):
    await assert_skipped(Rig(tmp_path, Card(0, **card)), reason)


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ({"driver_work": "a driver upgrade"}, "driver_work"),
        ({"restore_pending": frozenset({"GPU-9"})}, "restore_pending"),
        ({"source_faults": {"kubelet": "down"}}, "source_lost"),
        ({"source_faults": {"slurm": "a job mapping file is ignored"}}, "source_lost"),
    ],
)
async def test_a_node_that_is_unfit_is_skipped(tmp_path, node, reason):
    rig = Rig(tmp_path)
    rig.node = node
    await assert_skipped(rig, reason)


@pytest.mark.parametrize("second", [4, 12, 19])
@pytest.mark.parametrize(
    "options", [{}, {"pinned_clocks": ClockRange(1200, 2000)}], ids=["default", "in a range"]
)
async def test_a_pin_during_the_baseline_is_seen(tmp_path, second, options):
    async with Rig(tmp_path, **options) as rig:
        await rig.tick(second)
        rig.card.lock_mhz = 1700
        await rig.until(lambda: rig.status.skips or rig.locks)
        assert (rig.status.skips, rig.control.calls) == ({"pinned": 1}, [])


async def test_a_clock_that_a_power_cap_moves_is_no_pin(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.tick(10)
        rig.card.natural_mhz, rig.card.throttle_mask = 1800, 0x4
        await rig.tick(5)
        rig.card.throttle_mask = 0  # the flag comes and goes
        await rig.until_locked()


async def test_a_geforce_that_works_under_its_highest_clock_is_tested_and_left_unlocked(tmp_path):
    geforce = {"name": "NVIDIA GeForce RTX 4080 SUPER"}
    async with Rig(tmp_path, Card(0, natural_mhz=1780, **geforce)) as rig:
        assert (await rig.result()).low_clock_mhz == 1335
    assert rig.control.calls[-1] == ("restore", ("GPU-0",), None)
    await assert_skipped(Rig(tmp_path / "pinned", Card(0, natural_mhz=1620, **geforce)), "pinned")


async def test_any_card_can_be_declared_unpinned(tmp_path):
    async with Rig(tmp_path, Card(0, natural_mhz=1600), assume_unpinned=True) as rig:
        assert (await rig.result()).low_clock_mhz == 1200
    assert rig.control.calls[-1] == ("restore", ("GPU-0",), None)


async def test_part_of_a_group_is_never_tested(tmp_path):
    shared = (Engine(),)
    cards = [Card(0, engines=shared), Card(1, engines=shared)]
    await assert_skipped(Rig(tmp_path, *cards, gpus=(0,)), "partial_group")
    rig = Rig(tmp_path)
    rig.settings = replace(rig.settings, engines=(EngineSettings("http://127.0.0.1", (0, 1)),))
    await assert_skipped(rig, "partial_group")


async def test_a_range_that_would_leave_the_gpu_slower_is_not_believed(tmp_path):
    await assert_skipped(Rig(tmp_path, pinned_clocks=ClockRange(1200, 1410)), "pinned")


@pytest.mark.parametrize("change", [{"steps_per_second": 65}, {"running": 24}, {"running": 0}])
async def test_an_unsteady_baseline_is_skipped(tmp_path, change):
    async with Rig(tmp_path) as rig:
        await rig.tick(13)
        vars(rig.engine).update(change)
        assert await rig.stopped() == ({"unsteady": 1}, {})
    assert not rig.locks


@pytest.mark.parametrize("reason", [Reason.NO_PERMISSION, Reason.UNSUPPORTED])
async def test_a_refused_lock_needs_no_restore(tmp_path, reason):
    rig = Rig(tmp_path)
    rig.control.refusal = reason
    await assert_skipped(rig, reason)
    assert not (rig.state / JOURNAL).exists()


@pytest.mark.parametrize("call", ["acquire", "record_lock"])
async def test_no_leave_from_the_cluster_no_lock(tmp_path, call):
    rig = Rig(tmp_path, permit=True)
    rig.permit.refuses = {call}
    await assert_skipped(rig, "no_permit")
    assert not rig.permit.holds


async def test_two_processes_never_test_at_once(tmp_path):
    rig = Rig(tmp_path)
    rig.state.mkdir()
    with StateDir(rig.state).ownership():
        await assert_skipped(rig, "other_test")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EIO])
@pytest.mark.parametrize("failing_call", range(4))
async def test_no_journal_write_no_lock(tmp_path, monkeypatch, code, failing_call):
    calls = iter(range(100))

    def fsync(_):
        if next(calls) >= failing_call:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    async with Rig(tmp_path) as rig:
        assert await rig.stopped() == ({"state_dir": 1}, {})
    assert not rig.locks
    assert not list(rig.state.glob("*.new"))


def _jump(seconds):
    return lambda rig: setattr(rig.clock, "wall_offset", rig.clock.wall_offset + seconds)


@pytest.mark.parametrize(
    ("event", "reason", "ticks"),
    [
        (lambda rig: setattr(rig.engine, "waiting", 11), "queue", 1),
        (lambda rig: setattr(rig.engine, "steps_per_second", 30), "latency", 1),
        (lambda rig: setattr(rig.engine, "stalled", True), "latency", 1),
        (lambda rig: setattr(rig.engine, "up", False), "source_lost", 1),
        (lambda rig: setattr(rig.card, "up", False), "source_lost", 1),
        (lambda rig: setattr(rig, "silent", True), "source_lost", 6),
        (lambda rig: setattr(rig.card, "throttle_mask", 0x40), "thermal", 1),
        (lambda rig: setattr(rig.card, "workloads", OPTED_OUT), "opted_out", 1),
        (lambda rig: setattr(rig.card, "lock_mhz", None), "lock_lost", 1),
        (lambda rig: setattr(rig.card, "lock_mhz", 900), "lock_lost", 1),
        (lambda rig: setattr(rig.permit, "holds", False), "no_permit", 1),
        (lambda rig: rig.node.update(driver_work="a MIG change"), "driver_work", 1),
        (lambda rig: rig.reload(enabled=False), "disabled", 0),
        (lambda rig: rig.reload(dry_run=True), "disabled", 0),
        (_jump(3600), "window", 1),
        (_jump(-3600), "window", 1),
    ],
)
async def test_it_unlocks_at_once(tmp_path, event, reason, ticks):
    async with Rig(tmp_path, permit=True) as rig:
        await rig.until_locked()
        await rig.tick(3)
        event(rig)
        await rig.tick(ticks)
        assert ("restore", ("GPU-0",), None) in rig.control.calls
        assert await rig.stopped() == ({}, {reason: 1})
        assert not rig.status.results
        assert not (rig.state / JOURNAL).exists()
        assert rig.control.calls[-2:] == [("record_unlock", ("GPU-0",)), ("release",)]


async def test_a_wall_clock_step_inside_the_window_changes_no_duration(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.until_locked()
        _jump(600)(rig)
        assert (await rig.result()).verdict == "memory"
    assert 20 <= sum(bool(locked) for _, locked in rig.stamped) <= 22
