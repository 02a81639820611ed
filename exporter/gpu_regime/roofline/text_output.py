"""What `gpu-regime roofline` prints for a person."""

from collections.abc import Iterator

from rich.console import RenderableType

from gpu_regime.core.quantities import duration, figure, percent, scaled
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.roofline.step import Floor, fit
from gpu_regime.roofline.estimate import Estimate, MeasuredStep, WhatIf
from gpu_regime.terminal.drawing import advice_text, fields, indented, table

_BYTES = {"TB": 1e12, "GB": 1e9, "MB": 1e6}
_PARAMETERS = {"T": 1e12, "B": 1e9, "M": 1e6}


def text_parts(result: Estimate) -> Iterator[RenderableType]:
    yield fields(_setup(result), indent=0, label_width=len("Model "))
    for section in (_fit, _decode, _sweep, _prefill):
        yield from ("", *section(result))
    if result.measured:
        yield from ("", *_measured(result.measured))
        if result.what_if:
            yield from ("", _what_if(result, result.measured))
    if result.runs and (advice := result.advice):
        yield from ("", advice_text(advice), *_hidden_gains(result))
    yield from ("", fields((("Note:", note) for note in result.notes), indent=0))


def _setup(result: Estimate) -> Iterator[tuple[str, str]]:
    model, peaks = result.model, result.peaks
    size = f"{scaled(model.parameters, _PARAMETERS)} parameters"
    if model.experts:
        size += f", {scaled(model.active_parameters, _PARAMETERS)} active"
    cache = f", KV cache in {model.attention.kv_dtype}" if model.attention else ""
    bandwidth = f"{figure(peaks.bandwidth_bytes_per_second / 1e9)} GB/s"
    rate = f"{figure(result.flops_per_second / 1e12)} TFLOPS"
    arithmetic = peaks.arithmetic(model.arithmetic)
    yield "Model", f"{size}, weights in {model.dtype}{cache}"
    yield "GPU", f"{result.tp} x {peaks.name}: {bandwidth}, {rate} in {arithmetic}"
    yield "Ridge", f"{figure(result.ridge)} FLOPs per byte"


def _fit(result: Estimate) -> Iterator[RenderableType]:
    room = result.fit
    holds = f"{scaled(room.weight_bytes, _BYTES)} of weights"
    if room.cache_bytes is not None:
        holds += f" and {scaled(room.cache_bytes, _BYTES)} of KV cache"
    if room.usable_bytes is None:
        yield f"Each GPU holds {holds}."
        yield indented("To see whether that fits, give memory_gib in gpu_peaks.")
        return
    verdict = "Does not fit" if not room.fits else "Fits" if room.cache_bytes else "The weights fit"
    yield f"{verdict}: each GPU needs {holds}, and can use {scaled(room.usable_bytes, _BYTES)}"
    if room.largest_batch:
        yield indented(f"The largest batch that fits at this context is {room.largest_batch:,}.")
    if not room.fits and result.fitting_tp:
        yield indented(f"It would fit with --tp {result.fitting_tp}.")
    if not room.fits and result.measured:
        cause = "requests share cached prefixes, or the dtype, --tp or --context is not as given"
        yield indented(f"A step was measured all the same, so {cause}.")


def _decode(result: Estimate) -> Iterator[RenderableType]:
    point, step = result.decode, result.decode.step
    reads = f"{scaled(step.weight_bytes, _BYTES)} of weights"
    if result.kv_dominates is not None:
        larger = "the KV cache dominates" if result.kv_dominates else "the weights dominate"
        reads += f" and {scaled(step.kv_bytes, _BYTES)} of KV cache: {larger}"
    time = f" A step takes at least {duration(point.seconds)}." if result.runs else ""
    yield f"Decode at batch {result.batch:,}, context {result.context:,}: {point.regime}-bound"
    yield indented(f"Each GPU reads {reads}.")
    yield indented(f"Intensity is {figure(step.intensity)} FLOPs per byte.{time}")


def _sweep(result: Estimate) -> Iterator[RenderableType]:
    titles = ("", "batch", "intensity", "regime", "floor", "tokens/s", "weights read", "KV read")
    rows = (
        (
            ">" if point == result.decode else "",
            f"{point.load.batch:,}",
            figure(point.step.intensity),
            str(point.regime),
            *_speed(point),
            scaled(point.step.weight_bytes, _BYTES),
            scaled(point.step.kv_bytes, _BYTES) if result.model.cache_known else "unknown",
        )
        for point in result.sweep
    )
    yield table(titles, rows, "<>><>>>>")
    yield indented(
        f"Decode crosses the ridge at batch {result.ridge_batch:,}."
        if result.ridge_batch
        else "At this context decode never crosses the ridge: the KV cache grows with the batch."
    )


def _speed(point: Floor) -> tuple[str, str]:
    if fit(point.load).fits is False:
        return "does not fit", ""
    return duration(point.seconds), figure(point.load.batch / point.seconds)


def _prefill(result: Estimate) -> Iterator[RenderableType]:
    point, fits = result.prefill, fit(result.prefill.load).fits
    time = "" if fits is False else f" It takes at least {duration(point.seconds)}."
    yield f"Prefill of {result.context:,} tokens: {point.regime}-bound"
    yield indented(f"Intensity is {figure(point.step.intensity)} FLOPs per byte.{time}")
    if result.ridge_prompt:
        yield indented(f"Prefill crosses the ridge at {result.ridge_prompt:,} tokens.")


def _measured(measured: MeasuredStep) -> Iterator[RenderableType]:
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
    times = f"{measured.step_over_floor:,.{1 if measured.step_over_floor >= 2 else 2}f}"
    shares = f"MBU {percent(measured.mbu_ratio)}, MFU {percent(measured.mfu_ratio, 2)}"
    yield f"A step of {duration(measured.step_seconds)} is {times} times the floor ({shares})"
    yield indented(meaning)


def _what_if(result: Estimate, measured: MeasuredStep) -> RenderableType:
    now = result.batch / measured.step_seconds

    def row(each: WhatIf) -> tuple[str, ...]:
        change, step, room = each.change, each.step, each.fit
        if step is None:
            needs, has = (scaled(n or 0, _BYTES) for n in (room.needed_bytes, room.usable_bytes))
            return change, "does not fit", f"needs {needs} of {has}", "", ""
        tokens = each.deployment.batch / step.seconds
        spread = f"{duration(step.low_seconds)} to {duration(step.high_seconds)}"
        return change, duration(step.seconds), spread, figure(tokens), f"{tokens / now:.2f}x"

    titles = ("What if", "likely step", "range", "tokens/s", "speedup")
    return table(titles, map(row, result.what_if), "<>>>>")


def _hidden_gains(result: Estimate) -> Iterator[RenderableType]:
    rows = [
        (f"{'~':>11}", f"{gain.line} now, {gain.floor_speedup:.2f}x at the floor")
        for gain in result.gains
        if gain.is_hidden_by_overhead
    ]
    if rows:
        yield from (indented("helps little until the overhead is cut"), fields(rows))
