"""Fills the templates, which escape every value, so that names stay text."""

from collections.abc import Sequence
from importlib.resources import files
from itertools import islice
from urllib.parse import quote

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from gpu_regime import __version__
from gpu_regime.core import quantities
from gpu_regime.core.regime.records import REGIME_COLOURS
from gpu_regime.fleet.pages import charts
from gpu_regime.fleet.pages.waste import Waste
from gpu_regime.fleet.report import wording
from gpu_regime.fleet.report.records import FleetReport
from gpu_regime.fleet.report.table_columns import COLUMNS
from gpu_regime.fleet.report.workload_view import Workload
from gpu_regime.terminal.printable import printable

SCRIPT = files(__package__).joinpath("templates/refresh.js").read_text("utf-8")
_ACTIONS = 3
# Charts make up most of the file. Later workloads have only figures, unless they have a problem.
_MOST_CHARTED = 300


def _shown(value: object) -> object:
    """Direction marks and control characters are spelt out, so a name cannot pass for another."""
    if value is None:
        return quantities.ABSENT
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_TEMPLATES = Environment(
    loader=ChoiceLoader([PackageLoader(__package__), PackageLoader("gpu_regime.server", "page")]),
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
    "moment": wording.brief_moment,
    "percent": quantities.percent,
    "span": quantities.span,
}
_TEMPLATES.globals |= {
    "cells": lambda columns, row, report: [each.cell(row, report) for each in columns],
    "charts": charts,
    "counted": quantities.counted,
    "gpu_time": wording.gpu_time,
    "wording": wording,
    "Waste": Waste,
    "COLUMNS": COLUMNS,
    "MOST_CHARTED": _MOST_CHARTED,
    "REGIME_COLOURS": REGIME_COLOURS,
    "SCRIPT": SCRIPT,
    "VERSION": __version__,
}


def render(
    template: str, workloads: Sequence[Workload], report: FleetReport | None, **values: object
) -> str:
    """`workloads` has the largest saving first."""
    problems = [(each, each.problems[0]) for each in workloads if each.problems]
    actions = ((each, action) for each in workloads if (action := each.action))
    return _TEMPLATES.get_template(template).render(
        workloads=workloads,
        report=report,
        problems=sorted(problems, key=lambda pair: pair[1].rank),
        actions=list(islice(actions, _ACTIONS)),
        **values,
    )


def as_html(report: FleetReport) -> str:
    """One file with no script and nothing to fetch, so that it survives email."""
    workloads = [Workload(row.assessments, row) for row in report.workloads]
    by_title = {each.title: each for each in workloads}
    return render("report.html", workloads, report, by_title=by_title, href=_anchor, is_stale=False)


def _anchor(workload: Workload) -> str:
    """By name, so that it opens the same workload in next week's report."""
    names = filter(None, workload.name)
    return "#" + "/".join(quote(each, safe="", errors="backslashreplace") for each in names)
