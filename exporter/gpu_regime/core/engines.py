"""Inference engines: where they are, what they report, and what we make of it."""

from enum import StrEnum

from msgspec import Struct, field

from gpu_regime.core.gpus import GpuSelector
from gpu_regime.core.roofline.models import Model, ModelSettings
from gpu_regime.core.scalars import HttpUrl, Ratio, Section
from gpu_regime.core.traffic import Shortage, TrafficTotals


class Role(StrEnum):
    """What an operator declares a GPU to do in disaggregated serving."""

    DECODE = "decode"
    PREFILL = "prefill"


class ClientTls(Section, frozen=True):
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    server_name: str | None = None


class EngineSettings(Section, frozen=True):
    url: HttpUrl
    gpus: tuple[GpuSelector, ...]
    name: str | None = None
    model: str | ModelSettings | None = None  # a config.json, or the folder that holds one
    threshold: Ratio | None = None
    bearer_token_file: str | None = None
    tls: ClientTls | None = None
    rank: int | None = None  # the one data-parallel rank that runs on these GPUs

    def __post_init__(self) -> None:
        if self.rank is not None and self.rank < 0:
            raise ValueError(f"rank is {self.rank} and must not be negative")


class EngineTarget(Struct, frozen=True):
    """An engine to scrape, from config or found in the cluster."""

    id: str  # the engine_id label: unique on the node, and never a URL
    # The addresses at which it may answer. Config gives one; a pod may declare several ports.
    # An address with no path stands for each path at which engines are known to serve metrics.
    urls: tuple[str, ...]
    gpus: tuple[GpuSelector, ...]
    model: Model | None = None
    threshold_ratio: float | None = None
    role: Role | None = None
    bearer_token_file: str | None = None
    tls: ClientTls | None = None
    # Nobody said that this pod is an engine: it shows nowhere until it has answered as one.
    tentative: bool = False
    rank: int | None = None
    gpus_elsewhere: int = 0  # the same engine's GPUs in other pods
    scrape_seconds: float = 0.0  # the least time between two scrapes
    fault: str | None = None  # why it has no address, and the fix
    # The last this many addresses are those of a leader whose traffic another node counts.
    leader_urls: int = 0


class When(StrEnum):
    """When an engine brings a figure up to date."""

    EACH_STEP = "each_step"
    LATE = "late"  # some steps afterwards
    AT_FIRST_TOKEN = "at_first_token"
    AT_REQUEST_END = "at_request_end"
    PERIODICALLY = "periodically"  # the whole page at once, every few seconds


class UpdateTiming(Struct, frozen=True):
    """When an engine moves each group of the figures in its readings."""

    prompts: When = When.EACH_STEP
    # EACH_STEP: one gap for each request in each step. Otherwise there is one for each token.
    token_gaps: When = When.EACH_STEP
    gauges: When = When.EACH_STEP
    # The steps that a request's own prefill time spans. It is 2 where the scheduler prepares one
    # step while the one before is still running.
    steps_in_prefill: int = 1


class RankReading(Struct, frozen=True):
    """One scheduler's figures, in the same terms for every engine."""

    rank: str | None = None  # the data-parallel rank, where there are several
    running: float | None = None
    waiting: float | None = None
    steps_total: float | None = None
    generated_tokens_total: float | None = None  # only where it moves with every step
    prefill_tokens_total: float | None = None  # computed, so without cache hits
    token_gap_seconds_total: float | None = None  # sum and count of the time between tokens
    token_gaps_total: float | None = None
    kv_usage_ratio: float | None = None
    kv_capacity_tokens: float | None = None
    kv_used_tokens: float | None = None
    finished_total: float | None = None  # requests
    # Where the engine times its own phases.
    prefill_seconds_total: float | None = None
    decode_seconds_total: float | None = None
    # Where `prefill_tokens_total` does hold cache hits: the tokens that missed, at admission.
    admitted_tokens_total: float | None = None
    # Gauges of the latest step, where there are no counters to say the same.
    prefilling: float | None = None  # requests
    latest_step_seconds: float | None = None
    tokens_per_request_step: float | None = None
    timing: UpdateTiming = field(default=UpdateTiming(), name="habits")  # its name in recordings
    first_tokens_total: float | None = None  # requests that have had their first token
    # Of the finished requests: the time from scheduling to first token, and the computed tokens.
    finished_prefill_seconds_total: float | None = None
    finished_prefill_tokens_total: float | None = None
    read_bytes_total: float | None = None  # for each GPU, by the engine's own estimate
    prefill_steps_total: float | None = None  # where prompts run in steps of their own
    first_token_seconds_total: float | None = None  # from arrival, so with the time in the queue
    preemptions_total: float | None = None
    prefix_hit_tokens_total: float | None = None
    prefix_query_tokens_total: float | None = None
    # Of the finished requests: their lengths, and the time from their first token to their last.
    finished_prompt_tokens_total: float | None = None
    finished_output_tokens_total: float | None = None
    finished_decode_seconds_total: float | None = None
    # Under 1 where one front end times and counts the requests of several ranks together. Each
    # rank then has those totals whole: the gaps, the first tokens and the finished requests.
    front_end_share: float = 1.0

    @property
    def in_flight(self) -> float:
        return (self.running or 0.0) + (self.waiting or 0.0)

    @property
    def cached_tokens(self) -> float | None:
        if self.kv_used_tokens is None and self.kv_usage_ratio is not None:
            return self.kv_capacity_tokens and self.kv_usage_ratio * self.kv_capacity_tokens
        return self.kv_used_tokens


class EngineSample(Struct, frozen=True):
    """One finished scrape, good or bad."""

    engine_id: str
    at: float  # on the monotonic clock
    kind: str | None = None
    model_name: str | None = None
    ranks: tuple[RankReading, ...] = ()
    fault: str | None = None
    role: Role | None = None  # where the page itself says so
    no_phase: str | None = None  # one sentence: why this page cannot show the phase, and the fix
    ignored: tuple[str, ...] = ()  # what was wrong with each figure that was left out
    from_leader: bool = False  # it came from one of the target's `leader_urls`
    closed_requests_total: float | None = None  # by the HTTP server, so with those that aborted


class EngineStatus(Struct, frozen=True):
    id: str
    up: bool
    kind: str | None = None
    model_name: str | None = None
    fault: str | None = None
    stalled: bool | None = None  # requests in flight and no steps
    # From the latest scrape, for the clock test. steps_total never falls, even over a restart.
    sampled_at: float | None = None
    steps_total: float | None = None
    running: float | None = None
    waiting: float | None = None
    # Means over recent decode, for one rank. None when there was none.
    batch_size: float | None = None
    step_seconds: float | None = None  # of decode alone, without the prefill that interrupts it
    steps_per_second: float | None = None  # of wall time, so with prefill and idle time in it
    context_tokens: float | None = None  # per request
    tokens_per_request_step: float | None = None  # above 1 under speculative decoding
    ranks: int = 1
    read_bytes_per_second: float | None = None  # for each GPU, by the engine's own estimate
    prompt_tokens_total: float | None = None  # computed
    prefill_cost_seconds: float | None = None  # what one prompt token adds to a step
    # What users get, over the last minute. Rates are those of all ranks together.
    inter_token_seconds: float | None = None  # with the prefill that interrupts it
    first_token_seconds: float | None = None
    tokens_per_second: float | None = None
    requests_per_second: float | None = None
    preemptions_per_second: float | None = None
    kv_usage_ratio: float | None = None
    prefix_hit_ratio: float | None = None
    shortage: Shortage | None = None  # why requests have queued for most of that minute
    # Counters, by rank. An engine that spans nodes has them on one, and a prefill worker has none.
    traffic: dict[str | None, TrafficTotals] = {}
