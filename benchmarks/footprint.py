"""CPU, memory and scrape time beside two other exporters, on the stand-in driver.

    python -m benchmarks.footprint [--seconds N] [--against CHECKOUT] [SCENE ...]

Every exporter samples each second and is scraped every 15 s. Ours is summed over its processes,
and reads one engine too. With --against, another version of ours runs beside the peers.
"""

import argparse
import functools
import os
import statistics
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from benchmarks import processes, rig
from tests.standins.vllm import FakeVllm, steady
from tests.support.components import ROOT
from tests.support.daemon import Metrics
from tests.support.waiting import wait_until

GPUS = 8
SCRAPE_SECONDS = 15
WARM_UP_SECONDS = 15
PAGE_BYTES = 100_000
SCRAPES_TIMED = 25


def cpu_percent(exporters, seconds):
    """Of one core, for each, over the same stretch of time."""
    time.sleep(WARM_UP_SECONDS)
    for each in exporters:
        each.scrape_seconds()
    before = [processes.cpu_seconds(each.process.pid) for each in exporters]
    began = time.monotonic()
    for _ in range(max(seconds // SCRAPE_SECONDS, 1)):
        time.sleep(SCRAPE_SECONDS)
        for each in exporters:
            each.scrape_seconds()
    elapsed = time.monotonic() - began
    after = [processes.cpu_seconds(each.process.pid) for each in exporters]
    return [100 * (end - start) / elapsed for start, end in zip(before, after, strict=True)]


def scrape_ms(exporters):
    """For each, the median time at the client and the median CPU time in the server."""
    times = [[] for _ in exporters]
    for _ in range(SCRAPES_TIMED):
        # We reuse a page within a tick, which a real scraper never gains from.
        time.sleep(1.1)
        for each, own in zip(exporters, times, strict=True):
            before = processes.own_cpu_seconds(each.process.pid)
            seconds = each.scrape_seconds()
            time.sleep(0.02)
            own.append((seconds, processes.own_cpu_seconds(each.process.pid) - before))
    return [[1000 * statistics.median(kind) for kind in zip(*own, strict=True)] for own in times]


def memory(exporter, kind="Pss"):
    return processes.mebibytes(processes.family(exporter.process.pid), kind)


def alone(exporter):
    return processes.mebibytes_alone(processes.family(exporter.process.pid))


def engines(stack):
    traffic = steady(batch=4, step_seconds=0.02)
    return [stack.enter_context(FakeVllm(traffic, page_bytes=PAGE_BYTES)) for _ in range(GPUS)]


def peers(stack, program, seconds, against=None):
    driver = rig.busy_driver(stack, GPUS)
    engine = stack.enter_context(FakeVllm(steady(4, 0.02), page_bytes=PAGE_BYTES))
    config = {"engines": [{"url": engine.url, "gpus": list(range(GPUS))}]}
    running = {"gpu-regime": rig.ours(stack, program, driver, config)}
    if against:
        other = [rig.install_ours(against, "against") / "gpu-regime"]
        running["the other version"] = rig.ours(stack, other, driver, config)
    for name, version in rig.PEERS.items():
        start = [rig.install(name, f"{name}=={version}") / "python", ROOT / "benchmarks/peer.py"]
        running[name] = rig.Exporter(stack, lambda port: [*start, name, str(port)], driver)  # noqa: B023
    cpu_percents = cpu_percent(running.values(), seconds)
    figures = {
        name: (cpu, memory(each), alone(each), memory(each, "Rss"), *scrape, len(each.series()))
        for (name, each), cpu, scrape in zip(
            running.items(), cpu_percents, scrape_ms(running.values()), strict=True
        )
    }
    for name in list(running)[1:]:
        pairs = zip(figures["gpu-regime"], figures[name], strict=True)
        figures[f"ours over {name}"] = [ours / theirs for ours, theirs in pairs]
    titles = ("CPU %", "PSS MiB", "alone MiB", "RSS MiB", "scrape ms", "its CPU ms", "series")
    print(f"{'':28}", *(f"{title:>10}" for title in titles))
    for name, row in figures.items():
        print(f"{name:28}", *(f"{figure:10.3g}" for figure in row))
    driver.hang()
    wait_until(driver.hung_calls, "a call to hang")
    print(f"our scrape as NVML hangs: {scrape_ms([running['gpu-regime']])[0][0]:.2f} ms")
    driver.release()


def size(stack, program, seconds):
    static = [{"url": each.url, "gpus": [at]} for at, each in enumerate(engines(stack))]
    plain = rig.ours(stack, program, rig.busy_driver(stack, GPUS))
    serving = rig.ours(stack, program, rig.busy_driver(stack, GPUS), {"engines": static})
    driver = rig.busy_driver(stack, 10 * GPUS)
    large = rig.ours(stack, program, driver)
    time.sleep(WARM_UP_SECONDS)
    began, before = time.monotonic(), driver.gpus[-1].calls("nvmlDeviceGetUtilizationRates")
    base, with_engines, tenfold = cpu_percent([plain, serving, large], seconds)
    samples = driver.gpus[-1].calls("nvmlDeviceGetUtilizationRates") - before
    elapsed = time.monotonic() - began
    assert Metrics(serving.page().decode()).total("engine_up") == GPUS
    assert Metrics(large.page().decode()).total("gpu_up") == 10 * GPUS
    print(f"each engine with a 100 KB page: {(with_engines - base) / GPUS:.3f}% of a core")
    print(f"80 GPUs: {tenfold:.2f}% of a core, {tenfold / base:.1f} times that of 8")
    print(f"80 GPUs: {samples} samples of the last one in {elapsed:.1f} s")


def cluster(stack, program, seconds):
    driver, node = rig.busy_driver(stack, GPUS), rig.ClusterNode(stack)
    for at, engine in enumerate(engines(stack)):
        node.add_engine(f"llm-{at}", engine.port, driver.gpus[at])
    exporter = rig.ours(stack, program, driver, node.config(cron="* * * * *"))
    readings = []
    began = time.monotonic()
    while time.monotonic() - began < max(seconds, 120):
        time.sleep(3)
        locked = any(gpu.lock for gpu in driver.gpus)
        readings.append((locked, memory(exporter), memory(exporter, "Rss")))
        exporter.scrape_seconds()
    metrics = Metrics(exporter.page().decode())
    assert metrics.total("engine_up") == GPUS
    assert metrics.series("perturbation_result_info"), exporter.log.read_text()
    for locked, moment in ((False, "outside a lock"), (True, "during a lock")):
        pss, rss = max(each[1:] for each in readings if each[0] is locked)
        print(f"Kubernetes, 8 engines, clock test, peak {moment}: PSS {pss:.1f}, RSS {rss:.1f} MiB")
    per_gpu = Counter(each.labels["uuid"] for each in metrics.samples if "uuid" in each.labels)
    print(f"most series on one GPU, with no model given: {max(per_gpu.values())}")


SCENES = {each.__name__: each for each in (peers, size, cluster)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=120, help="of each CPU measurement")
    parser.add_argument("--against", type=Path, help="a checkout of another version")
    parser.add_argument("scenes", nargs="*", help=f"any of {', '.join(SCENES)}")
    arguments = parser.parse_args()
    SCENES["peers"] = functools.partial(peers, against=arguments.against)
    installed = [rig.install_ours() / "gpu-regime"]
    for scene in arguments.scenes or SCENES:
        print(f"\n== {scene} (load average {os.getloadavg()[0]:.1f})", flush=True)
        with ExitStack() as scene_stack:
            SCENES[scene](scene_stack, installed, arguments.seconds)
