"""What `gpu-regime compare` prints: Markdown that also reads well in a terminal, or JSON."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from gpu_regime.core.quantities import ABSENT, duration, figure, percent, scaled, span
from gpu_regime.fleet.compare.choosing import quoted
from gpu_regime.fleet.compare.outcome import VERDICTS, Comparison
from gpu_regime.fleet.compare.sides import Figures
from gpu_regime.fleet.curve.records import Outcome
from gpu_regime.terminal.printable import printable

JSON_VERSION = 1

# A regime with less of the time than this is not named.
_LEAST_REGIME_SHARE = 0.05
# Each row's title, its field of Figures, and how that is printed.
_ROWS: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("inter-token latency", "inter_token_seconds", duration),
    ("token, decode only", "token_seconds", duration),
    ("step, decode only", "step_seconds", duration),
    ("tokens a step", "tokens_per_step", figure),
    ("batch", "batch", figure),
    ("context, tokens", "context_tokens", figure),
    ("decode dram%", "decode_dram_active_ratio", percent),
    ("energy per token", "joules_per_token", lambda joules: scaled(joules, {"J": 1, "mJ": 1e-3})),
    ("tokens a GPU-second", "tokens_per_gpu_second", figure),
)


def markdown(result: Comparison) -> str:
    before, after = result.before, result.after
    verdict = VERDICTS[result.outcome].capitalize()
    ratio = ""
    if result.ratio_range and result.outcome is not Outcome.CANNOT_TELL:
        ratio = " The ratio is from {:.2f} to {:.2f}.".format(*result.ratio_range)
    lines = [
        f"### {verdict}: {quoted(after.name)} against {quoted(before.name)}",
        "",
        result.reason + ratio,
        "",
        *_table([("all loads", "before", "after", "change"), *_rows(before, after)]),
    ]
    if result.notes:
        lines += ["", *(f"- {note}" for note in result.notes)]
    return "\n".join(map(printable, lines))


def _rows(before: Figures, after: Figures) -> Iterator[tuple[str, str, str, str]]:
    for title, field, show in _ROWS:
        old, new = getattr(before, field), getattr(after, field)
        if (old, new) != (None, None):
            yield _row(title, old, new, show)
    old_times, new_times = before.token_seconds_by_batch, after.token_seconds_by_batch
    if len(shared := [label for label in old_times if label in new_times]) > 1:
        for label in shared:
            yield _row(f"token, batch {label}", old_times[label], new_times[label], duration)
    if before.throttled_ratio or after.throttled_ratio:
        yield "throttled", percent(before.throttled_ratio), percent(after.throttled_ratio), ""
    if any((*before.seconds.values(), *after.seconds.values())):
        yield "regime", _regimes(before), _regimes(after), ""
    yield "decode measured", span(before.decode_seconds), span(after.decode_seconds), ""


def _row(
    title: str, old: float | None, new: float | None, show: Callable[[float], str]
) -> tuple[str, str, str, str]:
    first, second = (ABSENT if each is None else show(each) for each in (old, new))
    return title, first, second, f"{round((new / old - 1) * 100):+}%" if old and new else ""


def _regimes(side: Figures) -> str:
    whole = sum(side.seconds.values())
    longest_first = sorted(side.seconds.items(), key=lambda each: -each[1])
    named = [(name, s) for name, s in longest_first if s > _LEAST_REGIME_SHARE * whole]
    return ", ".join(f"{name} {seconds / whole:.0%}" for name, seconds in named) or ABSENT


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [[title.ljust(first), *map(str.rjust, cells, others)] for title, *cells in rows]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in others)])
    return [f"| {' | '.join(cells)} |" for cells in lines]


def document(result: Comparison, tolerance: float) -> dict[str, Any]:
    text = msgspec.json.encode(result, enc_hook=float)
    fields = json.loads(text, parse_float=lambda number: float(f"{float(number):.6g}"))
    verdict = VERDICTS[result.outcome]
    return {"version": JSON_VERSION, **fields, "verdict": verdict, "tolerance": tolerance}
