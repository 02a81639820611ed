"""The recent past of one GPU's decode."""

import math
import struct
from typing import NamedTuple

from msgspec import Struct

from gpu_regime.core.decode.records import BatchTotals, TokenTotals

_POINT = struct.Struct("dfff")


class TrendPoint(NamedTuple):
    """Means over the decode since the point before."""

    time: float  # Unix time
    dram_ratio: float | None
    token_seconds: float | None
    batch: float | None


class DecodeSums(Struct, frozen=True):
    """Both are by the `batch` label."""

    judged: dict[str, BatchTotals] = {}
    tokens: dict[str, TokenTotals] = {}


class TrendPeriod(Struct, frozen=True):
    """Decode by one revision, on one side of its dram% threshold."""

    start: float  # Unix time
    end: float
    revision: str | None
    # Only its last minutes are kept: when `newer` is full, it takes the place of `older`.
    newer: DecodeSums = DecodeSums()
    older: DecodeSums = DecodeSums()


class Trend(Struct, frozen=True):
    # Packed, a point takes 20 bytes and not 170.
    packed_points: bytes = b""
    now: TrendPeriod | None = None
    before: TrendPeriod | None = (
        None  # before dram% fell under its threshold, or before this revision
    )
    low: bool = False  # `now` is under the threshold

    @property
    def points(self) -> list[TrendPoint]:
        return [
            TrendPoint(time, *(None if math.isnan(each) else each for each in figures))
            for time, *figures in _POINT.iter_unpack(self.packed_points)
        ]


def with_point(packed: bytes, point: TrendPoint, most: int) -> bytes:
    added = _POINT.pack(*(math.nan if each is None else each for each in point))
    return (packed + added)[-most * _POINT.size :]
