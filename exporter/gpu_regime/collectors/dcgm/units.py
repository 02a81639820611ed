"""Converts DCGM's figures to our units, under the names of any release of dcgm-exporter."""

from collections.abc import Mapping

from gpu_regime.core.signals import SCALE_OF_DCGM_NAME, SIGNAL_NAMED, SIGNAL_OF_DCGM_NAME, Unit

# This is the one name that has had two units: whole percent in DCGM 4.6, and a ratio from DCGM 4.7
# (dcgm-exporter 4.9) on.
TWO_UNITS = "DCGM_FI_DEV_GPU_UTIL_RATIO"
# These are on by default in dcgm-exporter 4.9, and DCGM 4.6 does not have them. The names that end
# in _HERTZ and _JOULES_TOTAL prove nothing, because DCGM 4.6.1 has those.
ONLY_SINCE_4_9 = frozenset(
    f"DCGM_FI_DEV_{name}"
    for name in ("MEMORY_UTIL_RATIO", "ENC_UTIL_RATIO", "DEC_UTIL_RATIO", "FB_USED_BYTES")
)

_BUSY = SIGNAL_NAMED["gpu_busy_ratio"]
# No GPU that is 1% busy keeps any of these units active for this share of the time. An idle GPU at
# a low memory clock can show 23% of memory utilisation.
_ACTIVITIES = ("graphics", "sm_active", "dram", "tensor", "memory_busy_ratio")
_ACTIVE_RATIO = 0.3
# Kernels ran for less than this share of the time on a GPU that is 1% busy.
_INACTIVE_RATIO = 0.05


def values_of(raw: Mapping[str, float]) -> dict[str, float]:
    """From what one GPU shows at one moment by DCGM's names, to valid values by our signals' names.

    Of two names for one signal, the first with a valid value is read. Other names are ignored.
    """
    values: dict[str, float] = {}
    for name, figure in raw.items():
        signal = SIGNAL_OF_DCGM_NAME.get(name)
        if signal is None or name == TWO_UNITS:
            continue
        if (value := signal.valid(figure * SCALE_OF_DCGM_NAME[name])) is not None:
            values.setdefault(signal.name, value)
    if TWO_UNITS in raw and _BUSY.name not in values:
        busy = busy_ratio_of(raw[TWO_UNITS], values, not ONLY_SINCE_4_9.isdisjoint(raw))
        if busy is not None:
            values[_BUSY.name] = busy
    return values


def busy_ratio_of(
    figure: float, beside: Mapping[str, float | None], is_ratio: bool
) -> float | None:
    """A value of TWO_UNITS as a ratio, or None if it is invalid or its unit cannot be told.

    Percent comes in whole numbers, so only 1 can be either. The GPU's other values, `beside`, may
    settle that. Each moment is settled by itself, so a history may span an upgrade.
    """
    if is_ratio or (figure != 1 and figure <= Unit.RATIO.value):
        return _BUSY.valid(figure)
    if figure != 1:
        return _BUSY.valid(figure / 100)
    if any((beside.get(name) or 0) >= _ACTIVE_RATIO for name in _ACTIVITIES):
        return 1.0
    graphics = beside.get("graphics")
    return 0.01 if graphics is not None and graphics < _INACTIVE_RATIO else None
