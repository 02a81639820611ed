"""Fills the templates, which escape every value, so that names stay text."""

from collections.abc import Sequence
from itertools import islice

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from gpu_regime import __version__
from gpu_regime.core import quantities
from gpu_regime.core.palette import REGIME_COLOURS
from gpu_regime.fleet.curve.records import LIMITS
from gpu_regime.fleet.pages import charts, times
from gpu_regime.fleet.pages.waste import Waste
from gpu_regime.fleet.pages.workload_view import Workload
from gpu_regime.fleet.report import wording
from gpu_regime.terminal.printable import printable

_ACTIONS = 3
_TIME_UNITS = (("hours", "h", 1), ("minutes", "min", 60), ("seconds", "s", 3600))


def _shown(value: object) -> object:
    """Direction marks and control characters are spelt out, so a name cannot pass for another."""
    if value is None:
        return quantities.ABSENT
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _gpu_time(hours: float | None, *, short: bool = False) -> str:
    """In a short log, hours would all be zeros."""
    if hours is None:
        return quantities.ABSENT
    name, symbol, per_hour = next(
        (each for each in _TIME_UNITS if hours * each[2] >= 1), _TIME_UNITS[-1 if hours else 0]
    )
    return f"{wording.amount(hours * per_hour)} {symbol if short else f'GPU-{name}'}"


_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_shown,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    extensions=["jinja2.ext.do"],
    auto_reload=False,
)
_TEMPLATES.filters |= {
    "amount": wording.amount,
    "duration": lambda seconds: seconds and quantities.duration(seconds),
    "figures": "{:,g}".format,
    "moment": times.moment,
    "percent": quantities.percent,
    "span": wording.span,
}
_TEMPLATES.globals |= {
    "charts": charts,
    "gpu_time": _gpu_time,
    "wording": wording,
    "Waste": Waste,
    "LIMITS": LIMITS,
    "REGIME_COLOURS": REGIME_COLOURS,
    "VERSION": __version__,
}


def render(template: str, workloads: Sequence[Workload], **values: object) -> str:
    """`workloads` has the largest saving first."""
    problems = [(each, each.problems[0]) for each in workloads if each.problems]
    actions = ((each, action) for each in workloads if (action := Waste(each).action))
    return _TEMPLATES.get_template(template).render(
        workloads=workloads,
        problems=sorted(problems, key=lambda pair: pair[1].rank),
        actions=list(islice(actions, _ACTIONS)),
        **values,
    )
