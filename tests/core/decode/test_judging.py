"""Which seconds count as decode, against a simulated vLLM and a GPU that agrees with it."""

import random

import pytest
from msgspec.structs import replace

from gpu_regime.core.decode.records import BATCH_BUCKETS, PHASES, BatchTotals, Blindness
from gpu_regime.core.engines import EngineSample, RankReading
from gpu_regime.core.scalars import Duration
from gpu_regime.core.settings import Settings
from tests.standins.vllm import Scheduler, idle, light, prefill_heavy, steady
from tests.support.decode import TrackedGpu, sample_of


@pytest.fixture
def tracked():
    return TrackedGpu("engine")


def test_counters_exist_at_zero_from_the_first_tick_that_decode_is_observable(tracked):
    health = tracked.run(Scheduler(idle()), 1)[0]
    assert health.blindness is None
    assert health.by_batch == dict.fromkeys(BATCH_BUCKETS, BatchTotals(0, 0, 0))
    assert (health.busy_seconds, health.phase_seconds) == (0, dict.fromkeys(PHASES, 0))
    assert health.dram_ratio is None


@pytest.mark.parametrize(
    ("batch", "label"), [(1, "1-2"), (4, "3-11"), (16, "12-47"), (64, "48-191"), (256, "192+")]
)
def test_seconds_and_steps_go_to_the_bucket_of_their_batch(tracked, batch, label):
    tracked.run(Scheduler(steady(batch, 0.05, prompt_tokens=8, output_tokens=4000)), 15)
    totals = tracked.health.by_batch[label]
    assert totals.seconds == tracked.judged_seconds > 8
    assert totals.seconds / totals.steps == pytest.approx(0.05, rel=0.02)


def test_a_gpu_that_looks_nearly_idle_is_still_judged_while_its_engine_decodes(tracked):
    scheduler = Scheduler(steady())
    tracked.run(scheduler, 20, dram=0.78)
    assert tracked.health.dram_ratio == pytest.approx(0.78, abs=0.01)
    scheduler.play(steady(step_seconds=0.2))
    healths = tracked.run(scheduler, 15, dram=0.04, busy_ratio=0.05)
    assert all(each.dram_ratio is not None for each in healths)
    assert tracked.health.dram_ratio == pytest.approx(0.04, abs=0.005)
    assert tracked.status.step_seconds == pytest.approx(0.2, rel=0.05)


def test_steps_that_outlast_several_scrapes_are_judged(tracked):
    healths = tracked.run(Scheduler(steady(4, 3.7, output_tokens=400)), 90, dram=0.01)
    assert tracked.judged_seconds > 70
    assert tracked.status.step_seconds == pytest.approx(3.7, rel=0.1)
    assert not any(each.stalled for each in healths)


@pytest.mark.parametrize("interval", [0.2, 1, 5])
def test_light_traffic_reads_as_healthy_at_any_interval(interval):
    tracked = TrackedGpu("engine", settings=Settings(interval=Duration(interval)))
    scheduler = Scheduler(light(2.3 * interval, 0.4 * interval, interval / 50))
    tracked.run(scheduler, 100 * interval)
    assert tracked.judged_seconds > 20 * interval
    assert tracked.mean_dram == pytest.approx(0.73, abs=0.01)


def test_an_idle_gap_is_not_hidden_by_the_long_token_gaps_of_a_large_batch(tracked):
    # Each second: 15 steps of 32 requests at 20 ms, 40 steps of one at 10 ms, and 0.3 s idle.
    for second in range(12):
        reading = RankReading(
            running=32,
            steps_total=55 * second,
            token_gaps_total=520 * second,
            token_gap_seconds_total=10.0 * second,
            finished_total=32 * second,
            prefill_tokens_total=100 * second,
        )
        tracked.tick(second, [EngineSample("engine", second, ranks=(reading,))], gpm_dram_ratio=0.5)
    assert tracked.judged_seconds == 0


def test_prompt_heavy_traffic_shows_as_busy_time_that_was_not_judged(tracked):
    tracked.run(Scheduler(prefill_heavy()), 30)
    assert tracked.health.busy_seconds > 25
    assert tracked.health.phase_seconds["prefill"] > 22
    assert (tracked.judged_seconds, tracked.health.dram_ratio, tracked.health.blindness) == (
        0,
        None,
        None,
    )


def test_a_long_prompt_is_not_taken_for_slow_decode_even_before_any_decode_was_seen(tracked):
    scheduler = Scheduler(steady())
    scheduler.submit(200_000)
    tracked.run(scheduler, 30)
    assert tracked.judged_seconds > 8
    assert tracked.mean_dram > 0.71


def test_the_gauge_goes_away_when_decode_stops_and_the_counters_stay(tracked):
    scheduler = Scheduler(steady())
    tracked.run(scheduler, 15)
    scheduler.play(idle())
    tracked.run(scheduler, 15)
    assert (tracked.health.dram_ratio, tracked.health.source, tracked.status.batch_size) == (
        None,
    ) * 3
    assert tracked.judged_seconds == 14


def test_seconds_under_a_clock_lock_are_left_out(tracked):
    scheduler = Scheduler(steady(output_tokens=40_000))
    tracked.run(scheduler, 10)
    tracked.run(scheduler, 10, dram=0.2, under_test=True)
    tracked.run(scheduler, 10)
    assert tracked.mean_dram == pytest.approx(0.73)
    assert tracked.judged_seconds == 16
    assert tracked.health.tokens_by_batch["3-11"].seconds == pytest.approx(16, abs=0.1)


def test_a_restart_costs_a_second_and_no_counter_falls(tracked):
    tracked.run(Scheduler(steady()), 20)
    steps_before = tracked.status.steps_total
    tracked.run(Scheduler(steady(), tracked.now), 1, dram=0.0)
    assert tracked.status.steps_total == steps_before
    tracked.run(Scheduler(steady(), tracked.now - 2), 20)
    assert tracked.mean_dram > 0.72
    assert tracked.judged_seconds >= 35


def test_late_missed_and_jittered_scrapes_never_put_idle_time_into_decode(tracked):
    chance = random.Random(0)
    scheduler = Scheduler(light(9, 4))
    late = []
    for second in range(1, 300):
        before = scheduler.seconds["decode"]
        samples, late = late, []
        scheduler.advance(second - chance.uniform(0, 0.7))
        fate = chance.random()
        if fate < 0.1:
            samples.append(EngineSample("engine", scheduler.now, fault="answered HTTP 503"))
        elif fate < 0.9:
            (late if fate < 0.4 else samples).append(sample_of(scheduler.page(), scheduler.now))
        scheduler.advance(second)
        tracked.tick(second, samples, gpm_dram_ratio=0.73 * (scheduler.seconds["decode"] - before))
    assert tracked.mean_dram == pytest.approx(0.73, abs=0.005)
    assert tracked.judged_seconds > 0.6 * scheduler.seconds["decode"]


def test_the_time_for_which_the_process_was_suspended_is_in_no_counter(tracked):
    scheduler = Scheduler(steady())
    tracked.run(scheduler, 10)
    scheduler.advance(130)
    tracked.tick(130, [sample_of(scheduler.page(), 130)], gpm_dram_ratio=0.1)
    tracked.run(scheduler, 10)
    assert tracked.mean_dram > 0.72
    assert 14 <= tracked.judged_seconds <= tracked.health.busy_seconds <= 20


def test_an_engine_that_goes_down_keeps_its_counters_and_says_why(tracked):
    tracked.run(Scheduler(steady()), 10)
    for second in range(11, 30):
        down = EngineSample("engine", second, fault="cannot connect: Connection refused")
        health = tracked.tick(second, [down], gpm_dram_ratio=0.0)
    assert (health.blindness, health.dram_ratio, health.stalled) == (
        Blindness.ENGINE_DOWN,
        None,
        None,
    )
    assert "Connection refused" in health.reason
    assert (tracked.judged_seconds, tracked.status.up, tracked.status.kind) == (9, False, "vllm")


def test_an_engine_whose_scrapes_stop_coming_is_down(tracked):
    tracked.run(Scheduler(steady()), 5)
    for second in range(6, 20):
        tracked.tick(second, gpm_dram_ratio=0.7)
    assert (tracked.status.up, tracked.status.fault) == (False, "no recent answer")


def test_an_engine_that_is_removed_leaves_nothing_behind(tracked):
    tracked.run(Scheduler(steady()), 10)
    tracked.targets = []
    health = tracked.tick(11, gpm_dram_ratio=0.7)
    assert (health.blindness, tracked.statuses) == (Blindness.NO_ENGINE, {})
    assert (health.by_batch, health.busy_seconds, health.phase_seconds) == ({}, None, {})


def test_a_tentative_engine_has_no_status_until_it_answers(tracked):
    tracked.targets = [replace(tracked.targets[0], tentative=True)]
    assert tracked.tick(0, gpm_dram_ratio=0.7).blindness is Blindness.NO_ENGINE
    assert tracked.statuses == {}
    tracked.run(Scheduler(), 1)
    assert tracked.status.up


def test_a_health_that_was_handed_out_never_changes(tracked):
    scheduler = Scheduler(steady())
    health = tracked.run(scheduler, 10)[-1]
    shown = repr(health)
    tracked.run(scheduler, 10)
    assert repr(health) == shown


def test_requests_are_in_flight_only_through_intervals_with_no_idle_gap(tracked):
    assert all(each.in_flight for each in tracked.run(Scheduler(steady()), 5)[1:])
    healths = tracked.run(Scheduler(light(0.3, 0.15), tracked.now), 20)
    assert not any(each.in_flight for each in healths)
