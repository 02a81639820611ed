"""From inference engines' series over some time to a sample of each pod's engine at each point."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from gpu_regime.collectors.metrics_parser import PageError, Series
from gpu_regime.core.engines import EngineSample
from gpu_regime.fleet.prometheus.labels import PodKey, pod_of
from gpu_regime.fleet.prometheus.store import StoredSeries, is_counter

# These tell one engine's series apart. Any other label that all of them have is the scraper's.
_RANK_LABELS = ("engine", "dp_rank", "WorkerId")
_OWN_LABELS = frozenset((*_RANK_LABELS, "tp_rank", "pp_rank", "moe_ep_rank", "priority"))

_SeriesKey: TypeAlias = tuple[str, frozenset[tuple[str, str]]]


class EngineReaders(NamedTuple):
    """The daemon's own readers of engines, which one source may not import from another."""

    names: Mapping[str, Sequence[str]]  # the series of each kind of engine
    read: Callable[[Mapping[str, list[Series]], float], EngineSample]

    def names_among(self, held: Collection[str]) -> list[str]:
        """NIM's names have no prefix, so some of them may be another program's."""
        kinds = (names for names in self.names.values() if names[0] in held)
        return sorted({name for names in kinds for name in names if name in held})


class _Series(NamedTuple):
    name: str
    column: StoredSeries
    counter: _SeriesKey | None  # the same in every copy of a counter


class Target(NamedTuple):
    """One address of a pod, as one scraper saw it."""

    ranks: frozenset[str | None]
    series: list[_Series]


def by_pod(answers: Mapping[str, list[StoredSeries]]) -> dict[PodKey | None, list[Target]]:
    pods: dict[PodKey | None, list[tuple[str, StoredSeries]]] = {}
    for name, answer in answers.items():
        for column in answer:
            pods.setdefault(pod_of(column.labels), []).append((name, column))
    return {pod: _targets(series) for pod, series in pods.items()}


class PodEngine:
    """Counters that grow through each step at the rate that its point showed.

    The engine's real counters would give a mean over the whole step, which does not describe the
    moment at which the GPU was read.
    """

    def __init__(self, engine_id: str, readers: EngineReaders) -> None:
        self.id = engine_id
        self._read = readers.read
        self._totals: dict[_SeriesKey, float] = {}
        self._sampled_at: float | None = None

    def samples(
        self, targets: Sequence[Target], place: int, at: float, step: float
    ) -> list[EngineSample]:
        """The sample at this point, after one for the start of its step if there was none."""
        present = _present(targets, place)
        if not present:
            return []
        samples = []
        try:
            if self._sampled_at != at - step:
                samples.append(self._sample(present, at - step, 0.0))
            samples.append(self._sample(present, at, step))
        except PageError as error:
            return [EngineSample(self.id, at, fault=str(error))]
        self._sampled_at = at
        return samples

    def _sample(
        self, present: list[tuple[_Series, float]], at: float, seconds: float
    ) -> EngineSample:
        page: dict[str, list[Series]] = {}
        totals = self._totals
        for (name, column, counter), value in present:
            if counter:
                totals[counter] = totals.get(counter, 0.0) + value * seconds
            page.setdefault(name, []).append(
                Series(column.labels, totals[counter] if counter else value)
            )
        return replace(self._read(page, at), engine_id=self.id)


def _targets(series: list[tuple[str, StoredSeries]]) -> list[Target]:
    common = set.intersection(*(set(column.labels) for _, column in series)) - _OWN_LABELS
    scrapers: dict[tuple[str, ...], list[_Series]] = {}
    for name, column in series:
        labels = column.labels
        own = frozenset(item for item in labels.items() if item[0] not in common)
        scrapers.setdefault(tuple(labels[each] for each in sorted(common)), []).append(
            _Series(name, column, (name, own) if is_counter(name) else None)
        )
    return [
        Target(frozenset(_rank(each.column.labels) for each in found), found)
        for _, found in sorted(scrapers.items())
    ]


def _rank(labels: Mapping[str, str]) -> str | None:
    return "/".join(labels[name] for name in _RANK_LABELS if name in labels) or None


def _present(targets: Sequence[Target], place: int) -> list[tuple[_Series, float]]:
    """Replicas of Prometheus repeat an engine's ranks, where a port for each rank adds to them."""
    present: list[tuple[_Series, float]] = []
    ranks: set[str | None] = set()
    for target in targets:
        if present and target.ranks - {None} <= ranks:
            continue
        found = [(s, value) for s in target.series if (value := s.column.values[place]) is not None]
        # After its first scrape a target has gauges and no rates, which would look like a stall.
        if any(s.counter for s, _ in found) or not any(s.counter for s in target.series):
            present += found
            ranks |= target.ranks if found else set()
    return present
