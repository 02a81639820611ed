"""What running at the low clock would save in energy, and cost in time."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpu_regime.clock_test.judging.verdict import BASELINE_TOLERANCE_RATIO, RateSource, gap
from gpu_regime.clock_test.records import ClockTestResult


def added_to(
    result: ClockTestResult, rates: Sequence[float | None], watts: Sequence[float | None]
) -> ClockTestResult:
    """The rates and one GPU's watts are of the baseline, the low phase and the second baseline."""
    # Without a sensitivity, the phases did not run the same work, or not at two clocks.
    if result.sensitivity is None:
        return result
    first_rate, low_rate, second_rate = filter(None, rates)
    base_rate = (first_rate + second_rate) / 2
    result = replace(result, slowdown_ratio=base_rate / low_rate - 1)
    first_watts, low_watts, second_watts = watts
    if not (first_watts and low_watts and second_watts):
        return result
    base_watts = (first_watts + second_watts) / 2
    result = replace(result, base_power_watts=base_watts, low_power_watts=low_watts)
    if gap(first_watts, second_watts) > BASELINE_TOLERANCE_RATIO:
        return result  # power moved by itself, by as much as a saving might be
    base_joules, low_joules = base_watts / base_rate, low_watts / low_rate
    result = replace(result, energy_saving_ratio=1 - low_joules / base_joules)
    if result.rate_source == RateSource.PIPES:
        return result  # that rate is proportional to the work done, and counts no steps
    return replace(result, base_step_joules=base_joules, low_step_joules=low_joules)


def describe(result: ClockTestResult) -> str | None:
    """One sentence, or None if no saving was measured."""
    saving, slowdown, mhz = result.energy_saving_ratio, result.slowdown_ratio, result.low_clock_mhz
    if saving is None or slowdown is None or mhz is None:
        return None
    return (
        f"At {mhz:.0f} MHz the same work took {_change(-saving)} energy "
        f"and {_change(slowdown)} time."
    )


def _change(ratio: float) -> str:
    percent = round(100 * ratio)
    return f"{abs(percent)}% {'more' if percent > 0 else 'less'}" if percent else "the same"
