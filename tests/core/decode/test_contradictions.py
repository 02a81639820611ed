"""Counters that cannot all be true are withheld, and true ones never are."""

import random
import re

import pytest

from gpu_regime.core.decode.records import Blindness
from gpu_regime.core.engines import EngineSample, RankReading
from gpu_regime.core.settings import Settings, paced
from tests.standins.vllm import Scheduler, idle, light, stalled, steady
from tests.support.decode import TrackedGpu


def assert_withheld(tracked):
    health, status = tracked.health, tracked.status
    assert (health.blindness, health.dram_ratio) == (Blindness.CONTRADICTORY, None)
    assert "several replicas" in health.reason
    assert status.up
    assert {status.batch_size, status.step_seconds, status.steps_per_second} == {None}


@pytest.mark.parametrize("head_start", [3, 30])
@pytest.mark.parametrize("in_turn", [True, False])
def test_one_url_in_front_of_two_replicas_gives_no_figures(head_start, in_turn):
    tracked, own, other = TrackedGpu("engine"), Scheduler(steady()), Scheduler(steady())
    chance = random.Random(1)

    def page():
        other.advance(own.now + head_start)
        return (other if (own.now % 2 if in_turn else chance.random() < 0.5) else own).page()

    early = tracked.run(own, 10, page=page)[-1]
    for _ in range(50):
        tracked.run(own, 1, page=page)
        assert_withheld(tracked)
    assert tracked.health.generated_tokens == early.generated_tokens < 15 * 800
    assert tracked.judged_seconds < 5


@pytest.mark.parametrize("names", ["", "generation_tokens_total", "latency_seconds_count"])
def test_a_jump_is_in_no_figure_and_the_engine_is_believed_again_after_half_a_minute(names):
    tracked, scheduler = TrackedGpu("engine"), Scheduler(steady())

    def jumped(found):
        return f"{found[1]} {float(found[2]) + 1e6}"

    def page():
        counters = rf"((?:{names or '_total|_count|_sum'}){{\S+) (\S+)"
        return re.sub(counters, jumped, scheduler.page())

    tracked.run(scheduler, 10)
    tracked.run(scheduler, 1, page=page)
    assert_withheld(tracked)
    tracked.run(scheduler, 40, page=page)
    assert tracked.health.blindness is None
    assert tracked.status.step_seconds == pytest.approx(0.01, rel=0.02)
    assert tracked.health.generated_tokens < 51 * 800


def test_a_stall_a_speed_up_a_burst_and_a_restart_are_no_contradiction():
    tracked, scheduler = TrackedGpu("engine"), Scheduler(steady(step_seconds=0.08))
    healths = tracked.run(scheduler, 10)
    bursts = steady(64, output_tokens=20, prompt_tokens=4, pause_seconds=1.3, api_servers=4)
    for traffic, seconds in [
        (stalled(), 45),
        (steady(), 8),
        (light(), 5),
        (bursts, 8),
        (idle(), 3),
    ]:
        scheduler.play(traffic)
        healths += tracked.run(scheduler, seconds)
    healths += tracked.run(Scheduler(steady(), tracked.now), 5)
    assert {each.blindness for each in healths} == {None}


def test_a_burst_between_two_sparse_points_is_no_contradiction():
    tracked = TrackedGpu("engine", settings=paced(Settings(), 60))
    for minute in range(4):
        # Four API servers, a mean batch of 20, and one request at each point.
        reading = RankReading(
            running=1,
            steps_total=4 * 3000 * minute,
            token_gaps_total=20 * 3000 * minute,
            token_gap_seconds_total=20 * 60.0 * minute,
        )
        sample = EngineSample("engine", 60 * minute, ranks=(reading,))
        assert tracked.tick(60 * minute, [sample], gpm_dram_ratio=0.7).blindness is None
