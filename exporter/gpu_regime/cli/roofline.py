"""gpu-regime roofline: the arithmetic method, for a model on a GPU that need not be at hand."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import click
from msgspec.structs import replace

from gpu_regime.cli.options import config_option
from gpu_regime.core.errors import InputError
from gpu_regime.core.roofline.models import (
    PRECISIONS,
    Deployment,
    GpuPeakSettings,
    ModelSettings,
    ParameterCount,
    canonical_dtype,
)
from gpu_regime.core.roofline.peaks import peaks_named
from gpu_regime.roofline.estimate import LARGEST_COUNT, Estimate, checked_flops_per_second
from gpu_regime.roofline.json_output import document
from gpu_regime.roofline.model_config import load_model
from gpu_regime.roofline.text_output import text_parts
from gpu_regime.server.config.config_file import read_config
from gpu_regime.terminal.drawing import show

_COUNT = click.IntRange(1, LARGEST_COUNT)
_STEP_MS = (0.001, 3_600_000)
_WHAT_IF_KEYS = ("gpu-model", "tp", "dtype", "kv-dtype", "batch")
# 70B, or 235B-A22B as mixtures of experts are named.
_SIZE = re.compile(r"(\d[\d.e+]{0,30} ?[mbt]?)(?:-a(\d[\d.e+]{0,30} ?[mbt]?))?")


@click.command("roofline", context_settings={"show_default": True})
@click.option(
    "--model",
    required=True,
    metavar="CONFIG_JSON",
    help="A Hugging Face config.json, its folder, or a size: 70B, or 235B-A22B with 22B active.",
)
@click.option(
    "--gpu-model", required=True, metavar="NAME", help='As nvidia-smi names it, or as "H100 SXM".'
)
@click.option("--batch", type=_COUNT, default=1, metavar="N", help="Requests in a decode step.")
@click.option(
    "--context", type=_COUNT, default=1024, metavar="N", help="Tokens cached for each request."
)
@click.option("--tp", type=_COUNT, default=1, metavar="N", help="Tensor-parallel GPUs.")
@click.option("--step-ms", type=float, metavar="MS", help="A measured decode step time to judge.")
@click.option(
    "--dtype",
    metavar="DTYPE",
    help=f"Of the weights as served, if not as in the config: {', '.join(PRECISIONS)}.",
)
@click.option("--kv-dtype", metavar="DTYPE", help="Of the KV cache as served.")
@click.option(
    "--what-if",
    multiple=True,
    metavar="KEY=VALUE,...",
    help=f"Predict --step-ms after a change of {', '.join(_WHAT_IF_KEYS)}. May be repeated.",
)
@config_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    model: str,
    gpu_model: str,
    batch: int,
    context: int,
    tp: int,
    step_ms: float | None,
    dtype: str | None,
    kv_dtype: str | None,
    what_if: tuple[str, ...],
    config_path: str | None,
    as_json: bool,
) -> None:
    """Predict a model's regime and least step time on a GPU, and what a change would gain."""
    if step_ms is not None and not _STEP_MS[0] <= step_ms <= _STEP_MS[1]:
        raise InputError(f"--step-ms is {step_ms:g} and must be from 0.001 to {_STEP_MS[1]:,}")
    extra_peaks = read_config(config_path).settings.gpu_peaks if config_path else ()
    counted = load_model(_model_settings(model, dtype, kv_dtype))
    deployment = Deployment(counted, peaks_named(gpu_model, extra_peaks), batch, context, tp)
    checked_flops_per_second(deployment)  # so that no what-if gets the blame for it
    changes = [(each, _changed(deployment, each, extra_peaks)) for each in what_if]
    result = Estimate(deployment, step_ms and step_ms / 1000, changes)
    if as_json:
        click.echo(json.dumps(document(result), indent=2))
    else:
        show(text_parts(result))


def _model_settings(model: str, dtype: str | None, kv_dtype: str | None) -> ModelSettings:
    try:
        # A file wins over a count: Llama's weights have long come in folders named 7B and 70B.
        if (size := _SIZE.fullmatch(model.lower())) and not Path(model).exists():
            total = ParameterCount.parse(size[1])
            active = ParameterCount.parse(size[2]) if size[2] else None
            return ModelSettings(None, total, dtype, kv_dtype, active)
        return ModelSettings(config=model, dtype=dtype, kv_dtype=kv_dtype)
    except ValueError as error:
        raise InputError(str(error)) from None


def _changed(now: Deployment, text: str, extra_peaks: Sequence[GpuPeakSettings]) -> Deployment:
    """After the changes of one --what-if."""
    keys = set()
    try:
        for item in text.split(","):
            key, _, value = (each.strip() for each in item.partition("="))
            key = key.replace("_", "-")
            if key not in _WHAT_IF_KEYS or not value:
                raise ValueError(f"write KEY=VALUE, with a key of {', '.join(_WHAT_IF_KEYS)}")
            if key in keys:
                raise ValueError(f"{key} is given twice. Repeat --what-if to try several values")
            keys.add(key)
            if key == "gpu-model":
                now = replace(now, peaks=peaks_named(value, extra_peaks))
            elif key == "dtype":
                now = replace(now, model=now.model.with_dtype(canonical_dtype(value)))
            elif key == "kv-dtype":
                if not now.model.cache_known:
                    raise ValueError("kv-dtype needs a config.json: a size gives no KV cache")
                now = replace(now, model=now.model.with_kv_dtype(canonical_dtype(value)))
            elif value.isdecimal() and 1 <= float(value) <= LARGEST_COUNT:
                now = replace(now, **{key: int(value)})
            else:
                raise ValueError(f"{key} must be a whole number from 1 to {LARGEST_COUNT:,}")
        checked_flops_per_second(now)
    except (ValueError, InputError) as error:
        raise InputError(f'--what-if "{text[:100]}": {error}') from None
    return now
