"""Times and names as a person reads them."""

from datetime import datetime

from gpu_regime.status.document import Node

_LIMITS = ("compute", "memory", "latency")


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
