"""From a rate and the power at two clocks to a verdict, and what the low clock would save."""

import math
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from gpu_regime.clock_test.records import ClockTestResult
from gpu_regime.core.decode.prefill_cost import tokens_worth_a_step
from gpu_regime.core.regime.records import Confidence, Regime

# At 75% of the clock, A100 DGEMM reads 0.98 and STREAM 0.00; mixed solvers read 0.5 to 0.6.
SENSITIVE = 0.65
INSENSITIVE = 0.35
# The classic rule's threshold between a busy unit and an unused one.
BUSY_RATIO = 0.4
# Baselines this far apart move the sensitivity by 0.14, under half the width of the mixed band.
BASELINE_TOLERANCE_RATIO = 0.08
# A step's time is partly proportional to its batch, so this adds an error of the same order.
BATCH_TOLERANCE_RATIO = 0.1
# Prompts that add this share to a step move the sensitivity by 0.17.
PROMPT_TOLERANCE_RATIO = 0.05
# Near a threshold less will do, down to the error of counting whole steps.
_DECISIVE_PROMPT_RATIO = 0.02
# We ask for 75%. Above this, noise in the rate would swamp the change.
MOVED_CLOCK_RATIO = 0.9
# A clock explains sensitivities from 0 to 1; recorded steady work reads from -0.16 to 1.15.
PLAUSIBLE = (-0.35, 1.35)

MIXED = "mixed"
INCONCLUSIVE = "inconclusive"


class RateSource(StrEnum):
    ENGINE = "engine"  # steps per second
    COMMAND = "command"  # runs per second
    PIPES = "pipes"  # pipe activity x clock


class MeasuredPhase(Struct, frozen=True):
    rate: float | None
    clock_mhz: float  # achieved, not requested
    batch: float | None = None
    prompt_tokens: float | None = None  # in each step
    prefill_cost_seconds: float | None = None  # of one such token


def gap(one: float, other: float) -> float:
    """The difference between two figures, as a share of their mean."""
    return 0.0 if one == other else 2 * abs(one - other) / (one + other)


def judge(
    result: ClockTestResult,
    phases: Sequence[MeasuredPhase],
    pipes: float | None,
    dram: float | None,
) -> ClockTestResult:
    """Fills in `result` from the baseline, the low phase, the second baseline and the counters."""
    first, low, second = phases
    base_mhz = (first.clock_mhz + second.clock_mhz) / 2
    result = replace(result, base_clock_mhz=base_mhz, low_clock_mhz=low.clock_mhz)
    if low.clock_mhz > MOVED_CLOCK_RATIO * first.clock_mhz:
        why = f"The clock only went from {first.clock_mhz:.0f} to {low.clock_mhz:.0f} MHz."
        return doubted(result, "clock_unmoved", why)
    if gap(first.clock_mhz, second.clock_mhz) > BASELINE_TOLERANCE_RATIO:
        clocks = f"{first.clock_mhz:.0f} MHz before and {second.clock_mhz:.0f} MHz after"
        return doubted(result, "baselines_disagree", f"The clock was {clocks}.")
    if not (first.rate and low.rate and second.rate):
        return doubted(result, "load_moved", "The work stopped or paused during the test.")
    batches = [phase.batch for phase in phases if phase.batch is not None]
    if batches and gap(min(batches), max(batches)) > BATCH_TOLERANCE_RATIO:
        why = f"The batch moved from {min(batches):.1f} to {max(batches):.1f}."
        return doubted(result, "load_moved", why)
    if (drift := gap(first.rate, second.rate)) > BASELINE_TOLERANCE_RATIO:
        why = f"The rates before and after differ by {drift:.0%}."
        return doubted(result, "baselines_disagree", why)

    rate_ratio = low.rate / ((first.rate + second.rate) / 2)
    clock_ratio = low.clock_mhz / base_mhz
    sensitivity = math.log(rate_ratio) / math.log(clock_ratio)
    seen = f"At {clock_ratio:.0%} of the clock the work ran at {rate_ratio:.0%} of its rate"
    if not PLAUSIBLE[0] <= sensitivity <= PLAUSIBLE[1]:
        return doubted(result, "load_moved", f"{seen}, which the clock cannot explain.")
    verdict, cause, meaning = _read(sensitivity, pipes, dram)
    added = _added_by_prompts(first, low, second)
    # The prefill cost may be only assumed, so the verdict must also stand if it is twice as high.
    without = sensitivity + math.log1p(max(2 * added, -0.5)) / math.log(clock_ratio)
    decisive = _read(without, pipes, dram)[0] != verdict
    if abs(added) > (_DECISIVE_PROMPT_RATIO if decisive else PROMPT_TOLERANCE_RATIO):
        return doubted(
            result,
            "load_moved",
            f"The load moved: {'more' if added > 0 else 'fewer'} prompts came at the low clock, "
            f"which alone changes a step by about {abs(added):.0%}"
            + (", and the result is too near a threshold to ignore that." if decisive else "."),
        )
    guessed = result.rate_source == RateSource.PIPES or (verdict == "compute" and pipes is None)
    confidence = Confidence.LOW if guessed or verdict == INCONCLUSIVE else Confidence.HIGH
    return replace(
        result,
        verdict=verdict,
        cause=cause,
        reason=f"{seen}, {meaning}.",
        sensitivity=sensitivity + 0.0,  # never -0.0
        confidence=confidence.value,
    )


def _added_by_prompts(first: MeasuredPhase, low: MeasuredPhase, second: MeasuredPhase) -> float:
    """What the low phase's surplus of prompts adds to a step, as a share of the baselines' step."""
    if first.prompt_tokens is None or low.prompt_tokens is None or second.prompt_tokens is None:
        return 0.0
    usual = (first.prompt_tokens + second.prompt_tokens) / 2
    if second.prefill_cost_seconds and second.rate:
        return (low.prompt_tokens - usual) * second.prefill_cost_seconds * second.rate
    return (low.prompt_tokens - usual) / (usual + tokens_worth_a_step(first.batch or 1.0))


def doubted(result: ClockTestResult, cause: str, reason: str) -> ClockTestResult:
    """Keeps the clocks and the source of the rate, which hold whatever the load did."""
    return replace(
        result, verdict=INCONCLUSIVE, cause=cause, reason=reason, sensitivity=None, confidence=None
    )


def against_live(result: ClockTestResult, live: Regime | None) -> ClockTestResult:
    """Only a single limit can confirm or refute the live label."""
    if live is None:
        return result
    vague = result.verdict in (MIXED, INCONCLUSIVE) or live in (Regime.IDLE, Regime.UNKNOWN)
    return replace(result, live_regime=live.value, agrees=None if vague else result.verdict == live)


def _read(
    sensitivity: float, pipes: float | None, dram: float | None
) -> tuple[str, str | None, str]:
    if sensitivity >= SENSITIVE:
        if pipes is None:
            return "compute", None, "so the SMs limit it (not every pipe was measured)"
        if pipes >= BUSY_RATIO:
            return "compute", None, f"with a pipe {pipes:.0%} busy, so arithmetic limits it"
        if dram is not None and dram < BUSY_RATIO:
            return "latency", "gpu", "with pipes and DRAM both low, so it waits on the GPU itself"
    elif sensitivity <= INSENSITIVE:
        if dram is None:
            return INCONCLUSIVE, "no_dram", "but with no DRAM figure that could be memory or host"
        if dram >= BUSY_RATIO:
            return "memory", None, f"with DRAM {dram:.0%} busy, so memory limits it"
        return "latency", "host", f"with DRAM only {dram:.0%} busy, so it waits on the host"
    return MIXED, None, "so it has no single limit"


def with_energy(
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


def describe_energy(result: ClockTestResult) -> str | None:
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
