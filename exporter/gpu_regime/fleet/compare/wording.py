"""The sentences of a comparison. Names go in backticks, where Markdown shows them as text."""

from collections.abc import Iterable, Iterator, Sequence

from gpu_regime.core.profile.totals import HELD_BACK_SHARE
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.slowdown import MEANINGS, Row
from gpu_regime.fleet.compare.records import SideFigures

THROTTLING = "throttling"
REGIME_CHANGE = "regime_change"
_MOST_NAMES = 20
_NO_LIMIT = (Regime.IDLE, Regime.UNKNOWN)


def quoted(name: str) -> str:
    return "`" + name.replace("`", "'") + "`"


def listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MOST_NAMES
    text = ", ".join(map(quoted, distinct[:_MOST_NAMES])) or "none"
    return f"{text} and {more} more" if more > 0 else text


def percent(ratio: float) -> str:
    return f"{ratio * 100:.3g}%" if 0 < abs(ratio) < 0.01 else f"{ratio:.0%}"


def length(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"


def difference(ratio: float, bounds: Sequence[float] = ()) -> str:
    text = f"{ratio:.2f} times as long"
    return f"{text} (95% interval {min(bounds):.2f} to {max(bounds):.2f})" if bounds else text


def loads(before: SideFigures, after: SideFigures) -> str:
    text = f"while the batch went from {before.batch:.1f} to {after.batch:.1f}"
    if before.context_tokens and after.context_tokens:
        contexts = f"from {before.context_tokens:,.0f} to {after.context_tokens:,.0f} tokens"
        return f"{text} and the context {contexts}"
    return text


def why_slower(row: Row, before: SideFigures, after: SideFigures) -> tuple[tuple[str, ...], str]:
    """The causes' ids, likeliest first, and their sentences."""
    causes: dict[str, str] = {}
    if after.throttled_ratio - before.throttled_ratio > HELD_BACK_SHARE:
        causes[THROTTLING] = (
            f"The cause is throttling: the clocks were held down for "
            f"{percent(after.throttled_ratio)} of the work, and {percent(before.throttled_ratio)} "
            "before. Check cooling and power limits before blaming the software."
        )
    # A throttled GPU's dram% falls too, so the table would take it for gaps.
    if not causes or row in (Row.MORE_BYTES, Row.FEWER_TOKENS):
        causes[row] = f"{'Another' if causes else 'The'} cause is {MEANINGS[row]}."
    if before.regime is not after.regime and not {before.regime, after.regime} & {*_NO_LIMIT}:
        causes[REGIME_CHANGE] = f"The regime changed from {before.regime} to {after.regime}."
    return tuple(causes), " ".join(causes.values())


def differences(before: SideFigures, after: SideFigures) -> Iterator[str]:
    """What else is not alike, or is mixed within a side."""
    for field, what in (("model", "models"), ("gpu_model", "GPU models"), ("revision", "")):
        old, new = (
            sorted({name for owner in side.owners if (name := getattr(owner, field))})
            for side in (before, after)
        )
        if what and old and new and old != new:
            yield f"The {what} differ: {listed(old)} before, and {listed(new)} after."
        elif not what and max(len(old), len(new)) > 1:
            yield (
                f"Several revisions are taken together: {listed(old)} before, and {listed(new)} "
                "after. Pick two with --revisions."
            )
