"""What takes days, at the shipped durations: by vmalert's replay, which does a day in seconds.

`RULER=prometheus pytest tests/rules/test_days.py` runs the same in Prometheus, in a few minutes.
"""

import math
import os

from gpu_regime.demo.engine import EngineSetup
from tests.support.models import model_of
from tests.support.rule_cases import GONE, REGRESSED, SERVING, Case, node
from tests.support.slowdown_cases import LLAMA_8B, SLOWER, STEADY, with_gaps
from tests.support.tapes import play, tape

PAGE, OLDER_PAGE = "GpuDecodeSlower", "GpuDecodeDramRegressed"
LOW, LATENCY = "GpuDecodeDramLow", "GpuServingLatencyBound"
HOUR, DAY = 60, 1440
END = 2 * DAY + 8 * HOUR
SMALL = STEADY.but(
    server=EngineSetup(
        model_of(LLAMA_8B, hidden_size=1024, intermediate_size=3072), host_seconds=0.003
    )
)
# Its dram% is over the line with long contexts and far under it with short ones, in one bucket.
_SMALL_LAYERS = model_of(LLAMA_8B, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
LIGHT = STEADY.but(server=EngineSetup(_SMALL_LAYERS, host_seconds=0.001))
HEAVY = LIGHT.under(prompt_tokens=32000, output_tokens=16000)


def steady(setup):
    return tape(setup, 3)


def daily(setup, since=0):
    """From 2 to 64 users and back each day."""
    users = {
        minute: 2 ** round(3.5 + 2.4 * math.sin(2 * math.pi * minute / DAY))
        for minute in range(since, END, HOUR)
    }
    return {minute: steady(setup.under(users=n)) for minute, n in users.items()}


def with_threshold(part, value):
    return {key: 0 * each + value if "threshold" in key else each for key, each in part.items()}


def test_a_page_holds_for_a_day_and_what_was_always_low_becomes_info(tmp_path):
    healthy, slower = steady(STEADY), steady(SLOWER["30% slower"].after)
    eager = steady(SLOWER["eager mode"].after)
    idle = steady(STEADY.under(users=0))
    timelines = {
        "held": {0: healthy, HOUR: slower},
        "eager": {0: healthy, HOUR: eager},
        "lull": {0: healthy, HOUR: slower, 2 * HOUR: idle, 20 * HOUR: slower},
        "fixed": {0: healthy, HOUR: slower, 3 * HOUR: healthy},
        "rolled back": {0: healthy, HOUR: eager, 3 * HOUR: healthy},
        "accepted": {0: healthy, HOUR: eager, 3 * HOUR: with_threshold(eager, 0.15)},
        "scaled to zero": {0: healthy, HOUR: None, 2 * DAY: eager},
        "on and off": {0: healthy}
        | {
            at + n: each for at in range(HOUR, 4 * HOUR, 15) for n, each in ((0, slower), (3, idle))
        },
        "daily": daily(STEADY),
        "daily, then slower": daily(STEADY) | daily(with_gaps(STEADY, 1.5), since=DAY + 8 * HOUR),
        "lighter": {0: steady(HEAVY), HOUR: steady(LIGHT)},
        "small": {0: steady(SMALL)},
        "small, then slower": {0: steady(SMALL), 2 * DAY: steady(with_gaps(SMALL, 2))},
    }
    played = {}
    for name, timeline in timelines.items():
        played |= play(name, name, timeline, END)
    case = Case({}, played=played, every_minutes=2)

    for name in ("held", "eager", "lull"):
        case.firing(PAGE, 76, 76 + DAY, workload=name)
    case.firing(OLDER_PAGE, 80, 80 + DAY, workload="eager")
    case.silent(PAGE, since=40 * HOUR, until=END, workload="held")
    for name in ("fixed", "rolled back", "accepted"):
        case.firing(PAGE, 76, 3 * HOUR, workload=name)
        for alert in (PAGE, OLDER_PAGE):
            case.silent(alert, since=3 * HOUR + 12, until=END, workload=name)
    for name in ("scaled to zero", "small, then slower"):
        case.firing(PAGE, 2 * DAY + 16, END, workload=name)
    case.firing(PAGE, 2 * HOUR, 4 * HOUR, workload="on and off")
    case.silent(PAGE, until=END, workload="daily")
    case.silent(OLDER_PAGE, until=END, workload="daily")
    case.firing(PAGE, DAY + 8 * HOUR + 16, END, workload="daily, then slower")

    for alert in (LOW, LATENCY):
        case.firing(alert, HOUR, 23 * HOUR + 40, workload="small", severity="warning")
        case.firing(alert, 23 * HOUR + 40, END, workload="small", severity="info")
        case.silent(alert, since=DAY, until=END, workload="small", severity="warning")
        case.silent(alert, until=22 * HOUR, severity="info")
        # Long after the baseline has learnt it.
        case.firing(alert, 2 * HOUR, END, workload="eager", severity="warning")
        case.silent(alert, until=END, workload="eager", severity="info")
        case.firing(alert, 2 * DAY + HOUR, END, workload="small, then slower", severity="warning")
    case.silent(LOW, until=HOUR, workload="lighter")
    case.firing(LOW, DAY, END, workload="lighter", severity="info")
    case.silent(LOW, since=DAY, until=END, workload="lighter", severity="warning")
    case.run(tmp_path, os.environ.get("RULER", "vmalert"))


def test_the_older_page_needs_no_token_counters_to_hold_or_to_outlast_a_day_with_no_pods(tmp_path):
    away = {0: node(SERVING.but(workload="away")), HOUR: GONE}
    away[30 * HOUR] = node(REGRESSED.but(workload="away"), pod=2)
    case = Case({"a": {0: node(SERVING), HOUR: node(REGRESSED)}, "b": away}, every_minutes=2)
    case.firing(OLDER_PAGE, 76, 76 + DAY, workload="chat")
    case.firing(OLDER_PAGE, 30 * HOUR + 16, 31 * HOUR, workload="away")
    case.run(tmp_path, os.environ.get("RULER", "vmalert"))
