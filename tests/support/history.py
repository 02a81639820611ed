"""Loads series into a real Prometheus or VictoriaMetrics, and runs `report` on them."""

import contextlib
import json
import subprocess
from collections import Counter, defaultdict

import numpy as np
from click.testing import CliRunner

from gpu_regime.cli.report import command
from gpu_regime.demo.fleet_traffic import OUTPUT_TOKENS
from tests.support.components import program
from tests.support.prometheus import Prometheus, VictoriaMetrics
from tests.support.waiting import wait_until

# Midnight in UTC, long enough ago for any clock. VictoriaMetrics drops samples from the future.
START = 1_750_032_000
SERVERS = ("prometheus", "victoria-metrics")


def new_series():
    """{(metric, ((label, value), ...)): [(Unix time, value), ...]}"""
    return defaultdict(list)


def fleet_series(fleet, times, totals=None):
    """The simulated fleet's metrics, labels and values at evenly spaced times. NaN is absent.

    `totals` carries the counters from one call to the next.
    """
    yield from fleet.dcgm_series(times)
    engines, totals = {}, {} if totals is None else totals
    for _, (pod, when, _, served) in fleet.uses(times):
        if served:
            engines[pod] = (served, when | engines.get(pod, (None, False))[1])
    for pod, (served, when) in engines.items():
        labels = {"engine": "0", "instance": f"{pod.name}:8000", "job": pod.workload}
        labels |= {"model_name": served.server.model, "namespace": pod.namespace, "pod": pod.name}
        gauges, rates = _vllm_figures(served)
        for name, rate in rates.items():
            grown = np.cumsum(rate * when * (times[1] - times[0])) + totals.get((pod, name), 0)
            gauges[name], totals[pod, name] = grown, grown[-1]
        cache = {"block_size": "16", "num_gpu_blocks": str(served.server.kv_tokens // 16)}
        yield "vllm:cache_config_info", labels | cache, np.where(when, 1, np.nan)
        for name, values in gauges.items():
            yield f"vllm:{name}", labels, np.where(when, values.round(4), np.nan)


def _vllm_figures(served):
    requests, running = served.requests_per_second, served.running
    prompts, busy = served.prompt_tokens_per_second, 1 - np.exp(-running)
    gap = running / np.maximum(requests * OUTPUT_TOKENS, 1e-9)
    gauges = {
        "num_requests_running": running,
        "num_requests_waiting": served.waiting,
        "kv_cache_usage_perc": running * served.context_tokens / served.server.kv_tokens,
    }
    return gauges, {
        "iteration_tokens_total_count": served.steps_per_second,
        "generation_tokens_total": requests * (OUTPUT_TOKENS + 1),
        "prompt_tokens_total": prompts,
        "request_success_total": requests,
        "inter_token_latency_seconds_sum": running,
        "inter_token_latency_seconds_count": requests * OUTPUT_TOKENS,
        "time_to_first_token_seconds_count": requests,
        "time_to_first_token_seconds_sum": requests * served.first_token_seconds,
        # A request's prefill spans two steps, with the prompts that those steps carry.
        "request_prefill_time_seconds_sum": 2 * requests * gap + served.prefill_ratio * busy,
        "request_prefill_kv_computed_tokens_sum": prompts,
    }


def scraped(fleet, seconds):
    """What scraping the simulated fleet this often would have stored."""
    times = np.arange(fleet.start + seconds, fleet.end + 1, seconds, dtype=float)
    series = new_series()
    for name, labels, values in fleet_series(fleet, times):
        kept = ~np.isnan(values)
        points = zip(times[kept].astype(int).tolist(), values[kept].tolist(), strict=True)
        series[name, tuple(labels.items())] += points
    return series


def truth(fleet, seconds):
    """GPU-hours by regime and decode dram%, by (namespace, workload). None is the unallocated."""
    times = np.arange(fleet.start + seconds, fleet.end + 1, seconds, dtype=float)
    hours, dram, tenants = defaultdict(Counter), defaultdict(list), Counter()
    for gpu, use in fleet.uses(times):
        tenants[gpu] += use.when.mean()
    for gpu, (pod, when, work, served) in fleet.uses(times):
        share = int(gpu.profile[0]) / 7 if gpu.profile else 1 / round(tenants[gpu])
        hours[pod and pod[:2]][work.regime] += share * when.sum() * seconds / 3600
        if served and work.regime != "idle":
            dram[pod[:2]].append(served.decode_dram[when])
    return hours, {key: np.concatenate(each).mean() for key, each in dram.items()}


def empty_server(kind, folder, *flags):
    if kind == "victoria-metrics":
        return VictoriaMetrics(folder, "-retentionPeriod=100y", *flags)
    flags = ("--storage.tsdb.retention.time=100y", "--web.enable-remote-write-receiver", *flags)
    return Prometheus(folder, {}, {"groups": []}, flags=flags)


@contextlib.contextmanager
def holding(kind, folder, series, *flags):
    """The URL of a server that has these series."""
    if kind == "prometheus":
        _backfill(folder, series)
    with empty_server(kind, folder, *flags) as server:
        if kind != "prometheus":
            _import(server, series)
        yield f"http://{server.address}"


def _import(server, series):
    def line(name, labels, points):
        times, values = zip(*points, strict=True)
        stamps = [round(1000 * at) for at in times]
        metric = {"__name__": name, **dict(labels)}
        return json.dumps({"metric": metric, "timestamps": stamps, "values": values})

    def is_whole():
        server.flush()
        found = server.api("series", **{"match[]": '{__name__=~".+"}', "start": START})
        return len(found) >= len(series)

    server.post("api/v1/import", "\n".join(line(*k, v) for k, v in series.items()).encode())
    wait_until(is_whole, "VictoriaMetrics to index the series")


def _backfill(folder, series):
    with (folder / "history.txt").open("w") as file:
        for (name, labels), points in series.items():
            pairs = ",".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in labels)
            file.writelines(f"{name}{{{pairs}}} {value} {at}\n" for at, value in points)
        file.write("# EOF\n")
    load = [program("promtool"), "tsdb", "create-blocks-from", "openmetrics"]
    # It reads the whole file again for each block, so ask for few.
    places = ["--max-block-duration=1000h", folder / "history.txt", folder / "data"]
    subprocess.run([*load, *places], check=True, capture_output=True)
    (folder / "history.txt").unlink()


def run_report(*arguments):
    """What it prints."""
    result = CliRunner().invoke(command, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def report_on(url, start, end, *arguments):
    span = ("--since", int(start), "--until", int(end))
    return json.loads(run_report("--prometheus", url, *span, "--json", *arguments))


def rows_of(report):
    return {(row["namespace"], row["workload"]): row for row in report["workloads"]}
