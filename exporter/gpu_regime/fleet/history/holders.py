"""Settles who held each GPU in each step, from the samples under each owner's labels.

Every array has a row for each claim and a column for each step, unless its comment says otherwise.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpu_regime.core.ownership import Owner
from gpu_regime.core.regime.mig import mig_share
from gpu_regime.fleet.arrays import Floats, Groups, Index, Mask, over
from gpu_regime.fleet.history.time_steps import Steps
from gpu_regime.fleet.prometheus.labels import PodKey, cluster_of
from gpu_regime.fleet.prometheus.matrix import Labels, Table

# A scrape interval is told from the number of samples in this many of the longest interval.
_INTERVALS_TO_COUNT = 10
_COUNTING_SLACK = 1.2
_ROUNDING_SECONDS = 0.01


class GpuId(NamedTuple):
    cluster: str | None
    uuid: str


class Claim(NamedTuple):
    """One owner's hold on a GPU or a MIG instance. Copies of a series make the same claim."""

    gpu: GpuId
    instance: tuple[str, str | None] | None  # a MIG instance's id, and its profile
    owner: PodKey | Owner | None
    # A GPU's series may lack these for a time, and remain the same claim.
    gpu_model: str | None
    node: str | None
    is_time_slice: bool = False


class Clusters:
    """A series that lacks the cluster's label is of the same GPU as one that has it."""

    def __init__(self, found: Iterable[Labels]) -> None:
        self._of_uuid: dict[str | None, set[str]] = {}
        for labels in found:
            if cluster := cluster_of(labels):
                uuid = labels.get("UUID") or labels.get("uuid")
                self._of_uuid.setdefault(uuid, set()).add(cluster)

    def gpu(self, labels: Labels, uuid: str) -> GpuId:
        known = self._of_uuid.get(uuid, ())
        return GpuId(cluster_of(labels) or (min(known) if len(known) == 1 else None), uuid)


class Claims(list[Claim]):
    """Gives each claim a row, from tables of the number of samples in each step."""

    def __init__(self, counts: list[Table], claim_of: Callable[[Labels], Claim | None]) -> None:
        self._claim_of = cache(claim_of)
        series = dict.fromkeys(labels for table in counts for labels in table.labels)
        found = [claim for claim in map(self._claim_of, series) if claim]
        rows = Groups(each[:3] for each in found)
        super().__init__(found[row] for row in rows.first_row)
        self._rows = {key: row for row, key in enumerate(rows.keys)}
        self.gpus = Groups(each.gpu for each in self)
        self.slots = Groups(each[:2] for each in self)
        self.owned = np.array([[each.owner is not None] for each in self])
        spellings = (name for name in ("UUID", "uuid") if all(name in x for x in series))
        self.uuid_label = next(spellings, "")
        self._has_copies = np.bincount(rows.of_row)[:, None] > 1
        self._most = most = self.once_each(counts)
        self.samples: Floats = most.copy()
        self._fewest = most.copy()  # of any one of its series that has some
        for numbers, values in map(self.in_rows, counts):
            np.fmin.at(self._fewest, numbers, values)
            # Copies that are scraped at different moments take turns to have a sample more. The
            # most in each step would add up to too many, so one copy stands for them throughout.
            copy, step = is_whole = np.nonzero(values >= most[numbers] - 1)
            self.samples[numbers[copy], step] = values[is_whole]

    def in_rows(self, table: Table) -> tuple[Index, Floats]:
        """The row and the values of each series that is of a known claim."""
        claims = map(self._claim_of, table.labels)
        rows = np.array([self._rows.get(x[:3], -1) if x else -1 for x in claims], np.intp)
        return rows[rows >= 0], table.values[rows >= 0]

    def once_each(self, tables: Iterable[Table]) -> Floats:
        """From each series' samples or seconds to each claim's."""
        if not (found := [*map(self.in_rows, tables)]):
            return np.zeros(self.samples.shape)
        rows, values = map(np.concatenate, zip(*found, strict=True))
        series, whole = Groups(rows.tolist()), np.zeros((len(self), values.shape[1]))
        whole[series.keys] = once(series, np.nan_to_num(values))
        return whole

    def counted_seconds(self, steps: Steps, intervals: Sequence[float]) -> tuple[Floats, Mask]:
        """Each sample stands for one scrape interval.

        The mask says where that may be too little, since the interval changed or copies were down
        at different times.
        """
        gpu, length = self.gpus.of_row, steps.seconds
        nearby = _intervals_nearby(self.gpus.max(self.samples), length, intervals)
        # The shortest counts, since the GPU may have come or gone in the other stretches.
        interval = nearby.min(axis=0)
        present = self.samples * interval[gpu]
        full = (length // interval * interval)[gpu] - _ROUNDING_SECONDS
        watched = _watched(self, present, length, intervals)[self.slots.of_row]
        may_be_more = self._has_copies | (len(intervals) > 1 or interval.min() < intervals[0])
        has_changed = (nearby.max(axis=0) > interval)[gpu] & (present < full)
        are_uneven = self._most > self._fewest + 1
        doubtful = (watched < full) & may_be_more | has_changed | are_uneven
        return present, doubtful & (present > 0)


def once(series: Groups[Any], samples: Floats) -> Floats:
    """Copies count once.

    A series that ends in a step and another that begins in it are no copies: the exporter was
    restarted, or its labels changed.
    """
    seen = np.pad(samples > 0, ((0, 0), (1, 1)), mode="edge")
    before, after = seen[:, :-2], seen[:, 2:]
    in_turn = series.max(samples * (before & ~after)) + series.max(samples * (after & ~before))
    return np.maximum(series.max(samples), in_turn)


class Holdings(NamedTuple):
    claims: Claims
    steps: Steps
    seconds: Floats  # in whole GPUs, so that one GPU's claims never add up to more than it had
    present: Floats  # the seconds in which the claim's series existed
    watched: Floats  # for each GPU, the seconds in which it was scraped; what no claim has was free
    chosen: Mask | np.bool_ = np.True_  # where --selector includes the claim


def settle(
    claims: Claims, present: Floats, lived: Floats, steps: Steps, intervals: Sequence[float]
) -> Holdings:
    """`lived` is less than `present` for an owner that had finished, whose labels may linger."""
    slots, slot = claims.slots, claims.slots.of_row
    watched = _watched(claims, present, steps.seconds, intervals)
    wanted, unowned = lived * claims.owned, present * ~claims.owned
    seconds = wanted * np.minimum(over(watched, slots.sum(wanted)), 1)[slot]
    left = np.maximum(watched - slots.sum(seconds), 0)
    seconds += unowned * np.minimum(over(left, slots.sum(unowned)), 1)[slot]
    share, whole = _in_whole_gpus([claims[row] for row in slots.first_row], watched, steps.seconds)
    return Holdings(claims, steps, seconds * share[slot], present, whole)


def _watched(claims: Claims, present: Floats, length: Floats, intervals: Sequence[float]) -> Floats:
    """For each GPU or MIG instance, the seconds in which it had any series."""
    apart, longest = claims.slots.sum(present), claims.slots.max(present)
    # Claims that fit into the step took turns. The others held the GPU side by side.
    room = np.max([np.ceil(length / each) * each for each in intervals], axis=0)
    shared = np.where(longest >= length - intervals[0], longest, length)
    is_sliced = claims.slots.max(present * [[each.is_time_slice] for each in claims]) > 0
    return np.where(is_sliced, longest, np.where(apart > room + _ROUNDING_SECONDS, shared, apart))


def _intervals_nearby(most: Floats, length: Floats, intervals: Sequence[float]) -> Floats:
    """For the stretches before, around and after each step of each GPU: the longest known interval
    that its number of samples allows.
    """
    reach = max(round(_INTERVALS_TO_COUNT * intervals[-1] / length.max()), 1)
    first = np.arange(len(length)) + np.array([[-reach], [-(reach // 2)], [1]])
    first = first.clip(0, max(len(length) - reach, 0))
    last = np.minimum(first + reach, len(length))
    samples, seconds = np.cumsum(np.pad(most, ((0, 0), (1, 0))), axis=1), np.cumsum([0, *length])
    # Less one sample, because a stretch may hold a sample at both of its ends.
    rate = (samples[:, last] - samples[:, first] - 1) / (seconds[last] - seconds[first])
    interval = over(np.ones_like(rate), rate)
    for known in intervals:
        interval[known * rate <= _COUNTING_SLACK] = known
    return interval.swapaxes(0, 1)


def _in_whole_gpus(slots: list[Claim], watched: Floats, length: Floats) -> tuple[Floats, Floats]:
    """What a second of each slot is worth, and for each GPU the seconds in which it was scraped."""
    gpus = Groups(each.gpu for each in slots)
    gpu, is_instance = gpus.of_row, np.array([[each.instance is not None] for each in slots])
    instances = np.bincount(gpu, is_instance[:, 0])
    sizes = np.ones(is_instance.shape)
    for row, slot in enumerate(slots):
        if slot.instance:
            sizes[row] = mig_share(slot.gpu_model, slot.instance[1], int(instances[gpu[row]]))
    taken = gpus.sum(watched * sizes * is_instance)
    in_mig = np.maximum(gpus.max(watched * is_instance), np.minimum(taken, length))
    # A series for the whole GPU beside its instances' describes the same time again.
    as_whole = gpus.max(watched * ~is_instance)
    alone = np.where(as_whole == in_mig, 0, np.clip(length - in_mig, 0, as_whole))
    alone = np.where(in_mig > 0, alone, as_whole)
    of_instance = sizes * np.minimum(over(in_mig, taken), 1)[gpu]
    return np.where(is_instance, of_instance, over(alone, as_whole)[gpu]), in_mig + alone
