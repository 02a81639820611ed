import pytest
from msgspec.structs import replace

from gpu_regime.core.regime.records import Regime
from gpu_regime.server.disagreements import disagreements
from tests.support import reports


def compare(counters, arithmetic=None, clock_test=None, **result):
    gpu = reports.demo().snapshot.gpus[1]
    gpu = replace(
        gpu,
        verdict=counters and replace(gpu.verdict, regime=Regime(counters)),
        roofline=arithmetic and replace(gpu.roofline, regime=Regime(arithmetic)),
    )
    result = {"verdict": clock_test, "live_regime": counters} | result
    return disagreements(gpu, clock_test and replace(reports.RESULT, **result))


@pytest.mark.parametrize(
    "says",
    [
        ("memory", "memory", "memory"),
        ("latency", None, None),
        ("balanced", "memory", "memory"),
        ("compute", None, "mixed"),
        ("compute", None, "inconclusive"),
        ("idle", "memory", "compute"),
        ("unknown", "memory", None),
        (None, "memory", "compute"),
    ],
)
def test_only_two_different_limits_are_a_disagreement(says):
    assert compare(*says) == []


@pytest.mark.parametrize(
    ("says", "between"),
    [
        (("latency", "memory", "latency"), [("counters", "arithmetic")]),
        (("memory", "memory", "compute"), [("counters", "clock_test")]),
        (
            ("latency", "memory", "compute"),
            [("counters", "arithmetic"), ("counters", "clock_test")],
        ),
        (("unknown", "memory", "compute"), [("arithmetic", "clock_test")]),
    ],
)
def test_it_names_the_methods_that_differ(says, between):
    assert [each.between for each in compare(*says)] == between


@pytest.mark.parametrize(
    ("says", "result", "words"),
    [
        (("latency", "memory"), {}, "Steps take 5.6 times their floor"),
        (("compute", "memory"), {}, "The counters see prefill too"),
        (("memory", "compute"), {}, "More bytes move"),
        (("compute", None, "latency"), {}, "trust the test"),
        (("compute", None, "latency"), {"confidence": "low"}, "The test had low confidence"),
        (("latency", None, "memory"), {"live_regime": "memory"}, "so the work has changed since"),
    ],
)
def test_it_says_what_to_make_of_it(says, result, words):
    [found] = compare(*says, **result)
    assert words in found.text
