"""Refuses figures that no source gives, since the pipeline trusts its sources to have done so."""

from msgspec import Struct

from gpu_regime.core.gpus import DcgmSample, Gpu, GpuSample
from gpu_regime.core.roofline.models import PRECISIONS, Attention, Experts, Model, Weights
from gpu_regime.core.signals import SIGNALS, Unit

# Above the sum of a whole page of an engine's counters, and far from overflow in any product.
_LARGEST = 1e30
# Clocks, power and sizes are divided by. NVML's finest step is a milliwatt.
_LEAST_MEASURE = 1e-3
_MEASURED = (Gpu, GpuSample, Model, Weights)
_SHARES = {"threshold_ratio", *(each.name for each in SIGNALS if each.unit is Unit.RATIO)}
_SIGNED = {"at", "time", "changed_at", "temperature_celsius"}


def check_values(record: Struct) -> None:
    """Raises ValueError, which names the key."""
    for name in record.__struct_fields__:
        _check(record, name, getattr(record, name))
    if isinstance(record, DcgmSample) and record.refresh_seconds < _LEAST_MEASURE:
        raise ValueError(f"refresh_seconds cannot be {record.refresh_seconds:g}")
    if isinstance(record, Model) and not record.dense.bytes:
        raise ValueError("a model has no weights")
    if isinstance(record, Experts) and not 0 < record.per_token <= record.count:
        raise ValueError(f"a token cannot pick {record.per_token} of {record.count} experts")
    if isinstance(record, Attention):
        if record.kv_dtype not in PRECISIONS:
            raise ValueError(f"kv_dtype cannot be {record.kv_dtype!r:.40}")
        if not record.tokens_per_entry:
            raise ValueError("tokens_per_entry cannot be 0")
        if record.window_layers > record.layers:
            raise ValueError(f"{record.window_layers} of {record.layers} layers have a window")


def _check(record: Struct, name: str, value: object) -> None:
    if isinstance(value, (float, int)):
        if not _is_possible(record, name, value):
            raise ValueError(f"{name} cannot be {value!r:.40}")
    elif isinstance(value, Struct):
        check_values(value)
    elif isinstance(value, (tuple, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            _check(record, name, each)


def _is_possible(record: Struct, name: str, value: float) -> bool:
    if name in _SHARES:
        return 0 <= value <= 1
    # An engine's counter may be the difference of two, which it does not read at one instant.
    if name in _SIGNED or name.endswith("_total"):
        return abs(value) <= _LARGEST
    least = _LEAST_MEASURE if isinstance(record, _MEASURED) else 0
    return value == 0 or least <= value <= _LARGEST
