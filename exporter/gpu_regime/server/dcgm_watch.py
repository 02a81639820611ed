"""Reads dcgm-exporter beside the tick, so that a slow one delays nothing."""

from collections.abc import Sequence

from gpu_regime.collectors.dcgm.scraper import DcgmReader
from gpu_regime.collectors.dcgm.series import GpuOwners
from gpu_regime.collectors.metrics_parser import PageError
from gpu_regime.core.gpus import DcgmSample, Gpu
from gpu_regime.system.clock import Clock, Stopwatch
from gpu_regime.system.http import Fetcher, FetchError
from gpu_regime.system.supervision import supervise

# Often enough to date a refresh to a tenth of its period.
_READS_PER_REFRESH = 10
_SHORTEST_PAUSE_SECONDS = 0.2
_TIMEOUT_SECONDS = 5.0
# One lost scrape should not change every GPU's source and back.
_FAILURES_IGNORED = 1
_OTHER_NODE = (
    "its page has none of this node's GPUs: if dcgm.url names a Service, "
    "give that internalTrafficPolicy: Local and restart this exporter"
)


class DcgmWatch:
    def __init__(self, url: str, refresh_seconds: float, fetcher: Fetcher, clock: Clock) -> None:
        self.subject = (url, refresh_seconds)
        self.samples: tuple[DcgmSample, ...] = ()
        self.owners: GpuOwners | None = None
        self._fault: str | None = None
        self.tried = False
        self.stopwatch = Stopwatch()
        self._reader = DcgmReader(fetcher, clock)
        self._clock = clock
        self.task = supervise("dcgm", self._run, clock)

    def fault(self, gpus: Sequence[Gpu]) -> str | None:
        """Why this node's `gpus` get no counters from it."""
        on_page = {sample.key.uuid for sample in self.samples}
        elsewhere = on_page and gpus and on_page.isdisjoint(gpu.uuid for gpu in gpus)
        return self._fault or (_OTHER_NODE if elsewhere else None)

    async def _run(self) -> None:
        url, refresh = self.subject
        failures = 0
        try:
            while True:
                try:
                    with self.stopwatch:
                        self.samples = await self._reader.read(url, refresh, _TIMEOUT_SECONDS)
                    self._fault, failures = None, 0
                except (FetchError, PageError) as error:
                    self._fault, failures = str(error), failures + 1
                    if failures > _FAILURES_IGNORED:
                        self.samples = ()
                if self._reader.owners is not None or failures > _FAILURES_IGNORED:
                    self.owners = self._reader.owners
                self.tried = True
                await self._clock.sleep(max(refresh / _READS_PER_REFRESH, _SHORTEST_PAUSE_SECONDS))
        finally:
            self.samples, self.owners, self._fault = (), None, "its reader has stopped"
