"""What gpu-regime roofline prints for people."""

from collections.abc import Iterator

from gpu_regime.core.regime.records import Regime
from gpu_regime.core.roofline.memory_fit import USABLE_MEMORY_RATIO
from gpu_regime.core.roofline.what_if import MOST_MEASURED_GPUS
from gpu_regime.roofline.estimate import Estimate, MeasuredStep, RooflinePoint, WhatIf
from gpu_regime.terminal.layout import advice_lines, duration, figure, paragraph, scaled, table
from gpu_regime.terminal.printable import printable

_BYTES = {"TB": 1e12, "GB": 1e9, "MB": 1e6}
_PARAMETERS = {"T": 1e12, "B": 1e9, "M": 1e6}


def text_lines(result: Estimate) -> list[str]:
    lines = _setup(result)
    for section in (_fit, _decode, _sweep, _prefill):
        lines += ["", *section(result)]
    if result.measured:
        lines += ["", *_measured(result.measured)]
        if result.what_if:
            lines += ["", *_what_if(result, result.measured)]
    if result.runs and (advice := result.advice):
        lines += ["", *advice_lines(advice), *_hidden_gains(result)]
    lines.append("")
    for note in notes(result):
        lines += paragraph(note, "Note: ")
    return lines


def _setup(result: Estimate) -> list[str]:
    model, peaks = result.model, result.peaks
    size = f"{scaled(model.parameters, _PARAMETERS)} parameters"
    if model.experts:
        size += f", {scaled(model.active_parameters, _PARAMETERS)} active"
    cache = f", KV cache in {model.attention.kv_dtype}" if model.attention else ""
    bandwidth = f"{figure(peaks.bandwidth_bytes_per_second / 1e9)} GB/s"
    arithmetic = peaks.arithmetic(model.arithmetic)
    rate = f"{figure(result.flops_per_second / 1e12)} TFLOPS in {arithmetic}"
    return [
        f"Model  {size}, weights in {model.dtype}{cache}",
        f"GPU    {result.tp} x {printable(peaks.name)}: {bandwidth}, {rate}",
        f"Ridge  {figure(result.ridge)} FLOPs per byte",
    ]


def _fit(result: Estimate) -> list[str]:
    fit = result.fit
    holds = f"{scaled(fit.weight_bytes, _BYTES)} of weights"
    if fit.cache_bytes is not None:
        holds += f" and {scaled(fit.cache_bytes, _BYTES)} of KV cache"
    if fit.usable_bytes is None:
        return [
            f"Each GPU holds {holds}.",
            "  To see whether that fits, give memory_gib in gpu_peaks.",
        ]
    verdict = "Does not fit" if not fit.fits else "Fits" if fit.cache_bytes else "The weights fit"
    lines = [f"{verdict}: each GPU needs {holds}, and can use {scaled(fit.usable_bytes, _BYTES)}"]
    if fit.largest_batch:
        lines.append(f"  The largest batch that fits at this context is {fit.largest_batch:,}.")
    if not fit.fits and result.fitting_tp:
        lines.append(f"  It would fit with --tp {result.fitting_tp}.")
    if not fit.fits and result.measured:
        cause = "requests share cached prefixes, or the dtype, --tp or --context is not as given"
        lines += paragraph(f"A step was measured all the same, so {cause}.", "  ")
    return lines


def _decode(result: Estimate) -> list[str]:
    point, step = result.decode, result.decode.step
    reads = f"{scaled(step.weight_bytes, _BYTES)} of weights"
    if result.kv_dominates is not None:
        larger = "the KV cache dominates" if result.kv_dominates else "the weights dominate"
        reads += f" and {scaled(step.kv_bytes, _BYTES)} of KV cache: {larger}"
    time = f" A step takes at least {duration(point.floor_seconds)}."
    return [
        f"Decode at batch {point.count:,}, context {result.context:,}: {point.regime}-bound",
        f"  Each GPU reads {reads}.",
        f"  Intensity is {figure(step.intensity)} FLOPs per byte.{time if result.runs else ''}",
    ]


def _sweep(result: Estimate) -> list[str]:
    rows = [("", "batch", "intensity", "regime", "floor", "tokens/s", "weights read", "KV read")]
    rows += [
        (
            ">" if point == result.decode else " ",
            f"{point.count:,}",
            figure(point.step.intensity),
            point.regime,
            *_speed(point),
            scaled(point.step.weight_bytes, _BYTES),
            scaled(point.step.kv_bytes, _BYTES) if result.model.cache_known else "unknown",
        )
        for point in result.sweep
    ]
    crossing = (
        f"Decode crosses the ridge at batch {result.ridge_batch:,}."
        if result.ridge_batch
        else "At this context decode never crosses the ridge: the KV cache grows with the batch."
    )
    return [*table(rows, "<>><>>>>"), f"  {crossing}"]


def _speed(point: RooflinePoint) -> tuple[str, str]:
    if point.fits is False:
        return "does not fit", ""
    return duration(point.floor_seconds), figure(point.count / point.floor_seconds)


def _prefill(result: Estimate) -> list[str]:
    point = result.prefill
    time = "" if point.fits is False else f" It takes at least {duration(point.floor_seconds)}."
    lines = [
        f"Prefill of {point.count:,} tokens: {point.regime}-bound",
        f"  Intensity is {figure(point.step.intensity)} FLOPs per byte.{time}",
    ]
    if result.ridge_prompt:
        lines.append(f"  Prefill crosses the ridge at {result.ridge_prompt:,} tokens.")
    return lines


def _measured(measured: MeasuredStep) -> list[str]:
    if measured.regime is None:
        meaning = (
            "No step can beat its floor. Check the dtype, --tp, --batch and --context, and that "
            "this is the time of a step: speculative decoding gives several tokens in one."
        )
    elif measured.regime is Regime.LATENCY:
        meaning = "Neither memory nor arithmetic explains the time: this points at latency."
    elif measured.below_roof:
        meaning = f"This points at {measured.regime}, with room left under the roof."
    else:
        meaning = "That is about as close to the floor as tuned servers get."
    times = f"{measured.over_floor:,.{1 if measured.over_floor >= 2 else 2}f}"
    return [
        (
            f"A step of {duration(measured.seconds)} is {times} times the floor "
            f"(MBU {measured.mbu_ratio:.0%}, MFU {figure(measured.mfu_ratio * 100)}%)"
        ),
        *paragraph(meaning, "  "),
    ]


def _what_if(result: Estimate, measured: MeasuredStep) -> list[str]:
    now = result.decode.count / measured.seconds

    def row(each: WhatIf) -> tuple[str, ...]:
        change, step, fit = f"  {printable(each.change)}", each.step, each.fit
        if step is None:
            needs, has = (scaled(n or 0, _BYTES) for n in (fit.needed_bytes, fit.usable_bytes))
            return change, "does not fit", f"needs {needs} of {has}", "", ""
        tokens = each.deployment.batch / step.seconds
        spread = f"{duration(step.low_seconds)} to {duration(step.high_seconds)}"
        return change, duration(step.seconds), spread, figure(tokens), f"{tokens / now:.2f}x"

    titles = ("What if", "likely step", "range", "tokens/s", "speedup")
    return table([titles, *map(row, result.what_if)], "<>>>>")


def _hidden_gains(result: Estimate) -> list[str]:
    lines = [
        f"    ~ {gain.line} now, {gain.floor_speedup:.2f}x at the floor"
        for gain in result.gains
        if gain.is_hidden_by_overhead
    ]
    return ["  Helps little until the overhead is cut:", *lines] if lines else []


def notes(result: Estimate) -> list[str]:
    found = list(result.model.notes)
    changed = [each.deployment for each in result.what_if if each.step]
    for model, peaks in [(result.model, result.peaks), *((d.model, d.peaks) for d in changed)]:
        if peaks.arithmetic(model.arithmetic) != model.arithmetic:
            gpu = "This GPU" if peaks == result.peaks else printable(peaks.name)
            found.append(
                f"{gpu} has no {model.arithmetic} peak, so its arithmetic counts as 16-bit."
            )
    found += _what_if_notes(result)
    if result.tp > 1:
        found.append("Floors leave out the time that the GPUs spend exchanging results.")
    if result.gains and result.runs:
        basis = "as likely from the measured step" if result.measured else "at the floor"
        limit = "" if result.measured else " Real steps gain less: give one with --step-ms."
        found.append(f"Speedups are in tokens a second, {basis}.{limit}")
    if result.fit.usable_bytes is not None:
        share = f"{USABLE_MEMORY_RATIO:.0%}"
        found.append(f"{share} of memory counts as usable. An engine's defaults leave a bit less.")
    return list(dict.fromkeys(found))


def _what_if_notes(result: Estimate) -> Iterator[str]:
    """Where a prediction rests on less than its range suggests."""
    for after in (each.deployment for each in result.what_if if each.step):
        if after.tp != result.tp and max(after.tp, result.tp) > MOST_MEASURED_GPUS:
            yield (
                f"The ranges come from steps on at most {MOST_MEASURED_GPUS} GPUs of one node. "
                "A step that spans nodes may be far slower than predicted."
            )
        if after.batch > result.decode.count and not after.model.cache_known:
            yield (
                "The what-if leaves out the KV cache of a larger batch, which may not fit and "
                "will be slower than predicted. Give the model's config.json."
            )
