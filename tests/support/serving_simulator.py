"""Simulated replicas under random arrivals, as the windows that the curve takes."""

import ctypes
import functools
import subprocess
import tempfile
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import numpy as np

from gpu_regime.fleet.curve.load import Load

START = 1_790_000_000 // 60 * 60
_SUMS = (
    *("request_seconds", "other_request_seconds", "tokens", "other_tokens", "request_steps"),
    *("steps", "prompt_tokens", "finished", "preemptions", "first_tokens", "first_token_seconds"),
    *("dram_seconds", "scrapes", "running", "waiting", "cached"),
)


@dataclass(frozen=True)
class Costs:
    """In seconds. The defaults are about those of an 8B model on an A100."""

    gaps: float = 0.0015
    weights: float = 0.0095
    expert_share: float = 0.0  # of the weights
    experts_chosen: float = 0.0  # the share of them that one token needs
    token: float = 7e-5
    prompt_scale: float = 1.0
    cached_token: float = 8e-8
    attention_scale: float = 1.0
    graph_tokens: float = 128
    cliff: float = 0.003
    drafts: float = 0
    acceptance: float = 0.0
    kv_tokens: float = 450_000
    batch_limit: float = 256
    request: float = 0.0  # the host's work for each request in a step, such as sampling
    clock: float = 1.0


MODELS = {
    "dense": Costs(),
    "expert": Costs(
        gaps=0.003, weights=0.022, expert_share=0.9, experts_chosen=0.06, token=3e-5, cliff=0.005
    ),
    "speculative": Costs(gaps=0.004, drafts=3, acceptance=0.65),
}
# Each takes healthy costs and a size, which is 0 for no change.
FAULTS = {
    "gaps": lambda costs, size: replace(costs, gaps=costs.gaps + size * costs.weights),
    "more_bytes": lambda costs, size: replace(costs, weights=costs.weights * (1 + size)),
    "attention": lambda costs, size: replace(costs, attention_scale=1 + size),
    "prefill": lambda costs, size: replace(costs, prompt_scale=1 + size),
    "fewer_tokens": lambda costs, size: replace(costs, acceptance=costs.acceptance / (1 + size)),
    # This has no cause of its own, and is easily taken for slower attention.
    "sampling": lambda costs, size: replace(costs, request=size * costs.token),
}


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        path, source = f"{folder}/simulator.so", Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", path, source, "-lm"], check=True)
        library = ctypes.CDLL(path)
    pointer, count = ctypes.c_void_p, ctypes.c_long
    library.advance.argtypes = [*[pointer] * 4, count, count, ctypes.c_double, pointer]
    return library


@functools.lru_cache(64)
def _row(costs):
    return np.array(astuple(costs), dtype=float)


def chat_lengths(prompt=1000, output=200):
    """Rows of prompt and output tokens, with long tails and these means."""
    spread = np.random.default_rng(0).lognormal(0, 0.7, (4000, 2))
    return spread / spread.mean(axis=0) * (prompt, output)


class Simulated:
    """One replica. Each `run` adds minutes to its history, and `load` gives all of them."""

    def __init__(self, costs=MODELS["dense"], seed=0, start=START, lengths=None):
        self.costs = costs
        self.lengths = chat_lengths() if lengths is None else lengths
        self._start = start
        self._random = np.random.default_rng(seed)
        self._server = ctypes.create_string_buffer(_library().server_bytes())
        self._sums, self._kv_tokens = [], []
        self._drift = 0.0

    def run(self, minutes, rate=0.0, *, users=0, scale=(1, 1), other=None):
        """`rate` is requests a second, for all the minutes or for each. `scale` is on lengths."""
        for each in np.broadcast_to(rate, minutes):
            count = 600 * users or self._random.poisson(60 * each)
            chosen = self.lengths[self._random.integers(len(self.lengths), size=count)] * scale
            self.minute(np.sort(self._random.uniform(0, 60, count)), chosen, users, other)
        return self

    def minute(self, arrivals, lengths, users=0, other=None):
        """`arrivals` are seconds into the minute."""
        now = 60 * len(self._sums)
        requests = np.column_stack([now + arrivals, np.ceil(lengths)])
        # A real server's speed wanders by a percent or two, for minutes at a time.
        self._drift = 0.8 * self._drift + self._random.normal(0, 0.01)
        costs, sums = _row(self.costs).copy(), np.zeros(len(_SUMS))
        costs[-1] *= 1 + self._drift
        compared = other and _row(other) * np.r_[np.ones(len(costs) - 1), 1 + self._drift]
        _library().advance(
            self._server,
            costs.ctypes.data,
            compared.ctypes.data if other else None,
            requests.ctypes.data,
            len(requests),
            users,
            now + 60,
            sums.ctypes.data,
        )
        self._sums.append(sums)
        self._kv_tokens.append(self.costs.kv_tokens)

    @property
    def now(self):
        return self._start + 60 * len(self._sums)

    def latest(self):
        return dict(zip(_SUMS, self._sums[-1], strict=True))

    def sums(self):
        return dict(zip(_SUMS, np.array(self._sums).reshape(-1, len(_SUMS)).T, strict=True))

    def load(self):
        sums = self.sums()
        with np.errstate(all="ignore"):
            return Load.of(
                self._start + 60 * np.arange(1, len(self._sums) + 1),
                seconds=60,
                decoding=sums["request_seconds"] / 60,
                tokens_per_second=sums["tokens"] / 60,
                tokens_per_step=sums["tokens"] / sums["request_steps"],
                steps_per_second=sums["steps"] / 60,
                context_tokens=sums["cached"] / sums["running"],
                prompt_tokens_per_second=sums["prompt_tokens"] / 60,
                requests_per_second=sums["finished"] / 60,
                running=sums["running"] / sums["scrapes"],
                waiting=sums["waiting"] / sums["scrapes"],
                kv_usage_ratio=sums["cached"] / sums["scrapes"] / self._kv_tokens,
                preemptions_per_second=sums["preemptions"] / 60,
                first_token_seconds=sums["first_token_seconds"] / sums["first_tokens"],
                dram_active_ratio=sums["dram_seconds"] / 60,
            )


def slowed(costs, fault, ratio, rate, lengths=None):
    """The costs with which the very steps that this load makes would take `ratio` times as long."""
    return slowed_under(
        costs,
        fault,
        ratio,
        lambda other: Simulated(costs, lengths=lengths).run(10, rate, other=other),
    )


def slowed_under(costs, fault, ratio, play):
    """`play` runs a healthy replica, and gives it the other costs to compare with."""
    low, high = 0.0, 200.0
    for _ in range(14):
        size = (low + high) / 2
        total = {name: each.sum() for name, each in play(FAULTS[fault](costs, size)).sums().items()}
        healthy = total["request_seconds"] / total["tokens"]
        if total["other_request_seconds"] / total["other_tokens"] < ratio * healthy:
            low = size
        else:
            high = size
    return FAULTS[fault](costs, high)
