"""What Prometheus would scrape from a simulated replica, through the real pipeline.

A tape holds a counter's rise in each scrape, so that tapes can be repeated and joined into hours
or days of a node's life.
"""

import functools
import re
from collections import defaultdict

import numpy as np

from gpu_regime.core.pipeline import Pipeline
from gpu_regime.core.settings import Settings, paced
from gpu_regime.server.node_report import Mode, NodeReport
from tests.support.metrics_page import render
from tests.support.prometheus import RULES_PATH
from tests.support.replica import Replica

SCRAPE_SECONDS = 30
PER_MINUTE = 60 // SCRAPE_SECONDS
# Fewer samples than the daemon's one a second, to keep the tests short.
_INTERVAL_SECONDS = 2
_LEAD_IN_SECONDS = 90
_READ_BY_RULES = "|".join(set(re.findall(r"(?<!:)gpu_regime_\w+", RULES_PATH.read_text())))
# The fleet's tools read the rest.
_KEPT = re.compile(rf"({_READ_BY_RULES})\b|gpu_regime_(engine_|traffic_|pod_info|energy_)")


def _is_counter(series):
    return series.partition("{")[0].endswith("_total")


@functools.cache
def tape(setup, minutes, following=None, seed=0):
    """{series: a value for each scrape}, from the moment that `setup` takes over."""
    replica, pipeline = Replica(seed, _INTERVAL_SECONDS), Pipeline()
    settings = paced(Settings(), _INTERVAL_SECONDS)

    def scrape_after(each, seconds):
        for observation in replica.observations(each, seconds):
            pipeline.advance(observation, settings)
        lines = render(NodeReport(Mode.DEMO, pipeline.snapshot()))[0].decode().splitlines()
        kept = (line for line in lines if _KEPT.match(line))
        return {series: float(value) for series, value in (line.rsplit(" ", 1) for line in kept)}

    found = defaultdict(lambda: np.full(minutes * PER_MINUTE, np.nan))
    before = scrape_after(following or setup, _LEAD_IN_SECONDS)
    for number in range(minutes * PER_MINUTE):
        page = scrape_after(setup, SCRAPE_SECONDS)
        for series, value in page.items():
            found[series][number] = value - before.get(series, 0) * _is_counter(series)
        before = page
    return dict(found)


def play(node, workload, timeline, until):
    """A node's series. `timeline` is {from this minute: a tape, which repeats, or None}."""
    length = until * PER_MINUTE + 1
    joined = defaultdict(lambda: np.full(length, np.nan))
    edges = [min(minute * PER_MINUTE, length) for minute in timeline] + [length]
    for part, start, end in zip(timeline.values(), edges, edges[1:], strict=False):
        for series, values in (part or {}).items():
            joined[series][start:end] = np.resize(values, end - start)
    there = ~np.isnan(list(joined.values())).all(axis=0)
    target = f'job="gpu-regime",node="{node}",instance="{node}:10940"'
    played = {f"up{{{target}}}": np.where(there, 1.0, np.nan)}
    for series, values in joined.items():
        name, _, labels = series.removesuffix("}").partition("{")
        labels = labels.replace('workload="chat"', f'workload="{workload}"')
        labels = labels.replace('"GPU-', f'"GPU-{node}-').replace('pod="chat-', f'pod="{node}-')
        labels = re.sub(r'\w+="",?', "", labels)
        if _is_counter(series):
            begun = np.maximum.accumulate(~np.isnan(values))
            values = np.where(begun & there, np.nancumsum(values), np.nan)  # noqa: PLW2901
        played[f"{name}{{{f'{target},{labels}'.rstrip(',')}}}"] = values
    return played
