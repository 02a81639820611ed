"""The plain rules file, the chart's PrometheusRule and their documentation."""

import re
import subprocess
import sys

import pytest
import yaml

from deploy.rules.narrowing import narrow
from gpu_regime.core.decode.records import BATCH_BUCKETS
from gpu_regime.core.regime.rule import BALANCED_RATIO, HOLD_RATIO, LOW_RATIO
from gpu_regime.core.settings import DecodeSettings
from gpu_regime.fleet.curve.judge import SLOWER_RATIO
from gpu_regime.server.metrics.collector import CATALOGUE
from tests.support import chart, rulers
from tests.support.components import ROOT, program
from tests.support.prometheus import RULES_PATH, shipped_rules


def rules_of(groups):
    return [rule for group in groups for rule in group["rules"]]


def alerts_of(groups):
    """Of an alert with two forms, the graver."""
    return {rule["alert"]: rule for rule in reversed(rules_of(groups)) if "alert" in rule}


def in_chart(fleet=None, **values):
    objects = chart.render(values={"fleet": fleet, "prometheusRule": {"enabled": True, **values}})
    return objects["PrometheusRule", "gpu-regime"]


def narrowed(job="", cluster=""):
    rules = shipped_rules()
    narrow(rules, job, cluster)
    return rules


VIEWS = {"externalUrl": "http://localhost:10941"}
RECORDS = {rule["record"]: rule for rule in rules_of(shipped_rules()["groups"]) if "record" in rule}
ALERTS = alerts_of(shipped_rules()["groups"])


def test_promtool_accepts_the_plain_file():
    command = [program("promtool"), "check", "rules", "--lint-fatal", RULES_PATH]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_vmalert_accepts_the_plain_file():
    command = [program("vmalert"), "-dryRun", f"-rule={RULES_PATH}"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_record_reads_only_what_is_scraped_or_recorded_before_it_and_so_never_itself():
    recorded = set()
    for rule in rulers.in_order(rules_of(shipped_rules()["groups"])):
        assert {name for name in rulers.reads(rule) if ":" in name} <= recorded, rule
        assert "ALERTS" not in rule["expr"]
        assert rule.get("record") not in recorded - {None}
        recorded.add(rule.get("record"))


def test_there_are_at_most_50_records_and_no_alert_rests_on_more_than_five_in_a_chain():
    def depth(rule):
        chains = (1 + depth(RECORDS[name]) for name in rulers.reads(rule) if name in RECORDS)
        return max(chains, default=0)

    assert len(RECORDS) <= 50
    for rule in rules_of(shipped_rules()["groups"]):
        assert depth(rule) <= 5, rule.get("alert") or rule["record"]


def test_the_alert_on_the_threshold_reads_nothing_of_the_fleet_services():
    def sources(rule):
        for name in rulers.reads(rule):
            yield from sources(RECORDS[name]) if name in RECORDS else [name]

    daemons = {metric.name for metric in CATALOGUE}
    for rule in rules_of(shipped_rules()["groups"]):
        if rule.get("alert") == "GpuDecodeDramLow":
            assert set(sources(rule)) <= daemons


def test_groups_fit_mimirs_limit_and_rules_fit_a_screen():
    for group in shipped_rules()["groups"]:
        assert len(group["rules"]) <= 20
        assert all(rule["expr"].count("\n") < 30 for rule in group["rules"]), group["name"]


def test_the_rules_have_the_codes_own_thresholds():
    def expr(name):
        return RECORDS[name]["expr"]

    excluded = expr("gpu_batch:gpu_regime_decode_excluded:info")
    assert f'batch!~"{"|".join(list(BATCH_BUCKETS)[:2])}"' in excluded
    assert f"{LOW_RATIO}, {BALANCED_RATIO})" in excluded
    assert f'"threshold", "{float(DecodeSettings().threshold)}"' in expr(
        "gpu:gpu_regime_owner:info"
    )
    assert f"+ {HOLD_RATIO})" in expr("revision:gpu_regime_decode_dram_low:decided")
    assert f">= {SLOWER_RATIO}\n" in expr("rollout:gpu_regime_decode_slowdown:conclusive")


@pytest.mark.parametrize(
    "selectors", [{"job": 'a"b|$1\\.x', "cluster": "east"}, {"job": "gpus"}, {"cluster": "e.*"}]
)
def test_the_chart_and_the_script_apply_selectors_alike(selectors):
    assert in_chart(VIEWS, selectors=selectors)["spec"] == narrowed(**selectors)


def test_selectors_reach_every_series_but_ask_no_job_of_another_exporters(tmp_path):
    command = [sys.executable, "-m", "deploy.rules", "--job", "j", "--cluster", "c"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    (tmp_path / "rules.yaml").write_text(printed)
    command = [program("promtool"), "check", "rules", tmp_path / "rules.yaml"]
    subprocess.run(command, capture_output=True, check=True)
    *own, fleet = (
        " ".join(rule["expr"] for rule in group["rules"])
        for group in yaml.safe_load(printed)["groups"]
    )
    assert 'job=~"j"' not in fleet
    assert set(re.findall(r'([\w:]+)\{cluster=~"c"', " ".join(own))) == {
        "kube_node_info",
        "gpu_regime_node_retired",
        "node:gpu_regime_node_deleted:info",
        "gpu_regime_fleet_stale",
        "cluster:gpu_regime_fleet_working:max",
        "workload:gpu_regime_fleet_judged:max",
        "revision:gpu_regime_fleet_slower:decided",
    }
    for text in (*own, fleet):
        assert len(rulers.SERIES.findall(text)) == text.count('cluster=~"c"')


def test_alerts_link_to_the_workloads_view_only_where_its_address_is_known():
    def links(fleet):
        rules = rules_of(in_chart(fleet)["spec"]["groups"])
        return {rule.get("annotations", {}).get("dashboard_url") for rule in rules} - {None}

    (link,) = links({"externalUrl": "https://watch.example/gpus/"})
    assert link.startswith("https://watch.example/gpus/?cluster=")
    assert not links(None)


def test_the_chart_has_the_plain_files_rules():
    assert in_chart(VIEWS)["spec"] == shipped_rules()
    assert ("PrometheusRule", "gpu-regime") not in chart.render()


def test_each_alert_has_its_own_switch_severity_and_duration():
    own = {"GpuLost": {"enabled": False}, "GpuDecodeDramLow": {"severity": "page", "for": "1h"}}
    url = "https://wiki.example/runbooks.md"
    made = in_chart(alerts=own, runbookUrl=url, namespace="watch", labels={"release": "stack"})
    alerts = alerts_of(made["spec"]["groups"])
    assert alerts.keys() == ALERTS.keys() - {"GpuLost"}
    low, other = alerts["GpuDecodeDramLow"], alerts["GpuThrottled"]
    assert (low["for"], low["labels"]) == ("1h", {"severity": "page"})
    forms = [rule for rule in rules_of(made["spec"]["groups"]) if rule.get("alert") == low["alert"]]
    assert [(each["for"], each["labels"]["severity"]) for each in forms][1] == ("1h", "info")
    assert (other["for"], other["labels"]) == ("15m", {"severity": "warning"})
    assert low["annotations"]["runbook_url"] == f"{url}#gpudecodedramlow"
    assert made["metadata"]["namespace"] == "watch"
    assert made["metadata"]["labels"]["release"] == "stack"


def test_a_misspelt_alert_is_refused():
    values = {"prometheusRule": {"enabled": True, "alerts": {"GpuLots": {"enabled": False}}}}
    done = chart.helm("template", "gpu-regime", chart.CHART, values=values)
    assert done.returncode != 0
    assert "prometheusRule.alerts.GpuLots: no such alert (there are GpuClocksNot" in done.stderr


def test_every_alert_has_a_runbook_and_its_row_in_the_manual():
    manual = (ROOT / "docs/reference/alerts.md").read_text()
    for name, rule in ALERTS.items():
        page, anchor = rule["annotations"]["runbook_url"].split("#")
        assert f"\n## {name}\n" in (ROOT / page).read_text()
        row = (
            f"| [{name}](../runbooks.md#{anchor}) | {rule['labels']['severity']} | {rule['for']} |"
        )
        assert row in manual
