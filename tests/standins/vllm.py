"""A stand-in for vLLM V1, whose counters move at the moments at which the real ones do.

    with FakeVllm(steady(batch=32, step_seconds=0.016)) as vllm:
        ...  # scrape vllm.url
        vllm.play(light())

`Scheduler` is the same engine without a server or a clock, for tests in simulated time.
"""

import contextlib
import math
import random
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_BLOCKS, _BLOCK_TOKENS = 40_000, 16


@dataclass(frozen=True)
class Traffic:
    """`batch` clients, each of which sends its next request `pause_seconds` after an answer."""

    batch: int = 0
    step_seconds: float = 0.01
    prompt_tokens: int = 64
    cached_tokens: int = 0  # of the prompt
    output_tokens: int = 512
    pause_seconds: float = 0.0
    prompt_tokens_per_second: float = 15_000.0
    chunk_tokens: int = 2048
    tokens_per_step: int = 1  # more under speculative decoding
    frozen: bool = False
    spread: float = 0.0  # lengths vary evenly by this share to either side
    disconnects: bool = False  # each client hangs up at `output_tokens`, which counts no request
    api_servers: int = 1  # each counts the steps in which it had a request


def steady(batch=8, step_seconds=0.01, **others):
    return Traffic(batch, step_seconds, **others)


def light(request_seconds=0.6, pause_seconds=0.5, step_seconds=0.01):
    tokens = round(request_seconds / step_seconds)
    return Traffic(1, step_seconds, output_tokens=tokens, pause_seconds=pause_seconds)


def chat(batch=32, step_seconds=0.012, **others):
    """About 30% prefill, as the real vLLM's at its usual costs."""
    sizes = {"prompt_tokens": 1000, "output_tokens": 250, "prompt_tokens_per_second": 25_000}
    return Traffic(batch, step_seconds, **sizes | {"chunk_tokens": 8192} | others)


def prefill_heavy(batch=8):
    return Traffic(batch, prompt_tokens=4000, output_tokens=8)


def idle():
    return Traffic()


def stalled(batch=8):
    return Traffic(batch, frozen=True)


@dataclass(eq=False)
class _Request:
    prompt: int
    cached: int
    wanted: int
    computed: int = 0
    generated: int = 0
    last_token_at: float = 0.0
    began_at: float | None = None
    first_token_at: float = 0.0
    prefill_seconds: float = 0.0
    number: int = 0


@dataclass(frozen=True)
class Step:
    """What one step did, for stand-ins of other engines that keep their own counters."""

    seconds: float
    prompt_tokens: int
    prefilling: int
    gaps: list  # the time since its token before, for each request that decoded
    first_tokens: list  # requests
    finished: list


class Scheduler:
    def __init__(self, traffic=None, now=0.0):
        self.now = now
        self.totals = Counter()
        self.seconds = Counter()  # the truth: time in decode, prefill and idle
        self.phase = "idle"
        self.on_step = lambda step: None
        self._requests = []
        self._arrivals = deque()
        self._step = None  # its end, and the prompt tokens that it computes for each request
        self._gauges = (0, 0.0)
        self._started = self._waiting = 0
        self._random = random.Random(0)
        self._last_step_seconds = 0.0
        self.play(traffic or idle())

    def play(self, traffic):
        """Requests in flight carry on at the new pace, unless they are of another kind."""
        old, self.traffic = getattr(self, "traffic", traffic), traffic
        if (old.prompt_tokens, old.output_tokens) != (traffic.prompt_tokens, traffic.output_tokens):
            self._finish(list(self._requests))
        self._finish(self._requests[traffic.batch :])
        self._arrivals = deque([self.now] * (traffic.batch - len(self._requests)))
        self._step, self._waiting = None, 0
        self._gauges = (traffic.batch if traffic.frozen else len(self._requests), self._gauges[1])

    @property
    def running(self):
        return len(self._requests)

    @property
    def held_tokens(self):
        return sum(each.computed + each.generated for each in self._requests)

    def submit(self, prompt_tokens, output_tokens=1):
        """One request beside the regular traffic."""
        self._requests.append(_Request(prompt_tokens, 0, output_tokens))
        self.totals["queries"] += prompt_tokens

    def advance(self, until):
        while self.now < until:
            if self._step is None and not self.traffic.frozen:
                self._begin_step()
            if self._step is None:
                wake = self._arrivals[0] if self._arrivals and not self.traffic.frozen else math.inf
                self._spend("idle", min(until, wake))
                self._last_step_seconds = 0.0
                continue
            end, chunks = self._step
            prompt_seconds = sum(chunks) / self.traffic.prompt_tokens_per_second
            if self.now < end - self.traffic.step_seconds and prompt_seconds:
                self._spend("prefill", min(until, end - self.traffic.step_seconds))
            else:
                self._spend("decode", min(until, end))
            if self.now >= end:
                self._end_step(chunks)

    def page(self, *, old_names=False, engine="0", model="stand-in"):
        labels = f'model_name="{model}"' if old_names else f'engine="{engine}",model_name="{model}"'
        gap = "time_per_output_token_seconds" if old_names else "inter_token_latency_seconds"
        totals = self.totals
        cache = f',block_size="{_BLOCK_TOKENS}",num_gpu_blocks="{_BLOCKS}"'
        if not old_names:
            cache += f',kv_cache_size_tokens="{_BLOCKS * _BLOCK_TOKENS}"'
        rows = [
            ("num_requests_running", "", self._gauges[0] - self._waiting),
            ("num_requests_waiting", "", self._waiting),
            ("gpu_cache_usage_perc" if old_names else "kv_cache_usage_perc", "", self._gauges[1]),
            ("prompt_tokens_total", "", totals["prompt"]),
            ("prefix_cache_queries_total", "", totals["queries"]),
            ("prefix_cache_hits_total", "", totals["hits"]),
            ("generation_tokens_total", "", totals["generated"]),
            ("request_success_total", ',finished_reason="length"', totals["finished"]),
            ("iteration_tokens_total_count", "", totals["steps"]),
            (f"{gap}_count", "", totals["gaps"]),
            (f"{gap}_sum", "", totals["gap_seconds"]),
            ("time_to_first_token_seconds_count", "", totals["first_tokens"]),
            ("time_to_first_token_seconds_sum", "", totals["first_token_seconds"]),
            ("num_preemptions_total", "", 0),
            ("request_prompt_tokens_sum", "", totals["finished_prompt"]),
            ("request_generation_tokens_sum", "", totals["finished_output"]),
            ("request_prefill_time_seconds_sum", "", totals["finished_prefill_seconds"]),
            ("cache_config_info", cache, 1),
        ]
        if not old_names:
            by_source = "prompt_tokens_by_source_total"
            rows.append((by_source, ',source="local_compute"', totals["computed"]))
            rows.append(("request_prefill_kv_computed_tokens_sum", "", totals["finished_computed"]))
            cached = totals["prompt"] - totals["computed"]
            rows.append((by_source, ',source="local_cache_hit"', cached))
        return "".join(f"vllm:{name}{{{labels}{more}}} {float(n)}\n" for name, more, n in rows)

    def _spend(self, phase, until):
        self.phase = phase
        self.seconds[phase] += until - self.now
        self.now = until

    def _begin_step(self):
        traffic = self.traffic
        while self._arrivals and self._arrivals[0] <= self.now:
            self._arrivals.popleft()
            # The first requests differ in length, so that the batch does not turn over at once.
            self._started += 1
            wanted = max(
                2, traffic.output_tokens * min(self._started, traffic.batch) // traffic.batch
            )
            prompt, wanted = (
                round(each * (1 + traffic.spread * self._random.uniform(-1, 1)))
                for each in (traffic.prompt_tokens, wanted)
            )
            cached = min(traffic.cached_tokens, prompt)
            self._requests.append(_Request(prompt, cached, wanted, cached, number=self._started))
            self.totals.update(queries=prompt, hits=cached)
        budget = traffic.chunk_tokens
        chunks = []
        for request in self._requests:
            if request.began_at is None and budget:
                request.began_at = self.now
                # A busy vLLM schedules each step while the one before is still running.
                request.prefill_seconds = self._last_step_seconds
            chunks.append(min(budget, request.prompt - request.computed))
            budget -= chunks[-1]
        if chunks:
            seconds = traffic.step_seconds + sum(chunks) / traffic.prompt_tokens_per_second
            self._step = (self.now + seconds, chunks)

    def _end_step(self, chunks):
        self._step = None
        traffic, totals = self.traffic, self.totals
        gaps, first_tokens, servers = [], [], set()
        for request, chunk in zip(self._requests, chunks, strict=False):
            request.computed += chunk
            if request.computed < request.prompt:
                continue
            servers.add(request.number % traffic.api_servers)
            if request.generated:
                gaps.append(self.now - request.last_token_at)
            else:  # only now does vLLM count the prompt
                totals.update(prompt=request.prompt, computed=request.prompt - request.cached)
                request.first_token_at = self.now
                request.prefill_seconds += self.now - request.began_at
                totals["first_token_seconds"] += request.prefill_seconds
                first_tokens.append(request)
            request.generated += traffic.tokens_per_step if request.generated else 1
            request.last_token_at = self.now
        totals["gaps"] += len(gaps)
        totals["gap_seconds"] += sum(gaps)
        totals["generated"] += len(gaps) * traffic.tokens_per_step + len(first_tokens)
        # A step that gave no token moves the gauges, and no counter.
        totals.update(steps=len(servers), first_tokens=len(first_tokens))
        finished = [each for each in self._requests if each.generated >= each.wanted]
        self._finish(finished)
        self._gauges = (self.running, self.held_tokens / (_BLOCKS * _BLOCK_TOKENS))
        seconds = traffic.step_seconds + sum(chunks) / traffic.prompt_tokens_per_second
        self._last_step_seconds = seconds
        self._waiting = sum(each.began_at is None for each in self._requests)
        prefilling = len(chunks) - chunks.count(0)
        self.on_step(Step(seconds, sum(chunks), prefilling, gaps, first_tokens, finished))

    def _finish(self, requests):
        for request in requests:
            self._requests.remove(request)
            if not self.traffic.disconnects:
                self.totals.update(
                    finished=1,
                    finished_prompt=request.prompt,
                    finished_output=request.generated,
                    finished_prefill_seconds=request.prefill_seconds,
                    finished_computed=request.prompt - request.cached,
                )
            if len(self._requests) + len(self._arrivals) < self.traffic.batch:
                self._arrivals.append(self.now + self.traffic.pause_seconds)


def padding(size_bytes):
    """Histogram buckets, which are most of a real page."""
    lines = []
    while size_bytes > 0:
        name = (
            "request_prompt_tokens",
            "inter_token_latency_seconds",
            "time_to_first_token_seconds",
        )
        lines.append(
            f'vllm:{name[len(lines) % 3]}_bucket{{engine="0",le="{len(lines)}.0",'
            'model_name="meta-llama/Llama-3.1-8B-Instruct"} 12345.0\n'
        )
        size_bytes -= len(lines[-1])
    return "".join(lines)


class FakeVllm:
    """Serves /metrics on loopback in real time. Every attribute may be set while it runs."""

    def __init__(self, traffic=None, *, port=0, page_bytes=0, old_names=False, model="stand-in"):
        self.garbage = None  # bytes to answer with instead
        self.delay_seconds = 0.0
        self.path = "/metrics"
        self.requests = deque(maxlen=1000)  # the path and headers of each
        self._options = {"old_names": old_names, "model": model}
        self._padding = padding(page_bytes)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._scheduler = Scheduler(traffic, time.monotonic())
        self._server = ThreadingHTTPServer(("127.0.0.1", port), _Handler)
        self._server.vllm = self
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}/metrics"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def play(self, traffic):
        with self._lock:
            self._caught_up().play(traffic)

    def restart(self):
        """Every counter goes back to 0."""
        with self._lock:
            self._scheduler = Scheduler(self._scheduler.traffic, time.monotonic())

    def phase(self):
        """decode, prefill or idle, at this moment. A stalled engine's GPU is idle."""
        with self._lock:
            return self._caught_up().phase

    def at_work(self):
        return self.phase() != "idle"

    def seconds(self):
        """The time in each phase since the start or restart, for a GPU that reports means."""
        with self._lock:
            return self._caught_up().seconds.copy()

    def page(self):
        with self._lock:
            return (self._caught_up().page(**self._options) + self._padding).encode()

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _caught_up(self):
        self._scheduler.advance(time.monotonic())
        return self._scheduler


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        vllm = self.server.vllm
        vllm.requests.append((self.path, dict(self.headers)))
        if vllm._closed.wait(vllm.delay_seconds):
            self.close_connection = True
            return
        found = self.path == vllm.path
        body = (vllm.page() if vllm.garbage is None else vllm.garbage) if found else b"{}"
        self.send_response(200 if found else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass
