"""How often the pager is right: on real servers' recordings, and on simulated ones under real load.

python -m benchmarks.slowdowns [recordings] [faults] [lasting] [healthy] [bursty] [--seed N]
"""

import argparse
from collections import Counter
from itertools import product

import numpy as np

from gpu_regime.fleet.curve.assess import assess
from gpu_regime.fleet.curve.judge import judge
from gpu_regime.fleet.curve.load import Expectations, Replica
from tests.support import serving_recordings, traces
from tests.support.serving_simulator import FAULTS, MODELS, START, Simulated, slowed_under
from tests.support.workloads import assessed, sampled

RUNS = 10  # for each model, fault and trace
WORKLOADS = 50
BURSTY_WEEKS = 50  # a false page is too rare for one week to show
PAGE_SECONDS = 900


def pages(*loads, now=None):
    replicas = [Replica(str(number), load) for number, load in enumerate(loads)]
    return assess(replicas, now or loads[0].end[-1], Expectations()).slowdowns


def recordings(_):
    print("| server | minutes | pages unchanged | pages with steps 25% longer |\n|---|---|---|---|")
    for name, counters in serving_recordings.unchanged().items():
        load = counters.load()
        starts = np.linspace(counters.at[0] + 3600, counters.at[-1] - 900, 5)
        caught = sum(
            any(page.paged_at > start for page in pages(counters.stretched(start, 1.25).load()))
            for start in starts
        )
        print(f"| {name} | {len(load)} | {len(pages(load))} | {caught} of {len(starts)} |")
    for name, (before, after) in serving_recordings.known_changes().items():
        found = judge(before, after)
        print(f"{name}: {found.outcome}, {found.ratio or np.nan:.2f}, {found.cause}")


def faulty_server(costs, fault, trace, random, minutes=60):
    """One to three hours at a quarter to a half of full load, and then a time a quarter slower."""
    rate = random.uniform(0.25, 0.5) * traces.highest_rate(costs, trace[1])
    seeds = random.integers(1 << 30, size=3)
    server = traces.replay(
        Simulated(costs, seeds[0]), trace, random.integers(60, 180), rate, seeds[1]
    )
    changed = server.now
    server.costs = slowed_under(
        costs,
        fault,
        1.25,
        lambda other: traces.replay(Simulated(costs), trace, 60, rate, seeds[2], other),
    )
    return changed, traces.replay(server, trace, minutes, rate, seeds[2]).load()


def faults(seed):
    random, early = np.random.default_rng(seed), []
    print("| fault | model | paged | within 15 minutes | causes |\n|---|---|---|---|---|")
    for fault in FAULTS:
        for model, costs in MODELS.items():
            if fault == "fewer_tokens" and not costs.drafts:
                continue
            delays, causes = [], Counter()
            for trace in (traces.azure(), traces.mooncake()) * RUNS:
                changed, load = faulty_server(costs, fault, trace, random)
                every = pages(load)
                found = [each for each in every if each.paged_at > changed]
                early.append(len(found) < len(every))
                delays.append(found[0].paged_at - changed if found else np.inf)
                causes.update(str(each.judgement.cause) for each in found[:1])
            paged, soon = np.isfinite(delays).sum(), np.less_equal(delays, PAGE_SECONDS).sum()
            print(f"| {fault} | {model} | {paged} of {len(delays)} | {soon} | {dict(causes)} |")
    print(f"{sum(early)} of {len(early)} runs paged before their fault")


def lasting(seed):
    """Whether a page holds for eight hours, while the service keeps ever fewer of its windows."""
    random, held = np.random.default_rng(seed), []
    both = traces.azure(), traces.mooncake()
    for fault, costs, trace in product(("gaps", "attention", "prefill"), MODELS.values(), both * 2):
        changed, load = faulty_server(costs, fault, trace, random, minutes=480)
        minutes = (changed - START) // 60 + np.arange(60, 481, 20)
        found = (assessed(sampled(Replica("a", load), each), minute=each) for each in minutes)
        paging = [bool(each.revisions[0].slowdown) for each in found]
        held += [all(paging)] * paging[0]
    print(f"{sum(held)} of {len(held)} pages held throughout eight hours")


def healthy_server(number, seed):
    """Two weeks of ServeGen's rates and lengths, whose peaks take 40 to 100% of one replica."""
    random = np.random.default_rng([seed, number])
    costs = [*MODELS.values()][number % len(MODELS)]
    rates, means = traces.servegen(("m-large", "m-mid", "m-small")[number // len(MODELS) % 3])
    shift = random.integers(len(rates))
    rates, means = np.roll(rates, shift), np.roll(means, shift, axis=0)
    shape = traces.azure()[1] / traces.azure()[1].mean(axis=0)
    work = rates * (means[:, 0] + (1 + costs.drafts) * means[:, 1])
    busiest = np.argsort(work)[-len(work) // 100]
    highest = traces.highest_rate(costs, shape * means[busiest])
    rates = rates * random.uniform(0.4, 1) * highest / rates[busiest]
    server = Simulated(costs, random.integers(1 << 30), lengths=shape)
    for rate, mean in zip(rates, means, strict=True):
        server.run(10, rate, scale=mean)
    return server


def healthy(seed):
    paged = 0
    for number in range(WORKLOADS):
        found = pages(healthy_server(number, seed).load())
        paged += bool(found)
        for each in found:
            print(f"workload {number}: {each.judgement.reason}")
    print(f"{paged} of {WORKLOADS} healthy workloads paged in two weeks")


def bursty(seed):
    """Weeks of each trace over and over, at a fifth of full load, where windows are noisiest."""
    both = {"Azure": traces.azure(), "Mooncake": traces.mooncake()}
    for (model, costs), (name, trace) in product(MODELS.items(), both.items()):
        rate = traces.highest_rate(costs, trace[1]) / 5
        paged = sum(
            len(pages(traces.replay(Simulated(costs, each), trace, 7 * 1440, rate, each).load()))
            for each in range(seed, seed + BURSTY_WEEKS)
        )
        print(f"{paged} pages in {BURSTY_WEEKS} healthy weeks of the {model} model under {name}")


def main():
    parts = {each.__name__: each for each in (recordings, faults, lasting, healthy, bursty)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*parts])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.seed)


if __name__ == "__main__":
    main()
