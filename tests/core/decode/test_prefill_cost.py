import pytest

from gpu_regime.core.decode.periods import ScrapePeriod
from gpu_regime.core.decode.prefill_cost import PrefillCost


def busy(start, steps, step_seconds, tokens):
    """A second at batch 32, with this many prompt tokens in each step."""
    step = {"mean_step_seconds": step_seconds, "step_prompt_tokens": tokens}
    return ScrapePeriod(start, start + 1, steps=steps, batch=32, **step)


def add_pairs(cost, estimates, start):
    """Two neighbouring periods for each estimate: one with no prompt, and one with many."""
    for number, seconds_per_token in enumerate(estimates):
        at = start + 3 * number
        for load in (
            busy(at, 100, 0.01, 0),
            busy(at + 1, 70, 0.01 + 100 * seconds_per_token, 100),
        ):
            cost.add_period(load, whole_prompts=False)


def test_a_few_estimates_that_agree_by_chance_give_way_to_many():
    cost = PrefillCost()
    add_pairs(cost, [60e-6] * 5, start=0)
    assert cost.seconds_per_token == pytest.approx(60e-6)
    add_pairs(cost, [15e-6, 40e-6, 90e-6, 20e-6, 40e-6] * 3, start=15)
    assert cost.seconds_per_token == pytest.approx(40e-6)


def test_nothing_waits_long_for_a_cost_where_the_prompts_are_even():
    cost = PrefillCost()
    for at in range(10):
        cost.add_period(busy(at, 70, 0.014, 100), whole_prompts=False)
    assert cost.is_being_learnt(7)
    assert not cost.is_being_learnt(9)


def test_nothing_waits_over_20_seconds_for_estimates_that_do_not_agree():
    cost = PrefillCost()
    add_pairs(cost, [10e-6, 90e-6] * 4, start=0)
    assert cost.is_being_learnt(20)
    assert not cost.is_being_learnt(23)
