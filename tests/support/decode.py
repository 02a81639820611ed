"""Drives the decode tracker in simulated time, from engines' pages and a GPU that agrees."""

from msgspec.structs import replace

from gpu_regime.collectors.engines.readers import read_page
from gpu_regime.core.decode.records import DecodeInput
from gpu_regime.core.decode.tracker import DecodeTracker
from gpu_regime.core.engines import EngineTarget
from gpu_regime.core.gpus import GpuKey
from gpu_regime.core.settings import Settings

KEY = GpuKey("GPU-0")
H100_RIDGE = 295.0
PREFILL_DRAM = 0.1  # of the time that prompts add to a step: their activations


def sample_of(page, at, engine_id="engine"):
    return replace(read_page(page.encode(), at), engine_id=engine_id)


class TrackedGpu:
    """One GPU, and the engines that are named."""

    def __init__(self, *engine_ids, settings=None, role=None):
        self.tracker = DecodeTracker()
        self.settings = settings or Settings()
        self.targets = [EngineTarget(name, (), (0,)) for name in engine_ids]
        self.role = role
        self.now = 0.0

    def tick(self, now, samples=(), **figures):
        self.now = now
        names = tuple(target.id for target in self.targets)
        gpu = DecodeInput(KEY, names, self.role, ridge=H100_RIDGE, **figures)
        healths, self.statuses = self.tracker.step(now, self.settings, self.targets, samples, [gpu])
        self.health = healths[KEY]
        return self.health

    def run(self, scheduler, seconds, dram=0.73, page=None, **figures):
        """GPM reads `dram` while the scheduler decodes. Returns the health of every tick."""
        healths = []
        interval = self.settings.interval
        for _ in range(round(seconds / interval)):
            before = scheduler.seconds.copy()
            scheduler.advance(self.now + interval)
            spent = scheduler.seconds - before
            mean = (dram * spent["decode"] + PREFILL_DRAM * spent["prefill"]) / interval
            sample = sample_of((page or scheduler.page)(), scheduler.now)
            healths.append(self.tick(scheduler.now, [sample], **{"gpm_dram_ratio": mean} | figures))
        return healths

    @property
    def status(self):
        return self.statuses["engine"]

    @property
    def judged_seconds(self):
        return sum(each.seconds for each in self.health.by_batch.values())

    @property
    def mean_dram(self):
        return (
            sum(each.dram_seconds for each in self.health.by_batch.values()) / self.judged_seconds
        )
