"""The recent past of one GPU's decode, and how it differs from what came before."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

# The present state is the median of this much time, so that one odd point does not move it.
NOW_SECONDS = 60.0


class Point(NamedTuple):
    """Means over a few seconds of decode."""

    time: float  # Unix time
    dram_ratio: float | None
    inter_token_seconds: float | None  # as users get it, with the prefill that interrupts decode
    token_seconds: float | None  # of decode alone
    batch_size: float | None
    tokens_per_second: float | None

    @property
    def has_decode(self) -> bool:
        return self.dram_ratio is not None or self.token_seconds is not None

    def times_as_long_as(self, other: "Point") -> float | None:
        """The ratio of their inter-token latencies, or of decode's where the engine shows none."""
        if self.inter_token_seconds and other.inter_token_seconds:
            return self.inter_token_seconds / other.inter_token_seconds
        if self.token_seconds and other.token_seconds:
            return self.token_seconds / other.token_seconds
        return None


class State(NamedTuple):
    """What one revision's decode was like for a while."""

    revision: str | None
    figures: Point  # the medians, with the time of the last point
    points: int


class Change(NamedTuple):
    since: float  # Unix time
    before: State
    now: State

    @property
    def ratio(self) -> float | None:
        return self.now.figures.times_as_long_as(self.before.figures)

    @property
    def traffic_ratio(self) -> float | None:
        """Of tokens a second. The batch would not do, since slower tokens alone raise that."""
        now, before = self.now.figures.tokens_per_second, self.before.figures.tokens_per_second
        return now / before if now and before else None

    @property
    def is_rollout(self) -> bool:
        return self.before.revision != self.now.revision


class Trend(Struct, frozen=True):
    packed_points: bytes
    revision: str | None
    since: float  # when the present state began, or else when this revision was first seen here
    before: State | None

    @property
    def points(self) -> list[Point]:
        return unpacked(self.packed_points)

    @property
    def change(self) -> Change | None:
        """None unless an earlier state is known, and there has been decode in the last minute."""
        if self.before is None or not (points := self.points):
            return None
        start = max(self.since, points[-1].time - NOW_SECONDS)
        recent = [each for each in points if each.time > start and each.has_decode]
        return Change(self.since, self.before, state_of(self.revision, recent)) if recent else None


def state_of(revision: str | None, points: Sequence[Point]) -> State:
    _, *columns = zip(*points, strict=True)
    return State(revision, Point(points[-1].time, *map(_median, columns)), len(points))


def _median(column: Sequence[float | None]) -> float | None:
    """Not the standard library's, whose imports would cost the daemon memory."""
    known = sorted(each for each in column if each is not None)
    return (known[len(known) // 2] + known[(len(known) - 1) // 2]) / 2 if known else None


# Packed, a point takes a tenth of the memory that its tuple would.
_POINT = struct.Struct("d" + "f" * (len(Point._fields) - 1))


def appended(packed: bytes, point: Point, most: int) -> bytes:
    added = _POINT.pack(*(math.nan if each is None else each for each in point))
    return (packed + added)[-most * _POINT.size :]


def unpacked(packed: bytes) -> list[Point]:
    return [
        Point(time, *(None if math.isnan(each) else each for each in figures))
        for time, *figures in _POINT.iter_unpack(packed)
    ]
