"""What ends a test early: its cost to an engine, or someone else's hand on the clock."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from gpu_regime.clock_test.judging.phases import Phase, PhaseSample, engine_points, steps_per_second
from gpu_regime.clock_test.judging.readback import WORKING_RATIO, is_at
from gpu_regime.clock_test.records import Reason, StopError
from gpu_regime.core.engines import EngineStatus

CLOCK_CHANGED = "someone else has set or reset the clock"
# The shortest span judged. One step more or less in it is 5%, and compute-bound work at 1.33
# times its step time is 12% under the default limit.
_JUDGED_STEPS = 20
_JUDGED_SECONDS = 1.0


def check_engines(engines: Iterable[EngineStatus], max_queue: int) -> None:
    for engine in engines:
        if engine.stalled:
            raise StopError(Reason.LATENCY, f"engine {engine.id} has stalled")
        if engine.waiting is not None and engine.waiting > max_queue:
            raise StopError(
                Reason.QUEUE,
                f"engine {engine.id} has {engine.waiting:g} requests waiting, "
                f"and perturbation.max_queue is {max_queue}",
            )


def check_slowdown(baseline: Phase, low: Sequence[PhaseSample], max_slowdown: float) -> None:
    """Step time, which is the time between a request's tokens, against the baseline's."""
    for engine_id in low[-1].engines:
        usual = _busy_steps_per_second(baseline, engine_id)
        points = engine_points(low, engine_id)
        if not usual or not points:
            continue
        start = points[-1].at - max(_JUDGED_SECONDS, _JUDGED_STEPS / usual)
        earlier = [index for index, point in enumerate(points) if point.at <= start]
        now = steps_per_second(points[earlier[-1] :]) if earlier else None
        if now is not None and now * max_slowdown < usual:
            raise StopError(
                Reason.LATENCY,
                f"engine {engine_id} fell from {usual:.1f} to {now:.1f} steps a second, "
                f"and perturbation.max_slowdown is {max_slowdown:g}",
            )


def check_clocks(low: Sequence[PhaseSample], low_mhz: int) -> None:
    """Only after a clock was seen at our lock does another clock prove that lock gone."""
    for uuid, point in low[-1].gpus.items():
        works_freely = point.busy_ratio >= WORKING_RATIO and not point.power_capped
        moved = not is_at(point.clock_mhz, low_mhz) and (point.clock_mhz > low_mhz or works_freely)
        if moved and any(is_at(tick.gpus[uuid].clock_mhz, low_mhz) for tick in low):
            raise StopError(Reason.LOCK_LOST, CLOCK_CHANGED)


def _busy_steps_per_second(phase: Phase, engine_id: str) -> float | None:
    points = engine_points(phase.ticks, engine_id)
    spans = [(one, then) for one, then in pairwise(points) if one.running and then.running]
    seconds = sum(then.at - one.at for one, then in spans)
    steps = sum(then.steps_total - one.steps_total for one, then in spans)
    return steps / seconds if seconds else None
