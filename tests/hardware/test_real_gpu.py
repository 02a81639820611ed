"""`pytest -m hardware`: known work on a real GPU must get its known label.

The daemon runs with the clock test off, so it only reads. Use a GPU that nothing else is using;
CUDA_VISIBLE_DEVICES picks it. Set DCGM_EXPORTER_URL to use a dcgm-exporter's counters too.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import Daemon

pytestmark = [pytest.mark.hardware, pytest.mark.xdist_group("hardware")]

# As long as the default window, so that a label passed through on the way does not count.
HELD_SECONDS = 10
# Two of dcgm-exporter's refreshes, the window and the time held, with room to spare.
LIMIT_SECONDS = 150


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch", reason="the hardware tests need PyTorch")
    if not torch.cuda.is_available():
        pytest.skip("the hardware tests need an NVIDIA GPU")
    return torch


def large_gemm(torch):
    left, right, out = (torch.randn(8192, 8192, device="cuda", dtype=torch.half) for _ in range(3))
    return lambda: torch.matmul(left, right, out=out)


def large_copy(torch):
    # 1 GiB each way is several times the largest L2 cache.
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    # A kernel: `copy_` may go to a copy engine, which leaves the SMs idle.
    return lambda: torch.add(source, 0, out=target)


def tiny_kernels(torch):
    values = torch.zeros(32, device="cuda")
    return lambda: values.add_(1)


@pytest.mark.parametrize(
    ("work", "launches", "regime"),
    [(large_gemm, 20, "compute"), (large_copy, 50, "memory"), (tiny_kernels, 5000, "latency")],
    ids=["gemm", "copy", "tiny-kernels"],
)
def test_known_work_gets_its_label(tmp_path, torch, work, launches, regime):
    launch = work(torch)
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    url = os.environ.get("DCGM_EXPORTER_URL")
    config = {"perturbation": {"enabled": False}} | ({"dcgm": {"url": url}} if url else {})
    done = threading.Event()

    def keep_busy():
        while not done.is_set():
            for _ in range(launches):
                launch()
            torch.cuda.synchronize()

    def held(metrics):
        if running.done():
            running.result()
        seconds = metrics.total("state_seconds_total", uuid=uuid, regime=regime)
        return seconds >= HELD_SECONDS and metrics.regime(uuid=uuid) == regime

    with Daemon(tmp_path, config=config) as daemon, ThreadPoolExecutor(1) as pool:
        metrics = daemon.wait_for(lambda each: each.series("gpu_up"), "the driver")
        if metrics.series("mig_info") and not metrics.series("gpu_up", uuid=uuid):
            pytest.skip("CUDA's first device is a MIG instance; these tests need a whole GPU")
        running = pool.submit(keep_busy)
        try:
            daemon.wait_for(held, f"{regime} on {uuid}", LIMIT_SECONDS)
        finally:
            done.set()
            print(daemon.api())  # noqa: T201 - pytest shows the readings and reason with a failure
