"""The simulated fleet as dcgm-exporter's and vLLM's series, with kube-prometheus-stack's labels."""

import functools
import math
from collections.abc import Iterator
from typing import TypeAlias

from gpu_regime.collectors.query_result import TimeSeries
from gpu_regime.demo.fleet import (
    CONTEXT_TOKENS,
    Fleet,
    FleetActivity,
    FleetGpu,
    FleetServing,
    Pod,
)
from gpu_regime.demo.physics import GPU_NAME

Labels: TypeAlias = tuple[tuple[str, str], ...]
# A metric, its labels, and a gauge's value or a counter's rate per second.
Reading: TypeAlias = tuple[str, Labels, float]

_KV_BLOCKS = 25_000
_KV_BLOCK_TOKENS = 16
_OUTPUT_TOKENS = 300
# A prompt token takes this share of a decode step.
_PROMPT_TOKEN_STEPS = 0.004
_WOBBLE_RATIO = 0.015


def readings(fleet: Fleet, at: float) -> Iterator[Reading]:
    """Only what dcgm-exporter exports by default."""
    engines = {}
    for slot, use in fleet.uses(at):
        wobble = 1 + _WOBBLE_RATIO * math.sin(at / 97 + slot.number)
        for pod in use.pods or (None,):
            labels = _gpu_labels(slot, pod)
            for name, value in _gpu_values(use.activity, slot.instance is not None):
                yield name, labels, round(value * wobble, 6) if "PROF" in name else value
            if pod and use.activity.serving:
                engines[pod] = use.activity.serving
    for pod, serving in engines.items():
        yield from _engine_readings(pod, serving)


class FleetHistory:
    """Answers for the fleet as a Prometheus that had scraped it would."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.names = {name for name, _, _ in readings(fleet, fleet.start)}
        self._times = range(0)
        self._series: dict[str, dict[Labels, list[tuple[float, float]]]] = {}

    async def gpu_points(self, name: str, times: range) -> list[TimeSeries]:
        if times != self._times:
            self._times, self._series = times, {each: {} for each in self.names}
            for at in times:
                for metric, labels, value in readings(self._fleet, at):
                    self._series[metric].setdefault(labels, []).append((at, value))
        return [TimeSeries(dict(labels), each) for labels, each in self._series[name].items()]

    engine_points = gpu_points


@functools.cache
def _gpu_labels(slot: FleetGpu, pod: Pod | None) -> Labels:
    labels = {
        "Hostname": slot.node,
        "UUID": slot.uuid,
        "container": "nvidia-dcgm-exporter",
        "device": f"nvidia{slot.number}",
        "endpoint": "gpu-metrics",
        "gpu": str(slot.number),
        "instance": f"{slot.node}:9400",
        "job": "nvidia-dcgm-exporter",
        "modelName": GPU_NAME,
        "namespace": "gpu-operator",
        "pod": f"nvidia-dcgm-exporter-{slot.node}",
        "service": "nvidia-dcgm-exporter",
    }
    if slot.profile:
        labels |= {"GPU_I_ID": str(slot.instance), "GPU_I_PROFILE": slot.profile}
    if pod:
        labels |= {
            "exported_container": "main",
            "exported_namespace": pod.namespace,
            "exported_pod": pod.name,
        }
    return tuple(labels.items())


@functools.cache
def _gpu_values(activity: FleetActivity, is_mig: bool) -> list[tuple[str, float]]:
    values = [
        ("DCGM_FI_PROF_GR_ENGINE_ACTIVE", activity.busy),
        ("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", activity.tensor),
        ("DCGM_FI_PROF_DRAM_ACTIVE", activity.dram),
        # Each MIG instance repeats the whole GPU's power.
        ("DCGM_FI_DEV_POWER_USAGE", 400.0 if is_mig else round(activity.watts, 3)),
    ]
    if not is_mig:
        values += [
            ("DCGM_FI_DEV_GPU_UTIL", round(100 * activity.busy)),
            ("DCGM_FI_DEV_MEM_COPY_UTIL", round(100 * min(activity.dram / 0.77, activity.busy))),
        ]
    return values


@functools.cache
def _engine_readings(pod: Pod, serving: FleetServing) -> list[Reading]:
    labels: Labels = (
        ("container", "main"),
        ("endpoint", "http"),
        ("engine", "0"),
        ("instance", f"{pod.name}:8000"),
        ("job", pod.workload),
        ("model_name", serving.model),
        ("namespace", pod.namespace),
        ("pod", pod.name),
        ("service", pod.workload),
    )
    batch, step, share = serving.batch, serving.step_seconds, serving.prefill_share
    steps = (1 - share) / step if batch else 0.0
    prompt_tokens = share / (step * _PROMPT_TOKEN_STEPS) if batch else 0.0
    requests = batch * steps / _OUTPUT_TOKENS
    values = {
        "num_requests_running": batch,
        "num_requests_waiting": 0,
        "kv_cache_usage_perc": batch * CONTEXT_TOKENS / (_KV_BLOCKS * _KV_BLOCK_TOKENS),
        "iteration_tokens_total_count": steps,
        "generation_tokens_total": batch * steps,
        "prompt_tokens_total": prompt_tokens,
        "request_success_total": requests,
        # A request's first token ends its prefill, and each later one ends a gap.
        "inter_token_latency_seconds_sum": batch * (1 - 1 / _OUTPUT_TOKENS),
        "inter_token_latency_seconds_count": batch * steps - requests,
        "time_to_first_token_seconds_count": requests,
        # A request's prefill spans two steps, with the prompts that those steps carry.
        "request_prefill_time_seconds_sum": 2 * requests * step / (1 - share) + share,
        "request_prefill_kv_computed_tokens_sum": prompt_tokens,
    }
    cache = (*labels, ("block_size", str(_KV_BLOCK_TOKENS)), ("num_gpu_blocks", str(_KV_BLOCKS)))
    return [
        ("vllm:cache_config_info", cache, 1.0),
        *((f"vllm:{name}", labels, float(value)) for name, value in values.items()),
    ]
