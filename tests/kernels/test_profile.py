import pytest

from gpu_regime.core.errors import InputError
from gpu_regime.kernels.ranking import MOST_KERNELS, summarise
from gpu_regime.kernels.verdict import KernelFigures, Launch


def test_the_total_is_weighted_by_time_and_not_by_launches():
    profile = summarise(
        [
            Launch("tiny", KernelFigures(0, 0), 1e-6, count=100),
            Launch("gemv", KernelFigures(0.2, 0.9), 900e-6),
        ]
    )
    assert (profile.regime, profile.dram_throughput_ratio) == ("memory", 0.81)
    assert [(each.name, each.launches) for each in profile.kernels] == [("gemv", 1), ("tiny", 100)]
    assert [(each.id, round(each.time_ratio, 2)) for each in profile.advice] == [("memory", 0.9)]


def test_launches_of_one_kernel_merge_only_within_a_grid_and_a_regime():
    figures = [(0.9, 0.1, 64), (0.8, 0.1, 64), (0.1, 0.9, 64), (0.9, 0.1, 512)]
    profile = summarise(
        Launch("gemm", KernelFigures(sm, dram, blocks=n), 1) for sm, dram, n in figures
    )
    assert [(each.launches, each.sm_throughput_ratio) for each in profile.kernels] == [
        (2, 0.85),
        (1, 0.1),
        (1, 0.9),
    ]


def test_failed_and_incomplete_launches_stay_out_of_the_total():
    profile = summarise(
        [
            Launch("good", KernelFigures(0.9, 0.1), 1),
            Launch("failed", KernelFigures(0.1, 0.9), failed=True),
            Launch("no dram", KernelFigures(0.1), 50),
        ]
    )
    assert (profile.duration_seconds, profile.sm_throughput_ratio) == (1, 0.9)
    assert profile.ncu_command
    assert [each.regime for each in profile.kernels] == ["unknown", "compute", "unknown"]


def test_endless_different_kernels_are_refused():
    with pytest.raises(InputError, match="20,000 different kernels"):
        summarise(Launch(str(number)) for number in range(MOST_KERNELS + 1))
