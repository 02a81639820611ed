import pytest

from gpu_regime.core.profile.totals import regime_seconds
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.regime.timeline import MOST_BINS, Timeline
from tests.support.logs import summary_of_log

HEADER = "time,gpu,gpu_util,mem_util,throttle_reasons\n"
DECODE, TINY, REST = "98,95,0x0", "40,1,0x0", "0,0,0x1"


def summary_of(cells):
    return summary_of_log([HEADER, *(f"{at},0,{each}\n" for at, each in enumerate(cells))]).gpus[0]


@pytest.mark.parametrize(
    ("work", "rest", "regime"),
    [(10, 100, "idle"), (10, 20, "memory"), (40, 1000, "memory"), (1, 14, "idle"), (0, 5, "idle")],
)
def test_a_log_is_idle_when_work_is_under_both_a_fifth_and_30_seconds(work, rest, regime):
    summary = summary_of([DECODE] * work + [REST] * rest)
    assert summary.verdict.regime == regime
    assert sum(regime_seconds(summary.sums).values()) == work + rest


def test_the_commonest_work_wins_and_brings_its_own_figures():
    summary = summary_of([REST] * 900 + [TINY] * 100 + [DECODE] * 700)
    assert summary.verdict.regime == "memory"
    assert summary.verdict.dram_ratio == pytest.approx(0.73, abs=0.01)
    assert [span.regime for span in summary.timeline] == ["idle", "latency", "memory"]
    assert summary.advice.id == "memory"


@pytest.mark.parametrize(("mask", "advice"), [("0x40", "throttled"), ("0x4", "memory")])
def test_heat_comes_before_other_advice_and_the_power_cap_does_not(mask, advice):
    assert summary_of([f"98,95,{mask}"] * 20).advice.id == advice


def test_a_thermal_bit_while_idle_is_no_fault_of_the_work():
    assert summary_of(["0,0,0x24"] * 100 + [DECODE] * 40).advice.id == "memory"


def test_a_timeline_of_any_length_stays_small_and_keeps_its_gaps():
    timeline = Timeline()
    for start in range(0, 100_000, 20):
        timeline.add(start, start + 20, Regime.MEMORY if start % 60 else Regime.IDLE)
    timeline.add(200_000, 300_000, Regime.COMPUTE)
    spans = timeline.spans()
    assert len(spans) <= MOST_BINS
    assert [span.regime for span in spans] == ["memory", "compute"]
    assert spans[1].start - spans[0].end > 95_000
