"""An engine's figures, the series picked from its page, and what a reader makes of them."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from gpu_regime.collectors.metrics_parser import PageError, Series
from gpu_regime.core.engines import RankReading, Role

# The widest expert-parallel deployments have a few hundred ranks behind one endpoint.
MOST_RANKS = 512
# Above this a float no longer counts in ones, and sums of such values could overflow.
_LARGEST_VALUE = 2.0**63
_LONGEST_LABEL_CHARACTERS = 200


class Figure(NamedTuple):
    """One figure and the series that show it, on a live page and in Prometheus alike."""

    names: tuple[str, ...]  # where there are several of these, the first is taken
    labels: Mapping[str, str] = {}
    # The rest is for Prometheus, where a figure is read window by window.
    is_stored: bool = True  # and otherwise only the daemon reads it
    over: str | None = None  # the function that sums up a gauge's samples; a counter has none
    matchers: tuple[str, ...] = ()
    summed: str = ""  # labels that the server can add up, to keep its reply small
    of_labels: Callable[[Mapping[str, str]], float | None] | None = None  # an info series' value


def counter(*names: str, **labels: str) -> Figure:
    return Figure(names, labels)


def gauge(*names: str, **labels: str) -> Figure:
    return Figure(names, labels, over="avg_over_time")


def live(*names: str, **labels: str) -> Figure:
    return Figure(names, labels, is_stored=False)


class Page:
    def __init__(self, series: Mapping[str, list[Series]], ignored: set[str] | None = None) -> None:
        self._series = series
        self.ignored = set() if ignored is None else ignored  # why, for each bad figure

    def has(self, *figures: Figure) -> bool:
        return bool(self.label_sets(*figures))

    def total(self, figure: Figure, **labels: str) -> float | None:
        """The sum over the series that also have these labels, of the first name that has any."""
        wanted = {**labels, **figure.labels} if labels else figure.labels
        for name in figure.names:
            total = None
            for each in self._series.get(name, ()):
                if not wanted or wanted.items() <= each.labels.items():
                    if not 0 <= each.value < _LARGEST_VALUE:
                        raise PageError(f"{name} is negative, NaN or absurdly large")
                    total = (total or 0.0) + each.value
            if total is not None:
                return total
        return None

    def optional(self, figure: Figure, **labels: str) -> float | None:
        """As `total`, for a figure that we can do without: a bad value makes it absent."""
        try:
            return self.total(figure, **labels)
        except PageError as error:
            self.ignored.add(str(error))
            return None

    def fraction(self, figure: Figure, **labels: str) -> float | None:
        value = self.optional(figure, **labels)
        return value if value is None or value <= 1 else None

    def sum_of(self, *figures: Figure) -> float | None:
        """Each of them may have no series until it moves."""
        return sum(self.total(each) or 0.0 for each in figures) if self.has(*figures) else None

    def label_sets(self, *figures: Figure) -> list[Mapping[str, str]]:
        found = self._series
        return [x.labels for each in figures for name in each.names for x in found.get(name, ())]

    def label(self, label: str, *figures: Figure) -> str | None:
        for labels in self.label_sets(*figures):
            if value := labels.get(label):
                return value[:_LONGEST_LABEL_CHARACTERS]
        return None

    def without_prefix(self, prefix: str) -> "Page":
        """The series whose names begin with this, under the rest of their names."""
        found = self._series.items()
        kept = {name.removeprefix(prefix): each for name, each in found if name.startswith(prefix)}
        return Page(kept, self.ignored)

    def ranks(
        self, figure: Figure, replica: str, rank: str
    ) -> Iterator[tuple[str | None, "Page", "Page", int]]:
        """For a page that may hold several replicas, each with ranks of its own.

        Gives each rank's name, its own series, its replica's, and how many ranks share those.
        """
        replicas = self.split(figure, replica)
        for which, whole in replicas.items():
            parts = whole.split(figure, rank)
            for number, part in parts.items():
                yield f"{which}/{number}" if len(replicas) > 1 else number, part, whole, len(parts)

    def split(self, figure: Figure, label: str) -> dict[str | None, "Page"]:
        """A page for each value of the label on the figure's series."""
        values = {each.get(label) for each in self.label_sets(figure)}
        if len(values) <= 1:
            return {values.pop() if values else None: self}
        if len(values) > MOST_RANKS:
            raise PageError(f"{figure.names[0]} has over {MOST_RANKS} values of {label}")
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


class Reader(ABC):
    """One engine. Each Figure is an attribute, by whose name the fleet's formulas know it."""

    kind: str
    signs: tuple[Figure, ...]  # any of these on a page shows that it is this engine's
    prefixes: tuple[str, ...] = ("",)  # one of which is before every name on a page
    flags: Mapping[str, str] = {}  # for the advice, by the keys of SETTINGS in tips.py
    # Regular expressions by which discovery knows its pods. Training images may hold the words too.
    command = ""  # that starts its server
    words = ""  # in the name of a pod or an image, or in a command

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def figures(self) -> dict[str, Figure]:
        """With their names in full."""
        return {
            name: each._replace(names=tuple(self.prefix + x for x in each.names))
            for name, each in inspect.getmembers(self, lambda x: isinstance(x, Figure))
        }

    @abstractmethod
    def read(self, page: Page, /) -> PageReading:
        """Of a page without the prefix."""
