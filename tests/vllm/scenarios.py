"""The servers and the traffic on which the real vLLM is run."""

import json
from dataclasses import dataclass, field

from tests.vllm.clients import Arrivals, Users

_SPECULATION = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
SERVERS = {
    "plain": ("--enable-mfu-metrics",),
    "two-ranks": ("--data-parallel-size", "2", "--data-parallel-address", "127.0.0.1"),
    "four-api-servers": ("--api-server-count", "4"),
    "speculating": ("--speculative-config", json.dumps(_SPECULATION)),
    "eight-requests": ("--max-num-seqs", "8"),
    "small-cache": ("--num-gpu-blocks-override", "640", "--max-model-len", "4096"),
    "no-prefix-cache": (
        *("--num-gpu-blocks-override", "1400", "--max-model-len", "8192"),
        "--no-enable-prefix-caching",
    ),
}


def slower(factor):
    """Costs for server/sleeper.py: steps take longer, and prompt tokens as long as ever."""
    return {"step": 0.010 * factor, "per_request": 0.00005 * factor}


@dataclass(frozen=True)
class Scenario:
    server: str
    users: tuple[Users, ...]
    costs: dict = field(default_factory=dict)
    judged: bool = True  # False where too few seconds can be: see the manual


CHAT = (Users(32, 1000, 250),)
BUSY_CHAT = (Users(64, 1000, 250),)
SCENARIOS = {
    "idle": Scenario("plain", ()),
    "chat": Scenario("plain", CHAT),
    "chat-4x-slower": Scenario("plain", BUSY_CHAT, slower(4)),
    "chat-30-percent-slower": Scenario("plain", CHAT, slower(1.3)),
    "chat-double-prompts": Scenario("plain", (Users(32, 2000, 250),)),
    "retrieval": Scenario("plain", (Users(32, 4000, 300),)),
    "open-chat": Scenario("plain", (Users(100, 1000, 250, pause_seconds=10),)),
    "long-decodes": Scenario("plain", (Users(32, 100, 1000),)),
    "prefix-cache": Scenario("plain", (Users(32, 200, 250, shared_tokens=3800),)),
    "disconnects": Scenario("plain", (Users(1, 100, 4000, 0, 0.3, patience_seconds=0.8),)),
    "busy-disconnects": Scenario("plain", (Users(16, 300, 4000, 0, 0.3, patience_seconds=2),)),
    "light-chat": Scenario("plain", (Users(4, 1000, 250, pause_seconds=2),)),
    "long-prompts": Scenario(
        "plain", (Users(8, 100, 500), Users(1, 40_000, 10, 0, 5)), judged=False
    ),
    "two-ranks": Scenario("two-ranks", (Users(64, 100, 1000),)),
    "two-ranks-chat": Scenario("two-ranks", BUSY_CHAT),
    "four-api-servers": Scenario("four-api-servers", CHAT),
    "four-api-servers-long-decodes": Scenario("four-api-servers", (Users(32, 100, 1000),)),
    "four-api-servers-light": Scenario(
        "four-api-servers", (Users(4, 200, 100, 0, 3),), judged=False
    ),
    "speculation": Scenario("speculating", (Users(32, 100, 2000),)),
    "speculation-chat": Scenario("speculating", (Users(16, 1000, 500),)),
}


@dataclass(frozen=True)
class LongRun:
    """It begins on an idle server, and takes minutes."""

    server: str
    clients: Arrivals | Users
    stretches: tuple[tuple[int, dict], ...]  # the seconds and the costs of each
    shortage: str | None = None  # at its end


def _large_model(steps=3, prompts=1):
    return slower(steps) | {"per_prompt_token": 0.00016 * prompts}


_LARGE = _large_model()
_USUAL_RATE = Arrivals(1.5, 1000, 200)
LONG_RUNS = {
    "dearer-prompts": LongRun(
        "plain", _USUAL_RATE, ((120, _LARGE), (180, _large_model(prompts=2.5)), (240, _LARGE))
    ),
    "twice-the-rate": LongRun("plain", Arrivals(3, 1000, 200), ((100, _LARGE),)),
    "overload": LongRun("plain", Arrivals(6, 1000, 200), ((150, _LARGE),), "capacity"),
    "batch-limit": LongRun("eight-requests", _USUAL_RATE, ((100, _LARGE),), "batch_limit"),
    "small-cache": LongRun("small-cache", _USUAL_RATE, ((150, _LARGE),), "kv_cache"),
    "recomputing": LongRun(
        "no-prefix-cache", Users(40, 500, 500), ((150, _large_model(steps=2)),), "kv_cache"
    ),
}
