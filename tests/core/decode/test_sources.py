"""Which figure for DRAM activity a judged second takes."""

import pytest

from gpu_regime.core.decode.records import Blindness
from gpu_regime.core.gpus import Counters, DcgmSample
from gpu_regime.core.regime.records import Source
from gpu_regime.core.scalars import Duration
from gpu_regime.core.settings import Settings
from tests.standins.vllm import Scheduler, idle, light, steady
from tests.support.decode import KEY, TrackedGpu


def run_with_dcgm(tracked, scheduler, periods, shown=None, **figures):
    """DCGM shows, for 30 s, the mean of the 30 s before."""
    healths = []
    for _ in range(periods):
        before = scheduler.seconds["decode"]
        healths += tracked.run(scheduler, 30, gpm_dram_ratio=None, dcgm=shown, **figures)
        mean = 0.73 * (scheduler.seconds["decode"] - before) / 30
        shown = DcgmSample(KEY, Counters(dram=mean), 30, tracked.now)
    return healths, shown


def test_gpm_is_preferred_to_the_estimate():
    tracked = TrackedGpu("engine")
    tracked.run(Scheduler(steady()), 10, estimated_dram_ratio=0.5)
    assert (tracked.health.source, tracked.mean_dram) == (Source.GPM, pytest.approx(0.73, abs=0.01))


def test_dcgm_takes_over_from_the_estimate_once_decode_has_filled_its_whole_period():
    tracked, scheduler = TrackedGpu("engine"), Scheduler(idle())
    tracked.run(scheduler, 15, gpm_dram_ratio=None, estimated_dram_ratio=0.0)
    scheduler.play(steady())
    half_idle = DcgmSample(KEY, Counters(dram=0.3), 30, tracked.now + 10)
    healths, _ = run_with_dcgm(tracked, scheduler, 4, half_idle, estimated_dram_ratio=0.7)
    assert (healths[25].source, healths[-1].source) == (Source.NVML, Source.DCGM)
    assert min(each.dram_ratio or 1 for each in healths) >= 0.699


def test_dcgm_is_never_used_while_requests_are_shorter_than_its_period():
    tracked = TrackedGpu("engine")
    healths, _ = run_with_dcgm(tracked, Scheduler(light(20, 10, 0.05)), 6, estimated_dram_ratio=0.7)
    assert {each.source for each in healths} - {None} == {Source.NVML}


def test_a_dcgm_value_that_holds_a_clock_lock_is_not_used():
    tracked, scheduler = TrackedGpu("engine"), Scheduler(steady(step_seconds=0.05))
    _, shown = run_with_dcgm(tracked, scheduler, 3)
    run_with_dcgm(tracked, scheduler, 1, shown, under_test=True)
    judged = tracked.judged_seconds
    run_with_dcgm(tracked, scheduler, 1, DcgmSample(KEY, Counters(dram=0.4), 30, tracked.now))
    assert tracked.judged_seconds == judged > 0


def test_the_estimate_waits_until_decode_has_filled_the_second_that_nvml_looks_back():
    tracked = TrackedGpu("engine", settings=Settings(interval=Duration(0.2)))
    tracked.run(Scheduler(light(0.9, 0.7)), 20, gpm_dram_ratio=None, estimated_dram_ratio=0.4)
    assert tracked.judged_seconds == 0


def test_a_gpm_mean_that_reaches_back_over_idle_ticks_is_not_used():
    tracked, scheduler = TrackedGpu("engine"), Scheduler(idle())
    tracked.run(scheduler, 3)
    tracked.run(scheduler, 2, gpm_dram_ratio=None)
    scheduler.play(steady(output_tokens=40_000))
    tracked.run(scheduler, 1, gpm_dram_ratio=None)
    tracked.run(scheduler, 1, gpm_dram_ratio=0.36)
    tracked.run(scheduler, 10)
    assert tracked.mean_dram == pytest.approx(0.73)


def test_a_gpu_with_no_dram_figure_is_blind_but_one_missed_sample_is_not():
    tracked, scheduler = TrackedGpu("engine"), Scheduler(steady())
    tracked.run(scheduler, 5)
    healths = tracked.run(scheduler, 15, gpm_dram_ratio=None)
    assert (healths[0].blindness, healths[-1].blindness) == (None, Blindness.NO_DRAM)
    assert tracked.health.busy_seconds > 15
    assert tracked.judged_seconds == 4


def test_a_dcgm_value_may_have_been_taken_some_time_before_we_saw_it():
    tracked, scheduler = TrackedGpu("engine"), Scheduler(idle())
    tracked.run(scheduler, 10, gpm_dram_ratio=None)
    scheduler.play(steady(step_seconds=0.05))
    tracked.run(scheduler, 33, gpm_dram_ratio=None)
    # Taken 7 s ago, so that the first 4 s of its 30 were idle.
    late = DcgmSample(KEY, Counters(dram=0.73 * 26 / 30), 30, tracked.now)
    tracked.run(scheduler, 29, gpm_dram_ratio=None, dcgm=late)
    assert tracked.judged_seconds == 0
