"""What an estimate assumes or leaves out, in sentences."""

from collections.abc import Iterator

from gpu_regime.core.quantities import percent
from gpu_regime.core.roofline.memory_fit import USABLE_MEMORY_RATIO
from gpu_regime.core.roofline.what_if import MOST_MEASURED_GPUS
from gpu_regime.roofline.estimate import Estimate


def notes(result: Estimate) -> list[str]:
    found = list(result.model.notes)
    changed = [each.deployment for each in result.what_if if each.step]
    for model, peaks in [(result.model, result.peaks), *((d.model, d.peaks) for d in changed)]:
        if peaks.arithmetic(model.arithmetic) != model.arithmetic:
            gpu = "This GPU" if peaks == result.peaks else peaks.name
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
        share = percent(USABLE_MEMORY_RATIO)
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
