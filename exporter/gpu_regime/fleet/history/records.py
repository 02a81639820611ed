"""All that a source of history gives for a report."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum, auto
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from gpu_regime.core.gpus import DeviceTotals
from gpu_regime.core.ownership import Owner
from gpu_regime.core.profile import totals as read
from gpu_regime.core.profile.records import Label, LabelSums, Sums
from gpu_regime.core.quantities import HOUR
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.roofline.models import Deployment
from gpu_regime.core.sums import total
from gpu_regime.fleet.arrays import Floats
from gpu_regime.fleet.curve.load import Replica, WorkloadKey
from gpu_regime.fleet.prometheus.target import TimeRange

# In the namespace's place, where the workload's is taken by a node or a file.
NO_OWNER = "(no owner)"
# An earlier time is not a date, but counts from the start of a log that has none.
EARLIEST_DATE = 10**9
DECIMALS = 6  # in the JSON and the CSV
_SHORT_PERIODS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800)
_MOST_SHORT_PERIODS = 90
_MOST_HOURS = 15 * 24

Progress = Callable[[float], None]  # the share that is done


class Sum(StrEnum):
    """What a timeline holds beside the GPU-seconds in each regime."""

    GAP_SECONDS = auto()  # at work, with no kernel running
    HELD_BACK_SECONDS = auto()  # at work, and throttled by a fault
    FROZEN_SECONDS = auto()  # unknown, since the readings stood still
    JOULES = auto()
    METERED_SECONDS = auto()  # with a figure for power
    SCRAPED_SECONDS = auto()  # with an engine's series
    GENERATED_TOKENS = auto()
    # Of decode alone. Each GPU has its whole scheduler's figures, so only their ratios count.
    DECODE_SECONDS = auto()
    REQUEST_SECONDS = auto()
    DECODE_TOKENS = auto()
    JUDGED_SECONDS = auto()  # the decode that has a dram%
    DRAM_SECONDS = auto()


COLUMNS = {name: place for place, name in enumerate((*Regime, *Sum))}


class Timeline(Struct, frozen=True, eq=False):
    starts: Floats  # of the periods that have anything, in order
    values: Floats  # a row for each of them
    period_seconds: float

    @classmethod
    def over(cls, edges: Floats, values: Floats, period_seconds: float) -> Self:
        """From a row for each stretch between two edges, spread evenly over its time."""
        first, last = edges[0] // period_seconds, np.ceil(edges[-1] / period_seconds)
        starts = np.arange(first, max(last, first + 1)) * period_seconds
        ends = np.minimum(starts[:, None] + period_seconds, edges[1:])
        overlaps = np.maximum(ends - np.maximum(starts[:, None], edges[:-1]), 0)
        rows = overlaps / np.diff(edges) @ values
        kept = rows.any(axis=1)
        return cls(starts[kept], rows[kept], period_seconds)

    @classmethod
    def empty(cls, starts: Floats, period_seconds: float) -> Self:
        return cls(starts, np.zeros((len(starts), len(COLUMNS))), period_seconds)

    @classmethod
    def of(cls, sums: Sums, start: float, end: float, period_seconds: float) -> Self:
        """From a profile's sums over that time."""
        seconds, tokens = read.regime_seconds(sums), read.token_totals(sums)
        whole, judged = sum(seconds.values()), read.decode_totals(sums)
        others = {
            Sum.GAP_SECONDS: read.gap_seconds(sums),
            Sum.HELD_BACK_SECONDS: sums.device.held_back_seconds,
            Sum.JOULES: sums.device.joules,
            Sum.METERED_SECONDS: whole * (sums.device.joules is not None),
            Sum.SCRAPED_SECONDS: whole * (sums.generated_tokens is not None),
            Sum.GENERATED_TOKENS: sums.generated_tokens,
            Sum.DECODE_SECONDS: tokens.seconds,
            Sum.REQUEST_SECONDS: tokens.request_seconds,
            Sum.DECODE_TOKENS: tokens.tokens,
            Sum.JUDGED_SECONDS: judged.seconds,
            Sum.DRAM_SECONDS: judged.dram_seconds,
        }
        row = [*seconds.values(), *(others.get(name) or 0.0 for name in Sum)]
        return cls.over(np.array([start, max(end, start + 1e-3)]), np.array([row]), period_seconds)

    @classmethod
    def joined(cls, timelines: Iterable["Timeline"], least_period_seconds: float = 1) -> "Timeline":
        """Their sum, in the longest of their periods."""
        some = [cls.empty(np.empty(0), least_period_seconds), *timelines]
        period_seconds = max(each.period_seconds for each in some)
        if len(some) == 2 and some[1].period_seconds == period_seconds:
            return some[1]
        periods = np.floor(np.concatenate([x.starts for x in some]) / period_seconds + 1e-9)
        periods, places = np.unique(periods, return_inverse=True)
        whole = cls.empty(periods * period_seconds, period_seconds)
        np.add.at(whole.values, places, np.concatenate([each.values for each in some]))
        return whole

    def __getitem__(self, name: Regime | Sum) -> Floats:
        return self.values[:, COLUMNS[name]]

    @property
    def seconds(self) -> Floats:
        """The GPU-seconds in each period."""
        return np.asarray(self.values[:, : len(Regime)].sum(axis=1))

    @property
    def reclaimable_seconds(self) -> Floats:
        return self[Regime.IDLE] + self[Sum.GAP_SECONDS]

    def by_period(self, times: Floats, values: Floats) -> Floats:
        """The sum of the values in each period."""
        places = np.searchsorted(self.starts, times, side="right") - 1
        inside = (places >= 0) & (times < self.starts[places] + self.period_seconds)
        return np.bincount(places[inside], values[inside], len(self.starts)).astype(np.float64)

    def total(self, name: Regime | Sum) -> float:
        return float(self[name].sum())

    def ratio(self, above: Sum, below: Sum) -> float | None:
        top, bottom = self.total(above), self.total(below)
        return top / bottom if top and bottom else None


class Holder(NamedTuple):
    cluster: str | None
    key: Owner  # with no workload for unallocated time

    def at_work_on(self, place: str | None) -> "Holder":
        """Work on a GPU with no known owner is somebody's, and goes under its node or file."""
        if self.key.workload is not None:
            return self
        return self._replace(key=self.key._replace(namespace=NO_OWNER, workload=place or "unknown"))

    @property
    def workload(self) -> "WorkloadId":
        return WorkloadId(self.cluster, self.key.namespace or None, self.key.workload or "")


class WorkloadId(NamedTuple):
    cluster: str | None
    namespace: str | None
    workload: str


class Account(Struct):
    """All of one holder's time, or of one stretch of it."""

    holder: Holder
    labels: dict[Label, LabelSums]  # in whole GPUs
    timeline: Timeline
    first_seen: float
    last_seen: float
    within: TimeRange | None = None  # the time of its file

    @classmethod
    def joined(cls, accounts: Sequence["Account"]) -> Self:
        return cls(
            accounts[0].holder,
            total((each.labels for each in accounts), {}),
            Timeline.joined(each.timeline for each in accounts),
            min(each.first_seen for each in accounts),
            max(each.last_seen for each in accounts),
            accounts[0].within,
        )

    @property
    def sums(self) -> Sums:
        held_back = self.timeline.total(Sum.HELD_BACK_SECONDS)
        return Sums(self.labels, DeviceTotals(held_back_seconds=held_back))


class Period(Struct, frozen=True, gc=False):
    """One bucket of a plot. There are so many that their figures are rounded beforehand."""

    start: float
    hours: dict[Regime, float]
    unallocated_gpu_hours: float | None = 0.0
    decode_dram_active_ratio: float | None = None
    token_seconds: float | None = None
    gap_gpu_hours: float | None = 0.0  # the part of its hours in which no kernel ran
    inter_token_seconds: float | None = None


class Periods:
    """A timeline's periods, made only while they are read, since a large fleet has so many.

    `more` has further fields of a Period, of which those that are 0 keep their default.
    """

    def __init__(self, timeline: Timeline, **more: Floats) -> None:
        self._timeline, self._more = timeline, more

    def __iter__(self) -> Iterator[Period]:
        timeline, regimes = self._timeline, tuple(Regime)
        columns = self._more | {"gap_gpu_hours": timeline[Sum.GAP_SECONDS] / HOUR}
        by_regime = [timeline[each] / HOUR for each in regimes]
        held, others = (np.round(x, DECIMALS).T.tolist() for x in (by_regime, [*columns.values()]))
        has_gpus = timeline.seconds.any() or np.any(columns.get("unallocated_gpu_hours", 0))
        absent = {} if has_gpus else {"gap_gpu_hours": None, "unallocated_gpu_hours": None}
        for start, row, rest in zip(timeline.starts.tolist(), held, others, strict=True):
            shown = {regime: each for regime, each in zip(regimes, row, strict=True) if each}
            more = {k: v for k, v in zip(columns, rest, strict=True) if v}
            yield Period(start, shown, **absent, **more)

    @classmethod
    def of_all(cls, accounts: Sequence[Account], period_seconds: float) -> Self:
        """Of a fleet or a log. Decode's figures mean nothing across workloads, and are left out."""
        whole = Timeline.joined((each.timeline for each in accounts), period_seconds)
        owned = (each.timeline for each in accounts if each.holder.key.workload is not None)
        held = Timeline.joined([Timeline.empty(whole.starts, whole.period_seconds), *owned])
        return cls(held, unallocated_gpu_hours=np.maximum(whole.seconds - held.seconds, 0) / HOUR)


class DataGap(Struct, frozen=True):
    """Something that the data cannot show."""

    id: str
    text: str
    fix: str | None = None


class Host(Struct, frozen=True):
    host: str | None
    gpus: int
    idle_gpus: int  # idle for all but moments of the log


class Presence(NamedTuple):
    """Of one workload."""

    seconds: float = 0.0  # in which it held any GPU
    points: int = 0  # the steps in which a point stood for time that was not read


class MeanStep(NamedTuple):
    """The decode step of a workload whose model is known."""

    deployment: Deployment  # at the mean batch and context
    seconds: float


class Log(Struct, frozen=True, kw_only=True):
    """One file, or several that hold different metrics of the same GPUs, in its own time."""

    name: str
    start: float  # seconds from 0 unless it is dated
    end: float
    dated: bool
    covered_seconds: float
    snapshot: bool  # one reading, which holds no duration
    gpus: int
    idle_gpus: int
    hosts: tuple[Host, ...]  # those with the most idle GPUs first
    period_seconds: float
    periods: Iterable[Period]


class History(Struct, frozen=True, kw_only=True):
    source: str  # for people, and with no secret
    accounts: Sequence[Account]
    start: float
    end: float
    period_seconds: float
    covered_seconds: float
    gpus: int
    presence: Mapping[WorkloadId, Presence] = {}
    replicas: dict[WorkloadKey, list[Replica]] = {}
    step_seconds: float | None = None  # between points; None where every sample was read
    partial: bool = False  # some of the range could not be read
    mean_steps: Mapping[Owner, MeanStep] = {}  # where the source describes the model
    gaps: tuple[DataGap, ...] = ()
    simulated: bool = False
    logs: tuple[Log, ...] = ()

    def __repr__(self) -> str:
        """asyncio.run takes the repr of its result, and a whole one would take a minute."""
        return f"History({self.source!r})"


def period_for(range_seconds: float, least_seconds: float) -> int:
    """The length of a timeline's periods. It is an hour for a range of one day to two weeks."""
    wanted = max(range_seconds / _MOST_SHORT_PERIODS, least_seconds)
    period = next((each for each in _SHORT_PERIODS if each >= wanted), HOUR)
    if range_seconds > 23 * HOUR:
        period = HOUR
    while period * _MOST_HOURS < range_seconds or period < least_seconds:
        period *= 2
    return period
