"""Advice, as `analyze`, `run`, `kernels` and `roofline` print it."""

from rich.console import Group

from gpu_regime.core.advice.by_regime import Advice
from gpu_regime.terminal.drawing import fields, text


def advice_text(advice: Advice, applies_to: str = "") -> Group:
    title = f"{advice.title} ({applies_to})" if applies_to else advice.title
    rows = [
        (f"{'' if place else label:10}-", point)
        for label, points in (("helps", advice.helps), ("will not", advice.will_not_help))
        for place, point in enumerate(points)
    ]
    return Group(text(title, "bold"), fields(rows))
