"""A week of one-second ticks with the rests skipped, while things keep going wrong.

    python -m benchmarks.endurance [--days N]

The daemon, its NVML worker and the API server are real. Each simulated hour a pod is replaced, an
engine restarts, a GPU is lost for ten minutes and the worker is killed.
"""

import argparse
import itertools
import os
import signal
import time
from contextlib import ExitStack

from benchmarks import processes, rig
from benchmarks.accelerated import Shared
from tests.standins import vllm
from tests.standins.nvml import GPU_IS_LOST
from tests.support.components import ROOT
from tests.support.daemon import Metrics

HOUR_SECONDS = 3600
ENGINES = 2
ROWS = 14


def run(stack, hours):
    path = rig.scratch(stack) / "shared"
    shared = vllm.time = Shared.at(path)
    driver, node = rig.busy_driver(stack, 8), rig.ClusterNode(stack)
    traffic = vllm.steady(batch=1, step_seconds=0.1)
    engines = [stack.enter_context(vllm.FakeVllm(traffic)) for _ in range(ENGINES)]
    for at, engine in enumerate(engines):
        node.add_engine(f"llm-{at}", engine.port, driver.gpus[at])
    program = [rig.install_ours() / "python", ROOT / "benchmarks/accelerated.py", path]
    daemon = rig.ours(stack, program, driver, node.config(cron="0 3 * * *"))
    pid, began = daemon.process.pid, shared.monotonic()
    names = (f"llm-{number}" for number in itertools.count(ENGINES))
    pods = [f"llm-{at}" for at in range(ENGINES)]

    def until(hour):
        while shared.monotonic() - began < hour * HOUR_SECONDS:
            assert daemon.process.poll() is None, daemon.log.read_text()[-4000:]
            daemon.scrape_seconds()
            time.sleep(0.2)

    print(
        "   hour     ticks  daemon MiB  workers MiB  descriptors  tasks  series  GPUs up  engines"
    )
    for hour in range(hours):
        turn = hour % ENGINES
        node.remove_engine(pods[turn])
        pods[turn] = next(names)
        node.add_engine(pods[turn], engines[turn].port, driver.gpus[turn])
        engines[turn - 1].restart()
        lost = driver.gpus[hour % len(driver.gpus)]
        lost.fail(GPU_IS_LOST)
        until(hour + 1 / 6)
        lost.heal()
        until(hour + 1 / 3)
        for worker in processes.family(pid)[1:]:
            os.kill(worker, signal.SIGKILL)
        until(hour + 1)
        if hour == 0 or (hour + 1) % max(hours // ROWS, 1) == 0:
            metrics = Metrics(daemon.page().decode())
            print(
                f"{hour + 1:7} {shared.ticks:9.0f} {processes.mebibytes([pid], 'Rss'):11.1f}"
                f" {processes.mebibytes(processes.family(pid)[1:], 'Rss'):12.1f}"
                f" {processes.descriptors(pid):12} {shared.tasks:6.0f} {len(metrics.samples):7}"
                f" {metrics.total('gpu_up'):8.0f} {metrics.total('engine_up'):8.0f}",
                flush=True,
            )
    errors = [line for line in daemon.log.read_text().splitlines() if '"exception"' in line]
    print(f"{len(errors)} exceptions in the log", *errors[:3], sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=float, default=7)
    with ExitStack() as whole_run:
        run(whole_run, round(24 * parser.parse_args().days))
