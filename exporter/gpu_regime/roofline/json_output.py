"""The JSON of gpu-regime roofline. Keys may be added within a version, and never change or go."""

import msgspec

from gpu_regime.core.roofline.step import Floor, fit
from gpu_regime.roofline.estimate import Estimate, WhatIf

JSON_VERSION = 1


def document(result: Estimate) -> dict[str, object]:
    model = result.model
    return {
        "version": JSON_VERSION,
        "parameters": round(model.parameters),
        "active_parameters": round(model.active_parameters),
        "dtype": model.dtype,
        "kv_dtype": model.attention and model.attention.kv_dtype,
        "gpu_model": result.peaks.name,
        "bandwidth_bytes_per_second": result.peaks.bandwidth_bytes_per_second,
        "arithmetic": result.peaks.arithmetic(model.arithmetic),
        "flops_per_second": result.flops_per_second,
        "ridge": result.ridge,
        "tp": result.tp,
        "context": result.context,
        **_pass_document(result.decode, "batch", result.batch),
        "kv_dominates": result.kv_dominates,
        "largest_batch": result.fit.largest_batch,
        "memory": {
            "weight_bytes": result.fit.weight_bytes,
            "kv_bytes": result.fit.cache_bytes,
            "usable_bytes": result.fit.usable_bytes,
        },
        "ridge_batch": result.ridge_batch,
        "sweep": [_pass_document(each, "batch", each.load.batch) for each in result.sweep],
        "prefill": {
            **_pass_document(result.prefill, "tokens", result.context),
            "ridge_tokens": result.ridge_prompt,
        },
        "measured": msgspec.to_builtins(result.measured),
        "what_if": [_what_if_document(each) for each in result.what_if],
        "gains": msgspec.to_builtins(result.gains),
        "advice": msgspec.to_builtins(result.advice),
        "notes": result.notes,
    }


def _pass_document(floor: Floor, count_key: str, count: float) -> dict[str, object]:
    fits = fit(floor.load).fits
    return {
        count_key: count,
        "flops": floor.step.flops,
        "weight_bytes": floor.step.weight_bytes,
        "kv_bytes": floor.step.kv_bytes if floor.load.cache_known else None,
        "intensity": floor.step.intensity,
        "regime": floor.regime,
        "floor_step_seconds": floor.seconds,
        "fits": fits,
        "tokens_per_second": None if fits is False else count / floor.seconds,
    }


def _what_if_document(what_if: WhatIf) -> dict[str, object]:
    step = what_if.step
    return {
        "change": what_if.change,
        "fits": what_if.fit.fits,
        "largest_batch": what_if.fit.largest_batch,
        "step_seconds": step and step.seconds,
        "step_seconds_range": step and [step.low_seconds, step.high_seconds],
        "floor_step_seconds": step and step.floor_seconds,
        "tokens_per_second": step and what_if.deployment.batch / step.seconds,
    }
