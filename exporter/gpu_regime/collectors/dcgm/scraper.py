"""From the node's dcgm-exporter: counters for GPUs that have no GPM, and who holds each GPU."""

from collections.abc import Mapping, Sequence

from msgspec.structs import astuple, replace

from gpu_regime.collectors.dcgm.series import DcgmOwner, GpuOwners, gpu_of, owner_of
from gpu_regime.collectors.metrics_parser import PageError, Picker, Series
from gpu_regime.core.cluster import MOST_OWNERS_OF_A_GPU
from gpu_regime.core.gpus import Counters, DcgmSample, Gpu, GpuKey, counters_of, links_of
from gpu_regime.core.selectors import selector_of
from gpu_regime.core.signals import SCALE_OF_DCGM_NAME, SIGNAL_OF_DCGM_NAME, Group
from gpu_regime.system.clock import Clock, Stopwatch
from gpu_regime.system.http import Fetcher, FetchError
from gpu_regime.system.supervision import supervise

# NVML gives the other signals, and fresher.
_NAMES = [name for name, each in SIGNAL_OF_DCGM_NAME.items() if each.group is not Group.DEVICE]
# These are read for their labels alone. One is on by default, with or without profiling or MIG.
_NAMES += ["DCGM_FI_DEV_FB_USED_BYTES", "DCGM_FI_DEV_FB_USED"]

# Real work does not repeat to six decimals this many times. An idle GPU does.
_FROZEN_AFTER_REFRESHES = 3
_IDLE_RATIO = 0.01
# A change that was first seen after a longer pause in our reading cannot be dated.
_LONGEST_PAUSE_REFRESHES = 0.5
_LONGEST_PAUSE_FLOOR_SECONDS = 1.0
# dcgm-exporter is read often enough to date a refresh to a tenth of its period.
_READS_PER_REFRESH = 10
_SHORTEST_PAUSE_SECONDS = 0.2
_TIMEOUT_SECONDS = 5.0
# One lost scrape should not change every GPU's source and back.
_FAILURES_IGNORED = 1
_OTHER_NODE = (
    "its page has none of this node's GPUs: if dcgm.url names a Service, "
    "give that internalTrafficPolicy: Local and restart this exporter"
)


class DcgmReader:
    def __init__(self, fetcher: Fetcher, clock: Clock) -> None:
        self.owners: GpuOwners | None = None  # from the latest page, even one with no counters
        self._fetcher = fetcher
        self._clock = clock
        self._picker = Picker(_NAMES)
        # Each sample, and since when it has had those values.
        self._seen: dict[GpuKey, tuple[DcgmSample, float]] = {}
        self._read_at = 0.0

    async def read(
        self, url: str, refresh_seconds: float, timeout_seconds: float
    ) -> tuple[DcgmSample, ...]:
        """The GPUs and MIG instances whose counters are live. Raises FetchError or PageError."""
        try:
            picked = self._picker.pick(await self._fetcher.get(url, timeout_seconds))
        except (FetchError, PageError):
            self.owners = None
            raise
        found, owners = _by_gpu(picked, refresh_seconds)
        self.owners = owners if picked else None
        if not found:
            raise PageError(
                "the page has no DCGM_FI_PROF_* values: is it dcgm-exporter's, with profiling on?"
            )
        now = self._clock.monotonic()
        self._note_changes(found, now, refresh_seconds)
        oldest = now - _FROZEN_AFTER_REFRESHES * refresh_seconds
        live = {key for key, (_, since) in self._seen.items() if since >= oldest}
        samples = tuple(
            each for each, _ in self._seen.values() if each.key in live or _is_idle(each.counters)
        )
        # When nothing on the page moves, the zeros of its idle GPUs are as old as the rest.
        if len(samples) < len(found) and not live:
            raise PageError(
                f"its counters have not moved for {_FROZEN_AFTER_REFRESHES} refresh periods: "
                "dcgm-exporter is stuck, or dcgm.refresh is shorter than its --collect-interval"
            )
        return samples

    def _note_changes(self, found: list[DcgmSample], now: float, refresh_seconds: float) -> None:
        longest = max(_LONGEST_PAUSE_REFRESHES * refresh_seconds, _LONGEST_PAUSE_FLOOR_SECONDS)
        watched = now - self._read_at <= longest
        before, self._seen, self._read_at = self._seen, {}, now
        for sample in found:
            old, since = before.get(sample.key, (None, now))
            if old and (old.counters, old.links) == (sample.counters, sample.links):
                changed_at = old.changed_at
            else:
                changed_at, since = now if old and watched else None, now
            self._seen[sample.key] = (replace(sample, changed_at=changed_at), since)


def _by_gpu(
    picked: Mapping[str, list[Series]], refresh_seconds: float
) -> tuple[list[DcgmSample], GpuOwners]:
    raw: dict[GpuKey, dict[str, float]] = {}
    owners: dict[GpuKey, dict[DcgmOwner, None]] = {}
    profiles: dict[GpuKey, str | None] = {}
    for name in _NAMES:
        for labels, value in picked.get(name, ()):
            gpu = gpu_of(labels)
            if gpu is None or gpu.uuid is None:
                continue
            key, owner = GpuKey(gpu.uuid, gpu.instance), owner_of(labels)
            profiles[key] = gpu.mig_profile
            if owner:
                owners.setdefault(key, {})[owner] = None
            # A shared GPU has a series for each pod. They must not add up, and one that has no pod
            # describes the whole GPU.
            figures = raw.setdefault(key, {})
            if owner is None or name not in figures:
                figures[name] = value
    samples = []
    for key, figures in raw.items():
        values = _values_of(figures)
        if counters := counters_of(values):
            samples.append(
                DcgmSample(key, counters, refresh_seconds, None, links_of(values), profiles[key])
            )
    return samples, {
        selector_of(*key): list(each)[:MOST_OWNERS_OF_A_GPU] for key, each in owners.items()
    }


def _values_of(figures: Mapping[str, float]) -> dict[str, float]:
    """By our signals' names. Of two names for one signal, the first with a valid value is read."""
    values: dict[str, float] = {}
    for name, figure in figures.items():
        signal = SIGNAL_OF_DCGM_NAME.get(name)
        if signal and (value := signal.valid(figure * SCALE_OF_DCGM_NAME[name])) is not None:
            values.setdefault(signal.name, value)
    return values


def _is_idle(counters: Counters) -> bool:
    return all((ratio or 0.0) < _IDLE_RATIO for ratio in astuple(counters))


class DcgmWatch:
    """Reads dcgm-exporter beside the tick, so that a slow one delays nothing."""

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
