"""An NvmlSampler on the stand-in driver, ticked by a clock that moves one interval a call."""

import asyncio
import time

from gpu_regime.collectors.nvml.sampler import NvmlSampler
from tests.standins.nvml import FakeDriver
from tests.support.clock import FakeClock
from tests.support.waiting import LIMIT_SECONDS


class FakeKernel:
    """What /proc, /sys and /dev show of the driver."""

    def __init__(self, root):
        self.root = root

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def add_card(self, bus_id, minor, *, node=True, excluded="No"):
        self.write(
            f"proc/driver/nvidia/gpus/{bus_id}/information",
            f"Model: \t\t NVIDIA H100\nDevice Minor: \t {minor}\nGPU Excluded:\t {excluded}\n",
        )
        self.write(f"sys/bus/pci/drivers/nvidia/{bus_id}/class")
        if node:
            self.write(f"dev/nvidia{minor}")

    def bind(self, bus_id, driver):
        self.write(f"sys/bus/pci/devices/{bus_id}/class")
        (self.root / f"sys/bus/pci/devices/{bus_id}/driver").symlink_to(f"../../drivers/{driver}")


class Sampling:
    """`async with Sampling(tmp_path, monkeypatch, gpus) as node`. It starts at the first tick.

    The default interval has the sampler wait 15 s for each reply, so that load misses no tick.
    """

    def __init__(self, directory, monkeypatch, gpus=1, *, interval_seconds=30, **driver):
        for name in ("NVIDIA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST"):
            monkeypatch.delenv(name, raising=False)
        self.driver = FakeDriver(directory, gpus, **driver).activate(monkeypatch)
        self.gpus = self.driver.gpus
        self.kernel = FakeKernel(directory / "root")
        self.clock = FakeClock()
        self.interval_seconds = interval_seconds
        self.gpm = True
        self.sampler = None
        self.reports = []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        if self.sampler:
            await self.sampler.close()

    async def tick(self):
        self.sampler = self.sampler or NvmlSampler(self.clock, str(self.kernel.root))
        self.clock.now += self.interval_seconds
        report = await self.sampler.sample(gpm=self.gpm, interval_seconds=self.interval_seconds)
        self.reports.append(report)
        return report

    async def until(self, condition):
        """The first report of which the condition is true."""
        deadline = time.monotonic() + LIMIT_SECONDS
        while not condition(report := await self.tick()):
            assert time.monotonic() < deadline, f"gave up waiting; the last report was {report}"
            await asyncio.sleep(0.005)
        return report

    async def all_read(self):
        return await self.until(lambda report: len(report.samples) == len(self.gpus))

    async def sample_where(self, condition):
        """Of the first GPU."""
        report = await self.until(lambda report: report.samples and condition(report.samples[0]))
        return report.samples[0]

    async def rounds(self, count):
        """The last of this many reports with every GPU in them."""
        return [await self.all_read() for _ in range(count)][-1]


def read(report):
    """The UUIDs that have a sample."""
    return {sample.uuid for sample in report.samples}
