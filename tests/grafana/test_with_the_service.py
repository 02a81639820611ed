"""The rules, gates, autoscaler and dashboards, in a real Prometheus that has no exporter.

It scrapes the fleet service's demo as two copies.
"""

import re
import subprocess
import time

import pytest
import yaml

from tests.support.components import GPU_REGIME, ROOT
from tests.support.dashboards import Viewer
from tests.support.prometheus import Alertmanager, Prometheus, hurried_rules
from tests.support.waiting import LIMIT_SECONDS, free_port, wait_until

pytestmark = pytest.mark.xdist_group("service-dashboards")

TARGETS = [{"workload": "chat", "token_time_target": "60ms"}]
FIRING = 'ALERTS{alertstate="firing"}'


def spec(path):
    return yaml.safe_load((ROOT / f"deploy/{path}.yaml").read_text())["spec"]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("service"), f"127.0.0.1:{free_port()}"
    (folder / "config.yaml").write_text(yaml.safe_dump({"workloads": TARGETS}))
    command = [GPU_REGIME, "fleet", "--demo", "--listen", address, "--config", "config.yaml"]
    copies = [(f"http://{address}", {"pod": each, "instance": each}) for each in "ab"]
    rules = hurried_rules(30, hold="1s")
    for rule in (rule for group in rules["groups"] for rule in group["rules"]):
        if rule.get("alert") == "GpuRegimeFleetDown":
            rule["for"] = "1h"  # the service takes longer than a second to start
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as service:
        try:
            with (
                Alertmanager(folder / "hook") as hook,
                Prometheus(
                    folder / "prometheus", {"gpu-regime-fleet": copies}, rules, alertmanager=hook
                ) as prometheus,
            ):
                settled = f"count({FIRING}) >= 2 and count(gpu_regime_fleet_stale == 0) == 2"
                wait_until(lambda: time.sleep(0.5) or prometheus.query(settled), "alerts", 120)
                yield prometheus, hook
        finally:
            service.terminate()


def values(prometheus, query):
    return [float(each["value"][1]) for each in prometheus.query(query)]


def test_each_of_the_demos_troubles_is_one_alert_with_its_first_step(running):
    prometheus, hook = running
    assert not prometheus.failed_rules()
    found = [each["metric"] for each in prometheus.query(FIRING)]
    assert sorted((each["alertname"], each["workload"]) for each in found) == [
        ("GpuDecodeSlower", "support-bot"),
        ("GpuWorkloadSaturated", "summarizer"),
    ]
    heard = [hook.received.get(timeout=LIMIT_SECONDS) for _ in found]
    texts = {each["labels"]["alertname"]: each["annotations"]["description"] for each in heard}
    assert re.search(r"\d\.\d\d times.*Cause: .*\. Roll back", texts["GpuDecodeSlower"])
    # The demo's KV cache fills near its latency target, so the time of day decides the shortage.
    assert re.search(
        r"Shortage: (capacity\. Add replicas|kv_cache\. .*--gpu-memory-utilization)",
        texts["GpuWorkloadSaturated"],
    )


def test_both_gates_fail_the_slower_workload_and_pass_a_sound_one(running):
    prometheus, _ = running
    (argo,) = spec("rollouts/argo-analysis-template")["metrics"]
    flagger = spec("rollouts/flagger-metric-template")
    for query in (argo["provider"]["prometheus"]["query"], flagger["query"]):

        def gate(workload, query=query):
            replicas = f'gpu_regime_workload_replicas{{workload="{workload}"}}'
            revision = next(iter(prometheus.by("revision", replicas)), "none")
            given = {"namespace": "inference", "workload": workload, "target": workload}
            given["revision"] = revision
            filled = re.sub(r"{{ ?(?:args\.)?(\w+) ?}}", lambda found: given[found[1]], query)
            return values(prometheus, filled)

        assert gate("support-bot")[0] > 1.5
        assert gate("chat") == [pytest.approx(1, abs=0.05)]
        assert gate("unknown") == []


def test_keda_gets_one_copys_figure_and_none_under_a_default_target(running):
    prometheus, _ = running
    scaled = spec("keda/scaled-object")
    (trigger,) = (each["metadata"] for each in scaled["triggers"])
    assert (trigger["ignoreNullValues"], scaled["minReplicaCount"]) == ("false", 1)
    query = trigger["query"].replace('"prod"', '"inference"')
    first, second = values(prometheus, 'gpu_regime_workload_replicas_needed{workload="chat"}')
    assert values(prometheus, query) == [first] == [second]
    assert values(prometheus, query.replace('"chat"', '"translator"')) == []
    assert values(prometheus, query.replace("workload_stale == 0", "workload_stale == 1")) == []


@pytest.mark.parametrize("name", ["fleet", "decode"])
def test_every_query_of_the_services_figures_has_data_and_no_row_twice(running, name):
    prometheus, _ = running
    end = time.time()
    chosen = {"workload": "summarizer"} if name == "decode" else {}
    viewer = Viewer(prometheus, name, end - 60, end, 1, **chosen)
    for panel in viewer.dashboard["panels"]:
        for target in panel["targets"]:
            rows = viewer.run(target)
            if re.search("gpu_regime_(workload|fleet)_", target["expr"]):
                # The demo has no slow replica.
                assert rows or panel["title"] == "Slow replicas", panel["title"]
                assert not any("instance" in row["metric"] for row in rows), panel["title"]
