"""Times the fleet service on a real Prometheus that holds a week of a large fleet.

    python -m benchmarks.fleet_service [ENGINES [ENGINES_IN_A_WORKLOAD]]

Each engine is a vLLM on four GPUs, which dcgm-exporter and our daemon show too, every 30 s. One
in twenty shows only through the daemon. The store holds every sample of the week, in blocks of the
lengths that Prometheus gives them.
The exit status is 1 if a pass takes over 20 s or 500 MiB, or a cold start over 5 minutes.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.tsdb_blocks import Blocks
from tests.support.components import GPU_REGIME
from tests.support.daemon import Metrics
from tests.support.history import empty_server
from tests.support.serving_series import H100, KV_TOKENS
from tests.support.serving_simulator import MODELS, Simulated, slowed
from tests.support.waiting import free_port

PASS_SECONDS, COLD_SECONDS, MEBIBYTES = 20, 300, 500
WEEK, SCRAPE_SECONDS, GPUS = 7 * 86400, 30, 4
AHEAD_SECONDS = 1800  # samples run on past the present, for the passes that are timed
# Under its default retention, Prometheus compacts blocks of 2 hours into ones of 6, and then 18.
BLOCK_HOURS = (*[18] * 9, 6, 2, 2)
NO_COMPACTION = ("--storage.tsdb.min-block-duration=2h", "--storage.tsdb.max-block-duration=2h")
TAPES, TAPE_MINUTES = 8, 720
UNSCRAPED_EVERY = 20
SLOW_EVERY = 50  # one workload in this many is slower for the last half hour


def tape(costs, seed):
    """Half a day of one replica: its counters' rates and its gauges, minute by minute."""
    rates = 3 + 1.5 * np.sin(np.arange(TAPE_MINUTES) * 2 * np.pi / TAPE_MINUTES * 6)
    load = Simulated(costs, seed).run(TAPE_MINUTES, rates).load()
    requests, prompts = load.requests_per_second, load.prompt_tokens_per_second
    counters = {
        "inter_token_latency_seconds_sum": load.decoding,
        "inter_token_latency_seconds_count": load.tokens_per_second,
        "generation_tokens_total": load.tokens_per_second + requests,
        "iteration_tokens_total_count": load.steps_per_second,
        "prompt_tokens_total": prompts,
        "prompt_tokens_by_source_total source=local_compute": prompts,
        "request_prefill_time_seconds_sum": requests * load.first_token_seconds,
        "request_prefill_kv_computed_tokens_sum": prompts,
        "time_to_first_token_seconds_sum": requests * load.first_token_seconds,
        "time_to_first_token_seconds_count": requests,
        "prefix_cache_queries_total": prompts,
        "prefix_cache_hits_total": 0 * prompts,
        "num_preemptions_total": load.preemptions_per_second,
        "request_success_total finished_reason=stop": requests,
        **{f"request_success_total finished_reason={x}": 0 * requests for x in "abcd"},
    }
    gauges = {
        "vllm:num_requests_running": load.running,
        "vllm:num_requests_waiting": load.waiting,
        "vllm:kv_cache_usage_perc": load.kv_usage_ratio,
        "dram": load.dram_active_ratio,
        "one": 1 + 0 * requests,
        "zero": 0 * requests,
    }
    traffic = {
        "seconds": gauges["one"],
        "inter_token_seconds": load.decoding,
        **dict.fromkeys(("tokens", "request_steps"), load.tokens_per_second),
        "steps": load.steps_per_second,
        "prompt_tokens": prompts,
        **dict.fromkeys(("requests", "first_tokens"), requests),
        "first_token_seconds": requests * load.first_token_seconds,
        "preemptions": load.preemptions_per_second,
        "running_seconds": load.running,
        "waiting_seconds": load.waiting,
        "kv_usage_seconds": load.kv_usage_ratio,
        "cached_token_seconds": load.context_tokens * load.running,
        "finished_context_tokens": load.context_tokens * requests,
    }
    counters = {f"vllm:{name}": each for name, each in counters.items()}
    return counters | {f"gpu_regime_traffic_{k}_total": v for k, v in traffic.items()}, gauges


def labels_of(engine, size, figures):
    """(labels, the name of its figure) for each series about one engine that the service reads."""
    workload, node = f"w{engine // size}", f"node-{engine // 2}"
    pod = f"{workload}-7d9c8b6f54-{engine:05}"
    own = {"job": "vllm", "instance": f"{pod}:8000", "namespace": "prod", "pod": pod}
    own |= {"container": "vllm", "endpoint": "http", "engine": "0", "model_name": "m"}
    daemon = {"node": node, "instance": f"{node}:10940"}
    for figure in figures:
        name, *more = figure.split()
        if name.startswith("gpu_regime"):
            yield daemon | {"__name__": name, "engine_id": f"prod/{pod}"}, figure
        elif name.startswith("vllm:") and engine % UNSCRAPED_EVERY:
            yield own | {"__name__": name} | dict(each.split("=") for each in more), figure
    size_label = {"kv_cache_size_tokens": str(KV_TOKENS)}
    yield own | {"__name__": "vllm:cache_config_info"} | size_label, "one"
    holder = {"workload_namespace": "prod"}
    for gpu in range(GPUS):
        uuid = f"GPU-{engine:08}-0000-0000-0000-{gpu:012}"
        dcgm = {"UUID": uuid, "gpu": str(gpu), "modelName": H100, "Hostname": node}
        dcgm |= {"instance": f"{node}:9400", "exported_namespace": "prod", "exported_pod": pod}
        yield dcgm | {"__name__": "DCGM_FI_PROF_DRAM_ACTIVE"}, "dram"
        yield dcgm | {"__name__": "DCGM_FI_DEV_GPU_UTIL"}, "one"
        ours = daemon | {"uuid": uuid, "gpu": str(gpu)}
        owner = {"workload": workload, "revision": "7d9c8b6f54", "engine": "vllm", "model": "m"}
        for name, more, figure in (
            ("workload_info", holder | owner, "one"),
            ("pod_info", holder | {"workload_pod": pod}, "one"),
            ("engine_info", {"engine_id": f"prod/{pod}"}, "one"),
            ("gpu_info", {"name": H100}, "one"),
            ("dram_active_ratio", {}, "dram"),
            *(
                ("throttled_seconds_total", {"reason": each}, "zero")
                for each in ("thermal", "hardware_slowdown", "power_brake")
            ),
        ):
            yield ours | more | {"__name__": f"gpu_regime_{name}"}, figure


def write_week(folder, engines, size, now):
    edges = (now + AHEAD_SECONDS) // 60 * 60 - 3600 * np.cumsum([0, *BLOCK_HOURS[::-1]])[::-1]
    start, times = edges[0], np.arange(edges[0], edges[-1], SCRAPE_SECONDS)
    minutes = np.arange((times[-1] - start) // 60 + 2)
    slow = slowed(MODELS["dense"], "gaps", 1.4, 3)
    tapes = [tape(MODELS["dense"], seed) for seed in range(TAPES)]
    tapes.append(tape(slow, TAPES))

    def values(number, kind, name):
        rates = tapes[number % TAPES][kind][name][minutes % TAPE_MINUTES].astype(float)
        late = tapes[number][kind][name][minutes % TAPE_MINUTES]
        rates = np.nan_to_num(np.where(start + 60 * minutes > now - 1800, late, rates))
        if kind:
            return rates[(times - start - 1) // 60]
        return np.interp(times, start + 60 * minutes, 60 * (np.cumsum(rates) - rates))

    columns = {
        (number, name): values(number, kind, name)
        for number, each in enumerate(tapes)
        for kind in (0, 1)
        for name in each[kind]
    }
    stored = [
        (labels, (TAPES if engine // size % SLOW_EVERY == 0 else engine % TAPES, figure))
        for engine in range(engines)
        for labels, figure in labels_of(engine, size, [*tapes[0][0], *tapes[0][1]])
    ]
    blocks = Blocks(folder, stored)
    for first, last in pairwise(edges.tolist()):
        some = slice(*times.searchsorted((first, last)))
        blocks.write(range(first, last, SCRAPE_SECONDS), {k: v[some] for k, v in columns.items()})
    return len(stored), len(times)


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def time_passes(prometheus):
    """The cold start's figures and then each later pass's, and the service's peak memory."""
    address = f"127.0.0.1:{free_port()}"
    command = [GPU_REGIME, "fleet", "--prometheus", prometheus.address, "--listen", address]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    passes, last, used = [], None, np.array([0, cpu_seconds(prometheus.process)])
    with subprocess.Popen(command) as service:
        while len(passes) < 3 and service.poll() is None:
            time.sleep(10)
            with opener.open(f"http://{address}/metrics") as reply:
                metrics = Metrics(reply.read().decode())
            if (at := metrics.value("fleet_last_success_timestamp_seconds")) != last:
                last, before = at, used
                used = np.array([cpu_seconds(service), cpu_seconds(prometheus.process)])
                passes.append((metrics.value("fleet_pass_duration_seconds"), *(used - before)))
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{service.pid}/status").read_text())
        service.terminate()
    return passes, int(peak[1]) / 1024, metrics


def main(engines=2500, size=10):
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        count, samples = write_week(Path(folder) / "data", engines, size, int(time.time()))
        print(f"{engines} engines on {GPUS * engines} GPUs: {count} series of {samples} samples")
        with empty_server("prometheus", Path(folder), *NO_COMPACTION) as store:
            passes, mebibytes, metrics = time_passes(store)
    print("seconds, and CPU seconds of the service with its scrapes and of Prometheus:")
    for number, figures in enumerate(passes):
        print("  {:6.1f} {:6.1f} {:6.1f}".format(*figures), "pass" if number else "cold start")
    workloads, slower = metrics.value("fleet_workloads"), metrics.total("workload_slower")
    print(f"{mebibytes:.0f} MiB at the peak; {slower:.0f} of {workloads:.0f} workloads are slower")
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[1]:.1f}")
    slowest = max(seconds for seconds, *_ in passes[1:])
    return passes[0][0] > COLD_SECONDS or slowest > PASS_SECONDS or mebibytes > MEBIBYTES


if __name__ == "__main__":
    sys.exit(main(*(int(each) for each in sys.argv[1:])))
