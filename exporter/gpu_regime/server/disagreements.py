"""Where the counters, the arithmetic and the clock test disagree about one GPU."""

from msgspec import Struct

from gpu_regime.clock_test.records import ClockTestResult
from gpu_regime.core.regime.records import Confidence, Regime
from gpu_regime.core.roofline.models import LiveRoofline
from gpu_regime.core.snapshot import GpuStatus

# Only a single limit can contradict another. Balanced and mixed are near both roofs.
_LIMITS = (Regime.COMPUTE, Regime.MEMORY, Regime.LATENCY)


class Disagreement(Struct, frozen=True):
    between: tuple[str, str]  # of counters, arithmetic and clock_test
    text: str


def disagreements(gpu: GpuStatus, result: ClockTestResult | None) -> list[Disagreement]:
    """A method that is the odd one out is set against the counters alone, and so named once."""
    verdict, roofline = gpu.verdict, gpu.roofline
    if verdict is None or verdict.regime is Regime.IDLE:
        return []
    counters = verdict.regime
    predicted = roofline.regime if roofline and roofline.regime in _LIMITS else None
    tested = result if result and result.verdict in _LIMITS else None
    found = []
    if counters in _LIMITS:
        if roofline and predicted and predicted is not counters:
            text = _against_arithmetic(counters, roofline)
            found.append(Disagreement(("counters", "arithmetic"), text))
        if tested and tested.verdict != counters:
            text = _against_clock_test(counters, tested)
            found.append(Disagreement(("counters", "clock_test"), text))
    elif predicted and tested and tested.verdict != predicted:
        text = (
            f"Arithmetic says that decode should be {predicted}-bound, but the last clock test "
            f"found {tested.verdict}-bound. The test measured all of the work, prefill too."
        )
        found.append(Disagreement(("arithmetic", "clock_test"), text))
    return found


def _against_arithmetic(counters: Regime, roofline: LiveRoofline) -> str:
    both = (
        f"Arithmetic says that decode should be {roofline.regime}-bound, "
        f"but the counters say {counters}-bound."
    )
    if counters is Regime.COMPUTE:
        return f"{both} The counters see prefill too; otherwise check the model as configured."
    if counters is Regime.MEMORY:
        return f"{both} More bytes move than the model as configured accounts for."
    over_floor = roofline.step_over_floor
    if over_floor is None or over_floor <= 1:
        return f"{both} Arithmetic does not count time spent waiting."
    return f"{both} Steps take {over_floor:.1f} times their floor, and the rest is likely waiting."


def _against_clock_test(counters: Regime, result: ClockTestResult) -> str:
    both = (
        f"The last clock test found {result.verdict}-bound, but the counters say {counters}-bound"
    )
    if result.live_regime not in (None, counters):
        return f"{both} now. They said {result.live_regime} then, so the work has changed since."
    if result.confidence == Confidence.HIGH:
        return f"{both}. Unless the work has changed since, trust the test: it measures cause."
    return f"{both}. The test had low confidence, so profile the kernels to settle it."
