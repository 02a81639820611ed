"""A simulated inference engine on H100s: continuous batching, with step times from a roofline.

It reports what a vLLM would. Steps in which nothing changes are taken together, so an hour of
traffic costs a second or two.
"""

import heapq
import math
import random
from collections import defaultdict, deque

from msgspec import Struct

from gpu_regime.core.engines import RankReading, UpdateTiming, When
from gpu_regime.core.roofline.models import Model
from gpu_regime.core.roofline.step import decode_step, prefill
from gpu_regime.demo import physics

_KV_CAPACITY_TOKENS = 2_000_000
_PROMPT_TOKENS_PER_STEP = 8192  # no further prompt joins a step that has this many
# What a prompt token moves in activations and KV writes, as a share of the weights' size.
_PROMPT_TRAFFIC_SHARE = 0.0004
_TIMING = UpdateTiming(prompts=When.AT_FIRST_TOKEN)


class EngineSetup(Struct, frozen=True):
    """What a release sets."""

    model: Model
    gpus: int = 1  # in its tensor-parallel group
    host_seconds: float = 0.0006  # in each step, the GPU waits this long for the host
    collective_seconds: float = 0.0  # and spends this long in all-reduces
    tokens_per_step: float = 1.0  # for each request; above 1 under speculative decoding
    largest_batch: int = 256


class Traffic(Struct, frozen=True):
    """Each of `users` sends its next request as soon as it has an answer."""

    prompt_tokens: int
    output_tokens: int
    users: int = 0
    spread: float = 0.5  # lengths vary evenly by this share to either side


class _Request(Struct, order=True):
    last_step: int
    prompt_tokens: int
    output_tokens: int
    arrived_at: float
    prefill_seconds: float = 0.0
    gained_before: float = 0.0


class _Run(Struct):
    """Equal steps in a row. One that holds prompts is a single step."""

    steps: int
    prompts: list[_Request]
    decode: physics.Activity
    prefill: physics.Activity | None
    step_seconds: float
    ends_at: float


class SimulatedEngine:
    """It has no clock of its own."""

    def __init__(self, server: EngineSetup, traffic: Traffic, seed: int = 0) -> None:
        self.server, self.traffic = server, traffic
        self._random = random.Random(seed)
        self._now = 0.0
        self._steps = 0
        self._totals: dict[str, float] = defaultdict(float)
        self._waiting = deque(self._request(0.0) for _ in range(traffic.users))
        self._decoding: list[_Request] = []  # a heap
        self._cached_tokens = 0.0
        self._gained_tokens = 0.0  # by a request that had decoded in every step
        self._run: _Run | None = None

    def advance(
        self, seconds: float, sm_clock_mhz: float = physics.MAX_SM_CLOCK_MHZ, pace: float = 1.0
    ) -> physics.Activity:
        """Let this much time pass. Returns what each of its GPUs read over that time."""
        until = self._now + seconds
        parts: list[tuple[float, physics.Activity]] = []
        while self._now < until:
            self._run = run = self._run or self._begin(until, sm_clock_mhz, pace)
            end = min(until, run.ends_at)
            parts += self._spend(run, end - self._now)
            self._now = end
            if end == run.ends_at:
                self._finish(run)
        return physics.mean(parts)

    def reading(self) -> RankReading:
        totals = self._totals
        return RankReading(
            running=len(self._decoding) + (len(self._run.prompts) if self._run else 0),
            waiting=len(self._waiting),
            steps_total=self._steps,
            generated_tokens_total=round(totals["tokens"]),
            prefill_tokens_total=totals["prompt_tokens"],
            token_gap_seconds_total=totals["gap_seconds"],
            token_gaps_total=totals["gaps"],
            kv_usage_ratio=max(0.0, self._cached_tokens) / _KV_CAPACITY_TOKENS,
            kv_capacity_tokens=_KV_CAPACITY_TOKENS,
            finished_total=totals["finished"],
            timing=_TIMING,
            first_tokens_total=totals["first_tokens"],
            finished_prefill_seconds_total=totals["prefill_seconds"],
            finished_prefill_tokens_total=totals["finished_prompt_tokens"],
            first_token_seconds_total=totals["first_token_seconds"],
            preemptions_total=0,
            prefix_hit_tokens_total=0,
            prefix_query_tokens_total=totals["prompt_tokens"],
            finished_prompt_tokens_total=totals["finished_prompt_tokens"],
            finished_output_tokens_total=totals["finished_output_tokens"],
        )

    def _request(self, at: float) -> _Request:
        def varied(mean: int) -> int:
            return max(1, round(mean * (1 + self.traffic.spread * self._random.uniform(-1, 1))))

        return _Request(
            0, varied(self.traffic.prompt_tokens), varied(self.traffic.output_tokens), at
        )

    def _begin(self, until: float, clock_mhz: float, pace: float) -> _Run:
        server, batch = self.server, len(self._decoding)
        prompts: list[_Request] = []
        tokens = 0
        room = server.largest_batch - batch
        while self._waiting and len(prompts) < room and tokens < _PROMPT_TOKENS_PER_STEP:
            prompts.append(self._waiting.popleft())
            tokens += prompts[-1].prompt_tokens
        context = max(0.0, self._cached_tokens) / max(batch, 1)
        step = decode_step(
            server.model, batch, context, server.gpus, tokens_per_request=server.tokens_per_step
        )
        work = physics.Work(step.flops, step.bytes, server.host_seconds, server.collective_seconds)
        decode = physics.run(work, clock_mhz, pace)
        if prompts:
            flops = sum(prefill(server.model, p.prompt_tokens, server.gpus).flops for p in prompts)
            moved = tokens * _PROMPT_TRAFFIC_SHARE * step.weight_bytes
            added = physics.run(physics.Work(flops, moved), clock_mhz, pace)
            seconds = decode.step_seconds + added.step_seconds
            return _Run(1, prompts, decode, added, seconds, self._now + seconds)
        seconds = decode.step_seconds
        fit = (until - self._now) // seconds
        steps = int(max(1, min(fit, self._decoding[0].last_step - self._steps)))
        return _Run(steps, [], decode, None, seconds, self._now + steps * seconds)

    def _spend(self, run: _Run, seconds: float) -> list[tuple[float, physics.Activity]]:
        base = seconds * run.decode.step_seconds / run.step_seconds
        return [(base, run.decode), *([(seconds - base, run.prefill)] if run.prefill else [])]

    def _finish(self, run: _Run) -> None:
        self._run = None
        self._steps += run.steps
        gaps = run.steps * len(self._decoding)
        tokens = gaps * self.server.tokens_per_step
        self._totals["gaps"] += gaps
        self._totals["gap_seconds"] += gaps * run.step_seconds
        self._totals["tokens"] += tokens + len(run.prompts)
        self._cached_tokens += tokens
        self._gained_tokens += run.steps * self.server.tokens_per_step
        for request in run.prompts:
            steps = math.ceil((request.output_tokens - 1) / self.server.tokens_per_step)
            request.last_step, request.prefill_seconds = self._steps + steps, run.step_seconds
            self._totals["first_tokens"] += 1
            self._totals["prompt_tokens"] += request.prompt_tokens
            self._totals["first_token_seconds"] += self._now - request.arrived_at
            request.gained_before = self._gained_tokens
            self._cached_tokens += request.prompt_tokens
            heapq.heappush(self._decoding, request)
        while self._decoding and self._decoding[0].last_step <= self._steps:
            request = heapq.heappop(self._decoding)
            self._totals["finished"] += 1
            self._totals["finished_prompt_tokens"] += request.prompt_tokens
            self._totals["finished_output_tokens"] += request.output_tokens
            self._totals["prefill_seconds"] += request.prefill_seconds
            gained = self._gained_tokens - request.gained_before
            self._cached_tokens -= request.prompt_tokens + gained
            self._answered(request)

    def _answered(self, _request: _Request) -> None:
        self._waiting.append(self._request(self._now))
