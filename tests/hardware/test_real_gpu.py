"""`pytest -m hardware`: known work on a real GPU must get its known label.

The daemon runs with the clock test off, so it only reads. Use a GPU that nothing else is using;
CUDA_VISIBLE_DEVICES picks it. Set DCGM_EXPORTER_URL to use a dcgm-exporter's counters too.
"""

import os
import signal
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import Daemon

pytestmark = [pytest.mark.hardware, pytest.mark.xdist_group("hardware")]

# As long as the default window, so that a label passed through on the way does not count.
HELD_SECONDS = 10
# Two of dcgm-exporter's refreshes, the window and the time held, with room to spare.
LIMIT_SECONDS = 150
# Sampling is on and off in turn, so that a drift in speed falls on both alike.
ROUNDS = 8
ROUND_SECONDS = 5


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch", reason="the hardware tests need PyTorch")
    if not torch.cuda.is_available():
        pytest.skip("the hardware tests need an NVIDIA GPU")
    return torch


class Work:
    """Each method gives one step of a workload. `shrink` divides its sizes, to fit a CPU."""

    def __init__(self, torch, device="cuda", shrink=1):
        self._torch, self._device, self._shrink = torch, device, shrink

    def gemm(self, count=20):
        left, right, out = (self._random(8192, 8192) for _ in range(3))
        return self._repeated(lambda: self._torch.matmul(left, right, out=out), count)

    def copy(self):
        # 1 GiB each way is several times the largest L2 cache.
        source = self._random(1 << 15, 1 << 14)
        target = self._torch.empty_like(source)
        # This is a kernel. `copy_` may go to a copy engine, which leaves the SMs idle.
        return self._repeated(lambda: self._torch.add(source, 0, out=target), 50)

    def host_copies(self):
        """Only a copy engine works, on 512 MiB of pinned memory at a time."""
        target = self._random(1 << 14, 1 << 14)
        source = self._torch.empty_like(target, device="cpu", pin_memory=self._device != "cpu")
        return self._repeated(lambda: target.copy_(source, non_blocking=True), 5)

    def tiny_kernels(self):
        values = self._torch.zeros(32, device=self._device)
        return self._repeated(lambda: values.add_(1), 5000)

    def data_starved(self):
        """GEMMs for 2 s, and then 3 s in which the next batch is loaded."""
        burst = self.gemm(5)

        def step():
            until = time.monotonic() + 2 / self._shrink
            while time.monotonic() < until:
                burst()
            time.sleep(3 / self._shrink)  # the workload itself, and no wait for a condition

        return step

    def decode_like(self):
        """One token through 32 layers, 4 GiB in all: every weight is read once."""
        weights = [self._random(4096, 16384) for _ in range(32)]
        token = self._random(1, 4096)
        return self._repeated(lambda: [token @ layer for layer in weights], 1)

    def _random(self, *shape):
        shape = [max(each // self._shrink, 1) for each in shape]
        return self._torch.randn(shape, device=self._device, dtype=self._torch.half)

    def _repeated(self, launch, count):
        def step():
            for _ in range(count):
                launch()
            self._torch.get_device_module(self._device).synchronize()

        return step


@pytest.mark.parametrize("name", [name for name in vars(Work) if not name.startswith("_")])
def test_the_workloads_run_on_a_cpu(name):
    """Run this before renting a GPU. It needs only PyTorch's CPU build."""
    torch = pytest.importorskip("torch", reason="the hardware tests need PyTorch")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        getattr(Work(torch, "cpu", shrink=64), name)()()
    operation = {"copy": "add", "tiny_kernels": "add_", "host_copies": "copy_"}.get(name, "mm")
    assert f"aten::{operation}" in {each.key for each in profile.key_averages()}


@pytest.fixture
def work(torch):
    return Work(torch)


@pytest.fixture
def uuid(torch):
    return f"GPU-{torch.cuda.get_device_properties(0).uuid}"


@pytest.fixture
def daemon(tmp_path, uuid):
    url = os.environ.get("DCGM_EXPORTER_URL")
    config = {"perturbation": {"enabled": False}} | ({"dcgm": {"url": url}} if url else {})
    with Daemon(tmp_path, config=config) as daemon:
        metrics = daemon.wait_for(lambda each: each.series("gpu_up"), "the driver")
        if metrics.series("mig_info") and not metrics.series("gpu_up", uuid=uuid):
            pytest.skip("CUDA's first device is a MIG instance; these tests need a whole GPU")
        yield daemon


@pytest.mark.parametrize(
    ("name", "regime", "advice"),
    [
        ("gemm", "compute", "compute"),
        ("copy", "memory", "memory"),
        ("tiny_kernels", "latency", "latency"),
        ("data_starved", "latency", "latency_gaps"),
        ("host_copies", "latency", "latency_transfers"),
    ],
)
def test_known_work_gets_its_label(daemon, uuid, work, name, regime, advice):
    step, done = getattr(work, name)(), threading.Event()

    def keep_busy():
        while not done.is_set():
            step()

    def held(metrics):
        if running.done():
            running.result()
        seconds = metrics.total("state_seconds_total", uuid=uuid, regime=regime)
        return seconds >= HELD_SECONDS and metrics.regime(uuid=uuid) == regime

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(keep_busy)
        try:
            daemon.wait_for(held, f"{regime} on {uuid}", LIMIT_SECONDS)
            (gpu,) = (each for each in daemon.api()["gpus"] if each["uuid"] == uuid)
            assert gpu["advice"]["id"].startswith(advice)
        finally:
            done.set()
            print(daemon.api())  # noqa: T201 - pytest shows the readings and reason with a failure


def test_what_our_sampling_costs_a_decode_like_loop(daemon, work, capsys):
    """A measurement and no limit on speed: it fails only if it could not measure."""
    step = work.decode_like()

    def steps_per_second():
        began, count = time.monotonic(), 0
        while (elapsed := time.monotonic() - began) < ROUND_SECONDS:
            step()
            count += 1
        return count / elapsed

    steps_per_second()  # until the clocks and the temperature have settled
    costs = []
    for _ in range(ROUNDS):
        before = daemon.metrics().total("state_seconds_total")
        sampled = steps_per_second()
        assert daemon.metrics().total("state_seconds_total") > before, "it did not sample"
        # The worker reads the driver only when the daemon asks.
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            costs.append(1 - sampled / steps_per_second())
        finally:
            daemon.process.send_signal(signal.SIGCONT)
    error = 2 * statistics.stdev(costs) / ROUNDS**0.5
    with capsys.disabled():
        print(f"\nsampling slows the loop by {statistics.mean(costs):.2%} +/- {error:.2%}")  # noqa: T201
