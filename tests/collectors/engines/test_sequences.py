"""Every reader through the tracker, on pages that move when that engine's would."""

import pytest

from tests.standins import engine_pages
from tests.standins.engine_pages import ENGINES, LlamaCpp, Triton, TrtllmServe
from tests.standins.vllm import Scheduler, Traffic, light, prefill_heavy, stalled, steady
from tests.support.decode import TrackedGpu

every_engine = pytest.mark.parametrize("engine", ENGINES)


def all_but(*left_out):
    return pytest.mark.parametrize("engine", [each for each in ENGINES if each not in left_out])


def start(engine, traffic, seconds):
    tracked, scheduler = TrackedGpu("engine"), Scheduler(traffic)
    page = engine(scheduler).page
    tracked.run(scheduler, seconds, page=page)
    return tracked, scheduler, page


@every_engine
@pytest.mark.parametrize("step_seconds", [0.02, 0.2])
def test_decode_is_judged_with_its_batch_and_step_time(engine, step_seconds):
    tracked, _, _ = start(engine, steady(16, step_seconds), 60)
    assert tracked.health.busy_seconds > 30
    assert tracked.judged_seconds > 0.7 * tracked.health.busy_seconds
    assert tracked.mean_dram == pytest.approx(0.73, abs=0.015)
    assert 15 <= round(tracked.status.batch_size, 6) <= 17
    assert tracked.status.step_seconds == pytest.approx(step_seconds, rel=0.07)


@every_engine
def test_generated_tokens_are_counted(engine):
    tracked, scheduler, page = start(engine, steady(16, 0.01, output_tokens=300), 5)
    counted, made = tracked.health.generated_tokens, scheduler.totals["generated"]
    health = tracked.run(scheduler, 15, page=page)[-1]
    made = scheduler.totals["generated"] - made
    assert health.generated_tokens - counted == pytest.approx(made, rel=0.1)


@every_engine
def test_short_requests_with_idle_gaps_are_judged_only_where_each_step_is_timed(engine):
    tracked, _, _ = start(engine, light(0.45, 0.2), 40)
    if engine in (engine_pages.Vllm, engine_pages.OldVllm, engine_pages.Tgi):
        assert tracked.judged_seconds > 0.4 * tracked.health.busy_seconds
        assert tracked.mean_dram == pytest.approx(0.73, abs=0.02)
    else:
        assert tracked.judged_seconds == 0
    assert tracked.health.busy_seconds > 15


@all_but(TrtllmServe)
def test_light_traffic_reads_as_healthy_and_its_idle_share_shows(engine):
    tracked, scheduler, _ = start(engine, light(3.3, 2.2, 0.02), 60)
    assert tracked.mean_dram == pytest.approx(0.73, abs=0.01)
    assert tracked.health.phase_seconds["idle"] == pytest.approx(scheduler.seconds["idle"], abs=6)


@all_but(TrtllmServe)
@pytest.mark.parametrize("traffic", [light(2, 1), light(1.5, 0.45)])
def test_pauses_between_two_second_requests_do_not_pull_the_figure_down(engine, traffic):
    tracked, _, _ = start(engine, traffic, 150)
    assert tracked.mean_dram == pytest.approx(0.73, abs=0.01)


@all_but(engine_pages.Sglang, TrtllmServe, Triton)  # whose pages cannot show it
def test_short_requests_with_no_pause_between_are_judged(engine):
    tracked, _, _ = start(engine, steady(1, 0.045, prompt_tokens=16, output_tokens=12), 30)
    assert tracked.judged_seconds > 20


@every_engine
def test_prompt_heavy_traffic_is_prefill(engine):
    tracked, _, _ = start(engine, prefill_heavy(), 30)
    assert tracked.judged_seconds == 0
    assert tracked.health.phase_seconds["prefill"] > 0.85 * tracked.health.busy_seconds > 20


@every_engine
def test_a_long_chunked_prompt_beside_decode_is_charged_to_the_seconds_it_took(engine):
    tracked, scheduler, page = start(engine, steady(step_seconds=0.02, output_tokens=300), 15)
    scheduler.submit(200_000, 5)
    tracked.run(scheduler, 30, page=page)
    assert tracked.mean_dram > 0.71
    assert tracked.health.phase_seconds["prefill"] > 11


@all_but(Triton)  # which does not count cache hits
def test_cached_prompt_tokens_cost_nothing(engine):
    tracked, _, _ = start(engine, steady(prompt_tokens=8000, cached_tokens=7950), 30)
    assert tracked.judged_seconds > 22


@all_but(LlamaCpp, Triton, engine_pages.Tgi)  # which do not count a step's tokens
def test_speculation_gives_more_tokens_and_not_more_steps(engine):
    tracked, _, _ = start(engine, steady(tokens_per_step=3, output_tokens=1500), 20)
    assert tracked.status.step_seconds == pytest.approx(0.01, rel=0.05)
    assert 7 <= round(tracked.status.batch_size, 6) <= 9
    if engine is not TrtllmServe:
        assert tracked.status.tokens_per_request_step == pytest.approx(3, rel=0.05)


@every_engine
def test_gauges_that_outlive_the_last_request_are_neither_work_nor_a_stall(engine):
    tracked, scheduler, page = start(engine, steady(output_tokens=200), 10)
    scheduler.traffic = Traffic()
    healths = tracked.run(scheduler, 60, page=page)
    assert not any(each.stalled for each in healths)
    assert not any(each.in_flight for each in healths[4:])
    assert tracked.health.busy_seconds < 14


@every_engine
def test_a_stall_shows_within_40_seconds_where_the_page_can_show_one(engine):
    tracked, scheduler, page = start(engine, steady(), 10)
    scheduler.traffic = stalled()
    tracked.run(scheduler, 40, page=page)
    assert tracked.health.stalled is (None if engine is TrtllmServe else True)


def test_llama_cpp_in_a_prompt_of_minutes_is_not_decoding():
    tracked, scheduler, page = start(
        LlamaCpp, Traffic(chunk_tokens=512, prompt_tokens_per_second=900), 3
    )
    scheduler.submit(120_000)
    tracked.run(scheduler, 125, page=page)
    assert (tracked.judged_seconds, tracked.health.phase_seconds["decode"]) == (0, 0)
