"""Text Generation Inference. Its router times each call to the model, by phase, when it returns."""

from gpu_regime.collectors.engines.page import Page, PageReading, Reader, counter, gauge, live
from gpu_regime.core.engines import RankReading, UpdateTiming, When

# The first is the whole call, and so holds the host's work around the forward pass.
_SECONDS = ("tgi_batch_inference_duration_sum", "tgi_batch_forward_duration_sum")
_TIMING = UpdateTiming(prompts=When.LATE)
_NO_TIMINGS = (
    "This TGI page has no tgi_batch_inference_duration: "
    "only TGI's own backend reports its phases, and the TensorRT-LLM and llama.cpp ones do not."
)


class Tgi(Reader):
    kind = "tgi"
    command = "text-generation-launcher"
    words = r"text-generation|\btgi\b"
    flags = {  # of TGI 3
        "cuda_graphs": "--cuda-graphs, up to the largest batch",
        "batch": "--max-batch-total-tokens",
        "weight_dtype": "--quantize",
        "kv_dtype": "--kv-cache-dtype fp8_e4m3fn",
        "kv_room": "--cuda-memory-fraction",
        "speculation": "--speculate",
        "parallelism": "--num-shard",
        "chunks": "--max-batch-prefill-tokens",
    }

    running = gauge("tgi_batch_current_size")
    waiting = gauge("tgi_queue_size")
    arrived = live("tgi_request_count")
    requests = counter("tgi_request_success")
    failed = live("tgi_request_failure")
    prompt_tokens = counter("tgi_request_input_length_sum")
    outputs = counter("tgi_request_generated_tokens_sum")
    steps = counter("tgi_batch_inference_success", "tgi_batch_inference_count", method="decode")
    prefill_steps = live(*steps.names, method="prefill")
    decode_seconds = counter(*_SECONDS, method="decode")
    prefill_seconds = counter(*_SECONDS, method="prefill")
    signs = (running, waiting, arrived, steps)

    def read(self, page: Page) -> PageReading:
        # No series exists until it first moves.
        rank = RankReading(
            running=page.total(self.running) or 0.0,
            waiting=page.optional(self.waiting) or 0.0,
            steps_total=page.total(self.steps) or 0.0,
            finished_total=page.sum_of(self.requests, self.failed),
            prefill_seconds_total=page.total(self.prefill_seconds) or 0.0,
            decode_seconds_total=page.total(self.decode_seconds) or 0.0,
            timing=_TIMING,
            prefill_steps_total=page.total(self.prefill_steps) or 0.0,
            # A prompt is counted when it arrives. Over a few requests, that makes no difference.
            finished_prompt_tokens_total=page.optional(self.prompt_tokens),
            finished_output_tokens_total=page.optional(self.outputs),
        )
        untimed = (page.total(self.requests) or rank.steps_total) and not page.has(
            self.decode_seconds
        )
        return PageReading((rank,), no_phase=_NO_TIMINGS if untimed else None)
