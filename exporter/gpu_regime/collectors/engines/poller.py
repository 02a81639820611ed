"""Finds the URL of each engine and scrapes it once a tick. A slow one holds up nothing else."""

import asyncio
import contextlib
import re
import time
from collections.abc import Coroutine, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

import structlog
from msgspec.structs import replace

from gpu_regime.collectors.engines.readers import EmptyPageError, read_page
from gpu_regime.collectors.metrics_parser import PageError
from gpu_regime.core.engines import ClientTls, EngineSample, EngineTarget
from gpu_regime.system.backoff import Backoff
from gpu_regime.system.clock import Clock, Stopwatch
from gpu_regime.system.http import Fetcher, FetchError
from gpu_regime.system.supervision import cancel

log = structlog.get_logger()

# A loaded vLLM can take 2 s to answer. Counters further apart than 5 s are of no use to us.
TIMEOUT_SECONDS = 5.0
# trtllm-serve's /metrics is a queue of JSON records, and reading it takes them from whoever should
# have had them. So no /metrics is read until the server's list of models has shown whose it is.
_MODELS_PATH = "/v1/models"
_TRTLLM_OWNER = re.compile(rb'"owned_by"\s*:\s*"tensorrt_llm"')
_TRTLLM_PATH = "/prometheus/metrics"
_USUAL_PATH = "/metrics"
_NIM_PATH = "/v1/metrics"
# The only answers which show that there is nothing at a path. A proxy may guard all paths but one.
_NOT_THERE = (400, 401, 403, 404, 405)
# A server that answers with something else is asked again after 2, 4, 8 ... seconds. An engine may
# load weights for minutes before it listens, so a discovered pod is never given up on.
_FIRST_RETRY_SECONDS = 2.0
_LONGEST_RETRY_SECONDS = 4.0
_LONGEST_TENTATIVE_RETRY_SECONDS = 60.0
_FAILURES_BEFORE_BACKING_OFF = 3

_JSON = (
    "the page is JSON, not Prometheus metrics: for trtllm-serve, "
    "set return_perf_metrics and enable_iter_perf_stats, and use /prometheus/metrics"
)


class Address(NamedTuple):
    urls: tuple[str, ...]
    bearer_token_file: str | None
    tls: ClientTls | None
    tentative: bool


class Endpoint:
    def __init__(self, address: Address, fetcher: Fetcher, clock: Clock) -> None:
        self.due_at = 0.0
        self.task: asyncio.Task[EngineSample] | None = None  # the scrape that is under way
        self.stopwatch = Stopwatch()
        self.answered = False  # as an engine, ever
        self.position = 0  # among the addresses, of the one that was asked last
        self._address = address
        self._fetcher = fetcher
        self._clock = clock
        self._found: str | None = None
        self._json_urls: set[str] = set()  # never read again, in case they are such a queue
        self._logged: set[str] = set()
        self._failures = 0
        longest = _LONGEST_TENTATIVE_RETRY_SECONDS if address.tentative else _LONGEST_RETRY_SECONDS
        self._backoff = Backoff(_FIRST_RETRY_SECONDS, longest)

    async def scrape(self, name: str) -> EngineSample:
        try:
            with self.stopwatch:
                sample = await (self._read(self._found) if self._found else self._search())
        except (FetchError, PageError) as error:
            return self._failed(str(error))
        except Exception as error:
            # A defect of ours, which must cost no more than this engine's metrics.
            fault = f"reading the page failed ({type(error).__name__})"
            if fault not in self._logged:
                self._logged.add(fault)
                log.exception("engine scrape crashed", cause=fault, exc_info=error)
            return self._failed(fault)
        for cause in set(sample.ignored) - self._logged:
            self._logged.add(cause)
            log.warning("engine figure ignored", cause=cause, name=name)
        self.answered, self._failures = True, 0
        self._backoff = Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
        return sample

    def _failed(self, fault: str) -> EngineSample:
        self._failures += 1
        unknown = self._address.tentative and not self.answered
        if unknown or self._failures >= _FAILURES_BEFORE_BACKING_OFF:
            # What comes up at this address next may be another engine.
            self._found = None
            self.due_at = self._clock.monotonic() + self._backoff.next_seconds()
        return EngineSample("", self._clock.monotonic(), fault=fault)

    async def _search(self) -> EngineSample:
        errors: list[FetchError | PageError] = []
        for position, url in enumerate(self._address.urls):
            try:
                self.position = position
                return await self._probe(url)
            except (FetchError, PageError) as error:
                errors.append(error)
        raise errors[0] if errors else FetchError("it has no address")

    async def _probe(self, url: str) -> EngineSample:
        parts = urlsplit(url)

        def at(path: str) -> str:
            return parts._replace(path=path).geturl()

        bare = parts.path in ("", "/")
        if not bare and parts.path.rstrip("/") != _USUAL_PATH:
            return await self._read(url)
        if bare and (sample := await self._read_if_there(at(_TRTLLM_PATH))):
            return sample
        usual = at(_USUAL_PATH) if bare else url
        if usual in self._json_urls or await self._is_trtllm(at(_MODELS_PATH)):
            if not bare and (sample := await self._read_if_there(at(_TRTLLM_PATH))):
                return sample
            raise PageError(_JSON)
        try:
            return await self._read(usual)
        except (FetchError, PageError) as error:
            absent = error.status in _NOT_THERE if isinstance(error, FetchError) else True
            if bare and absent and usual not in self._json_urls:
                with contextlib.suppress(FetchError, PageError):
                    return await self._read(at(_NIM_PATH))
            raise

    async def _read_if_there(self, url: str) -> EngineSample | None:
        try:
            return await self._read(url)
        except FetchError as error:
            if error.status not in _NOT_THERE:
                raise
        except EmptyPageError:
            raise  # trtllm-serve, before its first request
        except PageError:
            pass  # some servers give their front page for every unknown path
        return None

    async def _is_trtllm(self, models_url: str) -> bool:
        try:
            return bool(_TRTLLM_OWNER.search(await self._get(models_url)))
        except FetchError as error:
            if error.status is None:
                raise
            return False

    async def _get(self, url: str) -> bytes:
        address = self._address
        try:
            return await self._fetcher.get(
                url, TIMEOUT_SECONDS, bearer_token_file=address.bearer_token_file, tls=address.tls
            )
        except FetchError as error:
            if error.status is None:
                self._found = None  # what answers here next may be another engine
            raise

    async def _read(self, url: str) -> EngineSample:
        if url in self._json_urls:
            raise PageError(_JSON)
        body = await self._get(url)
        if not self.answered and body[:64].lstrip().startswith(b"["):
            self._json_urls.add(url)
            raise PageError(_JSON)
        # A busy engine makes us wait first and reads its counters last.
        sample = read_page(body, self._clock.monotonic())
        self._found = url
        return sample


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
