"""The real node: the driver, dcgm-exporter, the engines and the cluster, as one observation."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable

from msgspec import structs

from gpu_regime.clock_test.records import Permit
from gpu_regime.collectors.engines.poller import EnginePoller
from gpu_regime.collectors.nvml.sampler import NvmlSampler
from gpu_regime.core.cluster import ClusterView
from gpu_regime.core.engines import EngineTarget
from gpu_regime.core.gpus import Gpu, NvmlReport
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation
from gpu_regime.server.config.checked import Configuration
from gpu_regime.server.dcgm_watch import DcgmWatch
from gpu_regime.server.owners import Owners
from gpu_regime.server.protocols import GpuSource
from gpu_regime.system.clock import Clock, Stopwatch
from gpu_regime.system.http import Fetcher
from gpu_regime.system.supervision import cancel
from gpu_regime.system.ticks import ticks

# Of an interval. An engine that takes longer is heard in a later tick.
_ENGINE_WAIT = 0.4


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
        settings = current().settings
        self._name = settings.kubernetes.node_name or os.getenv("NODE_NAME") or os.uname().nodename
        self._owners = Owners(settings, clock)
        self.permit: Permit | None = self._owners.cluster.permit if self._owners.cluster else None

    def needs_new_container(self) -> str | None:
        return self._nvml.needs_new_container

    def read_seconds(self) -> dict[str, float | None]:
        return {
            "nvml": self._nvml_stopwatch.seconds,
            "engines": self._poller.slowest_scrape_seconds(),
            "dcgm": self._dcgm.stopwatch.seconds if self._dcgm else None,
            **self._owners.read_seconds(),
        }

    async def observations(self) -> AsyncIterator[tuple[Observation, Settings]]:
        async for _ in ticks(self._clock, lambda: self._current().settings.interval):
            configuration = self._current()
            yield await self._observe(configuration), configuration.settings

    async def close(self) -> None:
        dcgm = cancel(self._dcgm.task if self._dcgm else None)
        await asyncio.gather(self._nvml.close(), self._poller.close(), dcgm, self._owners.close())
        await self._fetcher.close()

    async def _observe(self, configuration: Configuration) -> Observation:
        at, wall_time = self._clock.monotonic(), self._clock.wall()
        settings = configuration.settings
        view = self._owners.view(self._gpus, self._dcgm.owners if self._dcgm else None)
        engines = (*map(self._placed, configuration.engines), *view.engines)
        await self._follow_dcgm(settings.dcgm.url or view.dcgm_url, settings.dcgm.refresh)
        wait_seconds = settings.interval * _ENGINE_WAIT
        if engines:
            both = self._sample(view, settings), self._poller.poll(engines, wait_seconds)
            nvml, engine_samples = await asyncio.gather(*both)
        else:
            # Two tasks would be a tenth of a plain node's CPU. This poll only forgets old engines.
            nvml = await self._sample(view, settings)
            engine_samples = await self._poller.poll(engines, wait_seconds)
        faults = {"nvml": nvml.fault, **view.source_faults}
        if self._dcgm and self._dcgm.tried:
            faults["dcgm"] = self._dcgm.fault(nvml.gpus)
        dcgm = self._dcgm.samples if self._dcgm else ()
        return Observation(at, wall_time, nvml, dcgm, engines, engine_samples, view, faults)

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
