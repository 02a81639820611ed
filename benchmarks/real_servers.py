"""Replays other people's recordings of real servers through a real Prometheus and the service.

    python -m benchmarks.real_servers

Each is scraped every 15 s as a vLLM. It is played as it was, and with its steps stretched by 25%
from each of several times on. Known changes are played as two revisions, for `compare`. The exit
status is 1 if an unchanged server pages, or under nine in ten of the stretched ones do.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import structlog
from msgspec.structs import replace

from gpu_regime.fleet.curve.load import Load
from tests.support.components import GPU_REGIME
from tests.support.fleet_service import started
from tests.support.history import holding, new_series
from tests.support.serving_recordings import known_changes, unchanged
from tests.support.serving_series import dcgm, vllm
from tests.support.serving_simulator import START

STRETCH = 1.25
# A page needs an hour of history before the change, and some of the recording after it.
BEFORE_MINUTES, AFTER_MINUTES, STRETCHES = 60, 15, 5
OLD, NEW = "7d9c8b6f54", "5f6b7c9d88"


def by_sample(counters):
    """A window for each of the recording's own samples, from START on."""
    seconds = np.diff(counters.at, prepend=counters.at[0])
    with np.errstate(all="ignore"):
        return Load.of(
            counters.at - counters.at[0] + START,
            seconds=seconds,
            decoding=counters.request_seconds / seconds,
            tokens_per_second=counters.tokens / seconds,
            tokens_per_step=np.divide(counters.tokens, counters.request_steps),
            steps_per_second=counters.steps / seconds,
            context_tokens=np.divide(counters.cached_tokens, counters.running),
            prompt_tokens_per_second=counters.prompt_tokens / seconds,
            requests_per_second=counters.finished / seconds,
            running=counters.running,
            waiting=counters.waiting,
            dram_active_ratio=counters.dram,
        )[seconds > 0]


def put(series, name, revision, load, case, every=15):
    pod = f"{name}-{revision}-x2k9q"
    vllm(series, load, pod, kv_tokens=4_000_000, every=every, case=case)
    dcgm(series, load, pod, case=case)


def main():
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("critical"))
    series, plays, end = new_series(), {}, START
    for name, counters in unchanged().items():
        last = (counters.at[-1] - counters.at[0]) // 60 - AFTER_MINUTES
        minutes = np.linspace(BEFORE_MINUTES, last, STRETCHES) if last >= BEFORE_MINUTES else []
        plays[name] = [None, *sorted({*map(int, minutes)})]
        for minute in plays[name]:
            played = (
                counters.stretched(counters.at[0] + 60 * minute, STRETCH) if minute else counters
            )
            put(series, f"{name}.{minute}".lower(), OLD, load := by_sample(played), "paging")
            end = max(end, int(load.end[-1]))
    changes = known_changes()
    for number, loads in enumerate(changes.values()):
        at = START
        for revision, load in zip((OLD, NEW), loads, strict=True):
            back_to_back = replace(load, end=at + np.cumsum(load.seconds, dtype=float))
            put(series, f"change{number}", revision, back_to_back, "changes", every=5)
            at = (back_to_back.end[-1] // 60 + 1) * 60

    pages = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        holding("prometheus", Path(folder), series) as url,
    ):
        with started(url, "case=paging") as passes:
            for at in range(START + 50 * 60, end + 60, 60):
                for each in passes.at(at).series("workload_slower_info"):
                    pages.setdefault(each.labels["workload"], (at - START) // 60)
        for number, (name, loads) in enumerate(changes.items()):
            command = [GPU_REGIME, "compare", "--prometheus", url, "--workload", f"change{number}"]
            command += ["--until", str(START + 7000), "--tolerance", "15%", "--json"]
            found = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
            lengths = " and ".join(f"{each.seconds.sum():.0f} s" for each in loads)
            print(
                f"{name}, {lengths}:", found["verdict"], found["token_time_ratio"], *found["causes"]
            )

    false, found = [], []
    for name, minutes in plays.items():
        paged = [pages.get(f"{name}.{each}".lower()) for each in minutes]
        delays = [at and at - since for at, since in zip(paged[1:], minutes[1:], strict=True)]
        print(f"{name}: paged at {paged[0]}; stretched at {minutes[1:]}, it paged after {delays}")
        false += filter(None, paged[:1])
        found += [each is not None and each > 0 for each in delays]
    print(f"Pages: {len(false)} of {len(plays)} unchanged, {sum(found)} of {len(found)} stretched")
    return bool(false) or np.mean(found) < 0.9


if __name__ == "__main__":
    sys.exit(int(main()))
