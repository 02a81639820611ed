"""Reads dcgm-exporter's series for some steps: who held each GPU, and what it read for them.

Every array has a row for each claim and a column for each step.
"""

import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterator
from functools import partial
from itertools import compress, product

import numpy as np

from gpu_regime.collectors.pod_names import workload_of_pod
from gpu_regime.core.regime.rule import WORKING_BUSY_RATIO
from gpu_regime.core.signals import SIGNAL_NAMED, SIGNAL_OF_DCGM_NAME, Unit
from gpu_regime.fleet.arrays import Floats, Groups, Mask, over
from gpu_regime.fleet.history import gpu_figures
from gpu_regime.fleet.history.gpu_figures import POWER, Figures, Readings, Tables, busy_of
from gpu_regime.fleet.history.holders import Claims, Clusters, settle
from gpu_regime.fleet.history.piece import Piece, gpu_matchers, window
from gpu_regime.fleet.prometheus.client import all_of
from gpu_regime.fleet.prometheus.failures import UnansweredError
from gpu_regime.fleet.prometheus.labels import (
    CLUSTER_LABELS,
    NODE_LABELS,
    OWNER_LABELS,
    PodKey,
    matchers_for,
    names_of,
)
from gpu_regime.fleet.prometheus.matrix import Labels, Table
from gpu_regime.fleet.prometheus.pod_owners import PodOwners, object_matchers, object_of, of_pod

SLOT_LABELS = ("UUID", "uuid", "gpu", "GPU_I_ID", "gpu_i_id")
_CLAIM_LABELS = (*SLOT_LABELS, "GPU_I_PROFILE", "gpu_i_profile", *CLUSTER_LABELS, *OWNER_LABELS)
# No verdict rests on the temperature. An energy meter counts the same whoever holds the GPU.
_UNUSED_SIGNALS = ("temperature_celsius", "energy_joules")
# A point is looked for in this many scrape intervals before the end of its step.
_FRESH_SCRAPES = 3
_PHASE = "kube_pod_status_phase"
_FINISHED = 'phase=~"Succeeded|Failed|succeeded|failed"'
_POD = ",".join((*CLUSTER_LABELS, "namespace", "exported_namespace", "pod", "exported_pod"))
# kube-state-metrics may be scraped only once a minute.
_SHORTEST_PHASE_SECONDS = 90
# A pod's name and its container's, as NVIDIA's charts give them to the exporter's DaemonSet.
_NAMED_LIKE_THE_EXPORTER = re.compile(r"/(nvidia-)?dcgm-exporter$|(gpu|dcgm).*-\w{5}/exporter$")
# The exporter runs no kernel, but DCGM's means may show a finished job's work for this many steps
# after it, and for up to this share of the exporter's time.
_LAGGING_STEPS = 2
_LAGGING_SHARE = 0.2
_RENAMED_LABELS = ("exported_pod", "exported_namespace")

_Pod = tuple[str, str]  # its namespace and its name
_ByPod = dict[PodKey, Floats]


async def read_dcgm(
    piece: Piece, counts: dict[str, Table], clusters: Clusters, owners: PodOwners
) -> Readings | None:
    """`counts` has those of the metrics that show every GPU. None if no GPU was seen."""
    points = await _points(piece, counts)
    found = [labels for each in counts.values() for labels in each.labels]
    exporters, unsure = await _exporters_among(piece, found)
    claim_of = partial(gpu_figures.claim_of, clusters=clusters, exporters=exporters)
    if not any(map(claim_of, found)):
        return None
    claims = Claims([*counts.values()], claim_of)
    names, is_ratio = [name for name, _ in points], gpu_figures.holds_ratio(claims, points)
    figures = gpu_figures.figures_of(claims, points, is_ratio)
    power = (table for name, table in points if SIGNAL_OF_DCGM_NAME[name].name == POWER)
    has_power = claims.once_each(Table(x.labels, 1.0 * ~np.isnan(x.values)) for x in power) > 0
    del points

    server = _WithinSteps(piece, claims, is_ratio)
    present, doubtful = claims.counted_seconds(piece.steps, piece.intervals)
    present = np.where(doubtful, await server.of_any_copy("group", [*counts], doubtful), present)
    lived = np.fmin(present, await _lived(piece, claims, owners))
    holdings = settle(claims, present, lived, piece.steps, piece.intervals)

    still = 1.0 * gpu_figures.repeated(figures)
    watts = highest = figures.get(POWER, np.full(present.shape, np.nan))
    resting = np.zeros(present.shape)
    if piece.steps.step >= 2 * piece.intervals[0]:
        watts, highest = await all_of(
            server.power(f"{function}_over_time", present > 0) for function in ("avg", "max")
        )
        # A GPU that reads 0 W or less at some point may also do so between the points.
        blank = has_power & ~(figures.get(POWER, watts) > 0)
        lowest = await server.power("min_over_time", blank)
        highest[np.any(blank, axis=1, keepdims=True) & ~(lowest > 0)] = np.nan
        joules = await server.of_any_copy("max", names_of(POWER, piece.held), doubtful)
        watts = np.where(doubtful & (joules > 0), over(joules, present), watts)
        still = await server.still_shares((still > 0) & ~(highest - watts > 1e-6 * highest), names)
        # The last sample of an owner that comes or goes within a step is no fair sample of its
        # time, so its own means stand in for the point.
        stays = np.pad(present > 0, ((0, 0), (0, 1)), mode="edge")[:, 1:]
        has_all = stays & (present > piece.steps.seconds - piece.intervals[-1])
        brief = (present > 0) & ~(has_all & np.isin(over(lived, present), (0, 1)))
        at_work, share = await server.at_work(brief, names, [*counts], highest)
        figures |= {name: np.where(brief, each, figures[name]) for name, each in at_work.items()}
        resting = brief * (1 - np.minimum(over(share * present, lived), 1))

    frozen = gpu_figures.lasting(still, claims, present, busy_of(figures))
    watts = gpu_figures.plausible(claims, figures, watts, highest, has_power)
    gpu_figures.for_each_tenant(claims, figures)
    if piece.client.server != piece.client.server.for_any_owner():
        chosen = await all_of(piece.over("count_over_time", name) for name in counts)
        holdings = holdings._replace(chosen=claims.once_each(chosen) > 0)
    idle = _idle_owners(claims, present, busy_of(figures) >= WORKING_BUSY_RATIO, piece)
    pods = {each for each in idle if isinstance(each, PodKey) and each[1:] in unsure}
    claims[:] = (each._replace(owner=None) if each.owner in pods else each for each in claims)
    return Readings(holdings, figures, watts, resting, frozen, unsure=pods)


def _idle_owners(claims: Claims, present: Floats, works: Mask, piece: Piece) -> Iterator[object]:
    """Those whose GPUs worked only just after they got them."""
    steady = present > piece.steps.seconds - piece.intervals[-1]
    for _ in range(_LAGGING_STEPS):
        steady &= np.pad(steady, ((0, 0), (1, 0)))[:, :-1]
    owners = Groups(each.owner for each in claims)
    held, worked, worked_later = (
        owners.sum(present * cells).sum(axis=1) for cells in (True, works, works & steady)
    )
    return compress(owners.keys, (worked < _LAGGING_SHARE * held) & (worked_later == 0))


async def _points(piece: Piece, counts: dict[str, Table]) -> Tables:
    """Each series' last sample in each step. It adds to `counts` any name that they lack."""
    found = [labels for table in counts.values() for labels in table.labels]
    unused = {*_UNUSED_SIGNALS}
    if all(each.get("modelName") or each.get("modelname") for each in found):
        unused.add("memory_clock_mhz")  # It only helps to guess the model.
    held = piece.held
    names = [x for x, of in SIGNAL_OF_DCGM_NAME.items() if x in held and of.name not in unused]
    fresh = _FRESH_SCRAPES * piece.intervals[-1]
    tables = await all_of(piece.over_shared("last_over_time", name, fresh) for name in names)
    points = dict(zip(names, tables, strict=True))
    # In a mixed fleet, some GPUs may have none of the fields that the others are counted by.
    counted = set(map(_slot, found))
    for name in (x for signal in gpu_figures.BUSY_SIGNALS for x in names_of(signal, held)):
        if name not in counts and (more := set(map(_slot, points[name].labels)) - counted):
            counted |= more
            counts[name] = await piece.over_shared("count_over_time", name)
    return [*points.items()]


def _slot(labels: Labels) -> tuple[str | None, ...]:
    return tuple(map(labels.get, SLOT_LABELS))


async def _lived(piece: Piece, claims: Claims, owners: PodOwners) -> Floats:
    """In the steps in which a pod was seen finished, the seconds before that. Others have NaN.

    It also looks up the pods' workloads.
    """
    client, (start, end, _) = piece.client, piece.steps
    pods = {each.owner for each in claims if isinstance(each.owner, PodKey)}

    async def by_pod(some: Collection[PodKey], ask: Callable[[str], Awaitable[Table]]) -> _ByPod:
        matchers = object_matchers(some, "pod")
        series = (client.select_for_any_owner(_PHASE, _FINISHED, each) for each in matchers)
        tables = await all_of(map(ask, series))
        return {object_of(x, "pod"): row for each in tables for x, row in zip(*each, strict=True)}

    def was_finished(series: str) -> Awaitable[Table]:
        query = f"max by ({_POD}) (max_over_time({series}["
        return piece.ask(lambda x: f"{query}{window(max(x, _SHORTEST_PHASE_SECONDS))}])) > 0")

    def unfinished(series: str) -> Awaitable[Table]:
        # A StatefulSet gives a finished pod's name to a new pod with another uid.
        return piece.integral(f"1 - min by ({_POD}) (max by ({_POD},uid) ({series}))")

    lived = np.full(claims.samples.shape, np.nan)
    try:
        await owners.look_up(client, pods, start, end)
        is_held = pods and await client.held([_PHASE], start, end, of_any_owner=True)
        ended = await by_pod(pods, was_finished) if is_held else {}
        seconds = await by_pod(ended, unfinished)
    except UnansweredError as error:
        # The GPUs' hours can still be counted, and the pods then go by their names.
        client.note([f"that of kube-state-metrics. {error}"])
        return lived
    for row, claim in enumerate(claims):
        if isinstance(pod := claim.owner, PodKey) and (seen := of_pod(ended, pod)) is not None:
            before = of_pod(seconds, pod)
            lived[row, seen > 0] = 0 if before is None else np.nan_to_num(before[seen > 0])
    return lived


class _WithinSteps:
    """Has the server sum up the samples between the points."""

    def __init__(self, piece: Piece, claims: Claims, is_ratio: Mask) -> None:
        self._piece, self._claims, self._is_ratio = piece, claims, is_ratio

    async def _tables(self, function: str, names: list[str], cells: Mask) -> Tables:
        asked = [*product(names, gpu_matchers(self._claims, cells))]
        tables = await all_of(self._piece.over(function, *each) for each in asked)
        return [(name, table) for (name, _), table in zip(asked, tables, strict=True)]

    async def _figures(self, function: str, names: list[str], cells: Mask) -> Figures:
        tables = await self._tables(function, names, cells)
        return gpu_figures.figures_of(self._claims, tables, self._is_ratio)

    async def of_any_copy(self, aggregation: str, names: list[str], cells: Mask) -> Floats:
        piece, claims = self._piece, self._claims
        by = _CLAIM_LABELS + (() if claims.uuid_label else ("Hostname", "hostname", *NODE_LABELS))
        asked = product(names, gpu_matchers(claims, cells))
        series = (piece.client.select_for_any_owner(*each) for each in asked)
        return claims.once_each(await all_of(piece.of_any_copy(aggregation, by, x) for x in series))

    async def power(self, function: str, cells: Mask) -> Floats:
        figures = await self._figures(function, names_of(POWER, self._piece.held), cells)
        return figures.get(POWER, np.full(cells.shape, np.nan))

    async def at_work(
        self, cells: Mask, names: list[str], signs: list[str], highest_watts: Floats
    ) -> tuple[Figures, Floats]:
        """Taking the samples to be at rest or at one level: that level, and the share at it.

        The share is 1 where they never rested or never worked, since the means then describe all.
        """
        means, least, spread = await all_of(
            self._figures(f"{function}_over_time", some, cells)
            for function, some in (("avg", names), ("min", signs), ("stddev", signs))
        )
        means.pop("throttle_mask", None)  # Bits have no mean.
        mean = busy_of(means)
        level = over(mean**2 + busy_of(spread) ** 2, mean)
        has_both = (busy_of(least) < WORKING_BUSY_RATIO) & (level >= WORKING_BUSY_RATIO)
        share = np.where(has_both, over(mean, level), 1)
        for name, values in means.items():
            if SIGNAL_NAMED[name].unit is Unit.RATIO:
                means[name] = np.minimum(values / share, 1)
            elif name == POWER:
                means[name] = np.where(share < 1, highest_watts, values)
        return means, share

    async def still_shares(self, still: Mask, names: list[str]) -> Floats:
        """From the steps in which nothing moved, to the share of each step in which nothing did.

        In the steps before and after those, the readings changed that much less often than usual.
        """
        tables = await self._tables("changes", names, still)
        changes = self._claims.once_each(table for _, table in tables)
        rate = over(changes, self._claims.samples)
        near = np.pad(still, ((0, 0), (1, 1)))
        return (still | near[:, :-2] | near[:, 2:]) * (1 - over(rate, rate.max(axis=1)[:, None]))


async def _exporters_among(piece: Piece, found: list[Labels]) -> tuple[set[_Pod], set[_Pod]]:
    """The exporter's own pods, which a GPU's series name while it is free, and those that may be.

    `up` has the labels of what was scraped. Where the store lacks it, the GPUs' series must tell.
    """
    renamed = {_target(each) for each in found if each.get("exported_pod")}
    plain = [x for x in found if x.get("pod") and x.keys().isdisjoint(_RENAMED_LABELS)]
    (start, end, _), scraped = piece.steps, defaultdict[str | None, set[str]](set)
    instances = (each.get("instance", "") for each in plain if _target(each) not in renamed)
    for some in matchers_for("instance", instances):
        up = piece.client.select_for_any_owner("up", some, 'pod!=""')
        query = f"group by (instance, pod) (count_over_time({up}[{end - start}s]))"
        for labels, _ in await piece.client.instant(query, end):
            scraped[labels["instance"]].add(labels["pod"])

    def is_exporter(labels: Labels) -> bool:
        if pods := scraped.get(labels.get("instance")):
            return labels["pod"] in pods
        names = {labels.get(each, "").rpartition("/")[2] for each in ("job", "service")}
        return (
            _target(labels) in renamed
            or workload_of_pod(labels["pod"]).name in names
            or bool(_NAMED_LIKE_THE_EXPORTER.search(f"{labels['pod']}/{labels.get('container')}"))
        )

    own = [*filter(is_exporter, plain)]
    # A job is settled once it shows what a free GPU is labelled with. Until then, any pod that is
    # named as a DaemonSet names them may be the exporter's.
    settled = {x.get("job") for x in found if not x.get("pod") or x.get("exported_pod")}
    settled |= {each.get("job") for each in own}
    unsure = (x for x in plain if x.get("job") not in settled and x.get("instance") not in scraped)
    daemons = (x for x in unsure if workload_of_pod(x["pod"]) == (x["pod"][:-6], None))
    return {*map(_pod, own)}, {*map(_pod, daemons)}


def _pod(labels: Labels) -> _Pod:
    return labels.get("namespace", ""), labels["pod"]


def _target(labels: Labels) -> tuple[str | None, ...]:
    """Where the owner's labels were renamed, these are the exporter's own."""
    return labels.get("job"), labels.get("namespace"), labels.get("container")
