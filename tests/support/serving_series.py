"""A replica's load as the series that Prometheus would have scraped, in the form of history.py."""

import asyncio

import numpy as np
from msgspec import structs

from gpu_regime.fleet.prometheus.client import Client
from gpu_regime.fleet.prometheus.target import server_at
from gpu_regime.fleet.serving.reader import history_times, read_replicas

KV_TOKENS = 450_000
H100 = "NVIDIA H100 80GB HBM3"


class Scraper:
    """Scrapes one target every so many seconds, for as long as its load has windows."""

    def __init__(self, series, load, labels, every=15, phase=0):
        self.series, self.load, self.labels = series, load, labels
        times = np.arange(load.end[0] - load.seconds[0] + phase, load.end[-1] + 1, every)
        windows = np.searchsorted(load.end, times)
        seen = times >= (load.end - load.seconds)[windows]
        self.times, self._windows = times[seen], windows[seen]

    def gauge(self, name, values, /, **labels):
        self._put(name, np.broadcast_to(values, len(self.load))[self._windows], labels)

    def counter(self, name, rates, /, **labels):
        load, rates = self.load, np.broadcast_to(rates, len(self.load)).astype(float)
        if not np.isnan(rates).all():
            rates = np.nan_to_num(rates)
            totals = np.cumsum(rates * load.seconds)[self._windows]
            self._put(
                name, totals - (load.end[self._windows] - self.times) * rates[self._windows], labels
            )

    def _put(self, name, values, labels):
        known = ~np.isnan(values)
        if known.any():
            pairs = tuple((k, str(v)) for k, v in (self.labels | labels).items() if v is not None)
            rounded = np.maximum(values[known].astype(float), 0).round(7).tolist()
            points = zip(self.times[known].tolist(), rounded, strict=True)
            self.series.setdefault((name, pairs), []).extend(points)


def _steps(load):
    return load.tokens_per_second / np.nan_to_num(load.tokens_per_step, nan=1)


def vllm(series, load, pod, *, prefix="vllm:", every=15, phase=0, kv_tokens=KV_TOKENS, **labels):
    target = {"job": "vllm", "instance": f"{pod}:8000", "namespace": "prod", "pod": pod}
    scraper = Scraper(
        series, load, target | {"engine": 0, "model_name": "m"} | labels, every, phase
    )
    requests = load.requests_per_second
    for name, rates in {
        "inter_token_latency_seconds_sum": load.decoding,
        "inter_token_latency_seconds_count": _steps(load),
        "generation_tokens_total": load.tokens_per_second + np.nan_to_num(requests),
        "iteration_tokens_total_count": load.steps_per_second,
        "prompt_tokens_total": load.prompt_tokens_per_second,
        "time_to_first_token_seconds_count": requests,
        "time_to_first_token_seconds_sum": requests * load.first_token_seconds,
        "num_preemptions_total": load.preemptions_per_second,
    }.items():
        scraper.counter(prefix + name, rates)
    for reason, share in (("stop", 0.75), ("length", 0.25)):
        scraper.counter(f"{prefix}request_success_total", requests * share, finished_reason=reason)
    cached = np.nan_to_num(load.context_tokens * load.running)
    scraper.gauge(f"{prefix}num_requests_running", load.running)
    scraper.gauge(f"{prefix}num_requests_waiting", load.waiting)
    scraper.gauge(f"{prefix}kv_cache_usage_perc", cached / (kv_tokens or KV_TOKENS))
    if kv_tokens:
        scraper.gauge(
            f"{prefix}cache_config_info", 1, model_name=None, kv_cache_size_tokens=kv_tokens
        )


def dcgm(series, load, pod, gpus=1, name="DCGM_FI_PROF_DRAM_ACTIVE", model=H100, **labels):
    for gpu in range(gpus):
        own = {"UUID": f"GPU-{pod}-{gpu}", "gpu": gpu, "modelName": model, "Hostname": f"of-{pod}"}
        owner = {"exported_namespace": "prod", "exported_pod": pod, "pod": "dcgm-exporter-x"}
        Scraper(series, load, own | owner | labels, 30).gauge(name, load.dram_active_ratio)


def daemon(series, load, pod, workload, revision=None, gpus=1, node=None, engine_id=None, **labels):
    """Our daemon's series for one engine. With no pod, it runs outside Kubernetes."""
    node, engine_id = node or f"of-{pod}", engine_id or f"prod/{pod}"
    scraper = Scraper(series, load, {"job": "gpu-regime", "instance": f"{node}:10940", **labels})
    space = pod and "prod"
    owner = {"workload_namespace": space, "workload": workload, "revision": revision}
    for gpu in range(gpus):
        own = {"uuid": f"GPU-{pod or engine_id}-{gpu}", "gpu": gpu}
        scraper.gauge("gpu_regime_workload_info", 1, **own, **owner, engine="vllm", model="m")
        scraper.gauge("gpu_regime_gpu_info", 1, **own, name=H100)
        scraper.gauge("gpu_regime_engine_info", 1, **own, engine_id=engine_id)
        scraper.gauge("gpu_regime_dram_active_ratio", load.dram_active_ratio, **own)
        if pod:
            scraper.gauge(
                "gpu_regime_pod_info", 1, **own, workload_namespace=space, workload_pod=pod
            )
    for name, rates in {
        "seconds": 1,
        "inter_token_seconds": load.decoding,
        "tokens": load.tokens_per_second,
        "steps": load.steps_per_second,
        "request_steps": _steps(load),
        "prompt_tokens": load.prompt_tokens_per_second,
        "requests": load.requests_per_second,
        "running_seconds": load.running,
        "waiting_seconds": load.waiting,
        "kv_usage_seconds": load.kv_usage_ratio,
        "cached_token_seconds": load.context_tokens * load.running,
    }.items():
        scraper.counter(f"gpu_regime_traffic_{name}_total", rates, engine_id=engine_id)


def moved(load, seconds):
    return structs.replace(load, end=load.end + seconds)


def replicas_in(url, start, end, selector=""):
    async def read():
        async with Client(server_at(url, selector=selector)) as client:
            return await read_replicas(client, history_times(start, end))

    return asyncio.run(read())
