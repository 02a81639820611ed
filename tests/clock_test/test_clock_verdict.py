import csv
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from gpu_regime.clock_test.judging import verdict
from gpu_regime.clock_test.judging.plan import LOW_CLOCK_RATIO
from gpu_regime.clock_test.judging.verdict import MeasuredPhase, RateSource
from gpu_regime.clock_test.records import ClockTestResult
from tests.support.clock_rig import Card, Engine, Rig
from tests.support.components import recordings

BASE = MeasuredPhase(100, 2000)


def judge(base, low, again=None, pipes=None, dram=None, source=RateSource.COMMAND):
    blank = ClockTestResult(0, "", None, "", rate_source=source)
    return verdict.judge(blank, (base, low, again or base), pipes, dram)


def low_for(sensitivity):
    return MeasuredPhase(100 * 0.75**sensitivity, 1500)


@pytest.mark.parametrize(
    ("sensitivity", "pipes", "dram", "expected"),
    [
        (0.66, 0.4, 0.9, ("compute", None, "high")),
        (0.66, None, 0.1, ("compute", None, "low")),
        (0.66, 0.39, 0.39, ("latency", "gpu", "high")),
        (0.66, 0.39, 0.4, ("mixed", None, "high")),
        (0.64, 0.9, 0.1, ("mixed", None, "high")),
        (0.36, 0.1, 0.9, ("mixed", None, "high")),
        (0.34, 0.1, 0.4, ("memory", None, "high")),
        (0.34, 0.9, 0.39, ("latency", "host", "high")),
        (0.0, 0.1, None, ("inconclusive", "no_dram", "low")),
    ],
)
def test_the_table(sensitivity, pipes, dram, expected):
    result = judge(BASE, low_for(sensitivity), pipes=pipes, dram=dram)
    assert (result.verdict, result.cause, result.confidence) == expected
    assert result.sensitivity == pytest.approx(sensitivity)


@pytest.mark.parametrize(
    ("low", "again", "cause"),
    [
        (MeasuredPhase(100, 1900), BASE, "clock_unmoved"),
        (low_for(1), MeasuredPhase(90, 2000), "baselines_disagree"),
        (low_for(1), MeasuredPhase(100, 1800), "baselines_disagree"),
        (MeasuredPhase(0, 1500), BASE, "load_moved"),
        (low_for(2), BASE, "load_moved"),
        (low_for(-0.7), BASE, "load_moved"),
    ],
)
def test_what_the_clock_does_not_explain_has_no_sensitivity(low, again, cause):
    result = judge(BASE, low, again, pipes=0.9, dram=0.9)
    assert (result.verdict, result.cause, result.sensitivity) == ("inconclusive", cause, None)


def sweep(name):
    with (recordings("sweeps") / name).open() as file:
        return list(csv.DictReader(file))


def top_and_low(rows, clock_of):
    """Of two clocks that are equally near 75%, the lower."""
    rows = sorted(rows, key=lambda row: float(row["requested"]))
    top = rows[-1]
    return top, min(
        rows, key=lambda row: round(abs(clock_of(row) - LOW_CLOCK_RATIO * clock_of(top)), 1)
    )


def pipes_of(row):
    names = ("tensor_activity", "fp64_active", "fp32_active", "fp16_active")
    return max(float(row.get(name, 0)) for name in names)


@pytest.mark.parametrize(
    ("work", "source", "expected", "sensitivity"),
    [
        ("dgemm", RateSource.COMMAND, ("compute", None), 0.98),
        ("dgemm", RateSource.PIPES, ("compute", None), 0.99),
        ("stream", RateSource.COMMAND, ("memory", None), 0.00),
        ("stream", RateSource.PIPES, ("memory", None), 0.02),
        ("GROMACS", RateSource.COMMAND, ("latency", "host"), -0.02),
        ("LSTM", RateSource.COMMAND, ("latency", "host"), -0.16),
        ("LAMMPS", RateSource.COMMAND, ("mixed", None), 0.51),
        ("NAMD", RateSource.COMMAND, ("mixed", None), 0.60),
    ],
)
def test_recorded_a100_sweeps(work, source, expected, sensitivity):
    def clock_of(row):
        return float(row.get("sm_clock") or row["sm_app_clock"])  # GROMACS has only the request

    def measured(row):
        timed = source is RateSource.COMMAND
        rate = 1 / float(row["run_time"]) if timed else pipes_of(row) * clock_of(row)
        return MeasuredPhase(rate, clock_of(row))

    rows = [
        row | {"requested": row["sm_app_clock"]} for row in sweep(f"GA100-dvfs-{work}-dcgm.csv")
    ]
    top, low = top_and_low(rows, clock_of)
    result = judge(
        measured(top), measured(low), None, pipes_of(top), float(top["dram_active"]), source
    )
    assert (result.verdict, result.cause) == expected
    assert result.sensitivity == pytest.approx(sensitivity, abs=0.01)


def test_recorded_power_capped_prefills_are_compute_or_mixed_on_achieved_clocks():
    by_work = defaultdict(list)
    for row in sweep("energaizer-a100pcie-prefill-dvfs.csv"):
        work, requested = re.match(r"(.*)_freq(\d+)_", row["workload"]).groups()
        by_work[work].append(row | {"requested": requested})
    verdicts = Counter()
    for rows in by_work.values():
        pair = top_and_low(rows, lambda row: float(row["avg_freq"]))
        top, low = (MeasuredPhase(1 / float(row["time"]), float(row["avg_freq"])) for row in pair)
        if top.clock_mhz < 0.95 * float(pair[0]["requested"]):
            verdicts[judge(top, low).verdict] += 1
    assert verdicts.keys() == {"compute", "mixed"}
    assert verdicts.total() == 14


def test_the_docs_table_of_dram_against_sensitivity():
    counts = defaultdict(lambda: [0, 0, 0])
    for row in sweep("DERIVED-dram-vs-elasticity.csv"):
        dram, sensitivity = float(row["dram_pct_of_peak_at_max_clock"]), float(row["e_75"])
        band = max(floor for floor in (0, 40, 60, 80) if dram >= floor)
        counts[band][(sensitivity > verdict.INSENSITIVE) + (sensitivity >= verdict.SENSITIVE)] += 1
    assert counts == {0: [0, 1, 42], 40: [2, 0, 4], 60: [9, 6, 4], 80: [11, 1, 0]}


@dataclass(eq=False)
class PromptedEngine(Engine):
    """Its steps take 20 ms, and each prompt token adds 0.1 ms."""

    cost: float | None = None
    prompt_tokens: float = 0.0

    def status(self):
        figures = {"prompt_tokens_total": self.prompt_tokens, "prefill_cost_seconds": self.cost}
        return replace(super().status(), **figures)


async def memory_bound_result(tmp_path, prefill_share, cost=1e-4, counted=True):
    """`prefill_share` is given the seconds for which the clock has been low, or None."""
    engine, low_seconds = PromptedEngine(cost=cost), 0
    async with Rig(tmp_path, Card(0, sensitivity=0, dram=0.8, engines=(engine,))) as rig:
        for _ in range(200):
            low_seconds += bool(rig.card.lock_mhz)
            share = prefill_share(low_seconds if rig.card.lock_mhz else None)
            engine.steps_per_second = 50 * (1 - share)
            engine.prompt_tokens += counted * share / 1e-4
            await rig.tick()
            if rig.status.results:
                break
        return await rig.result()


@pytest.mark.parametrize("cost", [1e-4, None], ids=["learnt", "assumed"])
@pytest.mark.parametrize(("usual", "low"), [(0, 0.15), (0.1, 0.25), (0, 0.25), (0.08, 0)])
async def test_prompts_that_come_or_go_with_the_low_clock_are_load_that_moved(
    tmp_path, usual, low, cost
):
    result = await memory_bound_result(tmp_path, lambda at: usual if at is None else low, cost)
    assert (result.verdict, result.cause) == ("inconclusive", "load_moved")
    assert "The load moved" in result.reason
    assert (result.sensitivity, result.energy_saving_ratio) == (None, None)


async def test_a_burst_that_no_counter_shows_is_load_that_moved(tmp_path):
    result = await memory_bound_result(tmp_path, lambda at: 0.3 * ((at or 0) > 12), counted=False)
    assert (result.verdict, result.cause) == ("inconclusive", "load_moved")


async def test_steady_prompts_leave_the_verdict_as_it_is(tmp_path):
    result = await memory_bound_result(tmp_path, lambda at: 0.2 if at is None else 0.22)
    assert (result.verdict, result.confidence) == ("memory", "high")


def test_a_few_more_prompts_that_carry_a_verdict_over_its_threshold_are_load_that_moved():
    base = MeasuredPhase(100, 2000, 16, 10, 1e-5)
    low = replace(low_for(0.38), batch=16, prompt_tokens=40)
    assert judge(base, low, dram=0.8).cause == "load_moved"
    assert judge(base, replace(low, prompt_tokens=10), dram=0.8).verdict == "mixed"
