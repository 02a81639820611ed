"""Finds workloads by name, and gives the worst outcome among several."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from gpu_regime.core.errors import InputError, did_you_mean
from gpu_regime.core.profile.records import ProfileKey
from gpu_regime.fleet.compare.outcome import badness
from gpu_regime.fleet.compare.records import Comparison
from gpu_regime.fleet.compare.wording import VERDICTS, listed, quoted
from gpu_regime.fleet.curve.load import WorkloadKey


def workload_name(owner: ProfileKey | WorkloadKey) -> str:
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


def worst_of(results: Mapping[str, Comparison], kind: str, flag: str) -> Comparison:
    """With a note on each of the others. `flag` is the option that picks one."""
    worst = max(results, key=lambda name: badness(results[name]))
    notes = [
        f"{quoted(name)}: {VERDICTS[each.outcome]}. {each.reason}"
        for name, each in results.items()
        if name != worst
    ]
    if notes:
        notes.insert(0, f"This is the worst of the {kind}, {quoted(worst)}. Pick one with {flag}.")
    return noted(results[worst], *notes)


def noted(result: Comparison, *notes: str) -> Comparison:
    return replace(result, notes=(*result.notes, *notes))
