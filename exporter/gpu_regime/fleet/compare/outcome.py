"""The verdict on one workload, from the function that the pager uses."""

from collections.abc import Iterator, Mapping

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from gpu_regime.core.decode.records import BATCH_BUCKETS
from gpu_regime.core.quantities import span
from gpu_regime.core.regime.records import Regime
from gpu_regime.fleet.compare.choosing import listed, quoted
from gpu_regime.fleet.compare.sides import Figures, Side, decode_seconds, figures_of, load_of
from gpu_regime.fleet.curve.judge import FEWEST_WINDOWS, is_surely_slower, judge
from gpu_regime.fleet.curve.load import Load
from gpu_regime.fleet.curve.records import Judgement, Outcome, Range

# From best to worst.
VERDICTS = {
    Outcome.FASTER: "faster",
    Outcome.SAME: "same",
    Outcome.CANNOT_TELL: "inconclusive",
    Outcome.SLOWER: "slower",
}
# Thirty seconds of chat hold at least this much decode.
_LEAST_DECODE_SECONDS = 15.0
_ADVISED_SECONDS = 30
# A batch within this factor of one seen before is a like load.
_ALIKE_RATIO = 1.25
_NO_LIMIT = {Regime.IDLE, Regime.UNKNOWN}


class Comparison(Struct, frozen=True):
    """The field names are the keys of `compare --json`, where no other is given."""

    outcome: Outcome = field(name="verdict")
    reason: str
    before: Figures
    after: Figures
    notes: tuple[str, ...] = ()
    # Inter-token latency, after over before, at like load.
    ratio: float | None = field(default=None, name="token_time_ratio")
    ratio_range: Range | None = field(default=None, name="token_time_ratio_range")
    like_load: bool | None = None  # False if the curve was used beyond the loads seen before
    causes: tuple[str, ...] = ()  # of a slowdown: the curve's, and then regime_change

    def noted(self, *notes: str) -> "Comparison":
        return replace(self, notes=(*self.notes, *notes))

    def inconclusive(self, reason: str) -> "Comparison":
        return Comparison(Outcome.CANNOT_TELL, reason, self.before, self.after, self.notes)


def worst_of(results: Mapping[str, Comparison], kind: str, flag: str) -> Comparison:
    """With a note on each of the others. `flag` is the option that picks one."""
    worst = max(results, key=lambda name: _badness(results[name]))
    notes = [
        f"{quoted(name)}: {VERDICTS[each.outcome]}. {each.reason}"
        for name, each in results.items()
        if name != worst
    ]
    if notes:
        notes.insert(0, f"This is the worst of the {kind}, {quoted(worst)}. Pick one with {flag}.")
    return results[worst].noted(*notes)


def compare(before: Side, after: Side, tolerance: float) -> Comparison:
    figures = figures_of(before), figures_of(after)
    result = Comparison(Outcome.CANNOT_TELL, "", *figures, tuple(_differences(*figures)))
    old, new = load_of(before.workloads), load_of(after.workloads)
    if missing := _what_is_missing(old, new):
        return replace(result, reason=missing)
    found = max((_judged(*pair, 1 + tolerance) for pair in _pairs(before, after)), key=_badness)
    batches = np.fmax(old.decoding[old.decoding > 0], 1)
    batch = np.median(np.fmax(new.decoding[new.decoding > 0], 1))
    like_load = bool(batches.min() / _ALIKE_RATIO <= batch <= batches.max() * _ALIKE_RATIO)
    result = replace(result, outcome=found.outcome, reason=found.reason, like_load=like_load)
    if found.outcome is Outcome.CANNOT_TELL and not like_load:
        return replace(result, reason=f"{found.reason} Run both at the same batch and context.")
    result = replace(result, ratio=found.ratio, ratio_range=found.ratio_range)
    if found.cause:
        result = replace(result, causes=(found.cause,))
        first, last = regimes = [each.regime for each in figures]
        if first is not last and _NO_LIMIT.isdisjoint(regimes):
            reason = f"{found.reason} The regime changed from {first} to {last}."
            result = replace(result, reason=reason, causes=(found.cause, "regime_change"))
    return result


def _badness(found: Judgement | Comparison) -> tuple[int, float]:
    return [*VERDICTS].index(found.outcome), found.ratio or 0


def _differences(*sides: Figures) -> Iterator[str]:
    """What else is not alike, or is mixed within a side."""
    for key, what in (("model", "models"), ("gpu_model", "GPU models"), ("revision", "")):
        old, new = (sorted({x[key] or "" for x in side.workloads} - {""}) for side in sides)
        both = f"{listed(old)} before, and {listed(new)} after"
        if what and old and new and old != new:
            yield f"The {what} differ: {both}."
        elif not what and max(len(old), len(new)) > 1:
            yield f"Several revisions are taken together: {both}. Pick two with --revisions."


def _what_is_missing(old: Load, new: Load) -> str | None:
    had = {"before": decode_seconds(old), "after": decode_seconds(new)}
    if empty := [word for word, seconds in had.items() if not seconds]:
        return (
            f"No engine counted any decode {' or '.join(empty)}, so there is no time per token. "
            "Name the engine under `engines:` in the config, and send it requests while measuring."
        )
    windows = min(len(np.unique(each.end[each.decoding > 0])) for each in (old, new))
    if min(had.values()) >= _LEAST_DECODE_SECONDS and windows >= FEWEST_WINDOWS:
        return None
    needed = max(_ADVISED_SECONDS, (FEWEST_WINDOWS + 1) * float(np.median(old.seconds)))
    return (
        f"The data is too short: {span(had['before'])} of decode before, and "
        f"{span(had['after'])} after. Measure at least {span(needed)} on each side."
    )


def _pairs(before: Side, after: Side) -> Iterator[tuple[str, Load, Load]]:
    """Each model on each GPU model is held to its own past, where it has one."""
    old, new = (
        {(key.model, key.gpu_model): load_of({key: each}) for key, each in side.workloads.items()}
        for side in (before, after)
    )
    common = [key for key in new if key in old and all(x[key].decoding.any() for x in (old, new))]
    for key in common:
        name = " on ".join(map(quoted, filter(None, key)))
        yield f"{name}: " if len(new) > 1 else "", old[key], new[key]
    if not common:
        yield "", load_of(before.workloads), load_of(after.workloads)


def _judged(name: str, old: Load, new: Load, slower_ratio: float) -> Judgement:
    """A slowdown of some batch sizes would be lost among the others of a sweep."""
    found = judge(old, new, slower_ratio)
    buckets = np.searchsorted([*BATCH_BUCKETS.values()], np.round(new.decoding))
    for bucket, label in enumerate(BATCH_BUCKETS):
        part = new[buckets == bucket]
        if found.outcome is not Outcome.SLOWER and decode_seconds(part) >= _LEAST_DECODE_SECONDS:
            own = judge(old, part, slower_ratio)
            # Each bucket is one more chance of a false alarm, so its whole range must be over.
            if is_surely_slower(own, slower_ratio):
                found = replace(own, finding=f"Batches of {label} are slower. {own.finding}")
    return replace(found, finding=name + found.finding)
