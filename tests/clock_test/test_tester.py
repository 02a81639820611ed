"""When tests run, and what they conclude."""

import msgspec
import pytest
from msgspec.structs import replace

from gpu_regime.clock_test.judging import wording
from gpu_regime.core.clock_test_settings import ClockRange
from gpu_regime.core.cluster import Workload
from gpu_regime.core.regime.records import Regime, Source
from gpu_regime.core.scalars import Duration
from gpu_regime.core.settings import DcgmSettings
from gpu_regime.core.snapshot import Snapshot
from gpu_regime.server.node_report import Mode, NodeReport
from gpu_regime.server.web import api
from tests.support.clock_rig import LOW_MHZ, SUNDAY_0300, WEEK_SECONDS, Card, Engine, Rig


@pytest.mark.parametrize(
    ("work", "verdict", "cause", "agrees"),
    [
        ({}, "memory", None, True),
        ({"sensitivity": 1, "pipes": 0.9, "dram": 0.2}, "compute", None, False),
        ({"sensitivity": 0.9, "dram": 0.1, "regime": Regime.LATENCY}, "latency", "gpu", True),
        ({"dram": 0.1}, "latency", "host", False),
        ({"sensitivity": 0.5}, "mixed", None, None),
    ],
)
@pytest.mark.parametrize("source", ["engine", "pipes"])
async def test_it_measures_the_sensitivity(tmp_path, source, work, verdict, cause, agrees):
    card = Card(0, engines=(Engine(),) if source == "engine" else (), **work)
    async with Rig(tmp_path, card) as rig:
        result = await rig.result()
    assert (result.verdict, result.cause, result.agrees) == (verdict, cause, agrees)
    assert result.sensitivity == pytest.approx(card.sensitivity, abs=0.02)
    assert (result.base_clock_mhz, result.low_clock_mhz) == (2000, LOW_MHZ)
    assert result.rate_source == source
    assert result.confidence == ("high" if source == "engine" else "low")
    assert card.lock_mhz is None


async def test_dcgm_gives_a_rate_when_it_refreshes_fast_enough(tmp_path):
    rig = Rig(tmp_path, Card(0, source=Source.DCGM))
    rig.settings = replace(rig.settings, dcgm=DcgmSettings(refresh=Duration(1)))
    async with rig:
        assert (await rig.result()).verdict == "memory"


@pytest.mark.parametrize(
    ("sensitivity", "expected"),
    [(0, ("inconclusive", "no_dram", "low")), (1, ("compute", None, "low"))],
)
async def test_counters_that_nvml_contradicts_name_no_limit(tmp_path, sensitivity, expected):
    stale = {"source": Source.DCGM, "doubtful": True, "pipes": 0.02, "dram": 0.03}
    async with Rig(tmp_path, Card(0, sensitivity=sensitivity, engines=(Engine(),), **stale)) as rig:
        result = await rig.result()
    assert (result.verdict, result.cause, result.confidence) == expected


async def test_low_is_a_share_of_the_achieved_clock_under_a_power_cap(tmp_path):
    async with Rig(tmp_path, Card(0, natural_mhz=1600, throttle_mask=0x4)) as rig:
        assert (await rig.result()).low_clock_mhz == 1200


async def test_a_lock_that_moves_no_clock_is_inconclusive(tmp_path):
    async with Rig(tmp_path) as rig:
        rig.control.ignores_lock = True
        result = await rig.result()
    assert (result.verdict, result.cause) == ("inconclusive", "clock_unmoved")
    assert result.sensitivity is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"running": 24}, "load_moved"), ({"steps_per_second": 60}, "baselines_disagree")],
)
async def test_load_that_moves_is_inconclusive(tmp_path, change, cause):
    async with Rig(tmp_path) as rig:
        await rig.until_locked()
        vars(rig.engine).update(change)
        assert (await rig.result()).cause == cause


async def test_every_locked_tick_is_stamped_and_little_else(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.result()
    assert all(locked <= stamped for stamped, locked in rig.stamped)
    assert 20 <= sum(bool(stamped) for stamped, _ in rig.stamped) <= 24


async def test_gpus_take_turns_and_those_of_an_engine_or_a_pod_go_together(tmp_path):
    engine, pod = Engine(), Workload("ml", "trainer", (2, 3, 4))
    cards = [Card(0, engines=(engine,)), Card(1), Card(2, workloads=(pod,))]
    cards += [Card(3, workloads=(pod,)), Card(4, engines=(engine,), workloads=(pod,)), Card(5)]
    async with Rig(tmp_path, *cards, gpus=(0, "GPU-1", 2, 3, 4)) as rig:
        await rig.tick(250)
    assert rig.locks == [("GPU-0", "GPU-2", "GPU-3", "GPU-4"), ("GPU-1",)]
    assert [call[0] for call in rig.control.calls] == ["lock", "restore"] * 2
    assert rig.status.results.keys() == {f"GPU-{index}" for index in range(5)}


async def test_gpus_that_keep_being_skipped_do_not_starve_the_last(tmp_path):
    cards = [*(Card(index, pipes=None) for index in range(11)), Card(11)]
    async with Rig(tmp_path, *cards) as rig:
        await rig.until(lambda: rig.locks, limit=300)
    assert rig.locks == [("GPU-11",)]


async def test_once_in_each_window_also_over_a_restart(tmp_path):
    rig = Rig(tmp_path)
    async with rig:
        first = await rig.result()
        await rig.tick(250)
    async with rig:
        await rig.tick(100)
        assert len(rig.locks) == 1
        assert rig.status.results == {"GPU-0": first}
        rig.clock.wall_offset += WEEK_SECONDS
        await rig.until(lambda: len(rig.locks) == 2)


async def test_a_test_cut_short_by_a_restart_is_not_repeated(tmp_path):
    rig = Rig(tmp_path)
    async with rig:
        await rig.until_locked()
    assert rig.card.lock_mhz is None
    assert rig.status.aborts == {"shutdown": 1}
    async with rig:
        await rig.tick(100)
    assert len(rig.locks) == 1


async def test_it_waits_for_the_window(tmp_path):
    rig = Rig(tmp_path)
    rig.clock.wall_offset -= 100
    async with rig:
        await rig.tick(99)
        assert rig.status.next_window == (SUNDAY_0300, SUNDAY_0300 + 3600)
        assert not rig.status.phases
        assert not rig.state.exists()
        await rig.result()


@pytest.mark.parametrize(("left", "skips", "tests"), [(80, {}, 1), (65, {"window": 1}, 0)])
async def test_what_is_left_of_a_window_is_used_if_a_test_fits(tmp_path, left, skips, tests):
    rig = Rig(tmp_path)
    rig.clock.wall_offset += 3600 - left
    async with rig:
        await rig.tick(120)
    assert (rig.status.skips, len(rig.status.results)) == (skips, tests)


async def test_a_wall_clock_set_back_does_not_repeat_a_test(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.result()
        rig.clock.wall_offset -= 100
        await rig.tick(300)
    assert len(rig.locks) == 1


async def test_a_gpu_that_was_idle_is_tested_when_it_gets_work(tmp_path):
    async with Rig(tmp_path, Card(0, regime=Regime.IDLE)) as rig:
        await rig.stopped()
        rig.card.regime = Regime.MEMORY
        assert (await rig.result()).verdict == "memory"


async def test_a_dry_run_sets_no_clock_and_leaves_the_window_for_a_real_test(tmp_path):
    async with Rig(tmp_path, dry_run=True, permit=True) as rig:
        result = await rig.result()
        await rig.tick(250)
        assert (result.verdict, result.cause) == ("inconclusive", "dry_run")
        assert f"{LOW_MHZ} MHz" in result.reason
        assert rig.control.calls == [("acquire",), ("release",)]
        assert not any(stamped for stamped, _ in rig.stamped)
        rig.reload(dry_run=False)
        await rig.until_locked()


async def test_the_operators_own_range_is_put_back(tmp_path):
    pinned = ClockRange(1600, 1600)
    async with Rig(tmp_path, Card(0, natural_mhz=1600), pinned_clocks=pinned) as rig:
        await rig.result()
    assert rig.control.calls == [("lock", ("GPU-0",), 1200), ("restore", ("GPU-0",), (1600, 1600))]


async def test_the_cluster_knows_of_a_lock_for_all_of_its_life(tmp_path):
    async with Rig(tmp_path, permit=True) as rig:
        await rig.result()
    order = ["acquire", "record_lock", "lock", "restore", "record_unlock", "release", "flush"]
    assert [call[0] for call in rig.control.calls] == order


async def test_the_cluster_is_told_how_long_a_lock_may_last(tmp_path):
    async with Rig(tmp_path, permit=True, phase=Duration(300)) as rig:
        await rig.until_locked()
        until_deadline = rig.tester.locks.journal.deadline_monotonic - rig.clock.monotonic()
        assert 300 < until_deadline <= rig.permit.longest_seconds


async def test_a_lock_that_is_given_up_while_the_cluster_is_asked_leaves_no_record(tmp_path):
    async with Rig(tmp_path, permit=True) as rig:

        async def answer_after_a_reload_and_a_tick(*_):
            rig.reload(enabled=False)
            rig.tester.under_test()
            rig.control.calls.append(("record_lock",))

        rig.permit.record_lock = answer_after_a_reload_and_a_tick
        await rig.stopped()
        assert not rig.locks
        assert [call[0] for call in rig.control.calls[-2:]] == ["record_unlock", "release"]


async def test_counters_start_at_zero_so_that_the_first_abort_is_an_increase(tmp_path):
    async with Rig(tmp_path) as rig:
        status = rig.tester.status()
    assert (status.skips["idle"], status.aborts["latency"]) == (0, 0)


async def test_switched_off_it_does_nothing_until_a_reload_switches_it_on(tmp_path):
    async with Rig(tmp_path, enabled=False) as rig:
        await rig.tick(100)
        assert not rig.control.calls
        assert not rig.state.exists()
        assert rig.status.next_window is None
        rig.reload(enabled=True)
        await rig.result()


async def test_a_node_that_waits_for_a_slot_asks_less_and_less_and_not_for_each_gpu(tmp_path):
    rig = Rig(tmp_path, *map(Card, range(8)), permit=True, phase=Duration(5))
    rig.permit.refuses = {"acquire"}
    async with rig:
        await rig.tick(400)
        # Ten waits that grow from 1 phase, then 8 phases each; all up to half as long again.
        assert 12 <= rig.status.skips["no_permit"] <= 16
        rig.permit.refuses = set()
        await rig.until(lambda: rig.permit.holds, limit=62)


async def test_gpus_that_cannot_be_tested_leave_the_slot_to_other_nodes(tmp_path):
    cards = [Card(index, pipes=None) for index in range(8)]
    async with Rig(tmp_path, *cards, permit=True, phase=Duration(5)) as rig:
        await rig.tick(400)
    # Waits of 6, 12, 24 and 48 phases: a fifth round would start after 450 s.
    assert rig.status.skips == {"no_rate": 4 * len(cards)}


@pytest.mark.parametrize("fault", ["unlock_fault", "ignores_unlock"])
async def test_a_node_with_a_slow_gpu_keeps_its_slot_so_that_no_other_follows(tmp_path, fault):
    async with Rig(tmp_path, permit=True) as rig:
        setattr(rig.control, fault, "NVML: Unknown Error")
        await rig.tick(200)
        assert (rig.status.restore_pending, rig.permit.holds) == ({"GPU-0"}, True)
        setattr(rig.control, fault, None)
        rig.card.lock_mhz = None
        await rig.tick(3)
        assert (rig.status.restore_pending, rig.permit.holds) == (set(), False)


async def test_the_status_has_the_locked_clock_and_why_other_gpus_are_not_tested(tmp_path):
    careful = (Workload("ml", "careful", (3,), allows_clock_test=False),)
    cards = [Card(0), Card(1), Card(2, regime=Regime.IDLE), Card(3, workloads=careful)]
    async with Rig(tmp_path, *cards, gpus=(0, 2, 3)) as rig:

        def shown():
            report = NodeReport(Mode.LIVE, rig.snapshot(), rig.status)
            return [gpu["clock_test"] for gpu in msgspec.to_builtins(api.document(report))["gpus"]]

        await rig.until_locked()
        assert [each["locked_mhz"] for each in shown()] == [LOW_MHZ, None, None, None]
        await rig.until(lambda: len(rig.status.stops) == 2)
        tested, unselected, idle, opted_out = shown()
        assert (tested["locked_mhz"], tested["excluded"], tested["last_stop"]) == (None,) * 3
        assert unselected["excluded"]["reason"] == "not_selected"
        assert opted_out["excluded"] == {"reason": "opted_out", "detail": "pod ml/careful opts out"}
        assert (idle["excluded"], idle["last_stop"]["detail"]) == (None, "GPU 2 is idle")
        cards[2].regime = Regime.MEMORY
        await rig.until(lambda: "GPU-2" in rig.status.results)
        assert shown()[2]["last_stop"] is None


async def test_a_dry_run_does_not_say_that_it_has_restored_a_clock(tmp_path):
    async with Rig(tmp_path, dry_run=True) as rig:
        await rig.until(lambda: rig.status.phases == {"GPU-0": "recovery"})
        said = wording.running("GPU-0", NodeReport(Mode.LIVE, Snapshot(0, 0), rig.status))
    assert said == "A dry run of the clock test is in its recovery phase. It changes no clock."
