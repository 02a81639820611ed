"""Which GPUs each pod held and what they read, from dcgm-exporter's series or from our daemon's."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from gpu_regime.collectors.dcgm.series import DcgmGpu, owner_of
from gpu_regime.collectors.engines.page import Figure
from gpu_regime.core.gpus import THROTTLE_FAULTS
from gpu_regime.core.regime.mig import mig_share
from gpu_regime.core.signals import Unit
from gpu_regime.fleet.arrays import Floats, Mask, quotient
from gpu_regime.fleet.prometheus.client import all_of
from gpu_regime.fleet.prometheus.labels import cluster_of, located, names_of, signs_among
from gpu_regime.fleet.serving.tracks import Gpus, Place, Track
from gpu_regime.fleet.serving.window_queries import Windows

# dcgm-exporter may be scraped only once a minute, and be slow to answer.
_LEAST_SECONDS = 85


class Holds:
    """The windows in which each pod or engine had each GPU, and the GPU's figures."""

    def __init__(self) -> None:
        self._of_owner: dict[Gpus, dict[Hashable, Floats]] = defaultdict(dict)

    def add(
        self, owner: Gpus, gpu: Hashable, held: Mask, share: Floats, dram: Floats, throttled: Floats
    ) -> None:
        """A MIG instance or a time slice is a share of a GPU."""
        rows = np.where(held, (held, share, dram, throttled), np.nan)
        self._of_owner[owner][gpu] = np.fmax(self._of_owner[owner].get(gpu, rows), rows)

    def tracks(self, ends: range) -> Iterator[tuple[Gpus, Track]]:
        """For each owner, one for each number of GPUs that it had."""
        for owner, gpus in self._of_owner.items():
            rows = np.array([*gpus.values()])
            known = rows >= 0
            sums = np.where(known, rows, 0).sum(axis=0)
            means = np.minimum(quotient(sums, known.sum(axis=0)), 1)
            held, count = sums[0] > 0, sums[1]  # a count of 0 is an unknown one
            figures = {"dram_active_ratio": means[2], "throttled_ratio": means[3]}
            for each in set(count[held].tolist()):
                track = Track.of(ends, figures, held & (count == each))
                yield owner._replace(gpus=each or None), track


async def read_holds(windows: Windows) -> Iterator[tuple[Gpus, Track]]:
    drams, masks = (names_of(signal, windows.held) for signal in ("dram", "throttle_mask"))
    # The DRAM counter shows a MIG instance too, so only the whole GPUs' sign is needed beside it.
    signs = [x for x in signs_among(windows.held) if not (drams and "_PROF_" in x)]
    rows = windows.at_least(_LEAST_SECONDS).rows
    samples, dram, mask = await all_of(
        rows(Figure(tuple(names), over=f"{over}_over_time"), _holder)
        for names, over in ((signs, "count"), (drams, "avg"), (masks, "last"))
    )
    seen = {key: (samples[key] > 0) | (dram[key] >= 0) for key in [*samples, *dram] if key}
    tenants: dict[tuple[str | None, DcgmGpu], Floats] = {}
    for (place, gpu), held in seen.items():
        tenants[place.cluster, gpu] = tenants.get((place.cluster, gpu), 0.0) + held
    instances = Counter(gpu.uuid for _, gpu in tenants)
    holds = Holds()
    for (place, gpu), held in seen.items():
        share = 1 / np.maximum(tenants[place.cluster, gpu], 1)
        if gpu.instance is not None:
            share *= mig_share(gpu.name, gpu.mig_profile, instances[gpu.uuid])
        # DCGM gives a huge number where it has no reading.
        active = np.where(dram[place, gpu] <= Unit.RATIO.value, dram[place, gpu], np.nan)
        valid, slowed = mask[place, gpu] <= Unit.BITS.value, np.full(len(held), np.nan)
        slowed[valid] = mask[place, gpu][valid].astype(np.int64) & THROTTLE_FAULTS != 0
        holds.add(Gpus(place, None, gpu.name, gpu.node), gpu, held, share, active, slowed)
    return holds.tracks(windows.ends)


def _holder(labels: Mapping[str, str]) -> tuple[Place, DcgmGpu] | None:
    gpu, owner = located(labels), owner_of(labels)
    if not (gpu and owner and owner.pod):
        return None
    return Place(cluster_of(labels), owner.namespace or None, owner.pod, None), gpu
