"""What takes days, at the shipped durations: by vmalert's replay, which does a day in seconds.

`RULER=prometheus pytest tests/rules/test_days.py` runs the same in Prometheus, in a few minutes.
"""

import math
import os

from gpu_regime.demo.simulated_engine import EngineSetup
from tests.support.models import model_of
from tests.support.rule_cases import GONE, REGRESSED, SERVING, Case, node
from tests.support.slowdown_cases import LLAMA_8B, SLOWER, STEADY, with_gaps
from tests.support.tapes import play, tape

PAGE = "GpuDecodeDramRegressed"
LOW, LATENCY = "GpuDecodeDramLow", "GpuServingLatencyBound"
HOUR, DAY = 60, 1440
END = 2 * DAY + 8 * HOUR
SMALL = STEADY.but(
    server=EngineSetup(
        model_of(LLAMA_8B, hidden_size=1024, intermediate_size=3072), host_seconds=0.003
    )
)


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
    healthy, eager = steady(STEADY), steady(SLOWER["eager mode"].after)
    in_place, idle = steady(with_gaps(STEADY, 3)), steady(STEADY.under(users=0))
    timelines = {
        "eager": {0: healthy, HOUR: eager},
        "lull": {0: healthy, HOUR: in_place, 2 * HOUR: idle, 20 * HOUR: in_place},
        "rolled back": {0: healthy, HOUR: eager, 3 * HOUR: healthy},
        "new threshold": {0: healthy, HOUR: eager, 3 * HOUR: with_threshold(eager, 0.15)},
        "scaled to zero": {0: healthy, HOUR: None, 2 * DAY: eager},
        "daily": daily(STEADY),
        "daily, then slower": daily(STEADY) | daily(with_gaps(STEADY, 1.5), since=DAY + 8 * HOUR),
        "small": {0: steady(SMALL)},
        "small, then slower": {0: steady(SMALL), 2 * DAY: steady(with_gaps(SMALL, 2))},
    }
    played = {}
    for name, timeline in timelines.items():
        played |= play(name, name, timeline, END)
    case = Case({}, played=played, every_minutes=2)

    for name in ("eager", "lull", "new threshold"):
        case.firing(PAGE, 80, 80 + DAY, workload=name)
        case.silent(PAGE, since=40 * HOUR, until=END, workload=name)
    case.firing(PAGE, 80, 3 * HOUR, workload="rolled back")
    case.silent(PAGE, since=3 * HOUR + 12, until=END, workload="rolled back")
    for name in ("scaled to zero", "small, then slower"):
        case.firing(PAGE, 2 * DAY + 16, END, workload=name)
    for name in ("daily", "small"):
        case.silent(PAGE, until=END, workload=name)
    case.firing(PAGE, DAY + 8 * HOUR + 16, END, workload="daily, then slower")

    for alert, handed_over in ((LOW, 23 * HOUR + 22), (LATENCY, 23 * HOUR + 42)):
        case.firing(alert, HOUR, handed_over, workload="small", severity="warning")
        case.firing(alert, handed_over, END, workload="small", severity="info")
        case.silent(alert, since=DAY, until=END, workload="small", severity="warning")
        case.silent(alert, until=22 * HOUR, severity="info")
        # Long after the baseline has learnt it.
        case.firing(alert, 2 * HOUR, END, workload="eager", severity="warning")
        case.silent(alert, until=END, workload="eager", severity="info")
        case.firing(alert, 2 * DAY + HOUR, END, workload="small, then slower", severity="warning")
    case.run(tmp_path, os.environ.get("RULER", "vmalert"))


def test_the_page_needs_no_token_counters_to_hold_or_to_outlast_a_day_with_no_pods(tmp_path):
    away = {0: node(SERVING.but(workload="away")), HOUR: GONE}
    away[30 * HOUR] = node(REGRESSED.but(workload="away"), pod=2)
    case = Case({"a": {0: node(SERVING), HOUR: node(REGRESSED)}, "b": away}, every_minutes=2)
    case.firing(PAGE, 76, 76 + DAY, workload="chat")
    case.firing(PAGE, 30 * HOUR + 16, 31 * HOUR, workload="away")
    case.run(tmp_path, os.environ.get("RULER", "vmalert"))


def test_with_six_hours_of_retention_a_regression_pages_and_stays_a_warning(tmp_path):
    nodes = {"a": {0: node(SERVING), 30 * HOUR: node(REGRESSED)}}
    case = Case(nodes, every_minutes=2, retention="6h")
    case.silent(PAGE, until=30 * HOUR)
    case.firing(PAGE, 30 * HOUR + 16, 38 * HOUR)
    case.firing(LOW, 30 * HOUR + 16, END, severity="warning")
    case.run(tmp_path, os.environ.get("RULER", "vmalert"))
