"""Reads the series that Prometheus scrapes from the engines themselves."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from gpu_regime.fleet.curve.load import Column
from gpu_regime.fleet.prometheus.client import all_of
from gpu_regime.fleet.prometheus.labels import cluster_of, pod_of
from gpu_regime.fleet.prometheus.matrix import Table
from gpu_regime.fleet.serving.engine_formulas import ENGINES
from gpu_regime.fleet.serving.figures import Windows
from gpu_regime.fleet.serving.load_columns import added_up, columns_of, first_known, padded
from gpu_regime.fleet.serving.tracks import Place, Scheduler, Track, Tracks

_RANK_LABELS = ("WorkerId", "worker_addr", "engine", "dp_rank")
# These tell the schedulers on one page apart. A series that lacks one is about all of them.
_SCHEDULER_LABELS = ("model_name", "model", *_RANK_LABELS, "tp_rank", "pp_rank", "moe_ep_rank")
_NOT_THE_TARGETS = {"__name__", "request_type", "engine_type", *_SCHEDULER_LABELS}
_ROLE_LABELS = ("engine_type", "dynamo_component", "llm_d_ai_role")
_NODE_LABELS = ("node", "kubernetes_node", "k8s_node_name")


class _Schedulers:
    """The schedulers that were scraped, with a row for each. A copy of one has its own row."""

    def __init__(self, found: Sequence[dict[str, str]], source: int) -> None:
        # The scraper's labels are those that the simplest series has, less the engine's own.
        self._target_labels = sorted({name for each in found for name in each} - _NOT_THE_TARGETS)
        self._of_target: dict[tuple[str | None, ...], list[int]] = defaultdict(list)
        self.labels: list[dict[str, str]] = []
        self.keys: list[Scheduler] = []
        seen = set()
        # Every GPU of a tensor-parallel group may report the same work. The first one is read.
        for labels in sorted(found, key=lambda each: sorted(each.items())):
            target = self._target(labels)
            key = scheduler_of(labels, source)._replace(copy=" ".join(filter(None, target)))
            if key not in seen and "prefill" not in map(labels.get, _ROLE_LABELS):
                seen.add(key)
                self._of_target[target].append(len(self.keys))
                self.keys.append(key)
                self.labels.append(labels)

    def gathered(self, table: Table, *, adds_up: bool) -> Column:
        """By scheduler. A figure that adds up is summed over series, and shared among ranks."""
        gathered = np.full((len(self.keys), table.values.shape[1]), np.nan, dtype=np.float32)
        filled = set()
        for labels, row in zip(*table, strict=True):
            own = [(name, labels[name]) for name in _SCHEDULER_LABELS if name in labels]
            places = [
                place
                for place in self._of_target.get(self._target(labels), ())
                if all(self.labels[place].get(name, value) == value for name, value in own)
            ]
            share = row / len(places) if adds_up and len(places) > 1 else row
            for place in places:
                join = added_up if adds_up else np.fmax
                gathered[place] = join(gathered[place], share) if place in filled else share
                filled.add(place)
        return gathered

    def _target(self, labels: Mapping[str, str]) -> tuple[str | None, ...]:
        return tuple(map(labels.get, self._target_labels))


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
        ENGINES[source].kind,
        labels.get("exported_job") or labels.get("job"),
        instance,
        next(filter(None, map(labels.get, _NODE_LABELS)), None),
    )


async def read_engine(windows: Windows, source: int) -> Tracks:
    engine = ENGINES[source]
    spans = await windows.spans(engine.figures["running"])
    schedulers = _Schedulers(spans.labels, source)
    seconds = schedulers.gathered(spans, adds_up=False)

    async def gathered(name: str) -> tuple[str, Column]:
        figure = engine.figures[name]
        labels, values = await windows.read(figure)
        # No engine counts down. It was restarted, and the window holds only a part of its work.
        values = np.where(values < 0, -np.inf, np.where(np.isinf(values), np.nan, values))
        adds_up = not figure.over or name == "waiting"
        own = schedulers.gathered(Table(labels, values), adds_up=adds_up)
        if not figure.over:
            seconds[own < 0] = np.nan
        return name, np.where(own < 0, np.nan, own)

    names = engine.figures if schedulers.keys else ()
    read = padded({"seconds": seconds, **dict(await all_of(map(gathered, names)))})
    totals = padded(read | engine.derive(read))
    for name in ("running", "waiting", "kv_usage"):
        totals[f"{name}_seconds"] = read[name] * seconds
    totals["cached_token_seconds"] = totals["cached"] * seconds
    # Where an engine times no tokens, a running request is between two of them nearly throughout.
    untimed = np.where(totals["tokens"] == 0, 0, totals["running_seconds"])
    totals["inter_token_seconds"] = first_known(totals["inter_token_seconds"], untimed)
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
