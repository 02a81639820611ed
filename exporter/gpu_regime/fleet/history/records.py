"""All that a source of history gives for a report."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpu_regime.core.profile.records import ProfileKey
from gpu_regime.fleet.curve.load import Replica, WorkloadKey
from gpu_regime.fleet.history.known_models import MeanStep
from gpu_regime.fleet.history.ledger import Account, WorkloadId

# An earlier time is not a date, but counts from the start of a log that has none.
EARLIEST_DATE = 10**9
_HOUR = 3600
_SHORT_PERIODS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800)
_MOST_SHORT_PERIODS = 90
_MOST_HOURS = 15 * 24


class DataGap(Struct, frozen=True):
    """Something that the data cannot show."""

    id: str
    text: str
    fix: str | None = None


class Host(Struct, frozen=True):
    host: str | None
    gpus: int
    idle_gpus: int  # idle for all but moments of the log


class Presence(Struct, frozen=True, order=True):
    """Of one workload."""

    seconds: float = 0.0  # in which it held any GPU
    points: int = 0  # the steps in which a point stood for time that was not read


class History(Struct, frozen=True, kw_only=True):
    source: str  # for people, and with no secret
    accounts: Sequence[Account]
    start: float
    end: float
    period_seconds: float
    covered_seconds: float
    gpus: int
    presence: Mapping[WorkloadId, Presence] = {}
    replicas: Mapping[WorkloadKey, Sequence[Replica]] = {}
    step_seconds: float | None = None  # between points; None where every sample was read
    partial: bool = False  # some of the range could not be read
    mean_steps: Mapping[ProfileKey, MeanStep] = {}  # where the source describes the model
    gaps: tuple[DataGap, ...] = ()
    simulated: bool = False
    # The rest is only known of files.
    logs: tuple["History", ...] = ()  # each in its own time
    hosts: tuple[Host, ...] = ()
    known_gpus: int = 0  # that it names by UUID, so that another file can be of the same ones
    is_snapshot: bool = False

    def __repr__(self) -> str:
        """asyncio.run takes the repr of its result, and a whole one would take a minute."""
        return f"History({self.source!r})"


def period_for(range_seconds: float, least_seconds: float) -> int:
    """The length of a timeline's periods. It is an hour for a range of one day to two weeks."""
    wanted = max(range_seconds / _MOST_SHORT_PERIODS, least_seconds)
    period = next((each for each in _SHORT_PERIODS if each >= wanted), _HOUR)
    if range_seconds > 23 * _HOUR:
        period = _HOUR
    while period * _MOST_HOURS < range_seconds or period < least_seconds:
        period *= 2
    return period
