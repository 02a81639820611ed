"""Text Generation Inference. Its router times each call to the model, by phase, when it returns."""

from gpu_regime.collectors.engines.page import Page, PageReading, Reader
from gpu_regime.core.engines import RankReading, UpdateTiming, When

RUNNING = "tgi_batch_current_size"
WAITING = "tgi_queue_size"
REQUESTS = "tgi_request_count"
SUCCEEDED = "tgi_request_success"
FAILED = "tgi_request_failure"
LENGTHS = ("tgi_request_input_length_sum", "tgi_request_generated_tokens_sum")
CALLS = ("tgi_batch_inference_success", "tgi_batch_inference_count")
# The first is the whole call, and so holds the host's work around the forward pass.
SECONDS = ("tgi_batch_inference_duration_sum", "tgi_batch_forward_duration_sum")

_TIMING = UpdateTiming(prompts=When.LATE)
_FLAGS = {  # of TGI 3
    "cuda_graphs": "--cuda-graphs, up to the largest batch",
    "batch": "--max-batch-total-tokens",
    "weight_dtype": "--quantize",
    "kv_dtype": "--kv-cache-dtype fp8_e4m3fn",
    "kv_room": "--cuda-memory-fraction",
    "speculation": "--speculate",
    "parallelism": "--num-shard",
    "chunks": "--max-batch-prefill-tokens",
}
_NO_TIMINGS = (
    "This TGI page has no tgi_batch_inference_duration: "
    "only TGI's own backend reports its phases, and the TensorRT-LLM and llama.cpp ones do not."
)


def _read(page: Page) -> PageReading:
    # A prompt is counted when it arrives. Over a few requests' time, that makes no difference.
    prompts, outputs = map(page.optional, LENGTHS)
    # No series exists until it first moves.
    rank = RankReading(
        running=page.total(RUNNING) or 0.0,
        waiting=page.optional(WAITING) or 0.0,
        steps_total=page.total(*CALLS, method="decode") or 0.0,
        finished_total=page.sum_of(SUCCEEDED, FAILED),
        prefill_seconds_total=page.total(*SECONDS, method="prefill") or 0.0,
        decode_seconds_total=page.total(*SECONDS, method="decode") or 0.0,
        timing=_TIMING,
        prefill_steps_total=page.total(*CALLS, method="prefill") or 0.0,
        finished_prompt_tokens_total=prompts,
        finished_output_tokens_total=outputs,
    )
    untimed = (page.total(SUCCEEDED) or rank.steps_total) and not page.has(*SECONDS)
    return PageReading((rank,), no_phase=_NO_TIMINGS if untimed else None)


READER = Reader(
    "tgi",
    (RUNNING, WAITING, REQUESTS, *CALLS),
    (SUCCEEDED, FAILED, *SECONDS, *LENGTHS),
    _read,
    flags=_FLAGS,
    command="text-generation-launcher",
    words=r"text-generation|\btgi\b",
)
