"""Pages that lack some of their usual series, as from an older release or through a filter."""

import pytest

from gpu_regime.core.decode.records import Blindness
from tests.standins.engine_pages import LlamaCpp, Sglang, Tgi
from tests.standins.vllm import Scheduler, light, prefill_heavy, steady
from tests.support.decode import TrackedGpu

FINISHED = ("request_success", "num_requests_total", "num_aborted", "tokens_predicted")
GAPS = ("inter_token_latency",)
STEPS = ("iteration_tokens",)

sparse_pages = pytest.mark.parametrize(
    ("engine", "dropped"),
    [
        (None, FINISHED),
        (None, FINISHED + STEPS),
        (None, FINISHED + GAPS),
        (None, FINISHED + GAPS + STEPS),
        (Sglang, FINISHED + GAPS),
        (Tgi, FINISHED),
        (LlamaCpp, FINISHED),
    ],
)


def start(engine, dropped, traffic, seconds):
    tracked, scheduler = TrackedGpu("engine"), Scheduler(traffic)
    whole_page = engine(scheduler).page if engine else scheduler.page

    def page():
        lines = whole_page().splitlines(keepends=True)
        return "".join(line for line in lines if not any(name in line for name in dropped))

    tracked.run(scheduler, seconds, dram=0.78, page=page)
    return tracked, scheduler, page


@sparse_pages
def test_a_regression_is_judged_promptly_although_requests_end_every_second(engine, dropped):
    traffic = {"batch": 16, "prompt_tokens": 16, "output_tokens": 100}
    tracked, scheduler, page = start(engine, dropped, steady(**traffic), 20)
    # llama.cpp counts the step that carries each of these short prompts as prefill.
    assert 0.76 <= tracked.health.dram_ratio <= (0.95 if engine is LlamaCpp else 0.8)
    before = tracked.judged_seconds
    scheduler.play(steady(step_seconds=0.045, **traffic))
    # llama.cpp's steps may be a long prompt's, so slow ones wait a minute for its report.
    tracked.run(scheduler, 80 if engine is LlamaCpp else 20, dram=0.18, page=page)
    assert 0.17 <= tracked.health.dram_ratio <= (0.22 if engine is LlamaCpp else 0.19)
    assert tracked.judged_seconds - before >= 15


@sparse_pages
@pytest.mark.parametrize("traffic", [light(0.45, 0.2), light(0.6, 0.4), prefill_heavy()])
def test_short_requests_and_prompts_never_read_as_slow_decode(engine, dropped, traffic):
    tracked, _, _ = start(engine, dropped, traffic, 30)
    assert tracked.health.blindness is None
    assert tracked.judged_seconds == 0 or tracked.mean_dram == pytest.approx(0.78, abs=0.02)


@pytest.mark.parametrize(
    ("engine", "dropped"), [(None, ("prompt_tokens",)), (Tgi, (*FINISHED, "_duration"))]
)
def test_a_page_that_hides_prefill_says_that_it_is_blind(engine, dropped):
    tracked, _, _ = start(engine, dropped, steady(), 10)
    assert tracked.health.blindness is Blindness.NO_PHASE
