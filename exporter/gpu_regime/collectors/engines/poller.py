"""Scrapes every engine once a tick, so that a slow one holds up nothing else."""

import asyncio
import time
from collections.abc import Coroutine, Sequence

from msgspec.structs import replace

from gpu_regime.collectors.engines.endpoint import Address, Endpoint
from gpu_regime.core.engines import EngineSample, EngineTarget
from gpu_regime.system.clock import Clock
from gpu_regime.system.http import Fetcher
from gpu_regime.system.supervision import cancel


class EnginePoller:
    """Targets with one address, such as the ranks of one server, share each scrape."""

    def __init__(self, fetcher: Fetcher, clock: Clock) -> None:
        self._fetcher = fetcher
        self._clock = clock
        self._endpoints: dict[Address, Endpoint] = {}
        self._reported: set[str] = set()  # ids of the targets that have had a sample

    def poll(
        self, targets: Sequence[EngineTarget], wait_seconds: float
    ) -> Coroutine[None, None, tuple[EngineSample, ...]]:
        """Starts the scrapes that are due, so that the caller can read the driver meanwhile.

        Await it for those that have finished since the call before, oldest first for each target.
        """
        wanted: dict[Address, list[EngineTarget]] = {}
        for target in targets:
            if target.fault is None:
                address = Address(
                    target.urls, target.bearer_token_file, target.tls, target.tentative
                )
                wanted.setdefault(address, []).append(target)
        gone = [self._endpoints.pop(each).task for each in self._endpoints.keys() - wanted.keys()]
        samples = self._collect(wanted)
        now = self._clock.monotonic()
        samples += (
            EngineSample(each.id, now, fault=each.fault)
            for each in targets
            if each.fault and self._is_engine(each)
        )
        awaited = []
        for address, sharers in wanted.items():
            if address not in self._endpoints:
                self._endpoints[address] = Endpoint(address, self._fetcher, self._clock)
            endpoint = self._endpoints[address]
            if endpoint.task is None and endpoint.due_at <= now:
                endpoint.due_at = now + min(each.scrape_seconds for each in sharers)
                endpoint.task = asyncio.create_task(endpoint.scrape(sharers[0].id))
                awaited.append(endpoint.task)
        deadline = time.monotonic() + wait_seconds

        async def finished() -> tuple[EngineSample, ...]:
            await cancel(*gone)
            if under_way := [task for task in awaited if not task.done()]:
                await asyncio.wait(under_way, timeout=deadline - time.monotonic())
            samples.extend(self._collect(wanted))
            self._reported &= {each.id for each in targets}
            self._reported |= {each.engine_id for each in samples}
            return tuple(samples)

        return finished()

    def slowest_scrape_seconds(self) -> float | None:
        """Among the latest scrapes of the addresses that have answered as an engine."""
        times = [each.stopwatch.seconds for each in self._endpoints.values() if each.answered]
        return max(filter(None, times), default=None)

    async def close(self) -> None:
        await cancel(*(each.task for each in self._endpoints.values()))

    def _is_engine(self, target: EngineTarget) -> bool:
        """Declared as one, or reported as one before, perhaps at another address."""
        return not target.tentative or target.id in self._reported

    def _collect(self, wanted: dict[Address, list[EngineTarget]]) -> list[EngineSample]:
        samples: list[EngineSample] = []
        for address, endpoint in self._endpoints.items():
            if endpoint.task and endpoint.task.done():
                sample, endpoint.task = endpoint.task.result(), None
                samples += (
                    _for_target(sample, target, endpoint.position)
                    for target in wanted[address]
                    if endpoint.answered or self._is_engine(target)
                )
        return samples


def _for_target(sample: EngineSample, target: EngineTarget, position: int) -> EngineSample:
    from_leader = 0 < len(target.urls) - position <= target.leader_urls
    sample = replace(sample, engine_id=target.id, from_leader=from_leader)
    if target.rank is None or sample.fault or sample.no_phase:
        return sample
    ranks = tuple(each for each in sample.ranks if (each.rank or "0") == str(target.rank))
    fault = None if ranks else f"the page has no data-parallel rank {target.rank}"
    return replace(sample, ranks=ranks, fault=fault)
