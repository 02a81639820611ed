"""Production load from public traces: requests' lengths, and two weeks of request rates."""

import csv
import functools
import gzip

import numpy as np

from tests.support.components import recordings
from tests.support.serving_simulator import Simulated


def _table(name):
    with gzip.open(recordings("traces") / name, "rt") as file:
        return list(csv.DictReader(file))


@functools.cache
def azure():
    """An hour of chat: each request's arrival in seconds, and its prompt and output tokens."""
    table = _table("azure-2023-conv.csv.gz")
    times = np.array([row["TIMESTAMP"][:23] for row in table], dtype="datetime64[ms]")
    lengths = [(row["ContextTokens"], row["GeneratedTokens"]) for row in table]
    return (times - times[0]).astype(float) / 1000, np.array(lengths, dtype=float)


@functools.cache
def mooncake():
    """The same for an hour of long conversations, with no prefix cache."""
    table = _table("mooncake-conversation.csv.gz")
    lengths = [(row["input_tokens"], row["output_tokens"]) for row in table]
    times = np.array([row["timestamp_ms"] for row in table], dtype=float) / 1000
    return times, np.array(lengths, dtype=float)


@functools.cache
def servegen(model):
    """For every ten minutes: the request rate, and the mean prompt and output tokens."""
    table = [row for row in _table("servegen-10min.csv.gz") if row["model"] == model]
    names = ("rate", "mean_input_tokens", "mean_output_tokens")
    rate, *lengths = np.array([[float(row[name] or "nan") for row in table] for name in names])
    return rate, np.array([np.where(each > 0, each, np.nanmedian(each)) for each in lengths]).T


def highest_rate(costs, lengths):
    """The requests a second that a simulated replica finishes when it is never short of them."""
    load = Simulated(costs, lengths=lengths).run(6, users=256).load()
    return float(load.requests_per_second[2:].mean())


def replay(server, trace, minutes, rate, seed, other=None):
    """Plays a trace's own arrivals, thinned to about this rate, from a random minute on."""
    (times, lengths), random = trace, np.random.default_rng(seed)
    span = int(times[-1] // 60)
    kept = rate * times[-1] / len(times)
    for minute in (random.integers(span) + np.arange(minutes)) % span:
        rows = np.arange(*times.searchsorted((60 * minute, 60 * minute + 60)))
        rows = np.repeat(rows, int(kept) + (random.random(len(rows)) < kept % 1))
        server.minute(times[rows] - 60 * minute, lengths[rows], other=other)
    return server
