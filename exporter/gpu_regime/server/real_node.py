"""The real node: the driver, dcgm-exporter, the engines and the cluster, as one observation."""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from typing import Protocol

from msgspec import structs

from gpu_regime.collectors.dcgm.scraper import DcgmWatch
from gpu_regime.collectors.dcgm.series import DcgmOwner, workload_of
from gpu_regime.collectors.engines.poller import EnginePoller
from gpu_regime.collectors.nvml.sampler import NvmlSampler
from gpu_regime.collectors.slurm import JobMapping
from gpu_regime.core.cluster import ClusterView
from gpu_regime.core.engines import EngineTarget
from gpu_regime.core.gpus import Gpu, GpuSelector, NvmlReport
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation
from gpu_regime.server.config.config_file import Configuration
from gpu_regime.system.clock import Clock, Stopwatch, ticks
from gpu_regime.system.http import Fetcher
from gpu_regime.system.supervision import cancel, supervise

# Of an interval. An engine that takes longer is heard in a later tick.
_ENGINE_WAIT = 0.4
_NO_OWNERS = ClusterView()


class GpuSource(Protocol):
    """The real node, or what stands in for it: the demo's simulated one, or a replayed file."""

    def observations(self) -> AsyncIterator[tuple[Observation, Settings]]:
        """One for each tick, for ever, with the settings to judge it by."""

    def needs_new_container(self) -> str | None:
        """Why only a new container would help, if that is so."""
        return None

    def notes(self) -> tuple[str, ...]:
        """Whole sentences on what a replayed file does not hold."""
        return ()

    def read_seconds(self) -> dict[str, float | None]:
        """How long the latest read of each source took."""
        return {}

    async def close(self) -> None:
        return


class LiveNode(GpuSource):
    """Make it on the loop that will use it."""

    def __init__(self, current: Callable[[], Configuration], clock: Clock) -> None:
        self._current = current  # gives another after a reload
        self._clock = clock
        self._fetcher = Fetcher()
        self._nvml = NvmlSampler(clock)
        self._nvml_stopwatch = Stopwatch()
        self._poller = EnginePoller(self._fetcher, clock)
        self._dcgm: DcgmWatch | None = None
        self._described = NvmlReport()  # the driver's latest report
        self._gpus: tuple[Gpu, ...] = ()  # its GPUs, with the node's name
        kubernetes, slurm = current().settings.kubernetes, current().settings.slurm
        self._name = kubernetes.node_name or os.getenv("NODE_NAME") or os.uname().nodename
        self._cluster = self.permit = None
        if kubernetes.enabled:
            from gpu_regime.clock_test.cluster.permit import LeasePermit
            from gpu_regime.collectors.kubernetes.node_watch import Cluster

            self._cluster = Cluster(kubernetes, clock)
            self.permit = LeasePermit(self._cluster)
        self._has_pods = self._cluster and (kubernetes.read_pods or kubernetes.pod_resources_socket)
        self._jobs = JobMapping(slurm.job_mapping_dir, clock) if slurm.job_mapping_dir else None
        schedulers = {"kubernetes": self._cluster, "lock record": self.permit, "slurm": self._jobs}
        self._tasks = [supervise(name, it.run, clock) for name, it in schedulers.items() if it]

    def needs_new_container(self) -> str | None:
        return self._nvml.needs_new_container

    def read_seconds(self) -> dict[str, float | None]:
        return {
            "nvml": self._nvml_stopwatch.seconds,
            "engines": self._poller.slowest_scrape_seconds(),
            "dcgm": self._dcgm.stopwatch.seconds if self._dcgm else None,
            **(self._cluster.read_seconds() if self._cluster else {}),
            **(self._jobs.read_seconds() if self._jobs else {}),
        }

    async def observations(self) -> AsyncIterator[tuple[Observation, Settings]]:
        async for _ in ticks(self._clock, lambda: self._current().settings.interval):
            configuration = self._current()
            yield await self._observe(configuration), configuration.settings

    async def close(self) -> None:
        readers = cancel(*self._tasks, self._dcgm.task if self._dcgm else None)
        await asyncio.gather(self._nvml.close(), self._poller.close(), readers)
        if self._cluster and self.permit:
            await self.permit.close()
            await self._cluster.close()
        await self._fetcher.close()

    async def _observe(self, configuration: Configuration) -> Observation:
        at, wall_time = self._clock.monotonic(), self._clock.wall()
        settings, view = configuration.settings, self._owners()
        engines = (*map(self._placed, configuration.engines), *view.engines)
        await self._follow_dcgm(settings.dcgm.url or view.dcgm_url, settings.dcgm.refresh)
        with closing(self._poller.poll(engines, settings.interval * _ENGINE_WAIT)) as scrapes:
            nvml, engine_samples = await self._sample(view, settings), await scrapes
        faults = {"nvml": nvml.fault, **view.source_faults}
        if self._dcgm and self._dcgm.tried:
            faults["dcgm"] = self._dcgm.fault(nvml.gpus)
        dcgm = self._dcgm.samples if self._dcgm else ()
        return Observation(at, wall_time, nvml, dcgm, engines, engine_samples, view, faults)

    def _owners(self) -> ClusterView:
        """Pods and jobs. dcgm-exporter's labels stand in for a scheduler that is not set up."""
        from_dcgm = self._dcgm.owners if self._dcgm else None
        if not (from_dcgm or self._cluster or self._jobs):
            return _NO_OWNERS
        view = self._cluster.view(self._gpus, from_dcgm) if self._cluster else _NO_OWNERS
        jobs = self._jobs.view(self._gpus) if self._jobs else _NO_OWNERS
        held: dict[DcgmOwner, dict[GpuSelector, None]] = defaultdict(dict)
        for gpu, owners in (from_dcgm or {}).items():
            for owner in owners:
                if owner.namespace and owner.pod and not self._has_pods:
                    held[DcgmOwner(owner.namespace, owner.pod)][gpu] = None
                if owner.job and not self._jobs:
                    held[DcgmOwner(job=owner.job)][gpu] = None
        # With no pod to read, its workload and revision are told from its name.
        named = (workload_of(each, tuple(held[each])) for each in sorted(held, key=str))
        workloads = (*view.workloads, *jobs.workloads, *named)
        faults = view.source_faults | jobs.source_faults
        if self.permit:
            view = structs.replace(view, restore_pending=self.permit.left_by_others())
        return structs.replace(view, workloads=workloads, source_faults=faults)

    def _placed(self, engine: EngineTarget) -> EngineTarget:
        """The engine of `serve --engine` names no GPU, and runs on all."""
        if engine.gpus:
            return engine
        return structs.replace(engine, gpus=tuple(gpu.uuid for gpu in self._gpus))

    async def _sample(self, view: ClusterView, settings: Settings) -> NvmlReport:
        if view.driver_work:
            await self._nvml.release()
            fault = f"NVML is released for planned work: {view.driver_work}"
            return NvmlReport(self._gpus, fault=fault, gpus_expected=self._described.gpus_expected)
        with self._nvml_stopwatch:
            report = await self._nvml.sample(
                gpm=settings.gpm.enabled, interval_seconds=settings.interval
            )
        if report.gpus != self._described.gpus:
            self._gpus = tuple(structs.replace(gpu, node=self._name) for gpu in report.gpus)
        self._described = report
        return structs.replace(report, gpus=self._gpus)

    async def _follow_dcgm(self, url: str | None, refresh_seconds: float) -> None:
        if self._dcgm and self._dcgm.subject != (url, refresh_seconds):
            await cancel(self._dcgm.task)
            self._dcgm = None
        if url and not self._dcgm:
            self._dcgm = DcgmWatch(url, refresh_seconds, self._fetcher, self._clock)
