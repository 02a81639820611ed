"""Decode health, what each engine's users get, and the live roofline."""

from gpu_regime.core.metric_specs import Metric, Reading, Report, by_label, of_gpu, of_node
from gpu_regime.core.snapshot import GpuStatus

# The fields of TokenTotals. Each is a counter of its name.
_ENGINE_DECODE = {
    "seconds": "The engine's decode time, judged or not, without prefill.",
    "tokens": "Tokens decoded in that time. Each GPU of a rank has all of them.",
    "request_seconds": "That time, summed over requests. Over the seconds it is the batch, "
    "and over the tokens the decode-only time per token.",
    "request_steps": "Steps in that time, summed over requests. "
    "Tokens over this is above 1 under speculation.",
    "cached_token_seconds": "That time, weighted by the tokens in the KV cache. "
    "Over the request-seconds it is the context length.",
}
# And so are those of TrafficTotals.
_TRAFFIC = {
    "seconds": "Time in which this scheduler was read. The other traffic counters cover it.",
    "inter_token_seconds": "Time that requests spent between tokens, with the prefill that "
    "interrupts them. Over traffic_tokens_total it is the inter-token latency that users get.",
    "tokens": "Tokens generated, without each request's first.",
    "steps": "Steps by the engine's own count, which several API servers inflate.",
    "request_steps": "Decode steps, summed over requests.",
    "prompt_tokens": "Prompt tokens computed, so without prefix-cache hits.",
    "requests": "Requests finished.",
    "first_token_seconds": "Time to first token, summed over requests.",
    "first_tokens": "Requests that have had their first token.",
    "preemptions": "Running requests that were sent back to the queue.",
    "prefix_hit_tokens": "Prompt tokens found in the prefix cache.",
    "prefix_query_tokens": "Prompt tokens looked up in the prefix cache.",
    "running_seconds": "Time weighted by the running requests.",
    "waiting_seconds": "Time weighted by the waiting requests.",
    "kv_usage_seconds": "Time weighted by the share of the KV cache in use.",
    "cached_token_seconds": "Time weighted by the tokens in the KV cache.",
    "finished_context_tokens": "Finished requests' prompts and half their output. "
    "Over the requests it is the context.",
}


def _by_batch(name: str, text: str, field: str, table: str = "by_batch") -> Metric[Report]:
    """A field of each record in that table of DecodeHealth."""

    def read(gpu: GpuStatus) -> Reading:
        totals = getattr(gpu.decode, table) if gpu.decode else {}
        return {(batch,): getattr(each, field) for batch, each in totals.items()}

    return of_gpu(name, text, read, ("batch",))


def _engine_decode(field: str) -> Metric[Report]:
    name = f"engine_decode_{field}_total"
    return _by_batch(name, _ENGINE_DECODE[field], field, "tokens_by_batch")


def _traffic(field: str) -> Metric[Report]:
    def read(report: Report) -> Reading:
        return {
            (engine.id, rank): getattr(each, field)
            for engine in report.snapshot.engines
            for rank, each in engine.traffic.items()
        }

    return of_node(f"traffic_{field}_total", _TRAFFIC[field], read, ("engine_id", "rank"))


METRICS: tuple[Metric[Report], ...] = (
    of_gpu(
        "decode_dram_active_ratio",
        "Decode dram%: DRAM activity over the window, with prefill and idle time taken out.",
        lambda gpu: gpu.decode.dram_ratio if gpu.decode else None,
    ),
    _by_batch(
        "decode_seconds_total",
        "Busy time in which decode was judged, with the prefill in it, by batch size.",
        "seconds",
    ),
    _by_batch(
        "decode_dram_active_seconds_total",
        "That time, weighted by decode's DRAM activity. Over decode_seconds_total it is dram%.",
        "dram_seconds",
    ),
    _by_batch(
        "decode_steps_total",
        "Steps that would fill that time. decode_seconds_total over it is the decode-only step.",
        "steps",
    ),
    of_gpu(
        "decode_dram_threshold_ratio",
        "The decode dram% under which this GPU's workload is unhealthy.",
        lambda gpu: gpu.threshold_ratio,
    ),
    of_gpu(
        "decode_observable",
        "Whether decode could be judged here.",
        lambda gpu: gpu.decode.blindness is None if gpu.decode else None,
    ),
    of_gpu(
        "decode_unobservable_info",
        "Why decode_observable is 0.",
        lambda gpu: {(gpu.decode.blindness,): 1} if gpu.decode and gpu.decode.blindness else None,
        ("reason",),
    ),
    of_gpu(
        "engine_busy_seconds_total",
        "Time in which an engine here had requests in flight, to compare with the judged time.",
        lambda gpu: gpu.decode.busy_seconds if gpu.decode else None,
    ),
    of_gpu(
        "engine_phase_seconds_total",
        "The engine's time in decode, prefill and idle.",
        lambda gpu: by_label(gpu.decode.phase_seconds) if gpu.decode else None,
        ("phase",),
    ),
    of_gpu(
        "engine_generated_tokens_total",
        "Tokens generated. An engine's are divided among its GPUs, so GPUs can be summed.",
        lambda gpu: gpu.decode.generated_tokens if gpu.decode else None,
    ),
    *map(_engine_decode, _ENGINE_DECODE),
    of_gpu(
        "engine_stalled",
        "1 when an engine here has had requests in flight and no step for decode.stall_after.",
        lambda gpu: gpu.decode.stalled if gpu.decode else None,
    ),
    of_gpu(
        "engine_info",
        "Each engine on this GPU. The GPUs of a tensor-parallel group share an engine_id.",
        lambda gpu: {(engine.id,): 1 for engine in gpu.engines},
        ("engine_id",),
    ),
    of_gpu(
        "decode_batch_size",
        "Requests in each recent decode step.",
        lambda gpu: {(engine.id,): engine.batch_size for engine in gpu.engines if gpu.decode},
        ("engine_id",),
    ),
    of_gpu(
        "decode_step_duration_seconds",
        "Time of each recent step, decode only: users also wait for the prefill between steps.",
        lambda gpu: {(engine.id,): engine.step_seconds for engine in gpu.engines if gpu.decode},
        ("engine_id",),
    ),
    *map(_traffic, _TRAFFIC),
    of_gpu(
        "roofline_intensity_flops_per_byte",
        "Arithmetic intensity of a decode step at the current batch and context.",
        lambda gpu: gpu.roofline.intensity if gpu.roofline else None,
    ),
    of_gpu(
        "roofline_ridge_flops_per_byte",
        "The intensity above which this GPU is compute-bound at the model's precision.",
        lambda gpu: gpu.roofline.ridge if gpu.roofline else None,
    ),
    of_gpu(
        "roofline_step_over_floor",
        "Step time as a multiple of the shortest that the GPU's peaks allow.",
        lambda gpu: gpu.roofline.step_over_floor if gpu.roofline else None,
    ),
    of_gpu(
        "model_bandwidth_utilization_ratio",
        "MBU: weight and KV bytes that the steps must read each second, over peak bandwidth. "
        "With no model given, the bytes are vLLM's own estimate, which includes prefill.",
        lambda gpu: gpu.roofline.mbu_ratio if gpu.roofline else None,
    ),
    of_gpu(
        "model_flops_utilization_ratio",
        "MFU: FLOPs that the decode steps need each second, over peak FLOPs.",
        lambda gpu: gpu.roofline.mfu_ratio if gpu.roofline else None,
    ),
)
