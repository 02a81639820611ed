"""The series picked from an engine's page, and what a reader makes of them."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from gpu_regime.collectors.metrics_parser import PageError, Series
from gpu_regime.core.engines import RankReading, Role

# The widest expert-parallel deployments have a few hundred ranks behind one endpoint.
MOST_RANKS = 512
# Above this a float no longer counts in ones, and sums of such values could overflow.
_LARGEST_VALUE = 2.0**63
_LONGEST_LABEL_CHARACTERS = 200


class Page:
    def __init__(self, series: Mapping[str, list[Series]], ignored: set[str] | None = None) -> None:
        self._series = series
        self.ignored = set() if ignored is None else ignored  # why, for each bad figure

    def has(self, *names: str) -> bool:
        return any(name in self._series for name in names)

    def total(self, *names: str, **labels: str) -> float | None:
        """The sum over the series that have these labels, of the first name that has any."""
        for name in names:
            total = None
            for each in self._series.get(name, ()):
                if not labels or labels.items() <= each.labels.items():
                    if not 0 <= each.value < _LARGEST_VALUE:
                        raise PageError(f"{name} is negative, NaN or absurdly large")
                    total = (total or 0.0) + each.value
            if total is not None:
                return total
        return None

    def optional(self, *names: str, **labels: str) -> float | None:
        """As `total`, for a figure that we can do without: a bad value makes it absent."""
        try:
            return self.total(*names, **labels)
        except PageError as error:
            self.ignored.add(str(error))
            return None

    def sum_of(self, *names: str) -> float | None:
        """The sum over all of these names, each of which may have no series until it moves."""
        return sum(self.total(name) or 0.0 for name in names) if self.has(*names) else None

    def label_sets(self, name: str) -> list[Mapping[str, str]]:
        return [each.labels for each in self._series.get(name, ())]

    def label(self, name: str, label: str) -> str | None:
        for each in self._series.get(name, ()):
            if value := each.labels.get(label):
                return value[:_LONGEST_LABEL_CHARACTERS]
        return None

    def fraction(self, *names: str, **labels: str) -> float | None:
        value = self.optional(*names, **labels)
        return value if value is None or value <= 1 else None

    def without_prefix(self, prefix: str) -> "Page":
        """The series whose names begin with this, under the rest of their names."""
        found = self._series.items()
        kept = {name.removeprefix(prefix): each for name, each in found if name.startswith(prefix)}
        return Page(kept, self.ignored)

    def ranks(
        self, name: str, replica: str, rank: str
    ) -> Iterator[tuple[str | None, "Page", "Page", int]]:
        """For a page that may hold several replicas, each with ranks of its own.

        Gives each rank's name, its own series, its replica's, and how many ranks share those.
        """
        replicas = self.split(name, replica)
        for which, whole in replicas.items():
            parts = whole.split(name, rank)
            for number, part in parts.items():
                yield f"{which}/{number}" if len(replicas) > 1 else number, part, whole, len(parts)

    def split(self, name: str, label: str) -> dict[str | None, "Page"]:
        """A page for each value of the label on `name`."""
        values = {each.labels.get(label) for each in self._series.get(name, ())}
        if len(values) <= 1:
            return {values.pop() if values else None: self}
        if len(values) > MOST_RANKS:
            raise PageError(f"{name} has over {MOST_RANKS} values of {label}")
        parts: dict[str | None, dict[str, list[Series]]] = {value: {} for value in values}
        for key, series in self._series.items():
            for each in series:
                if (part := parts.get(each.labels.get(label))) is not None:
                    part.setdefault(key, []).append(each)
        return {value: Page(part, self.ignored) for value, part in parts.items()}


class PageReading(NamedTuple):
    ranks: tuple[RankReading, ...]
    model_name: str | None = None
    no_phase: str | None = None
    role: Role | None = None


class Reader(NamedTuple):
    kind: str
    signs: tuple[str, ...]  # any of these series on a page shows that it is this engine's
    names: tuple[str, ...]  # the others that `read` looks at
    read: Callable[[Page], PageReading]
    prefix: str = ""  # of every name on the page; `signs`, `names` and `read` do without it
    flags: Mapping[str, str] = {}  # for the advice, by the keys of SETTINGS in tips.py
    # Regular expressions by which discovery knows its pods. Training images may hold the words too.
    command: str = ""  # that starts its server
    words: str = ""  # in the name of a pod or an image, or in a command

    def series(self) -> tuple[str, ...]:
        return tuple(self.prefix + name for name in (*self.signs, *self.names))
