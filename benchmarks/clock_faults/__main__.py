"""Kills, stalls, restarts and administrators' pins at random moments of a clock test.

python -m benchmarks.clock_faults [RUNS [FIRST_SEED]]

The tester, the journal and the guard are the real code, on real files. Processes, time and the
driver are simulated, so a process is killed or stalled only where it sleeps or calls the driver.
tests/clock_test/test_random_kills.py kills real ones anywhere.
"""

import sys
import time
from collections import Counter

import structlog

from benchmarks.clock_faults.runs import FAILURES, run


def main(runs=10_000, first_seed=0):
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory(), processors=[_drop])
    totals, failed = Counter(dict.fromkeys(FAILURES, 0)), []
    for seed in range(first_seed, first_seed + runs):
        counts = run(seed)
        totals.update(counts)
        if any(counts[each] for each in FAILURES):
            failed.append(seed)
    print(f"{runs} runs in {time.process_time():.0f} s of CPU")
    for what, count in sorted(totals.items()):
        print(f"{count:8} {what}")
    if failed:
        sys.exit(f"failed seeds: {failed[:20]}")
    if not totals["locks set"]:
        sys.exit("no test got as far as its lock, so this proves nothing")


def _drop(*_):
    raise structlog.DropEvent


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
