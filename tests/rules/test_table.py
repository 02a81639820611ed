"""The table in PromQL and the table in Python give the same answers."""

import random

import numpy as np

from deploy.rules import table
from gpu_regime.core.slowdown import SLOWER_ROWS, Figures, judge, without_drift
from tests.support import rulers


def random_ratios(rng):
    def ratio(most):
        return round(most ** rng.uniform(-0.4, 1), 4)

    def maybe(value):
        return value if rng.random() < 0.85 else None

    batch, time = rng.choice([ratio(1.2), ratio(5)]), ratio(5)
    step = rng.choice([time, ratio(5), round(time / ratio(1.4), 4)])
    cached = round(batch * rng.choice([1, ratio(4)]), 4)
    return Figures(time, maybe(step), batch, maybe(cached), maybe(round(1 / ratio(2), 4)))


def test_on_random_ratios_with_some_figures_missing(tmp_path):
    rng = random.Random(0)
    cases = [random_ratios(rng) for _ in range(400)]
    series = {}
    for number, ratios in enumerate(cases):
        finding = judge(ratios)
        values = {name: getattr(ratios, name) for name in table.FIGURES}
        values |= {"ratio": finding.ratio, "row": table.ROW_NUMBERS.get(finding.row)}
        values["steady"] = without_drift(ratios).token_time
        series |= {f'{k}{{n="{number}"}}': np.array([v]) for k, v in values.items() if v}
    assert {judge(each).row for each in cases} > set(SLOWER_ROWS)

    names = table.each_figure(str)
    agree = {
        f"abs(({table.slowdown(names, table.load(names))}) - ratio) < 0.001": len(cases),
        f"({table.without_drift(names)}) == steady": len(cases),
        f"({table.row(names)}) == row": sum(judge(each).slower for each in cases),
    }
    checks = [
        {"expr": f"count({expr})", "exp_samples": [{"labels": "{}", "value": count}]}
        for expr, count in agree.items()
    ]
    rulers.promtool(tmp_path, [], 60, series, {"promql_expr_test": checks})
