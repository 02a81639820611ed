"""A month of one-second ticks with the rests skipped, while things keep going wrong.

    python -m benchmarks.endurance [--days N] [--gpus N] [--interval SECONDS]

The daemon, its NVML worker and the API server are real. Twice a day a new pod serves for half an
hour, its engine restarts, and a GPU is lost for five minutes. In the first week the worker is
killed too. After that it is left alone, so that a slow leak in it would show.
"""

import argparse
import os
import signal
import sys
import time
from contextlib import ExitStack

from benchmarks import processes, rig
from benchmarks.accelerated import TEST_HOUR, Shared
from tests.standins import vllm
from tests.standins.nvml import GPU_IS_LOST
from tests.support.components import ROOT
from tests.support.daemon import Metrics

DAY_MINUTES = 24 * 60
ROUNDS_A_DAY = 2
KILLING_DAYS = 7
WORKER_DAYS_WANTED = 7
# From the end of the second day, by when a clock test has run and every library is loaded.
FLAT_MIB = 2.0


class Run:
    def __init__(self, stack, gpus, interval_seconds):
        path = rig.scratch(stack) / "shared"
        self._shared = vllm.time = Shared.at(path)
        self._driver, self._node = rig.busy_driver(stack, gpus), rig.ClusterNode(stack)
        self._driver.allow_gpm_at_any_rate()
        self._engine = stack.enter_context(vllm.FakeVllm(vllm.steady(batch=1, step_seconds=0.1)))
        program = [rig.install_ours() / "python", ROOT / "benchmarks/accelerated.py", path]
        config = self._node.config(cron=f"0 {TEST_HOUR} * * *") | {
            "interval": f"{interval_seconds}s"
        }
        config["perturbation"]["phase"] = f"{max(20, 8 * interval_seconds)}s"
        self.daemon = rig.ours(stack, program, self._driver, config)
        self._began = self._shared.monotonic()
        self._decode_seconds = 0.0
        self._first_seen = {}  # the day on which each child process was first seen

    def days(self):
        return (self._shared.monotonic() - self._began) / 60 / DAY_MINUTES

    def wait(self, minutes):
        until = self.days() + minutes / DAY_MINUTES
        while self.days() < until:
            assert self.daemon.process.poll() is None, self.daemon.log.read_text()[-4000:]
            self.daemon.scrape_seconds()
            time.sleep(0.2)

    def make_trouble(self, number):
        gpus = self._driver.gpus
        self._engine.restart()  # or it would first simulate the hours in which nobody scraped it
        self._node.add_engine(f"llm-{number}", self._engine.port, gpus[number % len(gpus)])
        self.wait(15)
        self._engine.restart()
        self.wait(15)
        self._decode_seconds += Metrics(self.daemon.page().decode()).total("decode_seconds_total")
        self._node.remove_engine(f"llm-{number}")
        lost = gpus[number // 2 % len(gpus)]
        lost.fail(GPU_IS_LOST)
        self.wait(5)
        lost.heal()
        self.wait(10)
        if number < KILLING_DAYS * ROUNDS_A_DAY:
            for worker in self._children():
                os.kill(worker, signal.SIGKILL)
            self.wait(10)
        self._oldest_child()

    def measure(self):
        pid, worker = self.daemon.process.pid, self._oldest_child()
        metrics = Metrics(self.daemon.page().decode())
        return {
            "day": self.days(),
            "ticks": int(self._shared.ticks),
            "daemon MiB": processes.mebibytes([pid], "Rss"),
            "worker MiB": processes.mebibytes([worker], "Rss"),
            "worker days": self.days() - self._first_seen[worker],
            "descriptors": processes.descriptors(pid),
            "tasks": int(self._shared.tasks),
            "series": len(metrics.samples),
            "GPUs up": int(metrics.total("gpu_up")),
            "decode hours": self._decode_seconds / 3600,
            "CPU seconds": processes.cpu_seconds(pid),
        }

    def _children(self):
        return processes.family(self.daemon.process.pid)[1:]

    def _oldest_child(self):
        while not self._children():
            self.wait(1)
        self._first_seen = {pid: self._first_seen.get(pid, self.days()) for pid in self._children()}
        return min(self._first_seen, key=self._first_seen.get)


def daily_rows(run, days):
    rows = []
    for number in range(days * ROUNDS_A_DAY):
        run.make_trouble(number)
        run.wait(((number + 1) / ROUNDS_A_DAY - run.days()) * DAY_MINUTES)
        if (number + 1) % ROUNDS_A_DAY == 0:
            rows.append(run.measure())
            if len(rows) == 1:
                print(*(f"{name:>12}" for name in rows[0]))
            print(*(f"{round(value, 1):12}" for value in rows[-1].values()), flush=True)
    return rows


def held(rows, log):
    tests = log.count("clock test finished")
    print(f"{tests} clock tests finished")
    errors = [line for line in log.splitlines() if '"exception"' in line]
    print(f"{len(errors)} exceptions in the log", *errors[:3], sep="\n")
    worker_days = max(row["worker days"] for row in rows)
    print(f"the longest-lived worker lasted {worker_days:.1f} days")
    growths = []
    for name in ("daemon MiB", "worker MiB"):
        sizes = [row[name] for row in rows[1:] or rows]
        growths.append(max(sizes) - sizes[0])
        print(f"{name}: at most {growths[-1]:.1f} over the second day's")
    long_enough = worker_days >= min(WORKER_DAYS_WANTED, len(rows) - KILLING_DAYS - 1)
    has_worked = tests > 0 and rows[-1]["decode hours"] > 0
    return has_worked and not errors and long_enough and max(growths) <= FLAT_MIB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--gpus", type=int, default=2)
    parser.add_argument("--interval", type=int, default=1)
    arguments = parser.parse_args()
    with ExitStack() as whole_run:
        month = Run(whole_run, arguments.gpus, arguments.interval)
        sys.exit(not held(daily_rows(month, arguments.days), month.daemon.log.read_text()))
