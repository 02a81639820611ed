"""The service on a real Prometheus, through its faults. Each case has its own `case` label."""

import signal
import subprocess
import urllib.request
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from gpu_regime.fleet.prometheus import client
from gpu_regime.fleet.service.metrics import WORKLOAD_METRICS
from tests.support.components import GPU_REGIME, ROOT
from tests.support.daemon import Metrics
from tests.support.fleet_service import started
from tests.support.history import holding, new_series
from tests.support.serving_series import Scraper, vllm
from tests.support.serving_simulator import MODELS, START, Simulated, slowed
from tests.support.waiting import LIMIT_SECONDS, free_port, wait_until

pytestmark = pytest.mark.xdist_group("fleet_service")

POD = "chat-7d9c8b6f54-x2k9q"
SLOW = slowed(MODELS["dense"], "more_bytes", 1.45, 3.5)
RATES = [2, 3, 4, 5] * 20


def minute(number):
    return START + 60 * number


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    server = Simulated().run(80, RATES)
    server.costs = SLOW
    series, load = new_series(), server.run(80, RATES).load()
    vllm(series, load, POD, case="slow")
    # Prometheus itself has no samples for half an hour.
    vllm(series, load[(load.end <= minute(100)) | (load.end > minute(130))], POD, case="hole")
    vllm(series, load[:100], POD, case="deleted", cluster="a")
    Scraper(series, load, {"cluster": "a", "case": "deleted"}).gauge("up", 1)
    vllm(series, load, POD, case="cluster", cluster="b")
    vllm(series, load[:100], POD, case="cluster", cluster="c")
    vllm(series, load[:80], "chat-primary-5f6b7c9d88-m4p7z", case="flagger")
    canary = Simulated(SLOW, start=minute(60)).run(20, 3).load()
    vllm(series, canary, POD, case="flagger")
    vllm(series, load[:80], "chat-5f6b7c9d88-m4p7z", case="renamed", model_name="old")
    vllm(series, canary, POD, case="renamed")
    vllm(series, load[:80], "chat-5f6b7c9d88-m4p7z", case="replaced", model_name="old")
    vllm(series, load[80:], POD, case="replaced")
    vllm(series, load[140:], "chat-6c8d7f9b65-q8w2r", case="replaced")
    with holding("prometheus", tmp_path_factory.mktemp("service"), series) as url:
        yield url


def verdicts(metrics):
    return {
        (x.name, *x.labels.values()): x.value for x in metrics.samples if "workload" in x.labels
    }


def test_a_workload_shows_that_it_has_no_baseline_then_passes_and_then_pages(url):
    with started(url, "case=slow") as passes:
        assert passes.metrics().value("fleet_stale") == 1
        early, healthy, slow = (passes.at(minute(each)) for each in (10, 80, 94))
    assert [x.value("workload_judged") for x in (early, healthy, slow)] == [0, 1, 1]
    assert [x.value("workload_slower") for x in (early, healthy, slow)] == [None, 0, 1]
    assert early.value("workload_replicas_needed") is None
    assert early.value("workload_rollout_slowdown_ratio") is None
    assert healthy.value("workload_replicas_needed") >= 1
    assert healthy.value("workload_rollout_slowdown_ratio") == pytest.approx(1, abs=0.05)
    labels = {"workload_namespace": "prod", "workload": "chat", "revision": "7d9c8b6f54"}
    assert slow.value("workload_slowdown_ratio", **labels, model="m") == pytest.approx(1.45, 0.1)
    assert slow.value("workload_slower_since_timestamp_seconds") == pytest.approx(
        minute(80), abs=60
    )


def test_a_restart_gives_the_same_answers(url):
    with started(url, "case=slow") as passes:
        for each in range(118, 150, 3):
            running = passes.at(minute(each))
    with started(url, "case=slow") as passes:
        assert verdicts(passes.at(minute(148))) == verdicts(running)
    assert running.value("workload_slower") == 1


@pytest.mark.parametrize("fault", ["down", "partial", "slow"])
@pytest.mark.parametrize(("before", "slower"), [(80, 0), (95, 1)])
def test_a_failing_prometheus_clears_no_page_and_passes_no_gate(
    url, monkeypatch, fault, before, slower
):
    with started(url, "case=slow") as passes:
        good = passes.at(minute(before))
        with monkeypatch.context() as patch:
            if fault == "down":
                closed = replace(passes.client.server, url=f"http://127.0.0.1:{free_port()}")
                patch.setattr(passes.client, "server", closed)
            elif fault == "partial":
                empty = b'{"data": {"result": []}, "warnings": ["a store did not answer"]}'
                parse = client.parse_table
                patch.setattr(client, "parse_table", lambda _, times: parse(empty, times))
            passes.clock.now += 180
            stale = passes.metrics() if fault == "slow" else passes.at(minute(before + 14))
        after = passes.at(minute(before + 15))
    assert (stale.value("fleet_stale"), stale.value("workload_stale")) == (1, 1)
    assert stale.value("workload_slower") == slower
    for kept in ("workload_slowdown_ratio", "fleet_last_success_timestamp_seconds"):
        assert stale.value(kept) == good.value(kept)
    assert stale.value("workload_rollout_slowdown_ratio") is None
    assert stale.value("workload_rollout_conclusive") == 0
    assert (after.value("fleet_stale"), after.value("workload_slower")) == (0, 1)


def test_a_prometheus_that_loses_its_last_minutes_unawares_does_not_clear_a_new_page(
    url, monkeypatch
):
    with started(url, "case=slow") as passes:
        paged = next(x for x in range(86, 95) if passes.at(minute(x)).value("workload_slower"))
        parse = client.parse_table
        empty = b'{"data": {"result": []}}'
        monkeypatch.setattr(client, "parse_table", lambda _, times: parse(empty, times))
        found = [passes.at(minute(paged + each)) for each in (1, 3, 10)]
    assert [each.value("workload_slower") for each in found] == [1, 1, 1]
    assert found[1].value("fleet_stale") == 1


def test_a_page_holds_through_a_time_for_which_prometheus_has_no_samples(url):
    with started(url, "case=hole") as passes:
        found = [passes.at(minute(each)) for each in (100, 105, 129, 131, 135)]
    assert [each.value("workload_slower") for each in found] == [1] * 5
    assert [each.value("fleet_stale") for each in found] == [0, 1, 1, 0, 0]
    assert found[2].value("workload_replicas_needed") is None


def test_a_prometheus_with_no_engine_in_it_does_not_pass_for_a_healthy_fleet(url):
    with started(url, "case=misspelt") as passes:
        found = passes.at(minute(100))
        assert "Check the URL and --selector" in passes.service.state().fault
    assert (found.value("fleet_stale"), found.value("fleet_workloads")) == (1, 0)


def test_a_workload_that_cannot_be_assessed_shows_as_stale_also_after_a_restart(url, monkeypatch):
    monkeypatch.setattr("gpu_regime.fleet.service.app.assess_among", lambda *_: 1 / 0)
    with started(url, "case=slow") as passes:
        found = passes.at(minute(100))
    assert (found.value("workload_stale"), found.value("workload_judged")) == (1, 0)


def test_a_deleted_workload_goes_and_a_cluster_that_is_cut_off_stays(url):
    with started(url, "case=deleted") as passes:
        late, gone = passes.at(minute(110)), passes.at(minute(125))
    assert (late.value("workload_slower"), late.value("workload_stale")) == (1, 1)
    assert (late.value("fleet_stale"), gone.value("fleet_stale"), verdicts(gone)) == (0, 0, {})
    with started(url, "case=cluster") as passes:
        found = passes.at(minute(150))
    assert [found.value("workload_stale", cluster=each) for each in "bc"] == [0, 1]
    assert found.value("workload_slower", cluster="c") == 1


@pytest.mark.parametrize("case", ["flagger", "renamed"])
def test_a_canary_is_held_to_its_primary_or_to_its_model_under_an_older_name(url, case):
    with started(url, f"case={case}") as passes:
        gates = passes.at(minute(80)).series("workload_rollout_slowdown_ratio")
    assert {x.labels["revision"]: x.value > 1.3 for x in gates} == {
        "7d9c8b6f54": True,
        "5f6b7c9d88": False,
    }


def test_a_slower_model_under_a_new_name_pages_and_goes_on_beside_its_next_revision(url):
    for at, pages in ((95, [1]), (135, [1]), (160, [1, 1])):
        with started(url, "case=replaced") as passes:
            found = passes.at(minute(at)).series("workload_slower", model="m")
        assert [each.value for each in found] == pages


def test_the_config_sets_the_target_and_accepts_a_slowdown(url, tmp_path):
    config = tmp_path / "config.yaml"
    since = datetime.fromtimestamp(minute(81), UTC).isoformat()
    config.write_text(
        "workloads:\n- {workload: chat, token_time_target: 40ms}\n"
        f"- {{model: m, baseline_since: '{since}'}}"
    )
    with started(url, "case=slow", config) as passes:
        found = passes.at(minute(160))
    assert found.value("workload_slower") == 0
    assert found.value("workload_token_time_target_seconds") == 0.04


def test_the_demo_serves_its_verdicts_and_keeps_its_last_good_config(tmp_path):
    config, address = tmp_path / "config.yaml", f"127.0.0.1:{free_port()}"
    config.write_text("workloads: [{workload: '*', token_time_target: 90ms}]")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path):
        try:
            with opener.open(f"http://{address}{path}", timeout=LIMIT_SECONDS) as reply:
                return reply.read().decode()
        except OSError:
            return ""

    command = [GPU_REGIME, "fleet", "--demo", "--config", config, "--listen", address]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: "gpu_regime_fleet_stale 0" in get("/metrics"), "the first pass")
            config.write_text("workloads: [{workload: '*', token_time_target: soon}]")
            process.send_signal(signal.SIGHUP)
            wait_until(lambda: "reload_successful 0.0" in get("/metrics"), "the refusal")
            metrics, page = Metrics(get("/metrics")), get("/")
        finally:
            process.terminate()
        assert process.wait(LIMIT_SECONDS) == 0
        assert "workloads[0].token_time_target" in process.stderr.read()
    assert {x.value for x in metrics.series("workload_token_time_target_seconds")} == {0.09}
    (slower,) = (each for each in metrics.series("workload_slower") if each.value)
    assert slower.labels["workload"] in page
    assert metrics.total("workload_saturated") >= 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "either --prometheus URL or --demo"),
        (("--demo", "--config", "missing.yaml"), "missing.yaml"),
    ],
)
def test_bad_usage_exits_2_with_its_cause(arguments, cause):
    done = subprocess.run(
        [GPU_REGIME, "fleet", *arguments], capture_output=True, text=True, check=False
    )
    assert (done.returncode, cause in done.stderr) == (2, True)


def test_the_manual_lists_every_metric():
    manual = (ROOT / "docs/how-to/fleet.md").read_text()
    rows = (f"| `{name}` | {text} |" for name, text in WORKLOAD_METRICS.items())
    assert [each for each in rows if each not in manual] == []
