"""The part of /api/v1/gpus that the terminal shows. Other keys are ignored."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

# Up to the year 9999, which is as far as a date can be printed.
UnixTime: TypeAlias = Annotated[float, Meta(ge=0, le=253_402_000_000)]


class Notice(Struct):
    severity: str
    text: str
    weight: float
    since: UnixTime | None
    detail: str | None
    action: str | None

    @property
    def rank(self) -> tuple[int, float]:
        """The worst is least."""
        return {"critical": 0, "warning": 1}.get(self.severity, 2), -self.weight


class Span(Struct):
    start: float
    end: float
    regime: str


class Advice(Struct):
    title: str
    helps: list[str]
    will_not_help: list[str]


class Disagreement(Struct):
    text: str


class Decode(Struct):
    unobservable_cause: str | None
    reason: str | None
    dram_active_ratio: float | None
    threshold_ratio: float | None
    below_threshold: bool | None
    source: str | None
    stalled: bool | None


class Roofline(Struct):
    intensity: float | None
    ridge: float | None
    regime: str | None
    floor_step_seconds: float | None
    step_over_floor: float | None
    note: str | None
    mbu_ratio: float | None
    mfu_ratio: float | None


class Change(Struct):
    since: UnixTime
    text: str


class Trend(Struct):
    change: Change | None


class Totals(Struct):
    energy_joules: float | None
    throttled_seconds: dict[str, float]


class Pod(Struct):
    namespace: str
    name: str
    image: str | None


class Workload(Struct):
    namespace: str | None
    name: str | None
    revision: str | None
    engine: str | None
    model: str | None
    pods: list[Pod]


class Result(Struct):
    time: UnixTime
    verdict: str
    reason: str
    energy_summary: str | None
    sensitivity: float | None


class GpuClockTest(Struct):
    phase: str | None
    last_result: Result | None
    last_stop: dict[str, object] | None
    summary: str | None


class Gpu(Struct):
    gpu: int
    uuid: str
    gpu_instance_id: int | None
    name: str | None
    mig_profile: str | None
    up: bool
    fault: str | None
    notices: list[Notice]
    regime: str | None
    confidence: str | None
    source: str | None
    reason: str | None
    compute_active_ratio: float | None
    dram_active_ratio: float | None
    timeline: list[Span]
    advice: Advice | None
    disagreements: list[Disagreement]
    decode: Decode | None
    roofline: Roofline | None
    engine_ids: list[str]
    workload: Workload
    clock_test: GpuClockTest
    confidence_reason: str | None
    estimate_note: str | None
    paused: bool
    trend: Trend | None
    links: dict[str, float | None] | None
    totals: Totals | None

    @property
    def place(self) -> str:
        """3 for a GPU, and 3/1 for one of its MIG instances."""
        return f"{self.gpu}" + ("" if self.gpu_instance_id is None else f"/{self.gpu_instance_id}")

    @property
    def needs_attention(self) -> bool:
        return any(notice.severity != "info" for notice in self.notices)


class Engine(Struct):
    id: str
    running: float | None
    waiting: float | None
    inter_token_seconds: float | None
    first_token_seconds: float | None
    kv_usage_ratio: float | None


class Window(Struct):
    start: UnixTime
    end: UnixTime


class ClockTest(Struct):
    enabled: bool
    next_window: Window | None
    summary: str


class Node(Struct):
    version: Literal[1]
    exporter_version: str
    mode: str
    time: UnixTime
    timeline_seconds: Annotated[float, Meta(gt=0)]
    notices: list[Notice]
    clock_test: ClockTest
    engines: list[Engine]
    gpus: list[Gpu]

    def engines_on(self, gpu: Gpu) -> list[Engine]:
        return [each for each in self.engines if each.id in gpu.engine_ids]
