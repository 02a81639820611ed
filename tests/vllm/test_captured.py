"""Pages that the real vLLM gave, replayed against its own step log.

Each capture begins under load, as when the exporter starts beside a running server.
"""

import pytest
from msgspec import structs

from gpu_regime.core.scalars import Duration
from gpu_regime.core.settings import Settings
from gpu_regime.system.http import LARGEST_PAGE_BYTES
from tests.standins.vllm import Scheduler
from tests.support.decode import TrackedGpu, sample_of
from tests.vllm import captures, truth
from tests.vllm.scenarios import SCENARIOS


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
