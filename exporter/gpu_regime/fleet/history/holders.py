"""Settles who held each GPU in each step, from the number of samples under each owner's labels.

Every array has a row for each claim and a column for each step, unless its comment says otherwise.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_regime.core.profile.profiler import mig_share
from gpu_regime.fleet.history.time_steps import Steps
from gpu_regime.fleet.prometheus.matrix import Floats

Mask = NDArray[np.bool_]

# A scrape interval is told from the number of samples in this many of the longest interval.
_INTERVALS_TO_COUNT = 10
_COUNTING_SLACK = 1.2


class GpuId(NamedTuple):
    cluster: str | None
    uuid: str


class Claim(NamedTuple):
    """One owner's hold on a GPU or a MIG instance. Copies of a series make the same claim."""

    gpu: GpuId
    instance: tuple[str, str | None] | None  # a MIG instance's id, and its profile
    owner: Hashable  # None for nobody
    gpu_model: str | None
    node: str | None


class Holdings(NamedTuple):
    seconds: Floats  # in whole GPUs, so that one GPU's claims never add up to more than it had
    present: Floats  # the seconds in which the claim's series existed
    full: Mask  # it existed throughout the step
    # These have a row for each GPU.
    gpus: list[GpuId]
    watched: Floats  # the seconds in which it was scraped; what no claim has of them was free


class Groups:
    """Rows that share a key."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        numbers: dict[Hashable, int] = {}
        self.of_row = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)
        self.keys = list(numbers)
        self._order = np.argsort(self.of_row, kind="stable")
        self._starts = np.flatnonzero(np.diff(self.of_row[self._order], prepend=-1))
        self.first_row = self._order[self._starts]

    def sum(self, values: Floats) -> Floats:
        return np.add.reduceat(values[self._order], self._starts)

    def max(self, values: Floats) -> Floats:
        """NaN counts only where all are."""
        return np.fmax.reduceat(values[self._order], self._starts)


def clusters_by_uuid(gpus: Iterable[GpuId]) -> dict[str, str]:
    """A series that lacks the cluster's label is of the same GPU as one that has it."""
    found: dict[str, set[str]] = {}
    for cluster, uuid in gpus:
        if cluster:
            found.setdefault(uuid, set()).add(cluster)
    return {uuid: clusters.pop() for uuid, clusters in found.items() if len(clusters) == 1}


def over(above: Floats, below: Floats) -> Floats:
    """The ratio, or 0 where there is nothing to divide by."""
    return np.divide(above, below, out=np.zeros(np.broadcast(above, below).shape), where=below > 0)


def once(series: Groups, samples: Floats) -> Floats:
    """From each series' samples to each claim's.

    Copies count once. A series that ends in a step and another that begins in it are no copies:
    the exporter was restarted, or its labels changed.
    """
    seen = np.pad(samples > 0, ((0, 0), (1, 1)), mode="edge")
    before, after = seen[:, :-2], seen[:, 2:]
    in_turn = series.max(samples * (before & ~after)) + series.max(samples * (after & ~before))
    return np.maximum(series.max(samples), in_turn)


def settle(
    claims: Sequence[Claim],
    samples: Floats,
    steps: Steps,
    intervals: Sequence[float],
    *,
    sliced: Mask | None = None,
    lived: Floats | None = None,
) -> Holdings:
    """`sliced` marks the claims that are time slices. `lived` bounds the seconds of an owner that
    had finished, since its labels may linger.
    """
    slots, gpus = Groups((x.gpu, x.instance) for x in claims), Groups(x.gpu for x in claims)
    slot, gpu, length = slots.of_row, gpus.of_row, steps.seconds
    interval = _interval(gpus.max(samples), length, intervals)
    present = samples * interval[gpu]

    # Claims that fit into the step took turns. The others held the GPU side by side.
    apart, longest = slots.sum(present), slots.max(present)
    slot_interval = interval[gpu[slots.first_row]]
    together = apart > np.ceil(length / slot_interval) * slot_interval + slot_interval / 100
    shared = np.where(longest >= length - slot_interval, longest, length)
    watched = np.where(together, shared, apart)
    if sliced is not None:
        watched = np.where(slots.max(present * sliced[:, None]) > 0, longest, watched)

    owned = np.array([each.owner is not None for each in claims])[:, None]
    wanted = owned * (present if lived is None else np.fmin(present, lived))
    seconds = wanted * np.minimum(over(watched, slots.sum(wanted)), 1)[slot]
    left = np.maximum(watched - slots.sum(seconds), 0)
    unowned = present * ~owned
    seconds += unowned * np.minimum(over(left, slots.sum(unowned)), 1)[slot]

    share, whole = _in_whole_gpus([claims[row] for row in slots.first_row], watched, length)
    full = (samples > 0) & (samples >= np.floor(length / interval[gpu]))
    ids = [claims[row].gpu for row in gpus.first_row]
    return Holdings(seconds * share[slot], present, full, ids, whole)


def _interval(most: Floats, length: Floats, intervals: Sequence[float]) -> Floats:
    """For each GPU and step, the longest known interval that its number of samples allows."""
    reach = max(round(_INTERVALS_TO_COUNT * intervals[-1] / length.max()), 1)
    places = np.arange(len(length))
    edges = np.cumsum(np.pad(most, ((0, 0), (1, 0))), axis=1), np.cumsum([0, *length])
    rate = np.zeros_like(most)
    # The busiest stretch nearby counts, since the GPU may have come or gone in this one.
    for shift in (-reach, -(reach // 2), 1):
        first = np.clip(places + shift, 0, max(len(length) - reach, 0))
        last = np.minimum(first + reach, len(length))
        # Less one sample, because a stretch may hold a sample at both of its ends.
        count = edges[0][:, last] - edges[0][:, first] - 1
        rate = np.maximum(rate, count / (edges[1][last] - edges[1][first]))
    interval = over(np.ones_like(rate), rate)
    for known in intervals:
        interval[known * rate <= _COUNTING_SLACK] = known
    return interval


def _in_whole_gpus(slots: list[Claim], watched: Floats, length: Floats) -> tuple[Floats, Floats]:
    """What a second of each slot is worth, and for each GPU the seconds in which it was scraped."""
    gpus = Groups(each.gpu for each in slots)
    gpu, is_instance = gpus.of_row, np.array([[each.instance is not None] for each in slots])
    instances = np.bincount(gpu, is_instance[:, 0])
    sizes = np.array(
        [
            [mig_share(x.gpu_model, x.instance[1], int(instances[of])) if x.instance else 1.0]
            for x, of in zip(slots, gpu, strict=True)
        ]
    )
    taken = gpus.sum(watched * sizes * is_instance)
    in_mig = np.maximum(gpus.max(watched * is_instance), np.minimum(taken, length))
    # A series for the whole GPU beside its instances' describes the same time again.
    as_whole = gpus.max(watched * ~is_instance)
    alone = np.where(as_whole == in_mig, 0, np.clip(length - in_mig, 0, as_whole))
    alone = np.where(in_mig > 0, alone, as_whole)
    of_instance = sizes * np.minimum(over(in_mig, taken), 1)[gpu]
    return np.where(is_instance, of_instance, over(alone, as_whole)[gpu]), in_mig + alone
