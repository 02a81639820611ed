"""Plays a week of 50 healthy workloads to the shipped rules, and lists what fires.

    python -m benchmarks.healthy_week [--seed N] [KIND...]

Each is the demo's physics through the real pipeline, recorded for a few minutes at each load and
joined into a week: a daily cycle, quiet weekends, contexts that vary by the hour, 10% noise and two
rollouts. vmalert replays the rules over it, once a minute. The exit status is 1 on any page, or on
a warning after the first day.
"""

import argparse
import math
import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from gpu_regime.demo.engine import EngineSetup, Traffic
from tests.support import rulers
from tests.support.models import LLAMA_70B, model_of
from tests.support.prometheus import shipped_rules
from tests.support.replica import Setup
from tests.support.slowdown_cases import BF16, FP8, LLAMA_8B
from tests.support.tapes import play, tape

DAY, WEEK = 1440, 7 * 1440
WORKLOADS_OF_A_SERVER = 5
ROLLOUT_MINUTES = (2 * DAY + 600, 4 * DAY + 900)
# The tapes say nothing of a node's health, and the rollout gates have no alert.
LEFT_OUT = ("gpu-regime.faults", "gpu-regime.nodes", "gpu-regime.rollouts")

_SMALL = model_of(LLAMA_8B, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
_TINY = model_of(LLAMA_8B, hidden_size=1024, intermediate_size=3072, num_hidden_layers=28)
_MIXTRAL = model_of(
    LLAMA_8B, "fp8", model_type="mixtral", num_local_experts=8, num_experts_per_tok=2
)
_MANY_EXPERTS = model_of(
    LLAMA_8B,
    model_type="mixtral",
    hidden_size=2048,
    intermediate_size=768,
    num_hidden_layers=48,
    num_local_experts=128,
    num_experts_per_tok=8,
)
SERVERS = {
    "dense": EngineSetup(BF16),
    "small": EngineSetup(_SMALL, host_seconds=0.001),
    "tiny": EngineSetup(_TINY, host_seconds=0.003),
    "moe": EngineSetup(_MIXTRAL, host_seconds=0.002),
    "many-experts": EngineSetup(_MANY_EXPERTS, host_seconds=0.003),
    "speculative": EngineSetup(BF16, host_seconds=0.002, tokens_per_step=2.5),
    "tensor-parallel": EngineSetup(model_of(LLAMA_70B), gpus=2, collective_seconds=0.002),
    "tensor-parallel-pcie": EngineSetup(BF16, gpus=2, collective_seconds=0.006),
    "bursty": EngineSetup(BF16),
    "bursty-fp8": EngineSetup(FP8),
}
USERS = (1, 2, 3, 5, 8, 12, 20, 32, 50, 80)
# Prompt and output tokens, and for speculation how well such traffic is predicted.
MIXES = ((500, 600, 1.06), (2000, 500, 0.94))


def setup_of(kind, users, mix):
    prompt, output, acceptance = mix
    setup = Setup(SERVERS[kind], Traffic(prompt, output, users), noise=0.1)
    if setup.server.tokens_per_step > 1:
        setup = setup.serving(tokens_per_step=setup.server.tokens_per_step * acceptance)
    return setup.under(pause_seconds=2.0) if "bursty" in kind else setup


def loads_of(kind, rng):
    """{minute: (users, mix)}. The peak is 8 to 80 users, a night a sixth, and a weekend half."""
    peak, phase = rng.choice(USERS[4:]), rng.uniform(0, 2 * math.pi)
    found, minute = {}, 0
    while minute < WEEK:
        if minute // 60 != max(found, default=-60) // 60:
            mix = rng.choice(MIXES)
        wanted = peak * 6 ** ((math.sin(2 * math.pi * minute / DAY + phase) - 1) / 2)
        wanted *= rng.lognormvariate(0, 0.2) * (0.5 if minute >= 5 * DAY else 1)
        if "bursty" in kind:
            wanted *= rng.choice((0, 0, 0.5, 1, 4))
        users = min(USERS, key=lambda each: abs(math.log(each / wanted))) if wanted else 0
        found[minute] = users, mix
        minute += rng.randint(2, 8) if "bursty" in kind else rng.randint(8, 24)
    return found


def timeline(kind, loads, seed):
    found, revisions = {}, {}
    for minute, (users, mix) in loads.items():
        part = tape(setup_of(kind, users, mix), 4, seed=1000 * seed + users)
        revision = f'revision="v{1 + sum(minute >= each for each in ROLLOUT_MINUTES)}"'
        if (users, mix, revision) not in revisions:
            renamed = {key.replace('revision="v1"', revision): each for key, each in part.items()}
            revisions[users, mix, revision] = renamed
        found[minute] = revisions[users, mix, revision]
    return found


def fired(server, start):
    """{(alert, severity, workload): the minutes at which it was firing}"""
    found = defaultdict(list)
    firing = 'count_over_time(ALERTS{alertstate="firing"}[1m])'
    expr = f"group by (alertname, severity, workload) ({firing})"
    span = {"start": start, "end": start + WEEK * 60, "step": 60}
    for row in server.api("query_range", query=expr, **span)["result"]:
        key = tuple(row["metric"][name] for name in ("alertname", "severity", "workload"))
        found[key] += [round((at - start) / 60) for at, _ in row["values"]]
    return found


def main(kinds, seed):
    rng = random.Random(seed)
    groups = [each for each in shipped_rules()["groups"] if each["name"] not in LEFT_OUT]
    for group in groups:
        group["interval"] = group["interval"].replace("30s", "60s")
    read = {name for group in groups for rule in group["rules"] for name in rulers.reads(rule)}
    series = {}
    for kind in SERVERS:
        for number in range(WORKLOADS_OF_A_SERVER):
            name = f"{kind}-{number}"
            # Drawn for every kind, so that a workload has the same week when it is run alone.
            loads = loads_of(kind, rng)
            if kind not in kinds:
                continue
            played = play(name, name, timeline(kind, loads, seed), WEEK)
            series |= {key: each for key, each in played.items() if key.partition("{")[0] in read}
    start = rulers.start_for(series)
    with (
        tempfile.TemporaryDirectory() as scratch,
        rulers.victoria_metrics(Path(scratch), series, start) as server,
    ):
        rulers.replay(Path(scratch), server, groups, start, start + WEEK * 60, alert_delay="10s")
        found = fired(server, start)
        slowdown = "revision:gpu_regime_decode_slowdown:over_baseline"
        worst = f"max_over_time(quantile_over_time(0.25, {slowdown}[10m])[7d:1m])"
        judged = server.query(f"max by (workload) ({worst})", time=start + WEEK * 60)
    return report(found, [float(each["value"][1]) for each in judged])


def report(found, slowdowns):
    print(f"{len(slowdowns)} workloads were held to a baseline")
    print(f"The worst slowdown that lasted was {max(slowdowns):.2f}")
    counts, wrong = defaultdict(int), []
    for (alert, severity, workload), minutes in sorted(found.items()):
        counts[alert, severity] += 1
        late = [each for each in minutes if severity == "critical" or each >= DAY]
        if late and severity != "info":
            wrong.append(f"  {alert} {workload}: {len(late)} minutes from hour {late[0] / 60:.1f}")
    for (alert, severity), count in counts.items():
        print(f"{count:3} workloads had {alert} as {severity}")
    print(f"Pages, and warnings after the first day: {len(wrong)}", *wrong, sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"of {', '.join(SERVERS)}")
    parser.add_argument("--seed", type=int, default=0, help="for the traffic and the noise")
    given = parser.parse_args()
    if unknown := set(given.kinds) - SERVERS.keys():
        parser.error(f"no such kind: {', '.join(sorted(unknown))}")
    sys.exit(main(given.kinds or SERVERS, given.seed))
