"""Figures, times and names as a person reads them."""

import math
from datetime import datetime

from gpu_regime.core.quantities import ABSENT, percent
from gpu_regime.status.document import Decode, Gpu, Node

_LIMITS = ("compute", "memory", "latency")


def dram_percent(ratio: float | None, source: str | None) -> str:
    """A tilde marks an estimate."""
    return "~" * (ratio is not None and source == "nvml") + percent(ratio)


def against_threshold(decode: Decode) -> tuple[str, str]:
    """Decode dram% and its threshold, rounded so that the two do not seem equal unless they are."""
    ratio, threshold = decode.dram_active_ratio or 0.0, decode.threshold_ratio
    now = dram_percent(ratio, decode.source)
    if threshold is None:
        return now, ABSENT
    limit = round(threshold * 100, 1)
    if 0 <= ratio <= 1 and (round(ratio * 100) - limit) * (ratio - threshold) <= 0:
        tenths = (math.floor if ratio < threshold else math.ceil)(ratio * 1000)
        now = f"{'~' * (decode.source == 'nvml')}{tenths / 10:g}%"
    return now, f"{limit:g}%"


def workload_name(gpu: Gpu) -> str | None:
    workload = gpu.workload
    name = workload.name or (workload.pods[0].name if workload.pods else None)
    return (
        f"{workload.namespace}/{name}" if name and workload.namespace not in (None, name) else name
    )


def schedule(node: Node) -> str:
    window = node.clock_test.next_window
    if not node.clock_test.enabled:
        return "The clock test is off."
    if window is None:
        return "The clock test has no window to come."
    if window.start <= node.time:
        return f"The clock test's window is open until {moment(window.end)}."
    return f"The clock test's next window opens {moment(window.start)}."


def since(unix: float, node: Node) -> str:
    return f"Since {moment(unix, ':%S')} ({span(max(node.time - unix, 0))})."


def span(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.0f} h"


def joined(*parts: str | None) -> str:
    return ", ".join(filter(None, parts))


def bound(regime: str) -> str:
    return f"{regime}-bound" if regime in _LIMITS else regime


def moment(unix: float, seconds: str = "") -> str:
    return datetime.fromtimestamp(unix).astimezone().strftime(f"%a %Y-%m-%d %H:%M{seconds} %Z")
