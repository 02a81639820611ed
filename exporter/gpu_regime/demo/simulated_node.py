"""Eight simulated H100s and their engines, reporting as the real sources do."""

import random

from gpu_regime.core.cluster import ClusterView, Workload
from gpu_regime.core.engines import EngineSample, EngineTarget
from gpu_regime.core.gpus import THROTTLE_REASONS, Gpu, GpuSample, Links, NvmlReport
from gpu_regime.core.snapshot import Observation
from gpu_regime.demo import physics
from gpu_regime.demo.jobs import GPU_COUNT, Job, Serving, jobs_at
from gpu_regime.demo.simulated_engine import SimulatedEngine

_MEMORY_BYTES = 80 << 30
_PACE_NOISE = 0.008
_OVERHEATED_MHZ = 690.0
_OVERHEATED_CELSIUS = 88
_LAUNCH_RATE = 9e7  # bytes a second that a busy GPU reads over PCIe
# An engine has been serving this long when it is first seen, so that its requests are spread out.
_WARM_UP_SECONDS = 20.0
# Of a longer pause, as when the process was stopped, only this much is simulated. It is longer than
# any gap that the pipeline counts across.
_LONGEST_SIMULATED_SECONDS = 120.0


class SimulatedNode:
    """Has no clock of its own: it moves to whatever time it is asked about."""

    def __init__(self, seed: int = 0) -> None:
        self.clock_limits_mhz: dict[str, float] = {}  # by UUID
        self.gpus = tuple(
            Gpu(
                uuid=f"GPU-simulated-{seed:04d}-{index}",
                index=index,
                name=physics.GPU_NAME,
                driver="simulated",
                memory_total_bytes=_MEMORY_BYTES,
                max_sm_clock_mhz=physics.MAX_SM_CLOCK_MHZ,
                max_memory_clock_mhz=physics.MEMORY_CLOCK_MHZ,
            )
            for index in range(GPU_COUNT)
        )
        self._random = random.Random(seed)
        self._began: float | None = None
        self._at = 0.0
        self._engines: dict[str, SimulatedEngine] = {}  # by the pod's name

    def observe(self, at: float, wall_time: float) -> Observation:
        if self._began is None:
            self._began = self._at = at
        seconds, self._at = at - self._at or 1.0, at  # The first sample is of one second.
        jobs = jobs_at(at - self._began)
        samples = [self._sample(gpu, physics.IDLE, None) for gpu in self.gpus]
        engines, engine_samples = [], []
        before, self._engines = self._engines, {}
        for job in jobs:
            clock = min(self._clock_mhz(self.gpus[index], job) for index in job.gpus)
            pace = self._random.gauss(1, _PACE_NOISE)
            if isinstance(job.work, Serving):
                name, model = _pod(job), job.work.server.model
                engine = self._engines[name] = before.get(name) or self._started(job.work)
                activity = engine.advance(min(seconds, _LONGEST_SIMULATED_SECONDS), clock, pace)
                engines.append(EngineTarget(name, (), job.gpus, model, role=job.role))
                readings = (engine.reading(),)
                engine_samples.append(EngineSample(name, at, "vllm", job.work.model_name, readings))
            else:
                activity = physics.run(job.work, clock, pace)
            for index in job.gpus:
                own = self._own_activity(job, index, activity, at - self._began, seconds)
                samples[index] = self._sample(self.gpus[index], own, job)
        return Observation(
            at=at,
            wall_time=wall_time,
            nvml=NvmlReport(self.gpus, tuple(samples), gpus_expected=GPU_COUNT),
            engines=tuple(engines),
            engine_samples=tuple(engine_samples),
            cluster=ClusterView(tuple(_workload(job) for job in jobs)),
            source_faults={"nvml": None},
        )

    def _started(self, serving: Serving) -> SimulatedEngine:
        engine = SimulatedEngine(serving.server, serving.traffic, self._random.getrandbits(32))
        engine.advance(_WARM_UP_SECONDS)
        return engine

    def _own_activity(
        self, job: Job, index: int, pace_setter: physics.Activity, age: float, seconds: float
    ) -> physics.Activity:
        """One GPU's part of a job, whose slowest GPU has the activity `pace_setter`."""
        if job.bursts:
            worked = _worked_by(age + seconds, *job.bursts) - _worked_by(age, *job.bursts)
            return physics.mean([(worked, pace_setter), (seconds - worked, physics.IDLE)])
        if job.overheated_gpu in (None, index) or isinstance(job.work, Serving):
            return pace_setter
        # It finishes its step early, and spins in the collective for the rest.
        own = physics.run(job.work, self._clock_mhz(self.gpus[index], job))
        waited = max(pace_setter.step_seconds - own.step_seconds, 0.0)
        return physics.mean([(own.step_seconds, own), (waited, physics.SPINNING)])

    def _clock_mhz(self, gpu: Gpu, job: Job | None) -> float:
        natural = (job and job.power_capped_mhz) or physics.MAX_SM_CLOCK_MHZ
        if job and job.overheated_gpu == gpu.index:
            natural = _OVERHEATED_MHZ
        return min(natural, self.clock_limits_mhz.get(gpu.uuid, natural))

    def _sample(self, gpu: Gpu, activity: physics.Activity, job: Job | None) -> GpuSample:
        clock = self._clock_mhz(gpu, job)
        hot = job is not None and job.overheated_gpu == gpu.index
        capped = job is not None and clock == job.power_capped_mhz and job.overheated_gpu is None
        reason = "thermal" if hot else "power_cap" if capped else None
        nvlink = job.nvlink_rate if job else 0.0
        pcie = _LAUNCH_RATE * activity.gpu_busy_ratio
        watts = physics.POWER_LIMIT_WATTS if capped else activity.power_watts
        return GpuSample(
            uuid=gpu.uuid,
            gpu_busy_ratio=round(activity.gpu_busy_ratio, 2),
            memory_busy_ratio=round(activity.memory_busy_ratio, 2),
            sm_clock_mhz=clock,
            memory_clock_mhz=physics.MEMORY_CLOCK_MHZ,
            power_watts=round(watts, 1),
            power_limit_watts=physics.POWER_LIMIT_WATTS,
            temperature_celsius=_OVERHEATED_CELSIUS if hot else round(28 + watts / 16),
            memory_used_bytes=int(_MEMORY_BYTES * 0.9) if job else 0,
            throttle_mask=THROTTLE_REASONS[reason] if reason else 0,
            gpm=activity.counters if job is None or job.has_gpm else None,
            default_power_limit_watts=physics.POWER_LIMIT_WATTS,
            links=Links(pcie / 8, pcie, nvlink, nvlink),
        )


def _worked_by(age: float, work_seconds: float, wait_seconds: float) -> float:
    cycles, rest = divmod(age, work_seconds + wait_seconds)
    return cycles * work_seconds + min(rest, work_seconds)


def _pod(job: Job) -> str:
    return f"{job.name}-{job.revision}"


def _workload(job: Job) -> Workload:
    image = f"simulated/{job.name}:{job.revision}"
    return Workload(job.namespace, _pod(job), job.gpus, job.name, job.revision, image, job.role)
