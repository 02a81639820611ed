"""What has been read from Prometheus, before it is known which series describe the same engine."""

from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gpu_regime.fleet.curve.load import Column, Load, Mask
from gpu_regime.fleet.prometheus.labels import PodKey


class Source(IntEnum):
    """A lower source is an engine's own series, by its number in `ENGINES`."""

    DAEMON = 100
    DECODE_ONLY = 101


class Place(NamedTuple):
    """Where an engine runs: in a pod or, outside Kubernetes, at an address."""

    cluster: str | None
    namespace: str | None
    pod: str | None
    address: str | None

    @property
    def pod_key(self) -> PodKey | None:
        return PodKey(self.cluster, self.namespace or "", self.pod) if self.pod else None


class Scheduler(NamedTuple):
    """One copy of a scheduler's series."""

    source: int  # of several sources for one window, the lowest is taken
    place: Place
    model: str | None
    rank: str | None
    engine: str | None  # its kind
    job: str | None = None
    instance: str | None = None
    node: str | None = None
    copy: str = ""  # the other labels, which tell copies apart
    context_from_lengths: bool = False  # the size of its KV cache is not shown


class Gpus(NamedTuple):
    """The GPUs of a place. Our daemon knows their workload too, and dcgm-exporter does not."""

    place: Place
    gpus: float | None
    gpu_model: str | None
    node: str | None
    model: str | None = None
    workload: str | None = None
    revision: str | None = None


class Track(NamedTuple):
    """Some of the columns of a Load, in one array so that it is cheap to cut and to join."""

    end: Column
    names: tuple[str, ...]
    rows: Column

    @classmethod
    def of(cls, end: ArrayLike, figures: Mapping[str, Column], kept: Mask) -> Self:
        rows = np.array([each[kept] for each in figures.values()], dtype=np.float32)
        rows[(rows < 0) | np.isinf(rows)] = np.nan
        return cls(np.asarray(end, dtype=np.float64)[kept], tuple(figures), rows)

    def load(self) -> Load:
        """It shares the track's memory, where `Load.of` would copy it."""
        absent = np.broadcast_to(np.float32(np.nan), self.end.shape)
        known = dict(zip(self.names, self.rows, strict=True))
        return Load(self.end, *(known.get(name, absent) for name in Load.__struct_fields__[1:]))


Tracks: TypeAlias = dict[Scheduler | Gpus, Track]


def extend(tracks: Tracks, more: Tracks) -> None:
    """Adds or replaces windows. It works in place, so that a week is never held twice."""
    # Most tracks have the same windows, and one array can serve them all.
    shared: dict[bytes, Column] = {}
    for key, new in more.items():
        if len(new.end):
            both = [new, tracks[key]] if key in tracks else [new]
            end, order = np.unique(np.concatenate([each.end for each in both]), return_index=True)
            rows = np.hstack([each.rows for each in both]).take(order, axis=1)
            tracks[key] = Track(shared.setdefault(end.tobytes(), end), new.names, rows)


def keep_only(tracks: Tracks, ends: Iterable[float]) -> None:
    """Drops the other windows, in place."""
    wanted = np.array([*ends], dtype=np.float64)
    cuts: dict[bytes, tuple[Mask, Column]] = {}
    for key in [*tracks]:
        end, names, rows = tracks.pop(key)
        if (same := end.tobytes()) not in cuts:
            cuts[same] = (kept := np.isin(end, wanted)), end[kept]
        kept, end = cuts[same]
        if len(end):
            tracks[key] = Track(end, names, rows.compress(kept, axis=1))
