"""What has been read from Prometheus, before it is known which series describe the same engine."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gpu_regime.fleet.curve.load import Column, Load, Mask
from gpu_regime.fleet.prometheus.labels import PodKey

# A source under the first of these is an engine's own series, by its place in `ENGINES`.
OWN_TRAFFIC, OWN_DECODE = 100, 101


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
        return cls(np.asarray(end, dtype=np.float64)[kept], tuple(figures), rows)

    def where(self, kept: Mask) -> Self:
        return self if kept.all() else type(self)(self.end[kept], self.names, self.rows[:, kept])

    def column(self, name: str) -> Column:
        row: Column = self.rows[self.names.index(name)]
        return row

    def load(self) -> Load:
        return Load.of(self.end, **dict(zip(self.names, self.rows, strict=True)))


Tracks: TypeAlias = dict[Scheduler | Gpus, Track]


def gpu_tracks(
    owner: Gpus, ends: range, held: Mask, count: Column, dram: Column, throttled: Column
) -> Tracks:
    """A track for each number of GPUs that the owner had. A count of 0 is an unknown one."""
    figures = {"dram_active_ratio": dram, "throttled_ratio": throttled}
    return {
        owner._replace(gpus=each or None): Track.of(ends, figures, held & (count == each))
        for each in set(count[held].tolist())
    }


def windows_read(tracks: Tracks) -> dict[tuple[Place, str | None], set[float]]:
    """By place and model, the ends of the windows whose traffic is known."""
    known: dict[tuple[Place, str | None], set[float]] = {}
    for key, track in tracks.items():
        if isinstance(key, Scheduler):
            known.setdefault((key.place, key.model), set()).update(track.end.tolist())
    return known


def merged(parts: Iterable[Tracks]) -> Tracks:
    """The parts must not share a window. They are emptied, so that a week is never held twice."""
    pieces: dict[Scheduler | Gpus, list[Track]] = {}
    for part in parts:
        for key, track in part.items():
            if len(track.end):
                pieces.setdefault(key, []).append(track)
        part.clear()
    return {key: _joined(pieces.pop(key)) for key in [*pieces]}


def _joined(tracks: list[Track]) -> Track:
    if len(tracks) == 1:
        return tracks[0]
    end = np.concatenate([each.end for each in tracks])
    order = np.argsort(end, kind="stable")
    return Track(end[order], tracks[0].names, np.hstack([each.rows for each in tracks])[:, order])
