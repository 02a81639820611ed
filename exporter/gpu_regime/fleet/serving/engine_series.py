"""Reads the series that Prometheus scrapes from the engines themselves."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

import numpy as np

from gpu_regime.collectors.engines.page import Figure
from gpu_regime.collectors.engines.readers import READERS
from gpu_regime.fleet.arrays import Floats, Mask, added_up, grouped
from gpu_regime.fleet.prometheus.client import all_of
from gpu_regime.fleet.prometheus.labels import cluster_of, pod_of
from gpu_regime.fleet.prometheus.matrix import Table
from gpu_regime.fleet.serving.load_columns import columns_of, totals_of
from gpu_regime.fleet.serving.tracks import Place, Scheduler, Track, Tracks
from gpu_regime.fleet.serving.window_queries import Windows

# By the number of each reader whose engine decodes. "running" has one series for each scheduler.
ENGINES = {
    source: {name: each for name, each in reader.figures().items() if each.is_stored}
    for source, reader in enumerate(READERS)
    if "running" in reader.figures()
}
_RANK_LABELS = ("WorkerId", "worker_addr", "engine", "dp_rank")
# These tell the schedulers on one page apart. A series that lacks one is about all of them.
_SCHEDULER_LABELS = ("model_name", "model", *_RANK_LABELS, "tp_rank", "pp_rank", "moe_ep_rank")
_NOT_THE_TARGETS = {"__name__", "request_type", "engine_type", *_SCHEDULER_LABELS}
_ROLE_LABELS = ("engine_type", "dynamo_component", "llm_d_ai_role")
_NODE_LABELS = ("node", "kubernetes_node", "k8s_node_name")
# The sum of these counters, over this many seconds, tells one engine from another.
_TELLING = ("prompts", "prompt_tokens", "generated", "tokens", "steps", "first_token_seconds")
_TELLING_SECONDS = 190
# A page may show the counters of this long after its scrape's time.
_SLOW_PAGE_SECONDS = 2


class _Schedulers:
    """The schedulers that were scraped, with a row for each. A copy of one has its own row."""

    def __init__(self, found: Sequence[dict[str, str]], source: int) -> None:
        # The scraper's labels are those that the simplest series has, less the engine's own.
        self._target_labels = sorted({name for each in found for name in each} - _NOT_THE_TARGETS)
        firsts: dict[Scheduler, dict[str, str]] = {}
        # Every GPU of a tensor-parallel group may report the same work. The first one is read.
        for labels in sorted(found, key=lambda each: sorted(each.items())):
            if "prefill" not in map(labels.get, _ROLE_LABELS):
                copy = " ".join(filter(None, self._target(labels)))
                firsts.setdefault(scheduler_of(labels, source)._replace(copy=copy), labels)
        self.keys, self._labels = [*firsts], [*firsts.values()]
        self._of_target = grouped(range(len(firsts)), lambda row: self._target(self._labels[row]))

    def gathered(self, table: Table, *, adds_up: bool) -> Floats:
        """By scheduler. A figure that adds up is summed over series, and shared among ranks."""
        gathered = np.full((len(self.keys), table.values.shape[1]), np.nan, dtype=np.float32)
        filled = set()
        for labels, row in zip(*table, strict=True):
            places = self._rows_of(labels)
            share = row / len(places) if adds_up and len(places) > 1 else row
            for place in places:
                join = added_up if adds_up else np.fmax
                gathered[place] = join(gathered[place], share) if place in filled else share
                filled.add(place)
        return gathered

    async def repeated(self, windows: Windows, figures: list[Figure], seen: Mask) -> Mask:
        """The windows in which a scheduler was also scraped at an address that comes before."""
        keys, repeated = self.keys, np.zeros_like(seen)
        alike = [(key.place._replace(address=None), key.model, key.rank) for key in keys]
        groups = grouped(range(len(keys)), alike.__getitem__).values()
        rivals = [rows for rows in groups if len({keys[n].instance for n in rows}) > 1]
        # Each one's samples are looked at in the last window that it shares with a rival.
        shared = [(rows, seen[rows] & (seen[rows].sum(axis=0) > 1)) for rows in rivals]
        for last in sorted({np.flatnonzero(x)[-1] for _, own in shared for x in own if x.any()}):
            rivals = [rows for rows, together in shared if together[:, last].any()]
            asked = windows.of_instances(
                {self._labels[n].get("instance") for x in rivals for n in x}
            )
            sums: dict[int, dict[float, float]] = defaultdict(dict)
            for figure in figures:
                for labels, points in await asked.samples(figure, windows.ends[last]):
                    for own in (sums[row] for row in self._rows_of(labels)):
                        own.update((at, own.get(at, 0) + value) for at, value in points)
            for rows in rivals:
                for first, row in _copies({n: sums[n] for n in rows if len(sums[n]) > 1}):
                    # Their scrapes are at different moments, so either may have a window more.
                    near = np.convolve(seen[first], (1, 1, 1))[1:-1] > 0
                    repeated[row, : last + 2] |= near[: last + 2]
        return repeated

    def _rows_of(self, labels: Mapping[str, str]) -> list[int]:
        own = [(name, labels[name]) for name in _SCHEDULER_LABELS if name in labels]
        rows = self._of_target.get(self._target(labels), ())
        return [n for n in rows if all(self._labels[n].get(k, v) == v for k, v in own)]

    def _target(self, labels: Mapping[str, str]) -> tuple[str | None, ...]:
        return tuple(map(labels.get, self._target_labels))


def _copies(samples: dict[int, dict[float, float]]) -> Iterator[tuple[int, int]]:
    """Each two counters that are the same: taken together, their samples never fall."""
    rows = [*samples]
    least, most = (np.array([f(x.values()) for x in samples.values()]) for f in (min, max))
    for n, row in enumerate(rows):
        for near in np.flatnonzero((least[:n] <= most[n]) & (most[:n] >= least[n]) & (most[n] > 0)):
            pairs = permutations([*samples[row].items(), *samples[rows[near]].items()], 2)
            if all(x <= y for (at, x), (then, y) in pairs if at + _SLOW_PAGE_SECONDS < then):
                yield rows[near], row


def scheduler_of(labels: Mapping[str, str], source: int) -> Scheduler:
    instance = labels.get("exported_instance") or labels.get("instance")
    place = Place(cluster_of(labels), labels.get("namespace"), None, instance)
    if pod := pod_of(labels):
        place = Place(pod.cluster, pod.namespace or None, pod.name, None)
    return Scheduler(
        source,
        place,
        labels.get("model_name") or labels.get("model"),
        "/".join(labels[name] for name in _RANK_LABELS if name in labels) or None,
        READERS[source].kind,
        labels.get("exported_job") or labels.get("job"),
        instance,
        next(filter(None, map(labels.get, _NODE_LABELS)), None),
    )


async def read_engine(windows: Windows, source: int) -> Tracks:
    figures = ENGINES[source]
    spans = await windows.spans(figures["running"])
    schedulers = _Schedulers(spans.labels, source)
    if not schedulers.keys:
        return {}
    seconds = schedulers.gathered(spans, adds_up=False)
    telling = [each for name, each in figures.items() if name in _TELLING]
    repeated = await schedulers.repeated(windows.at_least(_TELLING_SECONDS), telling, seconds > 0)
    seconds[repeated] = np.nan

    async def gathered(name: str) -> tuple[str, Floats]:
        labels, values = await windows.read(figure := figures[name])
        # No engine counts down. It was restarted, and the window holds only a part of its work.
        values = np.where(values < 0, -np.inf, np.where(np.isinf(values), np.nan, values))
        adds_up = not figure.over or name == "waiting"
        own = schedulers.gathered(Table(labels, values), adds_up=adds_up)
        if not figure.over:
            seconds[own < 0] = np.nan
        return name, np.where(own < 0, np.nan, own)

    totals = totals_of({"seconds": seconds, **dict(await all_of(map(gathered, figures)))})
    columns = columns_of(totals)
    kept = (seconds > 0) & (totals["tokens"] >= 0)
    guessed = np.isnan(totals["cached_token_seconds"])
    tracks: Tracks = {}
    for row, key in enumerate(schedulers.keys):
        own = {name: column[row] for name, column in columns.items()}
        for from_lengths in (False, True):
            if (some := kept[row] & (guessed[row] == from_lengths)).any():
                kind = key._replace(context_from_lengths=from_lengths)
                tracks[kind] = Track.of(windows.ends, own, some)
    return tracks
