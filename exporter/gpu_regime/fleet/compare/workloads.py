"""Pairs the workloads of two sides, and gives the worst outcome among them."""

from collections.abc import Callable, Collection

from msgspec.structs import replace

from gpu_regime.core.errors import InputError, did_you_mean
from gpu_regime.core.profile.records import Profile, ProfileKey
from gpu_regime.fleet.compare.outcome import compare
from gpu_regime.fleet.compare.records import Comparison, Outcome, Side
from gpu_regime.fleet.compare.sides import points_of
from gpu_regime.fleet.compare.wording import listed, quoted


def workload_name(owner: ProfileKey) -> str:
    return "/".join(filter(None, (owner.namespace, owner.workload)))


def workload_among(wanted: str, names: Collection[str], place: str) -> str:
    """The namespace may be left out where only one has that workload. Raises InputError."""
    if wanted in names:
        return wanted
    found = [name for name in names if name.partition("/")[2] == wanted]
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{place} has several workloads of that name: {listed(sorted(found))}")
    raise _unknown("workload", wanted, sorted(names), place)


def check_revision(wanted: str, names: Collection[str], place: str) -> None:
    if wanted not in names:
        raise _unknown("revision", wanted, names, place)


def _unknown(kind: str, wanted: str, names: Collection[str], place: str) -> InputError:
    hint = did_you_mean(wanted, names)
    return InputError(f"{place} has no {kind} {quoted(wanted)}{hint}. It has: {listed(names)}")


def narrowed(side: Side, workload: str | None, revision: str | None) -> Side:
    """Raises InputError."""
    if workload is not None:
        names = {workload_name(part.key) for part in side.profile.parts} - {""}
        side = _of_workload(side, workload_among(workload, names, side.name))
    if revision is not None:
        revisions = {part.key.revision for part in side.profile.parts if part.key.revision}
        check_revision(revision, sorted(revisions), side.name)
        side = _only(side, lambda owner: owner.revision == revision)
    return side


def compare_workloads(before: Side, after: Side, tolerance: float) -> Comparison:
    """Raises InputError."""
    old, new = (
        sorted({workload_name(point.owner) for point in points_of(side)})
        for side in (before, after)
    )
    if not (old and new):
        return compare(before, after, tolerance)
    # An engine is named after its port by default, and a second run may well use another.
    if len(old) == len(new) == 1:
        return compare(_of_workload(before, old[0]), _of_workload(after, new[0]), tolerance)
    results = {
        name: compare(_of_workload(before, name), _of_workload(after, name), tolerance)
        for name in old
        if name in new
    }
    if not results:
        raise InputError(
            f"no workload decodes on both sides: {before.name} has {listed(old)}, and {after.name} "
            f"has {listed(new)}. Give an engine the same name in both configs"
        )
    order = list(Outcome)
    worst = max(
        results, key=lambda name: (order.index(results[name].outcome), results[name].ratio or 0)
    )
    result = results.pop(worst)
    notes = [f"This is the worst of the workloads, {quoted(worst)}. Pick one with --workload."]
    notes += (f"{quoted(name)}: {each.outcome}. {each.reason}" for name, each in results.items())
    if alone := sorted({*old} ^ {*new}):
        notes.append(f"Not compared, having decode on one side only: {listed(alone)}.")
    return replace(result, notes=(*result.notes, *notes))


def _of_workload(side: Side, name: str) -> Side:
    return _only(side, lambda owner: workload_name(owner) == name)


def _only(side: Side, wanted: Callable[[ProfileKey], bool]) -> Side:
    parts = {part: sums for part, sums in side.profile.parts.items() if wanted(part.key)}
    return side._replace(profile=Profile(parts))
