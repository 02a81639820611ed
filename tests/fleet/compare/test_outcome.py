"""The demo's physics through the real pipeline, as `compare` takes two recordings."""

import functools

import pytest
from msgspec.structs import replace

from gpu_regime.collectors.engines.readers import read_page
from gpu_regime.core.gpus import THROTTLE_REASONS
from tests.standins.vllm import Scheduler, chat
from tests.support.sides import compare, observed, side, wandering
from tests.support.slowdown_cases import CHAT, FP8, HARMLESS, SLOWER, STEADY, with_gaps

HEAVY, LIGHT = CHAT.under(users=96), CHAT.under(users=4)


@functools.cache
def run(setup, seconds=30, seed=0, interval=1.0):
    return side(observed(setup, seconds, seed, interval), interval)


def compared(before, after, tolerance=0.1, **how):
    return compare(run(before, seed=1, **how), run(after, seed=2, **how), tolerance)


def edited(setup, samples=lambda each: each, reading=lambda each: each):
    def edit(tick):
        (engine,) = tick.engine_samples
        nvml = replace(tick.nvml, samples=tuple(map(samples, tick.nvml.samples)))
        engine = replace(engine, ranks=tuple(map(reading, engine.ranks)))
        return replace(tick, nvml=nvml, engine_samples=(engine,))

    return side(map(edit, observed(setup, 30)))


@pytest.mark.parametrize("name", SLOWER)
def test_what_pages_is_slower_for_the_same_cause_within_thirty_seconds(name):
    before, after, cause = SLOWER[name]
    result = compared(before, after)
    assert (result.outcome, *result.causes[:1]) == ("slower", cause), result.reason


@pytest.mark.parametrize("name", HARMLESS)
def test_what_does_not_page_is_not_slower_and_passes_at_like_load(name):
    before, after, verdict = HARMLESS[name]
    # That case's speed is steady for two minutes at a time, so a short run cannot see its noise.
    how = {"seconds": 2400, "interval": 10.0} if before.noise else {"seconds": 120, "interval": 2.0}
    result = compared(before, after, **how)
    # One load says little about another, so the curve may decline to answer.
    right = {verdict} if before.traffic == after.traffic else {verdict, "cannot_tell"}
    assert result.outcome in right, result.reason


@pytest.mark.parametrize("times", [1.15, 1.3, 4])
@pytest.mark.parametrize("setup", [STEADY, CHAT], ids=["steady", "chat"])
def test_the_ratio_is_the_true_one_and_a_small_gap_is_not_taken_for_bytes(setup, times):
    result = compared(setup, with_gaps(setup, times))
    # The gaps are added to each step, and prefill takes about an eighth of chat's time.
    assert result.ratio == pytest.approx(1 + (times - 1) * (0.88 if setup is CHAT else 1), rel=0.03)
    assert result.causes[0] == "gaps"


def test_slower_prefill_is_slower_though_decode_alone_is_the_same():
    def recorded(cost):
        scheduler = Scheduler(chat(16, prompt_tokens_per_second=1 / cost))
        for tick in observed(STEADY, 60):
            scheduler.advance(tick.at)
            sample = replace(read_page(scheduler.page().encode(), tick.at), engine_id="chat-v1")
            yield replace(tick, engine_samples=(sample,))

    result = compare(side(recorded(5e-5)), side(recorded(2.5 * 5e-5)))
    assert result.outcome == "slower"
    assert result.after.inter_token_seconds > 1.2 * result.before.inter_token_seconds


def test_the_tolerance_decides():
    slower = with_gaps(STEADY, 1.15)
    assert [compared(STEADY, slower, each).outcome for each in (0.1, 0.2)] == ["slower", "same"]


def sweep(*stages):
    """One recording of several benchmarks, each a setup and its seconds."""
    ticks = (tick for stage in stages for tick in observed(*stage))
    return side(
        replace(tick, at=at, wall_time=at, engine_samples=(replace(tick.engine_samples[0], at=at),))
        for at, tick in enumerate(ticks)
    )


def test_only_the_loads_that_both_sides_saw_are_compared():
    result = compare(sweep((HEAVY, 90), (LIGHT, 30)), sweep((with_gaps(LIGHT, 1.3), 40)), 0.1)
    assert result.after.token_seconds < result.before.token_seconds
    assert (result.outcome, result.like_load) == ("slower", True)
    assert result.ratio == pytest.approx(1.3, rel=0.03)


def test_large_batches_do_not_hide_a_slowdown_of_small_ones():
    before = sweep((HEAVY, 60), (LIGHT, 40))
    result = compare(before, sweep((HEAVY, 60), (with_gaps(LIGHT, 1.5), 40)), 0.1)
    assert result.after.token_seconds < 1.05 * result.before.token_seconds
    assert result.outcome == "slower"
    assert result.reason.startswith("Batches of 3-11 are slower. Tokens take ")


def test_less_load_is_not_faster():
    result = compared(CHAT.under(users=64), CHAT)
    assert result.after.token_seconds < 0.8 * result.before.token_seconds
    assert (result.outcome, result.like_load) == ("cannot_tell", False)


@pytest.mark.parametrize("users", [(2, 64), (64, 2)])
def test_loads_that_do_not_overlap_are_inconclusive(users):
    result = compared(*(STEADY.under(users=each) for each in users))
    assert (result.outcome, result.ratio) == ("cannot_tell", None)
    assert "Run both at the same batch and context" in result.reason


def test_gaps_that_more_load_could_hide_do_not_pass():
    result = compared(STEADY, with_gaps(STEADY.under(users=32), 1.3))
    assert result.outcome == "cannot_tell"


def test_a_short_run_says_how_much_is_needed():
    result = compared(STEADY, with_gaps(STEADY, 4), seconds=10)
    assert result.outcome == "cannot_tell"
    assert "at least 30 s" in result.reason
    assert (result.before.regime, result.after.regime) == ("memory", "latency")


def test_the_gpus_of_a_rank_do_not_count_as_more_time():
    wide = STEADY.serving(gpus=4)
    assert "too short" in compared(wide, wide, seconds=12).reason


def test_without_contexts_more_bytes_is_not_passed_as_the_same():
    def blind(reading):
        return replace(reading, kv_usage_ratio=None, kv_capacity_tokens=None)

    before, after = (edited(each, reading=blind) for each in (STEADY.serving(model=FP8), STEADY))
    result = compare(before, after, 0.1)
    assert (result.outcome, result.causes) == ("slower", ("more_bytes",))
    assert compare(after, after, 0.1).outcome == "same"


def test_throttling_is_not_blamed_on_gaps():
    def hot(sample):
        return replace(sample, throttle_mask=THROTTLE_REASONS["thermal"])

    result = compare(run(STEADY), edited(STEADY.but(pace=0.75), hot), 0.1)
    assert (result.outcome, result.causes) == ("slower", ("throttling",))


def test_energy_per_token_is_the_power_over_the_rate():
    ticks = observed(STEADY, 30)
    watts = sum(tick.nvml.samples[0].power_watts for tick in ticks) / len(ticks)
    first, last = (ticks[n].engine_samples[0].ranks[0].generated_tokens_total for n in (0, -1))
    figures = compared(STEADY, STEADY).before
    assert figures.joules_per_token == pytest.approx(watts / ((last - first) / 29), rel=0.03)


def test_of_200_noisy_pairs_equal_ones_are_not_slower_and_20_percent_is():
    """A minute each, in which the speed wanders by 5%, for about 3 s at a time."""

    def runs(setup, seeds):
        return [side(wandering(setup, 60, seed, 0.05, 3)) for seed in seeds]

    # 15 runs on each side give 225 pairs. `make bench` has pairs that share no run.
    before = runs(STEADY, range(15))

    def called_slower(after):
        pairs = [(old, new) for old in before for new in after][:200]
        return sum(compare(*pair, 0.1).outcome == "slower" for pair in pairs)

    assert called_slower(runs(STEADY, range(100, 115))) <= 2
    assert called_slower(runs(with_gaps(STEADY, 1.2), range(200, 215))) >= 190
