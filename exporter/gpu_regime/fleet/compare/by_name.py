"""The names of workloads and revisions: how they are found, and how they are shown."""

from collections.abc import Collection, Iterable

from gpu_regime.core.errors import InputError, did_you_mean
from gpu_regime.core.profile.records import ProfileKey
from gpu_regime.fleet.curve.load import WorkloadKey

_MOST_NAMES = 20


def quoted(name: str) -> str:
    """Within backticks, Markdown shows a name as text."""
    return "`" + name.replace("`", "'") + "`"


def listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MOST_NAMES
    text = ", ".join(map(quoted, distinct[:_MOST_NAMES])) or "none"
    return f"{text} and {more} more" if more > 0 else text


def workload_name(owner: ProfileKey | WorkloadKey) -> str:
    return "/".join(filter(None, (owner.namespace, owner.workload)))


def among(kind: str, wanted: str, names: Collection[str], place: str) -> str:
    """A namespace may be left out where only one has that workload. Raises InputError."""
    found = [wanted] if wanted in names else [x for x in names if x.partition("/")[2] == wanted]
    if len(found) > 1:
        raise InputError(f"{place} has several {kind}s of that name: {listed(found)}")
    if not found:
        hint = did_you_mean(wanted, names)
        raise InputError(f"{place} has no {kind} {quoted(wanted)}{hint}. It has: {listed(names)}")
    return found[0]
