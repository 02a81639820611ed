"""Decode health, what each engine's users get, and the live roofline."""

from gpu_regime.core.decode.records import DecodeHealth
from gpu_regime.core.metric_specs import Metric, Report, by_label, joinable, of_gpu, of_node
from gpu_regime.core.roofline.models import LiveRoofline
from gpu_regime.core.snapshot import GpuStatus


def _decode(gpu: GpuStatus) -> DecodeHealth | None:
    return gpu.decode


def _serving(gpu: GpuStatus) -> GpuStatus | None:
    return gpu if gpu.decode else None


def _roofline(gpu: GpuStatus) -> LiveRoofline | None:
    return gpu.roofline


def _engine_decode(field: str, text: str) -> Metric[Report]:
    return of_gpu(
        f"engine_decode_{field}_total",
        text,
        _decode,
        lambda decode: {
            (batch,): getattr(each, field) for batch, each in decode.tokens_by_batch.items()
        },
        ("batch",),
    )


def _traffic(field: str, text: str) -> Metric[Report]:
    return of_node(
        f"traffic_{field}_total",
        text,
        lambda report: {
            (engine.id, rank): getattr(each, field)
            for engine in report.snapshot.engines
            for rank, each in engine.traffic.items()
        },
        ("engine_id", "rank"),
    )


METRICS: tuple[Metric[Report], ...] = (
    of_gpu(
        "decode_dram_active_ratio",
        "Decode dram%: DRAM activity over the window, with prefill and idle time taken out.",
        _decode,
        lambda decode: decode.dram_ratio,
    ),
    of_gpu(
        "decode_seconds_total",
        "Busy time in which decode was judged, with the prefill in it, by batch size.",
        _decode,
        lambda decode: {(batch,): each.seconds for batch, each in decode.by_batch.items()},
        ("batch",),
    ),
    of_gpu(
        "decode_dram_active_seconds_total",
        "That time, weighted by decode's DRAM activity. Over decode_seconds_total it is dram%.",
        _decode,
        lambda decode: {(batch,): each.dram_seconds for batch, each in decode.by_batch.items()},
        ("batch",),
    ),
    of_gpu(
        "decode_steps_total",
        "Steps that would fill that time. decode_seconds_total over it is the decode-only step.",
        _decode,
        lambda decode: {(batch,): each.steps for batch, each in decode.by_batch.items()},
        ("batch",),
    ),
    of_gpu(
        "decode_dram_threshold_ratio",
        "The decode dram% under which this GPU's workload is unhealthy.",
        joinable,
        lambda gpu: gpu.threshold_ratio,
    ),
    of_gpu(
        "decode_observable",
        "Whether decode could be judged here.",
        _decode,
        lambda decode: decode.blindness is None,
    ),
    of_gpu(
        "decode_unobservable_info",
        "Why decode_observable is 0.",
        _decode,
        lambda decode: {(decode.blindness,): 1} if decode.blindness else None,
        ("reason",),
    ),
    of_gpu(
        "engine_busy_seconds_total",
        "Time in which an engine here had requests in flight, to compare with the judged time.",
        _decode,
        lambda decode: decode.busy_seconds,
    ),
    of_gpu(
        "engine_phase_seconds_total",
        "The engine's time in decode, prefill and idle.",
        _decode,
        lambda decode: by_label(decode.phase_seconds),
        ("phase",),
    ),
    of_gpu(
        "engine_generated_tokens_total",
        "Tokens generated. An engine's are divided among its GPUs, so GPUs can be summed.",
        _decode,
        lambda decode: decode.generated_tokens,
    ),
    _engine_decode("seconds", "The engine's decode time, judged or not, without prefill."),
    _engine_decode("tokens", "Tokens decoded in that time. Each GPU of a rank has all of them."),
    _engine_decode(
        "request_seconds",
        "That time, summed over requests. Over the seconds it is the batch, "
        "and over the tokens the decode-only time per token.",
    ),
    _engine_decode(
        "request_steps",
        "Steps in that time, summed over requests. Tokens over this is above 1 under speculation.",
    ),
    _engine_decode(
        "cached_token_seconds",
        "That time, weighted by the tokens in the KV cache. Over the request-seconds "
        "it is the context length.",
    ),
    of_gpu(
        "engine_stalled",
        "1 when an engine here has had requests in flight and no step for decode.stall_after.",
        _decode,
        lambda decode: decode.stalled,
    ),
    of_gpu(
        "engine_info",
        "Each engine on this GPU. The GPUs of a tensor-parallel group share an engine_id.",
        joinable,
        lambda gpu: {(engine.id,): 1 for engine in gpu.engines},
        ("engine_id",),
    ),
    of_gpu(
        "decode_batch_size",
        "Requests in each recent decode step.",
        _serving,
        lambda gpu: {(engine.id,): engine.batch_size for engine in gpu.engines},
        ("engine_id",),
    ),
    of_gpu(
        "decode_step_duration_seconds",
        "Time of each recent step, decode only: users also wait for the prefill between steps.",
        _serving,
        lambda gpu: {(engine.id,): engine.step_seconds for engine in gpu.engines},
        ("engine_id",),
    ),
    _traffic(
        "seconds", "Time in which this scheduler was read. The other traffic counters cover it."
    ),
    _traffic(
        "inter_token_seconds",
        "Time that requests spent between tokens, with the prefill that interrupts them. "
        "Over traffic_tokens_total it is the inter-token latency that users get.",
    ),
    _traffic("tokens", "Tokens generated, without each request's first."),
    _traffic("steps", "Steps by the engine's own count, which several API servers inflate."),
    _traffic("request_steps", "Decode steps, summed over requests."),
    _traffic("prompt_tokens", "Prompt tokens computed, so without prefix-cache hits."),
    _traffic("requests", "Requests finished."),
    _traffic("first_token_seconds", "Time to first token, summed over requests."),
    _traffic("first_tokens", "Requests that have had their first token."),
    _traffic("preemptions", "Running requests that were sent back to the queue."),
    _traffic("prefix_hit_tokens", "Prompt tokens found in the prefix cache."),
    _traffic("prefix_query_tokens", "Prompt tokens looked up in the prefix cache."),
    _traffic("running_seconds", "Time weighted by the running requests."),
    _traffic("waiting_seconds", "Time weighted by the waiting requests."),
    _traffic("kv_usage_seconds", "Time weighted by the share of the KV cache in use."),
    _traffic("cached_token_seconds", "Time weighted by the tokens in the KV cache."),
    _traffic(
        "finished_context_tokens",
        "Finished requests' prompts and half their output. Over the requests it is the context.",
    ),
    of_gpu(
        "roofline_intensity_flops_per_byte",
        "Arithmetic intensity of a decode step at the current batch and context.",
        _roofline,
        lambda roofline: roofline.intensity,
    ),
    of_gpu(
        "roofline_ridge_flops_per_byte",
        "The intensity above which this GPU is compute-bound at the model's precision.",
        _roofline,
        lambda roofline: roofline.ridge,
    ),
    of_gpu(
        "roofline_step_over_floor",
        "Step time as a multiple of the shortest that the GPU's peaks allow.",
        _roofline,
        lambda roofline: roofline.step_over_floor,
    ),
    of_gpu(
        "model_bandwidth_utilization_ratio",
        "MBU: weight and KV bytes that the steps must read each second, over peak bandwidth. "
        "With no model given, the bytes are vLLM's own estimate, which includes prefill.",
        _roofline,
        lambda roofline: roofline.mbu_ratio,
    ),
    of_gpu(
        "model_flops_utilization_ratio",
        "MFU: FLOPs that the decode steps need each second, over peak FLOPs.",
        _roofline,
        lambda roofline: roofline.mfu_ratio,
    ),
)
