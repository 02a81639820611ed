"""Pages that the real vLLM gave, replayed against its own step log.

Each capture begins under load, as when the exporter starts beside a running server.
"""

import functools
from itertools import pairwise

import pytest
from msgspec import structs

from gpu_regime.core.scalars import Duration
from gpu_regime.core.settings import Settings
from gpu_regime.core.sums import increase, total
from gpu_regime.system.http import LARGEST_PAGE_BYTES
from tests.standins.vllm import Scheduler
from tests.support.decode import TrackedGpu, sample_of
from tests.vllm import captures, truth
from tests.vllm.scenarios import LONG_RUNS, SCENARIOS


def replay(name, every=1, edit=lambda page: page, first=0):
    pages, ranks = captures.load(name)
    settings = Settings(interval=Duration(every), window=Duration(60))
    start = pages[first][0]
    gpu, before = TrackedGpu("engine", settings=settings), start - 1
    for at, page in pages[first::every]:
        dram = truth.between(ranks[:1], before, at).gpu_dram
        gpu.tick(at, [sample_of(edit(page), at)], gpm_dram_ratio=dram)
        before = at
    health, status = gpu.health, gpu.status
    measured = truth.Measured(
        health.busy_seconds,
        gpu.judged_seconds,
        health.generated_tokens / len(ranks),
        status.batch_size,
        status.step_seconds,
        health.dram_ratio,
    )
    # Tokens are counted at once, and the rest a few seconds later.
    actual = truth.between(ranks, start, start + sum(health.phase_seconds.values()))
    actual.tokens = truth.between(ranks, start, before).tokens
    return gpu, measured, actual


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_figures_agree_with_the_step_log(name):
    gpu, measured, actual = replay(name)
    print(f"\n{truth.row(name, measured, actual)}")  # noqa: T201 - the manual's table, with -s
    assert gpu.health.blindness is None
    assert actual.seconds >= gpu.now - 5
    truth.check(measured, actual, judged=SCENARIOS[name].judged)


@pytest.mark.parametrize("first", [0, 4, 8])
@pytest.mark.parametrize("name", ["chat-4x-slower", "chat-30-percent-slower", "retrieval"])
def test_the_seconds_before_the_prefill_cost_is_known_get_that_cost(name, first):
    gpu, measured, actual = replay(name, first=first)
    counted = gpu.health.phase_seconds["decode"] / actual.steps
    assert [measured.step_seconds, counted] == pytest.approx([actual.step_seconds] * 2, rel=0.05)
    assert measured.judged_seconds > 0.7 * actual.busy_seconds


@pytest.mark.parametrize("name", ["chat", "open-chat", "two-ranks-chat", "four-api-servers"])
def test_points_15_seconds_apart_give_the_same_batch_and_step_time(name):
    _, measured, actual = replay(name, every=15)
    truth.check(measured, actual, judged=False)


@pytest.mark.parametrize("prefix", ["", "ray_vllm_", "ray_vllm:"])
def test_nim_and_ray_serve_give_the_same_under_their_own_names(prefix):
    _, measured, _ = replay("chat", edit=lambda page: page.replace("vllm:", prefix))
    assert measured == pytest.approx(replay("chat")[1], rel=0.01)


def test_each_rank_has_its_context_length():
    # Prompts of 100 tokens, and on average half of an answer of 1000.
    assert replay("two-ranks")[0].status.context_tokens == pytest.approx(600, rel=0.15)


def test_the_engines_own_count_of_bytes_is_read_only_where_it_is_kept():
    status = replay("long-decodes")[0].status
    # SmolLM2-135M has 269 MB of weights, and 23 KB of KV cache for each token.
    expected = 269e6 + 23_040 * status.batch_size * status.context_tokens
    assert status.read_bytes_per_second / status.steps_per_second == pytest.approx(expected, 0.1)
    assert replay("two-ranks")[0].status.read_bytes_per_second is None


def test_the_page_of_64_ranks_is_read():
    page = captures.load("chat")[0][-1][1]
    whole = "".join(page.replace('engine="0"', f'engine="{rank}"') for rank in range(64))
    assert len(sample_of(whole, 0).ranks) == 64
    assert LARGEST_PAGE_BYTES > 64 * 42_000  # with the buckets that captures leave out


def test_the_stand_in_has_every_series_of_the_real_page_that_is_read():
    def figures(page):
        reading = structs.asdict(sample_of(page, 0).ranks[0])
        return {name for name, value in reading.items() if value is not None}

    real = figures(captures.load("chat")[0][-1][1]) - {"read_bytes_total"}
    assert figures(Scheduler().page()) == real


@functools.cache
def long_run(name):
    """The health and the engine's status at each second, and the step log."""
    pages, ranks = captures.load(name)
    gpu, healths, statuses = TrackedGpu("engine"), [], []
    for before, (at, page) in zip([-1, *(at for at, _ in pages)], pages, strict=False):
        steps = [[row for row in ranks[0] if before - 2 < row[1] < at + 2]]
        dram = truth.between(steps, before, at).gpu_dram
        healths.append(gpu.tick(at, [sample_of(page, at)], gpm_dram_ratio=dram))
        statuses.append(gpu.status)
    return healths, statuses, ranks


def stretch(name, first, last):
    """Between two seconds of a long run: the time in each phase, the judged time, and the truth."""
    healths, _, ranks = long_run(name)
    before, after = healths[first], healths[last]
    start, end = (sum(each.phase_seconds.values()) for each in (before, after))
    judged = total(increase(before.by_batch, after.by_batch).values(), None)
    phases = increase(before.phase_seconds, after.phase_seconds)
    return phases, judged, truth.between(ranks, start, end)


@pytest.mark.parametrize("first", [150, 240, 330, 390, 450])
def test_within_half_a_minute_of_a_change_in_the_prefill_cost_the_figures_are_right(first):
    phases, judged, actual = stretch("dearer-prompts", first, first + 59)
    assert phases["prefill"] / actual.busy_seconds == pytest.approx(actual.prefill_share, abs=0.05)
    assert phases["decode"] / actual.steps == pytest.approx(actual.step_seconds, rel=0.12)
    assert judged.dram_seconds / judged.seconds == pytest.approx(actual.decode_dram, rel=0.08)


@pytest.mark.parametrize("name", ["small-cache", "recomputing"])
def test_preempted_requests_do_not_pass_for_slow_decode(name):
    phases, judged, actual = stretch(name, 20, 149)
    assert phases["decode"] / actual.steps == pytest.approx(actual.step_seconds, rel=0.05)
    assert judged.dram_seconds / judged.seconds == pytest.approx(actual.decode_dram, rel=0.05)
    assert judged.seconds > 0.4 * actual.busy_seconds


def test_the_long_steps_of_overload_do_not_pass_for_slow_decode():
    _, judged, actual = stretch("overload", 20, 149)
    # GpuDecodeDramLow needs a tenth of the time to have been judged.
    assert judged.seconds < 0.05 * actual.busy_seconds


@pytest.mark.parametrize("name", LONG_RUNS)
def test_a_queue_has_its_cause_and_nothing_else_is_one(name):
    shortages = [status.shortage for status in long_run(name)[1]]
    assert set(shortages[-30:]) == {LONG_RUNS[name].shortage}
    assert set(shortages) == {None, LONG_RUNS[name].shortage}


@pytest.mark.parametrize("name", ["twice-the-rate", "overload", "batch-limit"])
def test_inter_token_latency_has_the_prefill_in_it(name):
    _, statuses, (steps,) = long_run(name)
    end = statuses[-1].sampled_at
    # Each request that a step decodes has waited since the end of the step before.
    gaps = [(b[2], b[1] - a[1]) for a, b in pairwise(steps) if end - 58 < b[1] <= end]
    mean = sum(count * seconds for count, seconds in gaps) / sum(count for count, _ in gaps)
    assert statuses[-1].inter_token_seconds == pytest.approx(mean, rel=0.05)
