"""From the node's dcgm-exporter: counters for GPUs that have no GPM, and who holds each GPU."""

from typing import NamedTuple

from msgspec.structs import astuple

from gpu_regime.collectors.dcgm.series import DcgmScrape, GpuOwners
from gpu_regime.collectors.metrics_parser import PageError, Picker
from gpu_regime.core.cluster import MOST_OWNERS_OF_A_GPU
from gpu_regime.core.gpus import Counters, DcgmSample, GpuKey, Links
from gpu_regime.core.readings import counters_of, links_of
from gpu_regime.core.selectors import selector_of
from gpu_regime.core.signals import SIGNAL_OF_DCGM_NAME, Group
from gpu_regime.system.clock import Clock
from gpu_regime.system.http import Fetcher, FetchError

# NVML gives the other signals, and fresher.
_NAMES = [name for name, each in SIGNAL_OF_DCGM_NAME.items() if each.group is not Group.DEVICE]
# Read for its labels alone. It is on by default, with or without profiling or MIG.
_NAMES.append("DCGM_FI_DEV_FB_USED")

# Real work does not repeat to six decimals this many times. An idle GPU does.
_FROZEN_AFTER_REFRESHES = 3
_IDLE_RATIO = 0.01
# A change that was first seen after a longer pause in our reading cannot be dated.
_LONGEST_PAUSE_REFRESHES = 0.5
_LONGEST_PAUSE_FLOOR_SECONDS = 1.0


class _Reading(NamedTuple):
    counters: Counters
    links: Links | None


class _Seen(NamedTuple):
    values: _Reading
    since: float
    changed_at: float | None


class DcgmReader:
    def __init__(self, fetcher: Fetcher, clock: Clock) -> None:
        self.owners: GpuOwners | None = None  # from the latest page, even one with no counters
        self._fetcher = fetcher
        self._clock = clock
        self._picker = Picker(_NAMES)
        self._seen: dict[GpuKey, _Seen] = {}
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
        scrape = DcgmScrape()
        for name in _NAMES:
            for series in picked.get(name, ()):
                scrape.add(name, series.labels, series.value)
        self.owners = _owners(scrape) if any(picked.values()) else None
        found = _profiling(scrape)
        if not found:
            raise PageError(
                "the page has no DCGM_FI_PROF_* values: is it dcgm-exporter's, with profiling on?"
            )
        now = self._clock.monotonic()
        self._note_changes(found, now, refresh_seconds)
        oldest = now - _FROZEN_AFTER_REFRESHES * refresh_seconds
        samples = tuple(
            DcgmSample(
                key, seen.values.counters, refresh_seconds, seen.changed_at, seen.values.links
            )
            for key, seen in self._seen.items()
            if seen.since >= oldest or _is_idle(seen.values.counters)
        )
        # When nothing on the page moves, the zeros of its idle GPUs are as old as the rest.
        if len(samples) < len(found) and all(seen.since < oldest for seen in self._seen.values()):
            raise PageError(
                f"its counters have not moved for {_FROZEN_AFTER_REFRESHES} refresh periods: "
                "dcgm-exporter is stuck, or dcgm.refresh is shorter than its --collect-interval"
            )
        return samples

    def _note_changes(
        self, found: dict[GpuKey, _Reading], now: float, refresh_seconds: float
    ) -> None:
        longest = max(_LONGEST_PAUSE_REFRESHES * refresh_seconds, _LONGEST_PAUSE_FLOOR_SECONDS)
        watched = now - self._read_at <= longest
        before, self._seen, self._read_at = self._seen, {}, now
        for key, values in found.items():
            old = before.get(key)
            if old and old.values == values:
                self._seen[key] = old
            else:
                self._seen[key] = _Seen(values, now, now if old and watched else None)


def _profiling(scrape: DcgmScrape) -> dict[GpuKey, _Reading]:
    return {
        GpuKey(gpu.uuid, gpu.instance): _Reading(counters, links_of(values))
        for gpu, values in scrape.values.items()
        if gpu.uuid and (counters := counters_of(values))
    }


def _owners(scrape: DcgmScrape) -> GpuOwners:
    return {
        selector_of(gpu.uuid, gpu.instance): owners[:MOST_OWNERS_OF_A_GPU]
        for gpu, owners in scrape.owners.items()
        if gpu.uuid
    }


def _is_idle(counters: Counters) -> bool:
    return all((ratio or 0.0) < _IDLE_RATIO for ratio in astuple(counters))
