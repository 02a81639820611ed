import pytest

from gpu_regime.core.advice.by_regime import ADVICE, COMPUTED_LINES, advise
from gpu_regime.core.regime.records import Confidence, LatencyCause, Regime, Verdict
from tests.support.components import ROOT


def verdict(regime, **more):
    return Verdict(Regime(regime), Confidence.HIGH, "", **more)


@pytest.mark.parametrize(
    ("given", "state", "expected"),
    [
        (verdict("memory"), {}, "memory"),
        (verdict("memory", below_roof=True), {}, "memory_below_roof"),
        (verdict("memory", below_roof=True), {"kv_dominates": True}, "memory_kv"),
        (verdict("compute"), {"kv_dominates": True}, "compute"),
        (verdict("compute", below_roof=True), {}, "compute_below_roof"),
        (verdict("balanced"), {}, "balanced"),
        (verdict("latency"), {}, "latency"),
        (verdict("compute"), {"throttled": True}, "throttled"),
        (verdict("unknown"), {"throttled": True}, "throttled"),
    ],
)
def test_each_case_gets_its_own_advice(given, state, expected):
    assert advise(given, **state).id == expected


def test_idle_and_unknown_get_none():
    assert advise(verdict("idle"), throttled=True) is advise(verdict("unknown")) is None


@pytest.mark.parametrize("cause", [*LatencyCause, None])
def test_quantising_never_helps_latency(cause):
    assert "Quantisation" in advise(verdict("latency", cause=cause)).will_not_help


def test_the_lines_that_gains_replace_are_all_in_the_table():
    lines = {line for each in ADVICE.values() for line in (*each.helps, *each.will_not_help)}
    assert lines >= COMPUTED_LINES


def test_the_docs_show_every_row_of_the_table():
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    rows = [f"| `{each.id}` | {each.title} |" for each in ADVICE.values()]
    assert [row for row in rows if row not in manual] == []
