"""All that a source of history gives for a report."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from gpu_regime.core.profile.records import ProfileKey
from gpu_regime.core.roofline.models import Deployment
from gpu_regime.core.time_units import HOUR
from gpu_regime.fleet.curve.load import Replica, WorkloadKey
from gpu_regime.fleet.history.ledger import Account, WorkloadId

# An earlier time is not a date, but counts from the start of a log that has none.
EARLIEST_DATE = 10**9
_SHORT_PERIODS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800)
_MOST_SHORT_PERIODS = 90
_MOST_HOURS = 15 * 24

Progress = Callable[[float], None]  # the share that is done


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


class Log(NamedTuple):
    """One file, or several that hold different metrics of the same GPUs, in its own time."""

    name: str
    start: float
    end: float
    covered_seconds: float
    period_seconds: float
    accounts: Sequence[Account]
    hosts: tuple[Host, ...]
    is_snapshot: bool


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
    mean_steps: Mapping[ProfileKey, MeanStep] = {}  # where the source describes the model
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
