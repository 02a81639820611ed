import pytest

from gpu_regime.core.engines import EngineSample, RankReading
from tests.standins.vllm import Scheduler, Traffic, stalled, steady
from tests.support.decode import TrackedGpu, sample_of


def hold(tracked, seconds, *ranks, dram=0.0):
    """The engine shows the same figures at every scrape."""
    for _ in range(seconds):
        now = tracked.now + 1
        health = tracked.tick(now, [EngineSample("engine", now, ranks=ranks)], gpm_dram_ratio=dram)
    return health


def test_a_stall_is_reported_after_stall_after_and_none_of_it_is_judged():
    tracked, scheduler = TrackedGpu("engine"), Scheduler(steady())
    tracked.run(scheduler, 10)
    scheduler.play(stalled())
    healths = tracked.run(scheduler, 40.0, busy_ratio=1.0)
    assert [each.stalled for each in healths] == [False] * 29 + [True] * 11
    assert tracked.status.stalled
    assert tracked.health.busy_seconds > 40
    scheduler.play(steady())
    assert not any(each.stalled for each in tracked.run(scheduler, 10))
    assert tracked.mean_dram > 0.72


def test_a_queue_with_nothing_running_is_a_stall():
    assert hold(TrackedGpu("engine"), 32, RankReading(running=0, waiting=5, steps_total=9)).stalled


def test_an_idle_engine_has_not_stalled():
    health = hold(TrackedGpu("engine"), 200, RankReading(running=0, waiting=0, steps_total=9))
    assert health.stalled is False


def test_a_chunked_prefill_of_minutes_is_not_a_stall():
    tracked, scheduler = TrackedGpu("engine"), Scheduler(Traffic(prompt_tokens_per_second=3000))
    scheduler.submit(500_000)
    healths = tracked.run(scheduler, 160, gpm_dram_ratio=None)
    assert not any(each.stalled for each in healths)
    assert tracked.health.phase_seconds["prefill"] > 150


def test_one_long_step_gets_four_times_as_long_while_its_gpu_moves_memory():
    tracked, reading = TrackedGpu("engine"), RankReading(running=1, steps_total=9)
    assert hold(tracked, 115, reading, dram=0.25).stalled is False
    assert hold(tracked, 10, reading, dram=0.25).stalled


def test_one_stuck_rank_is_a_stall_whatever_the_others_do():
    tracked = TrackedGpu("engine")
    for second in range(32):
        ranks = RankReading("0", 4, steps_total=second * 50), RankReading("1", 4, steps_total=9)
        health = hold(tracked, 1, *ranks, dram=0.7)
    assert health.stalled


@pytest.mark.parametrize("ticks_after", [1, 10])
def test_time_that_was_not_watched_does_not_make_a_stall(ticks_after):
    tracked, reading = TrackedGpu("engine"), RankReading(running=1, steps_total=9)
    hold(tracked, 3, reading)
    tracked.now += 600
    assert hold(tracked, ticks_after, reading).stalled is False


def frozen_vllm(closed_at, busy_ratio=0.0):
    """Eight requests decode for 10 s, and then the page stays as it is but for closed requests."""
    tracked, scheduler = TrackedGpu("engine"), Scheduler(steady(output_tokens=40_000))
    for second in range(1, 121):
        scheduler.advance(min(second, 10))
        closed = sum(at <= second for at in closed_at)
        page = (
            f'{scheduler.page()}http_requests_total{{handler="/tokenize",status="2xx"}} {second}\n'
        )
        page += f'http_requests_total{{handler="/v1/completions",status="2xx"}} {closed}\n'
        tracked.tick(second, [sample_of(page, second)], gpm_dram_ratio=0, busy_ratio=busy_ratio)
    return tracked


@pytest.mark.parametrize("closed_at", [[10] * 8, [10] * 4 + [11] * 4, [12] * 8])
def test_gauges_that_stay_up_after_every_client_has_aborted_are_no_stall(closed_at):
    tracked = frozen_vllm(closed_at)
    assert (tracked.health.stalled, tracked.status.running) == (False, 0)
    assert tracked.health.busy_seconds < 13


@pytest.mark.parametrize(
    ("closed_at", "busy_ratio"),
    [([], 0), ([10] * 7, 0), ([40] * 8, 0), ([10] * 8 + [60], 0), ([10] * 8, 1)],
    ids=["all wait", "one waits", "they time out", "a new request fails", "the GPU spins"],
)
def test_a_hang_is_a_stall_whatever_its_clients_do(closed_at, busy_ratio):
    assert frozen_vllm(closed_at, busy_ratio).health.stalled
