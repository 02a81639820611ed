import pytest

from gpu_regime.kernels.verdict import KernelFigures, Launch, judge

LONG = 1e-3


def judged(figures, seconds, stall):
    return judge(Launch("k", figures, seconds, stall=stall))


@pytest.mark.parametrize(
    ("sm", "dram", "advice"),
    [
        (0.9, 0.1, "compute"),
        (0.55, 0.1, "compute_below_roof"),
        (0.45, 0.78, "memory"),
        (0.2, 0.55, "memory_below_roof"),
        (0.65, 0.65, "balanced"),
        (0.1, 0.1, "latency"),
    ],
)
def test_the_two_throughputs_choose_the_advice(sm, dram, advice):
    assert judged(KernelFigures(sm, dram), LONG, None).advice == advice


def test_a_short_kernel_is_to_be_fused_unless_it_reaches_a_roof():
    assert judged(KernelFigures(0.1, 0.5), 9e-6, None).advice == "short"
    assert judged(KernelFigures(0.1, 0.9), 9e-6, None).advice == "memory"
    assert not judged(KernelFigures(0.1, 0.5), 10e-6, None).short


@pytest.mark.parametrize(
    ("figures", "regime", "finding"),
    [
        (KernelFigures(0.12, 0.1, 0.94, l1_ratio=0.4, l2_ratio=0.94), "latency", "L2 is at 94%"),
        (
            KernelFigures(0.97, 0.02, 0.97, l1_ratio=0.98),
            "compute",
            "L1 or shared memory is at 97%",
        ),
        (KernelFigures(0.8, 0.1, load_store_ratio=0.8), "compute", "load and store instructions"),
    ],
)
def test_busy_on_chip_memory_changes_the_advice_and_not_the_label(figures, regime, finding):
    verdict = judged(figures, LONG, None)
    assert (verdict.regime, verdict.cache_bound, verdict.advice) == (regime, True, "cache")
    assert finding in verdict.findings[0]


@pytest.mark.parametrize(
    "figures",
    [
        KernelFigures(0.92, 0.2, 0.65),
        KernelFigures(0.2, 0.85, 0.88),
        KernelFigures(0.1, 0.1, 0.2, 0.9),
    ],
)
def test_caches_that_are_not_the_busiest_unit_are_not_blamed(figures):
    assert not judged(figures, LONG, None).cache_bound


def test_a_streaming_kernel_is_not_called_well_tuned_for_its_loads():
    verdict = judged(KernelFigures(0.65, 0.9, load_store_ratio=0.65), LONG, None)
    assert (verdict.regime, verdict.advice) == ("balanced", "memory")


@pytest.mark.parametrize(
    ("extra", "stall", "cause", "finding"),
    [
        ({"blocks": 72, "sm_count": 108}, "barrier", "few_sms", "72 blocks for 108 SMs"),
        ({"blocks": 200, "waves": 0.5}, None, "few_sms", "fills 50%"),
        ({"sm_active_ratio": 0.3}, None, "few_sms", "30% of its time"),
        ({"occupancy_ratio": 0.1, "theoretical_occupancy_ratio": 0.12}, None, "stalls", "at 12%"),
        ({"blocks": 5000, "waves": 0}, "long_scoreboard", "stalls", "loads from global memory"),
    ],
)
def test_latency_names_its_cause(extra, stall, cause, finding):
    verdict = judged(KernelFigures(0.1, 0.1, **extra), LONG, stall)
    assert verdict.cause == cause
    assert finding in verdict.findings[0]
