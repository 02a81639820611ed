"""The part of /api/v1/gpus that the terminal shows. Other keys are ignored."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from gpu_regime.core.advice.by_regime import Advice
from gpu_regime.server.words import Words

# Up to the year 9999, which is as far as a date can be printed.
UnixTime: TypeAlias = Annotated[float, Meta(ge=0, le=253_402_000_000)]


class Notice(Struct):
    severity: str
    text: str
    weight: float
    since: UnixTime | None
    detail: str | None
    action: str | None


class Span(Struct):
    start: UnixTime
    end: UnixTime
    regime: str = ""


class Told(Struct):
    """A disagreement between methods, or a change in the trend."""

    text: str
    since: UnixTime = 0


class Decode(Struct):
    below_threshold: bool | None
    source: str | None
    stalled: bool | None


class Trend(Struct):
    change: Told | None


class Workload(Struct):
    revision: str | None


class Result(Struct):
    time: UnixTime
    verdict: str
    reason: str
    energy_summary: str | None
    sensitivity: float | None


class GpuClockTest(Struct):
    phase: str | None
    last_result: Result | None
    last_stop: object
    summary: str | None


class Gpu(Struct):
    gpu: int
    uuid: str
    gpu_instance_id: int | None
    up: bool
    fault: str | None
    notices: list[Notice]
    regime: str | None
    confidence: str | None
    confidence_reason: str | None
    source: str | None
    reason: str | None
    estimate_note: str | None
    paused: bool
    compute_active_ratio: float | None
    dram_active_ratio: float | None
    timeline: list[Span]
    advice: Advice | None
    disagreements: list[Told]
    decode: Decode | None
    trend: Trend | None
    workload: Workload
    clock_test: GpuClockTest
    words: Words

    @property
    def place(self) -> str:
        """3 for a GPU, and 3/1 for one of its MIG instances."""
        return f"{self.gpu}" + ("" if self.gpu_instance_id is None else f"/{self.gpu_instance_id}")

    @property
    def needs_attention(self) -> bool:
        return any(notice.severity != "info" for notice in self.notices)


class ClockTest(Struct):
    enabled: bool
    next_window: Span | None
    summary: str


class Node(Struct):
    version: Literal[1]
    exporter_version: str
    mode: str
    time: UnixTime
    timeline_seconds: Annotated[float, Meta(gt=0)]
    notices: list[Notice]
    clock_test: ClockTest
    engines: list[object]
    gpus: list[Gpu]
