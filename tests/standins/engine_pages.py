"""Pages of the other engines, for one simulated scheduler. Each moves its figures when it would."""

from collections import Counter


def lines(rows, labels=""):
    """Rows of name, labels and value. A value of None is a series that does not exist yet."""
    return "".join(
        f"{name}{{{','.join(filter(None, (labels, more)))}}} {value}\n"
        for name, more, value in rows
        if value is not None
    )


class _Engine:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.totals = Counter()
        self.gauges = Counter()
        scheduler.on_step = self.on_step


class Vllm:
    def __init__(self, scheduler):
        self.page = scheduler.page


class OldVllm:
    def __init__(self, scheduler):
        self.page = lambda: scheduler.page(old_names=True)


class Sglang(_Engine):
    """As 0.5, whose gauges outlive the last request by 30 s, on a tensor-parallel pair."""

    def on_step(self, step):
        scheduler, totals = self.scheduler, self.totals
        tokens = len(step.gaps) * scheduler.traffic.tokens_per_step
        totals.update(prefill=step.prompt_tokens, decode=tokens, passes=min(1, len(step.gaps)))
        totals.update(gap_seconds=sum(step.gaps), finished=len(step.finished))
        if step.prompt_tokens or totals["passes"] % 40 == 0:
            self.gauges = Counter(running=len(step.gaps), used=scheduler.held_tokens)
            self.gauges["at"] = scheduler.now

    def page(self):
        scheduler, totals = self.scheduler, self.totals
        if not scheduler.running and scheduler.now > self.gauges["at"] + 30:
            self.gauges = Counter()
        speculation = scheduler.traffic.tokens_per_step
        passes = ("sglang:cuda_graph_passes_total", 'mode="decode_cuda_graph"', totals["passes"])
        scheduler_rows = [
            ("sglang:num_running_reqs", "", self.gauges["running"]),
            ("sglang:num_queue_reqs", "", 0),
            ("sglang:num_used_tokens", "", self.gauges["used"]),
            ("sglang:spec_accept_length", "", speculation if speculation > 1 else 0),
            ("sglang:realtime_tokens_total", 'mode="prefill_compute"', totals["prefill"]),
            ("sglang:realtime_tokens_total", 'mode="decode"', totals["decode"] or None),
            passes,
        ]
        front_rows = [
            ("sglang:num_requests_total", "", totals["finished"] or None),
            ("sglang:inter_token_latency_seconds_sum", "", totals["gap_seconds"] or None),
            ("sglang:inter_token_latency_seconds_count", "", totals["decode"] or None),
        ]
        common = 'model_name="stand-in",engine_type="unified"'
        return (
            lines([passes], f'{common},tp_rank="1",pp_rank="0"')
            + lines(scheduler_rows, f'{common},tp_rank="0",pp_rank="0"')
            + lines(front_rows, common)
        )


class Tgi(_Engine):
    def on_step(self, step):
        method = "prefill" if step.prompt_tokens else "decode"
        # The router's own work between two calls is in no timing.
        self.totals.update({method: 1, f"{method}_seconds": 0.99 * step.seconds})
        self.totals["finished"] += len(step.finished)
        self.gauges["running"] = self.scheduler.running

    def page(self):
        rows = [
            ("tgi_queue_size", "", 0),
            ("tgi_batch_current_size", "", self.gauges["running"]),
            ("tgi_request_success", "", self.totals["finished"] or None),
        ]
        for method in ("prefill", "decode"):
            label = f'method="{method}"'
            seconds = self.totals[f"{method}_seconds"]
            rows.append(("tgi_batch_inference_success", label, self.totals[method] or None))
            rows.append(("tgi_batch_inference_duration_sum", label, seconds or None))
        return lines(rows)


class LlamaCpp(_Engine):
    def on_step(self, step):
        self.totals["n_decode"] += 1
        for each in step.first_tokens:
            self.totals["prompt_tokens"] += each.prompt - each.cached
            self.totals["prompt_seconds"] += each.first_token_at - each.began_at
        for each in step.finished:
            self.totals["tokens_predicted"] += each.generated
            self.totals["tokens_predicted_seconds"] += each.last_token_at - each.first_token_at

    def page(self):
        names = ("n_decode", "prompt_tokens", "prompt_seconds", "tokens_predicted")
        rows = [(f"{name}_total", self.totals[name]) for name in (*names, f"{names[-1]}_seconds")]
        rows += [("requests_processing", self.scheduler.running), ("requests_deferred", 0)]
        return "".join(f"llamacpp:{name} {value}\n" for name, value in rows)


class TrtllmServe(_Engine):
    """Nothing on the page moves until a request ends."""

    def on_step(self, step):
        self.totals.update(prefill=step.prompt_tokens, finished=len(step.finished), steps=1)
        for each in step.finished:
            self.totals["output"] += each.generated
            self.totals["decode_seconds"] += each.last_token_at - each.first_token_at
        if step.finished:
            self.gauges = self.totals + Counter(
                running=self.scheduler.running,
                context=step.prefilling,
                generation=len(step.gaps),
                seconds=step.seconds + 1e-9 * self.totals["steps"],  # no two are ever the same
            )

    def page(self):
        gauges, rank = self.gauges, 'dp_rank="0"'
        rows = [
            ("trtllm_request_success_total", 'finished_reason="stop"', gauges["finished"]),
            ("trtllm_num_requests_running", "", gauges["running"]),
            ("trtllm_num_requests_waiting", "", 0),
            ("trtllm_iteration_latency_seconds", "", gauges["seconds"]),
            ("trtllm_num_context_requests", rank, gauges["context"]),
            ("trtllm_num_generation_requests", rank, gauges["generation"]),
            ("trtllm_prefill_batch_tokens_sum", rank, gauges["prefill"]),
            ("trtllm_generation_tokens_total", "", gauges["output"]),
            ("trtllm_request_decode_time_seconds_sum", "", gauges["decode_seconds"]),
        ]
        return lines([("trtllm_model_config_info", "", 1), *(rows if gauges else ())])


class Triton(_Engine):
    def on_step(self, step):
        self.totals.update(steps=1, finished=len(step.finished))
        self.totals["input"] += sum(each.prompt for each in step.finished)
        running = self.scheduler.running
        self.gauges = Counter(active=running, context=step.prefilling, waiting=-len(step.finished))
        self.gauges["used"] = self.scheduler.held_tokens // 32

    def page(self):
        kv = "nv_trt_llm_kv_cache_block_metrics"
        rows = [
            ("nv_trt_llm_request_metrics", f'request_type="{kind}"', self.gauges[kind])
            for kind in ("active", "context", "waiting")
        ]
        rows += [
            (
                "nv_trt_llm_general_metrics",
                'general_type="iteration_counter"',
                self.totals["steps"],
            ),
            (kv, 'kv_cache_block_type="used"', self.gauges["used"]),
            (kv, 'kv_cache_block_type="tokens_per"', 32),
            ("nv_llm_input_token_len_sum", "", self.totals["input"]),
        ]
        finished = ("nv_inference_request_success", "", self.totals["finished"])
        return lines([*rows, finished], 'model="tensorrt_llm"') + lines([finished], 'model="bls"')


ENGINES = (Vllm, OldVllm, Sglang, Tgi, LlamaCpp, TrtllmServe, Triton)
