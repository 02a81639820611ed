"""Which workload and which revisions are compared, and how their names are shown."""

from collections.abc import Collection, Iterable

import numpy as np

from gpu_regime.core import quantities
from gpu_regime.core.errors import InputError, did_you_mean
from gpu_regime.fleet.curve.baseline import GONE_SECONDS, departures
from gpu_regime.fleet.curve.load import Column

_MOST_NAMES = 20


def quoted(name: str) -> str:
    """Within backticks, Markdown shows a name as text."""
    return "`" + name.replace("`", "'") + "`"


def listed(names: Iterable[str]) -> str:
    return quantities.listed(map(quoted, names), _MOST_NAMES) or "none"


def among(kind: str, wanted: str, names: Collection[str], place: str) -> str:
    """A namespace may be left out where only one has that workload. Raises InputError."""
    found = [wanted] if wanted in names else [x for x in names if x.partition("/")[2] == wanted]
    if len(found) > 1:
        raise InputError(f"{place} has several {kind}s of that name: {listed(found)}")
    if not found:
        hint = did_you_mean(wanted, names)
        raise InputError(f"{place} has no {kind} {quoted(wanted)}{hint}. It has: {listed(names)}")
    return found[0]


def stints_of(seen: dict[str, Column]) -> dict[str, Column]:
    """Of the times at which each was seen, those since it last returned. The newest comes last."""
    all_times = np.unique(np.concatenate([*seen.values()]))
    stints = {
        revision: times[times > times[:-1][departures(times, all_times)[:-1]].max(initial=-np.inf)]
        for revision, times in seen.items()
    }
    return dict(sorted(stints.items(), key=lambda each: (each[1][0], each[1][-1], each[0])))


def pair_of(stints: dict[str, Column]) -> tuple[str | None, str]:
    """The newest that serves now, after the one that serves beside it or else served before it."""
    now = max(times[-1] for times in stints.values())
    *beside, after = (x for x, times in stints.items() if now - times[-1] < GONE_SECONDS)
    if beside:
        return beside[0], after
    # A canary that came and went meanwhile was never replaced by it.
    earlier = (x for x, times in stints.items() if x != after and times[0] <= stints[after][0])
    return max(earlier, key=lambda x: (stints[x][-1], -stints[x][0]), default=None), after
