"""The same histories through the alerts, the gate, `compare` and `report`, which must agree."""

import json
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
from click.testing import CliRunner

from gpu_regime.cli import main
from tests.support import rulers
from tests.support.fleet_service import started
from tests.support.history import holding, new_series, report_on
from tests.support.prometheus import shipped_rules
from tests.support.serving_series import dcgm, vllm
from tests.support.serving_simulator import MODELS, START, Simulated, slowed
from tests.support.tapes import SCRAPE_SECONDS

OLD, NEW = "7d9c8b6f54", "5f6b7c9d88"
# In minutes. The service is down between the last two of its passes.
CHANGE, END, PASSES = 420, 444, (416, 428, 436, 444)
DOWN = range(437, 444)
DENSE, SPECULATIVE = MODELS["dense"], MODELS["speculative"]
GATE = "rollout:gpu_regime_decode_slowdown:conclusive"


class History(NamedTuple):
    before: object  # the costs of its steps
    after: tuple  # for each replica: a fault and its size, or None
    is_rollout: bool
    alert: str | None
    more_traffic: float = 1


HISTORIES = {
    "healthy": History(DENSE, (None,), True, None),
    "busier": History(DENSE, (None,), False, None, more_traffic=2),
    "within": History(DENSE, (("gaps", 2),), False, "GpuDecodeSlower"),
    "weights": History(DENSE, (("more_bytes", 1.4),), True, "GpuDecodeSlower"),
    "prefill": History(DENSE, (("prefill", 1.4),), True, "GpuDecodeSlower"),
    "drafts": History(SPECULATIVE, (("fewer_tokens", 1.6),), True, "GpuDecodeSlower"),
    "replica": History(DENSE, (None, None, ("gaps", 1.6)), False, "GpuReplicaSlow"),
}


def stored(hours):
    """As a store with this retention holds them."""
    series = new_series()
    for name, history in HISTORIES.items():
        for seed, fault in enumerate(history.after):
            server = Simulated(history.before, seed).run(CHANGE, np.resize([1.5, 2, 3, 4], CHANGE))
            server.costs = slowed(history.before, *fault, 3) if fault else history.before
            load = server.run(END - CHANGE, 2.5 * history.more_traffic).load()
            first = END - 60 * hours
            parts = (
                {OLD: load[first:CHANGE], NEW: load[CHANGE:]}
                if history.is_rollout
                else {OLD: load[first:]}
            )
            for revision, part in parts.items():
                pod = f"{name}-{revision}-x2k9{'qzw'[seed]}"
                vllm(series, part, pod, every=30)
                dcgm(series, part, pod)
    return series


def scraped_from_the_service(url):
    """Its series from the first pass on. The last pass is that of a new process."""
    with started(url) as passes:
        pages = {minute: passes.at(START + 60 * minute) for minute in PASSES[:-1]}
    with started(url) as passes:
        pages |= {DOWN[-2]: passes.metrics(), END: passes.at(START + 60 * END)}
    minutes = np.arange(PASSES[0], END + 3, SCRAPE_SECONDS / 60)
    series = defaultdict(lambda: np.full(len(minutes), np.nan))
    target = {"job": "gpu-regime-fleet", "instance": "fleet:10941"}
    for n, minute in enumerate(minutes):
        is_up = not DOWN[0] <= minute < DOWN[-2]
        series[rulers.selector_of({"__name__": "up", **target})][n] = is_up
        for each in pages[max(x for x in pages if x <= minute)].samples if is_up else ():
            series[rulers.selector_of({"__name__": each.name, **each.labels, **target})][n] = (
                each.value
            )
    return series


@pytest.mark.parametrize(
    ("hours", "ruler_labels"), [(2, {}), (6, {"namespace": "ops", "cluster": "c"})]
)
def test_the_alerts_the_gate_compare_and_report_agree(tmp_path, hours, ruler_labels):
    end = START + 60 * END
    with holding("prometheus", tmp_path, stored(hours)) as url:
        series = scraped_from_the_service(url)
        reported = report_on(url, end - 86400, end)["would_have_fired"]
        for name, history in HISTORIES.items():
            if history.is_rollout:
                flags = ["--prometheus", url, "--workload", name, "--until", str(end), "--json"]
                found = json.loads(CliRunner().invoke(main, ["compare", *flags]).stdout)
                assert found["verdict"] == ("slower" if history.alert else "same"), name

    alerts = {(each.alert, name) for name, each in HISTORIES.items() if each.alert}
    names = "GpuDecodeSlower|GpuReplicaSlow"
    assert {
        (x["alert"], x["workload"]) for x in reported if x["alert"] in names.split("|")
    } == alerts

    def check(expr, minute, found):
        samples = [{"labels": rulers.selector_of({"__name__": "", **x}), "value": 1} for x in found]
        return {"expr": expr, "eval_time": f"{minute - PASSES[0]}m", "exp_samples": samples}

    firing = f'count by (alertname, workload) (ALERTS{{alertstate="firing",alertname=~"{names}"}})'
    fired = [{"alertname": alert, "workload": name} for alert, name in alerts]
    slower = {name for alert, name in alerts if alert == "GpuDecodeSlower"}
    checks = [
        check(firing, CHANGE, []),
        # Before the restart, all through it, and after it.
        *(check(firing, minute, fired) for minute in range(PASSES[2], END + 2)),
        check(f"group by (workload) ({GATE} >= 1.15)", END + 1, [{"workload": x} for x in slower]),
        check(f'group({GATE}{{workload="healthy",revision="{NEW}"}} < 1.15)', END + 1, [{}]),
        check(f"group({GATE})", DOWN[-1], []),
    ]
    rules = [rule for group in shipped_rules()["groups"] for rule in group["rules"]]
    rules = [rule | {"labels": rule.get("labels", {}) | ruler_labels} for rule in rules]
    rulers.promtool(tmp_path, rulers.in_order(rules), 60, series, {"promql_expr_test": checks})
