"""One stretch against a reference."""

from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from gpu_regime.fleet.curve.fit import Curve
from gpu_regime.fleet.curve.judge import judge
from gpu_regime.fleet.curve.load import Load, steps_of
from tests.support import serving_recordings
from tests.support.serving_simulator import MODELS, Simulated, slowed

DENSE = MODELS["dense"]
RATES = np.repeat([2, 3, 4], 20)


def before_and_after(costs, changed, rate=3, **traffic):
    server = Simulated(costs).run(60, RATES)
    start, server.costs = server.now, changed
    load = server.run(30, rate, **traffic).load()
    return load.between(0, start), load.between(start, np.inf)


def steady(users, seconds, windows=20, **figures):
    usual = {"context_tokens": 1000, "prompt_tokens_per_second": 300}
    ends = 60 * np.arange(windows)
    return Load.of(
        ends, seconds=60, decoding=users, tokens_per_second=users / seconds, **usual | figures
    )


def test_the_fit_finds_the_terms_that_made_the_steps_and_ignores_outliers():
    random = np.random.default_rng(0)
    batch, context, prompt = random.uniform((1, 200, 0), (60, 4000, 200), (200, 3)).T
    step = 0.01 + 1e-4 * batch + 1e-3 * batch**0.5 + 5e-8 * batch * context + 4e-5 * prompt
    step[::20] *= 3
    load = Load.of(
        np.arange(200),
        seconds=60,
        decoding=batch,
        tokens_per_second=batch / step,
        context_tokens=context,
        prompt_tokens_per_second=prompt / step,
    )
    best = Curve(steps_of([load])).rivals[0]
    assert best == pytest.approx([0.01, 1e-4, 1e-3, 5e-8, 4e-5], rel=0.01)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("fault", ["gaps", "more_bytes", "prefill"])
def test_a_quarter_slower_under_random_arrivals_is_found_with_its_cause(model, fault):
    server = Simulated(MODELS[model]).run(60, RATES)
    server.costs = slowed(MODELS[model], fault, 1.25, 3)
    load = server.run(30, 3, other=MODELS[model]).load()
    found, sums = judge(load[:60], load[60:]), server.sums()
    assert (found.outcome, found.cause) == ("slower", fault)
    truth = sums["request_seconds"][60:].sum() / sums["other_request_seconds"].sum()
    assert found.ratio == pytest.approx(truth, abs=0.07)


def test_slower_attention_is_named_where_the_contexts_vary():
    server = Simulated(DENSE)
    for costs in (DENSE, DENSE, slowed(DENSE, "attention", 1.3, 2)):
        server.costs = costs
        for prompt in (0.5, 1, 2):
            server.run(10, 2, scale=(prompt, 1))
    load = server.load()
    assert judge(load[:60], load[60:]).cause == "attention"


@pytest.mark.parametrize("model", MODELS)
def test_more_work_for_each_request_is_not_taken_for_attention(model):
    found = judge(*before_and_after(MODELS[model], slowed(MODELS[model], "sampling", 1.4, 3)))
    assert (found.outcome, found.cause) == ("slower", "slower_steps")


def test_lost_speculation_is_fewer_tokens_a_step():
    found = judge(*before_and_after(MODELS["speculative"], replace(DENSE, gaps=0.004)))
    assert (found.outcome, found.cause) == ("slower", "fewer_tokens")


def test_a_throttled_gpu_is_named():
    before, after = before_and_after(DENSE, replace(DENSE, clock=0.7))
    after = structs.replace(after, throttled_ratio=np.ones(len(after)))
    assert judge(before, after).cause == "throttling"


def test_the_batch_that_slower_steps_make_does_not_excuse_them():
    before, after = before_and_after(DENSE, replace(DENSE, weights=4 * DENSE.weights))
    assert after.decoding.mean() > 2 * before.decoding.max() / 1.5
    assert judge(before, after).outcome == "slower"


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "traffic",
    [
        {"rate": 8},
        {"rate": 20},
        {"rate": 0.3},
        {"scale": (2.5, 1)},
        {"scale": (0.2, 0.2)},
        {"users": 200},
    ],
    ids=str,
)
def test_other_traffic_on_the_same_server_is_never_slower(model, traffic):
    assert judge(*before_and_after(MODELS[model], MODELS[model], **traffic)).outcome != "slower"


def test_a_full_server_that_makes_more_tokens_than_ever_is_not_slower():
    def full(prompt_tokens, seconds):
        rate = prompt_tokens / seconds
        return steady(250, seconds, context_tokens=500, prompt_tokens_per_second=rate, waiting=900)

    # Prompts had hidden what the batch itself costs, and now there are few of them.
    light = Simulated(MODELS["speculative"]).run(60, RATES).load()
    seen = Load.joined([light, full(4000, 0.35)[:5]])
    assert judge(seen, full(700, 0.12)).outcome == "cannot_tell"


def test_prompts_that_the_fit_made_free_widen_the_range_when_there_are_more():
    def load(prompts_for_each_request, slower):
        batch = np.linspace(8, 40, 60)
        step = (0.007 + 0.0036 * np.sqrt(batch)) * slower
        prompts = prompts_for_each_request * batch / step
        return steady(batch, step, 60, prompt_tokens_per_second=prompts)

    usual = load(np.tile([4, 5, 5, 5, 6, 10], 10), 1)
    assert judge(usual, load(10, 1.19)).outcome == "cannot_tell"
    assert judge(usual, load(5, 1.19)).outcome == "slower"


def test_the_range_widens_beyond_the_loads_seen_until_it_cannot_tell():
    found = [judge(*before_and_after(DENSE, DENSE, rate)) for rate in (3, 6, 9)]
    widths = [each.ratio_range[1] / each.ratio_range[0] for each in found]
    assert widths == sorted(widths)
    assert (found[0].outcome, found[2].outcome) == ("same", "cannot_tell")
    assert "has not seen a load like this" in found[2].reason


@pytest.mark.parametrize(
    ("users", "seconds", "outcome"),
    [
        (32, 0.013, "slower"),
        (32, 0.0105, "same"),
        (32, 0.008, "faster"),
        (128, 0.011, "same"),
        (128, 0.02, "cannot_tell"),
    ],
)
def test_a_fixed_number_of_users_is_judged_as_far_as_one_load_allows(users, seconds, outcome):
    assert judge(steady(32, 0.01), steady(users, seconds)).outcome == outcome


def test_the_wait_of_preempted_requests_is_not_a_slower_step():
    preempting = Load.of(
        **structs.asdict(steady(32, 0.01))
        | {"decoding": 48, "running": 32, "preemptions_per_second": 0.01}
    )
    assert judge(steady(32, 0.01), preempting).ratio == pytest.approx(1, abs=0.01)


def test_hidden_contexts_widen_the_range():
    def outcome(seconds):
        return judge(*(steady(8, each, context_tokens=np.nan) for each in (0.01, seconds))).outcome

    assert (outcome(0.012), outcome(0.013)) == ("cannot_tell", "slower")


def test_a_level_at_which_the_reference_spent_a_fifth_of_its_time_is_normal():
    reference = steady(8, np.repeat([0.01, 0.016], [72, 18]), 90)
    assert judge(reference, steady(8, 0.016)).outcome == "cannot_tell"
    assert judge(reference, steady(8, 0.02)).outcome == "slower"


def test_a_finer_threshold_finds_a_smaller_change():
    assert judge(steady(8, 0.01), steady(8, 0.011), slower_ratio=1.05).outcome == "slower"


@pytest.mark.parametrize("short", [steady(8, 0.01, 2), steady(0, 0.01), Load.of([])])
def test_too_few_windows_cannot_tell_and_say_so(short):
    for found in (judge(short, steady(8, 0.02)), judge(steady(8, 0.02), short)):
        assert (found.outcome, found.ratio) == ("cannot_tell", None)
        assert "3 are needed" in found.reason


def test_known_changes_of_real_servers_are_found():
    found = {name: judge(*loads) for name, loads in serving_recordings.known_changes().items()}
    assert {name: each.cause for name, each in found.items() if each.outcome == "slower"} == {
        "eager mode": "slower_steps",  # no dram% was recorded
        "speculation off": "fewer_tokens",
        "NVLink taken out": "slower_steps",
        "2 servers on one GPU, batch 96": "more_bytes",
        "4 servers on one GPU, batch 96": "more_bytes",
        "2 larger servers on one GPU": "more_bytes",
        "vLLM step14": "slower_steps",
        "vLLM prompt25": "prefill",
    }
