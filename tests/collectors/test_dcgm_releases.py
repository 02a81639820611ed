"""One GPU at one load reads the same under every release of dcgm-exporter."""

import pytest

from tests.standins.dcgm import FakeDcgm
from tests.support.analyze import analyzed

BUSY = {"gpu_busy": 1, "memory_busy": 0.95, "watts": 320, "sm_clock_mhz": 1410}
COUNTERS = {"graphics": 0.99, "dram": 0.8, "tensor": 0.1}


def saved(releases, **figures):
    """A page a second from each of these releases in turn, as `curl` in a loop saves them."""
    lines = []
    for at, release in enumerate(releases):
        page = FakeDcgm.page_of(
            release, {("GPU-a", None): ((), figures | {"joules": 1e6 + 300 * at})}
        )
        lines += [f"{each} {1790000000 + at}000" for each in page if not each.startswith("#")]
    return lines


@pytest.mark.parametrize("counters", [COUNTERS, {}], ids=["profiled", "not profiled"])
@pytest.mark.parametrize(
    "releases", [["4.9"] * 20, ["4.8"] * 10 + ["4.9"] * 10, ["4.9"] * 10 + ["4.8"] * 10]
)
def test_a_saved_page_gives_the_same_result_as_one_of_4_8(tmp_path, releases, counters):
    (expected,) = analyzed(tmp_path, saved(["4.8"] * 20, **BUSY, **counters))
    assert (expected["regime"], expected["energy_joules"]) == ("memory", 320 + 19 * 300)
    assert analyzed(tmp_path, saved(releases, **BUSY, **counters)) == [expected]


@pytest.mark.parametrize(
    ("values", "idle_seconds"),
    [([0.97, 1, 1] * 4, 0), ([97, 100, 100] * 4, 0), ([2, 1, 0] * 4, 11), ([1] * 12, 0)],
)
def test_the_name_with_two_units_is_never_misread_by_itself(tmp_path, values, idle_seconds):
    lines = ["time,DCGM_FI_DEV_GPU_UTIL_RATIO,DCGM_FI_DEV_MEM_COPY_UTIL"]
    lines += [f"{at},{value},{20 * (idle_seconds == 0)}" for at, value in enumerate(values)]
    assert analyzed(tmp_path, lines)[0]["seconds"]["idle"] == pytest.approx(idle_seconds, abs=1)


@pytest.mark.parametrize(
    "labels",
    [
        'namespace="gpu-operator",exported_namespace="ml",pod="train-0"',
        'namespace="ops",pod="gpu-metrics-bcdfg",pod_namespace="ml",pod_name="train-0"',
    ],
)
def test_the_owner_is_read_from_any_spelling_of_its_labels(tmp_path, labels):
    (gpu,) = analyzed(tmp_path, [f'DCGM_FI_DEV_GPU_UTIL{{gpu="0",UUID="GPU-a",{labels}}} 100'])
    assert [(each["namespace"], each["workload"]) for each in gpu["workloads"]] == [("ml", "train")]
