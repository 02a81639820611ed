"""Every rule and every dashboard query, in a real Prometheus that scrapes the demo."""

import contextlib
import json
import time

import pytest

from gpu_regime.core.advice.by_regime import ADVICE
from tests.standins import nvml
from tests.support.daemon import Daemon
from tests.support.dashboards import NAMES, Viewer
from tests.support.prometheus import Prometheus, hurried_rules
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("dashboards")

POD = {"namespace": "gpu", "container": "exporter", "node": "gpu-1.example", "cluster": "east"}
STATIC_JOB = 'static "a|b" \\ (1)'
JOBS = ("gpu-regime", STATIC_JOB)
PACE = 15
# GPU 0, unless a busy machine spoils its test. GPU 7 has no compute figure to draw.
# Panels follow one of a node's pods, so all three targets must have scraped the result.
_RESULTS = 'gpu_regime_perturbation_agrees{gpu!="7"}'
TESTED = f"{_RESULTS} and on (gpu) count by (gpu) ({_RESULTS}) == 3"
# The demo's first clock test takes 45 s, and its regression begins after 30 s.
_DEMO_LIMIT_SECONDS = 180


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    rules = hurried_rules(PACE, hold="1s")
    for group in rules["groups"]:
        group["interval"] = "3s"
        for rule in group["rules"]:
            # So that a baseline has its five samples within the test.
            rule["expr"] = rule["expr"].replace("[5760000ms:20000ms]", "[5m:4s]")
    with contextlib.ExitStack() as running:
        demo = running.enter_context(Daemon(folder, "--demo"))
        driver = running.enter_context(nvml.FakeDriver(folder, 1))
        driver.gpus[0].set_mig([(1, "3g.40gb"), (2, "3g.40gb")])
        driver.gpus[0].set_instance(1, **nvml.GEMM)
        driver.gpus[0].set_instance(2, **nvml.DECODE)
        config = {"gpus": [{"match": [0], "role": "decode"}]}
        mig = running.enter_context(Daemon(folder, config=config, env=driver.env))
        # As in a rollout of the exporter, two pods report on the same GPUs.
        pods = [(demo.url, POD | {"pod": name, "instance": f"{name}:10940"}) for name in "ab"]
        jobs = {"gpu-regime": pods, STATIC_JOB: [(demo.url, {})], "mig": [(mig.url, {})]}
        server = running.enter_context(
            Prometheus(folder / "prometheus", jobs, rules, scrape_interval="2s")
        )

        def played():
            time.sleep(1)
            wanted = (
                TESTED,
                'ALERTS{alertname="GpuDecodeDramLow", alertstate="firing"}',
                "revision:gpu_regime_decode_dram_active:ratio5m{revision='v2'} < 0.2",
            )
            wanted += ('baseline:gpu_regime_decode_dram_active:median1d{workload="assistant"}',)
            return all(server.by("job", expr).keys() >= set(JOBS) for expr in wanted)

        wait_until(played, "the demo's clock test and regression", _DEMO_LIMIT_SECONDS)
        yield server


def view(prometheus, name, **chosen):
    end = time.time()
    viewer = Viewer(prometheus, name, end - 240, end, 2, **chosen)
    for target in (each for panel in viewer.dashboard["panels"] for each in panel["targets"]):
        target["expr"] = target["expr"].replace(":2m]", f":{120 // PACE}s]")
    return viewer


def fullest_view(prometheus, name, job):
    """Only the assistant spans GPUs, and only some GPUs have had a clock test."""
    chosen = {
        "decode": {"workload": "assistant"},
        "gpu": {"gpu": min(prometheus.by("gpu", TESTED))},
    }
    return view(prometheus, name, job=job, **chosen.get(name, {}))


def needs_the_service(target):
    """The test beside this one runs such queries."""
    return "gpu_regime_workload_" in target["expr"] and "gpu_regime_traffic" not in target["expr"]


def labels(results, name):
    return {each["metric"].get(name) for each in results}


def test_every_rule_runs_and_only_the_demos_regression_is_low(prometheus):
    assert not prometheus.failed_rules()
    low = prometheus.query('ALERTS{alertname="GpuDecodeDramLow", job!="mig"}')
    found = sorted([each["metric"][key] for key in ("job", "workload", "revision")] for each in low)
    assert found == [[job, "support-bot", "v2"] for job in JOBS]
    assert not prometheus.query('ALERTS{severity="critical", workload!="support-bot"}')


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("name", NAMES)
def test_every_panel_variable_and_annotation_has_data(prometheus, name, job):
    viewer = fullest_view(prometheus, name, job)
    assert all(viewer.options.values())
    empty = [
        (panel["title"], target["refId"])
        for panel in viewer.dashboard["panels"]
        for target in panel["targets"]
        if not (needs_the_service(target) or viewer.run(target))
    ]
    assert not empty
    if name == "decode":  # only this workload has an alert to mark
        viewer = view(prometheus, name, job=job, workload="support-bot")
    assert all(map(viewer.run, viewer.dashboard["annotations"].get("list", ())))


@pytest.mark.parametrize("name", NAMES)
def test_each_column_of_a_table_is_in_its_results(prometheus, name):
    viewer = fullest_view(prometheus, name, "gpu-regime")
    # Grafana shows no column for a label that no row has.
    optional = {"gpu_instance_id", "cause", "node"}
    for panel in viewer.dashboard["panels"]:
        if panel["type"] == "table" and not needs_the_service(panel["targets"][0]):
            (organize,) = [each for each in panel["transformations"] if each["id"] == "organize"]
            columns = {key for key in organize["options"]["includeByName"] if "Value" not in key}
            found = {key for row in viewer.run(panel["targets"][0]) for key in row["metric"]}
            assert columns - found <= optional, panel["title"]
            assert "fields.node" not in json.dumps(panel) or "node" in found


def test_the_fleet_dashboard_tells_the_demos_story(prometheus):
    fleet = view(prometheus, "fleet", job="gpu-regime")
    assert fleet.panel("GPUs")[0][0]["value"][1] == "8"
    assert labels(fleet.panel("Workloads that waste most")[0], "workload") == {
        "ranker",
        "support-bot",
    }
    worst = min(fleet.panel("Worst decode dram%")[0], key=lambda row: float(row["value"][1]))
    assert (worst["metric"]["workload"], worst["metric"]["revision"]) == ("support-bot", "v2")
    assert labels(fleet.panel("GPUs with weak evidence")[0], "gpu") == {"7"}
    assert labels(fleet.panel("GPUs whose decode is not observable")[0], "gpu") == {"3", "7"}
    (one,) = view(prometheus, "fleet", job=STATIC_JOB, workload="(none)").panel("GPUs")[0]
    assert one["value"][1] == "1"


def test_the_timelines_count_each_gpu_once_whether_or_not_a_node_is_chosen(prometheus):
    for chosen in ({}, {"node": POD["node"]}):
        (regimes,) = view(prometheus, "fleet", job="gpu-regime", **chosen).panel("Regime timeline")
        latest = max(row["values"][-1][0] for row in regimes)
        counts = [float(row["values"][-1][1]) for row in regimes if row["values"][-1][0] == latest]
        assert 6 < sum(counts) < 10


def test_the_regressed_gpu_shows_the_advice_for_gaps_between_kernels(prometheus):
    viewer = view(prometheus, "gpu", job=STATIC_JOB, gpu="1")
    title = "What helps, and what will not"
    (panel,) = [each for each in viewer.dashboard["panels"] if each["title"] == title]
    texts = {
        each["matcher"]["options"]: each["properties"][0]["value"][0]["options"]
        for each in panel["fieldConfig"]["overrides"]
    }
    rows = [row["metric"] for row in viewer.panel(title)[0]]

    def column(name, label):
        return tuple(filter(str.strip, (texts[name][row[label]]["text"] for row in rows)))

    advice = ADVICE["latency_gaps"]
    assert column("Case", "case") == (advice.title,)
    assert column("Helps", "helps") == advice.helps
    assert column("Will not help", "futile") == advice.will_not_help


def test_mig_instances_break_no_join_and_each_has_a_timeline(prometheus):
    for name in NAMES:
        viewer = view(prometheus, name, job="mig")
        for panel in viewer.dashboard["panels"]:
            viewer.panel(panel["title"])
    (timeline,) = view(prometheus, "gpu", job="mig").panel("Regime timeline")
    assert labels(timeline, "gpu_instance_id") == {"1", "2"}
