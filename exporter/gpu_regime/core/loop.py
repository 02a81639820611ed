"""The one live loop: observe, mark clock locks, judge, and hand each tick to the sinks."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cached_property

from msgspec import structs

from gpu_regime.core.pipeline import Pipeline
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation, Snapshot


class Tick:
    def __init__(self, observation: Observation, settings: Settings, pipeline: Pipeline) -> None:
        self.observation = observation
        self.settings = settings
        self.pipeline = pipeline

    @cached_property
    def snapshot(self) -> Snapshot:
        """Ask for it before the next tick, which changes the pipeline."""
        return self.pipeline.snapshot()


async def watch(
    observations: AsyncIterator[tuple[Observation, Settings]],
    *sinks: Callable[[Tick], Awaitable[None] | None],
    locked: Callable[[], frozenset[str]] = frozenset,
    until: Callable[[Tick], bool] = lambda _: False,
    pipeline: Pipeline | None = None,
) -> None:
    """`locked` gives the UUIDs whose clock was locked at any time since it was last called."""
    pipeline = pipeline or Pipeline()
    async for observed, settings in observations:
        uuids = locked()
        observation = structs.replace(observed, under_test=uuids) if uuids else observed
        pipeline.advance(observation, settings)
        tick = Tick(observation, settings, pipeline)
        for sink in sinks:
            if (waiting := sink(tick)) is not None:
                await waiting
        if until(tick):
            return
