"""When a workload wasted its GPUs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby

from gpu_regime.core.quantities import DAY, HOUR, span
from gpu_regime.core.regime.records import Regime
from gpu_regime.fleet.history.records import EARLIEST_DATE
from gpu_regime.fleet.report.wording import brief_moment
from gpu_regime.fleet.report.workload_view import Workload

Shares = Mapping[float, float]  # by the start of each period

# A period is called idle if this share of it was. Gaps and spare replicas never fill one.
_IDLE_SHARE = 0.75
_WASTEFUL_SHARE = 0.25
# An hour of the day is wasteful "on most days" if it was on this share of them.
_MOST_DAYS_SHARE = 0.7
_MOST_STRETCHES = 2


class Waste:
    """The shares of a workload's GPUs that were idle, in gaps or spare. They do not overlap."""

    def __init__(self, workload: Workload) -> None:
        row = workload.gpu_row
        self.period_seconds = row.period_seconds if row else HOUR
        self._start = row.start if row else -math.inf
        self._end = row.end if row else max((x.at for x in workload.assessments), default=0)
        self.idle: dict[float, float] = {}
        self.gaps: dict[float, float] = {}
        for period in row.periods if row else ():
            if held := sum(period.hours.values()):
                self.idle[period.start] = period.hours.get(Regime.IDLE, 0.0) / held
                self.gaps[period.start] = (period.gap_gpu_hours or 0.0) / held
        self.replicas: dict[float, float] = defaultdict(float)
        self.needed: dict[float, float] = defaultdict(float)
        for hour in (hour for each in workload.capacities for hour in each.by_hour):
            self.replicas[hour.start] += hour.replicas
            self.needed[hour.start] += 0 if hour.idle else hour.replicas_needed
        self.slower_since = workload.slower_since or math.inf
        if row is None:
            self.idle = {start: float(not needed) for start, needed in self.needed.items()}
        self.total = {start: idle + self.gaps.get(start, 0.0) for start, idle in self.idle.items()}
        self.spare = {
            start: max(1 - self.needed[start] / replicas - self.total.get(start, 0.0), 0.0)
            for start, replicas in self.replicas.items()
            if replicas and self.period_seconds == HOUR
        }
        for start in self.total:
            self.total[start] += self.spare.get(start, 0.0)

    @property
    def when_idle(self) -> str | None:
        return self._sentence("Idle", self.idle, _IDLE_SHARE)

    @property
    def sentences(self) -> list[str]:
        found = (
            self.when_idle,
            self._sentence("Often waiting in gaps", self.gaps, _WASTEFUL_SHARE),
            self._sentence("More replicas than needed", self.spare, _WASTEFUL_SHARE),
        )
        return [each for each in found if each]

    def _sentence(self, state: str, shares: Shares, least: float) -> str | None:
        step = self.period_seconds
        starts = sorted(start for start, share in shares.items() if share >= least)
        if not starts:
            return None
        if daily := _daily(shares, least, step):
            return f"{state} {daily}."
        if len(starts) == len(shares):
            return f"{state} all the time."
        runs = list(_runs([round((start - starts[0]) / step) for start in starts]))
        first, last = (starts[0] + each * step for each in max(runs, key=lambda r: r[1] - r[0]))
        first, last = max(first, self._start), min(last, self._end)
        several = f"{len(runs)} times, the longest " * (len(runs) > 1)
        longest = f"from {brief_moment(first, step)} to {brief_moment(last, step)}"
        return f"{state} {several}{longest} ({span(last - first)})."


def _daily(shares: Shares, least: float, period_seconds: float) -> str | None:
    """Such as "from 21:00 to 07:00 each day". It takes two days to show that."""
    if period_seconds != HOUR or min(shares, default=0) < EARLIEST_DATE:
        return None
    days: dict[int, list[bool]] = defaultdict(list)
    for start, share in shares.items():
        days[int(start % DAY // HOUR)].append(share >= least)
    hours = {
        hour for hour, each in days.items() if sum(each) >= max(_MOST_DAYS_SHARE * len(each), 2)
    }
    # Counted from an hour that is not wasteful, a night is one stretch and not two.
    origin = min(days.keys() - hours, default=None)
    if origin is None or not hours:
        return None
    runs = list(_runs(sorted((hour - origin) % 24 + origin for hour in hours)))
    if len(runs) > _MOST_STRETCHES:
        return None
    stretches = " and ".join(
        f"from {first % 24:02}:00 to {last % 24:02}:00" for first, last in runs
    )
    always = all(all(days[hour]) for hour in hours)
    return f"{stretches} UTC {'each day' if always else 'on most days'}"


def _runs(numbers: list[int]) -> Iterator[tuple[int, int]]:
    """Each run of consecutive numbers, as its first one and the one after its last."""
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield run[0], run[-1] + 1
