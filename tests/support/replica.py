"""One simulated model server on a node of its own, as the real sources would report it."""

import random
from dataclasses import dataclass, replace

from msgspec import structs

from gpu_regime.core.cluster import ClusterView, Workload
from gpu_regime.core.engines import EngineSample, EngineTarget
from gpu_regime.core.gpus import Gpu, GpuSample, NvmlReport
from gpu_regime.core.snapshot import Observation
from gpu_regime.demo import physics
from gpu_regime.demo.simulated_engine import EngineSetup
from tests.support.true_engine import Traffic, TrueEngine

# Noise is held this long, since noise that changes each second averages away.
_NOISE_SECONDS = 120
_CLOCK_TEST_EVERY_SECONDS, _CLOCK_TEST_SECONDS, _CLOCK_TEST_RATIO = 300, 45, 0.75


@dataclass(frozen=True)
class Setup:
    server: EngineSetup
    traffic: Traffic
    revision: str = "v1"
    model_name: str = "llama"
    pace: float = 1.0  # scales all speed
    noise: float = 0.0  # the pace varies evenly by this share to either side
    clock_tests: bool = False

    but = replace

    def serving(self, **changes):
        return self.but(server=structs.replace(self.server, **changes))

    def under(self, **changes):
        return self.but(traffic=structs.replace(self.traffic, **changes))


class Replica:
    """A new revision is a new engine, with counters that start at 0."""

    def __init__(self, seed=0, interval=1.0):
        self._interval = interval
        self._random = random.Random(seed)
        self._at, self._wobble = 0.0, 0.0
        self._engine = self._revision = None

    def observations(self, setup, seconds):
        """The next `seconds` of its life."""
        if setup.revision != self._revision:
            self._engine = TrueEngine(setup.server, setup.traffic, self._random.getrandbits(32))
            self._revision = setup.revision
        self._engine.server, self._engine.traffic = setup.server, setup.traffic
        pod, indexes = f"chat-{setup.revision}", tuple(range(setup.server.gpus))
        gpus = tuple(self._gpu(index) for index in indexes)
        owner = ClusterView((Workload("prod", pod, indexes, "chat", setup.revision),))
        for _ in range(round(seconds / self._interval)):
            if self._at % _NOISE_SECONDS < self._interval:
                self._wobble = self._random.uniform(-1, 1)
            self._at += self._interval
            locked = (
                setup.clock_tests and self._at % _CLOCK_TEST_EVERY_SECONDS < _CLOCK_TEST_SECONDS
            )
            clock = physics.MAX_SM_CLOCK_MHZ * (_CLOCK_TEST_RATIO if locked else 1)
            pace = setup.pace * (1 + setup.noise * self._wobble)
            activity = self._engine.advance(self._interval, clock, pace)
            reading = (self._engine.reading(),)
            yield Observation(
                at=self._at,
                wall_time=1.8e9 + self._at,
                nvml=NvmlReport(gpus, tuple(_sample(gpu, activity, clock) for gpu in gpus)),
                engines=(EngineTarget(pod, (), indexes),),
                engine_samples=(EngineSample(pod, self._at, "vllm", setup.model_name, reading),),
                cluster=owner,
                under_test=frozenset(gpu.uuid for gpu in gpus if locked),
            )

    def _gpu(self, index):
        return Gpu(
            uuid=f"GPU-{index}",
            index=index,
            name=physics.GPU_NAME,
            max_sm_clock_mhz=physics.MAX_SM_CLOCK_MHZ,
            max_memory_clock_mhz=physics.MEMORY_CLOCK_MHZ,
        )


def _sample(gpu, activity, clock_mhz):
    return GpuSample(
        uuid=gpu.uuid,
        gpu_busy_ratio=round(activity.gpu_busy_ratio, 2),
        memory_busy_ratio=round(activity.memory_busy_ratio, 2),
        sm_clock_mhz=clock_mhz,
        memory_clock_mhz=physics.MEMORY_CLOCK_MHZ,
        power_watts=activity.power_watts,
        power_limit_watts=physics.POWER_LIMIT_WATTS,
        throttle_mask=0,
        gpm=activity.counters,
    )
