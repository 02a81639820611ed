"""The rules that read the fleet service, on its series as two copies would export them."""

from tests.support.rule_cases import GONE, H100, REGRESSED, SERVING, Case, node
from tests.support.rulers import selector_of

SLOWER, REGRESSED_PAGE, DOWN = "GpuDecodeSlower", "GpuDecodeDramRegressed", "GpuRegimeFleetDown"
SATURATED, REPLICA = "GpuWorkloadSaturated", "GpuReplicaSlow"
GATE = "rollout:gpu_regime_decode_slowdown:conclusive"
CHAT = {"workload_namespace": "prod", "workload": "chat", "model": "llama", "gpu_model": H100}


def target(copy):
    return {"job": "gpu-regime-fleet", "instance": f"{copy}:10941", "pod": copy}


def own(name, timeline, copies="ab", **labels):
    return {selector_of({"__name__": name} | target(each) | labels): timeline for each in copies}


def verdict(name, timeline, copies="ab", **labels):
    return own(f"gpu_regime_workload_{name}", timeline, copies, **(CHAT | labels))


def stale(timeline, copies="ab", **labels):
    return own("gpu_regime_fleet_stale", timeline, copies, **labels)


def slower(timeline, copies="ab", **labels):
    labels = {"revision": "v2"} | labels
    words = {"cause": "prefill", "reason": "prefill is slower", "first_step": "Roll it back."}
    while_slower = {minute: value or GONE for minute, value in timeline.items()}
    return verdict("slower", timeline, copies, **labels) | verdict(
        "slower_info", while_slower, copies, **labels, **words
    )


def test_two_copies_make_one_page_with_its_figure_cause_and_first_step(tmp_path):
    ratio = verdict("slowdown_ratio", {0: 1.0, 5: 1.42, 8: GONE}, revision="v2")
    case = Case({}, stale({0: 0}) | slower({0: 0, 5: 1, 12: 0}) | ratio)
    case.silent(SLOWER, until=4)
    case.firing(SLOWER, 5, 11)
    case.silent(SLOWER, since=12, until=15)
    for minute, figure in ((6, "1.42 times"), (9, "not yet seen to be back at")):
        case.reads(
            SLOWER,
            minute,
            CHAT | {"revision": "v2", "severity": "critical"},
            "Decode of prod/chat revision v2 is slower",
            f"At like load, the inter-token latency of chat is {figure} its baseline's. "
            "Cause: prefill is slower. Roll it back.",
        )
    case.run(tmp_path)


def test_no_restart_or_outage_ends_a_page_or_brings_back_one_that_has_ended(tmp_path):
    health = stale({0: 0, 10: GONE, 40: 1, 45: 0})
    case = Case(
        {},
        health
        | slower({0: 1, 10: GONE, 45: 1}, workload="held")
        | slower({0: 1, 5: GONE}, workload="rolled back")
        | slower({0: 1, 10: GONE}, workload="rolled back meanwhile"),
    )
    case.firing(SLOWER, 1, 50, workload="held")
    case.silent(SLOWER, since=5, until=50, workload="rolled back")
    case.firing(SLOWER, 1, 44, workload="rolled back meanwhile")
    case.silent(SLOWER, since=45, until=50, workload="rolled back meanwhile")
    case.run(tmp_path)


def test_a_fresh_copy_overrules_a_stale_one_and_no_other_clusters_service_does(tmp_path):
    east, west = {"cluster": "east"}, {"cluster": "west"}
    case = Case(
        {},
        stale({0: 0, 5: 1}, "a", **east)
        | slower({0: 1}, "a", **east)
        | verdict("replica_slowdown_ratio", {0: 1.3}, "a", replica="chat-7", **east)
        | stale({0: 0}, "b", **east)
        | slower({0: 1, 10: 0}, "b", **east)
        | slower({0: 1}, "b", exported_cluster="north", **east)
        | stale({0: 0, 5: GONE}, "c", **west)
        | slower({0: 1, 5: GONE}, "c", **west),
    )
    case.firing(SLOWER, 1, 9, **east)
    case.silent(SLOWER, since=10, until=25, **east)
    case.firing(REPLICA, 1, 4)
    case.silent(REPLICA, since=5, until=25)
    case.firing(SLOWER, 1, 25, cluster="north")
    case.firing(SLOWER, 1, 25, **west)
    case.firing(DOWN, 21, 25)
    case.firing(DOWN, 21, 25, **west)
    case.run(tmp_path)


def test_one_regression_pages_once_and_the_daemons_page_covers_what_is_not_judged(tmp_path):
    names = ("judged", "slower", "no baseline", "accepted")
    nodes = {
        name: {0: node(SERVING.but(workload=name)), 35: node(REGRESSED.but(workload=name))}
        for name in names
    }
    case = Case(
        nodes,
        stale({0: 0, 55: 1})
        | slower({0: 0}, workload="judged")
        | verdict("stale", {0: 0, 55: 1}, workload="judged")
        | slower({0: 0, 45: 1}, workload="slower")
        | slower({0: 0, 40: GONE}, workload="accepted")
        | verdict("judged", {0: 0}, workload="no baseline"),
    )
    case.firing(REGRESSED_PAGE, 50, 70, workload="no baseline")
    case.silent(REGRESSED_PAGE, until=70, workload="slower")
    for name in ("judged", "accepted"):
        case.silent(REGRESSED_PAGE, until=64, workload=name)
    case.firing(REGRESSED_PAGE, 66, 70, workload="judged")
    case.run(tmp_path)


def test_it_says_when_the_service_is_missing_down_stale_or_finds_nothing(tmp_path):
    needs = (
        "GpuDecodeSlower, GpuReplicaSlow, GpuWorkloadSaturated and the rollout gates need "
        "gpu-regime fleet. "
    )
    absent = (
        "It is not installed, or cannot be scraped. Set the chart's fleet.prometheusUrl, or read "
        "the target's error in Prometheus."
    )
    unread = (
        "It cannot read Prometheus, so its verdicts are stale. Read its log, which has the cause."
    )
    empty = "It finds no engine's series. Check its Prometheus URL and selector."
    decoding = {"a": {0: node(SERVING)}}
    for nodes, series, cause in (
        (decoding, {}, absent),
        ({}, own("up", {0: 0}), absent),
        ({}, stale({0: 0, 1: GONE}), absent),
        ({}, stale({0: 1}), unread),
        (decoding, stale({0: 0}) | own("gpu_regime_fleet_workloads", {0: 0}), empty),
        ({}, stale({0: 1}) | own("gpu_regime_fleet_workloads", {0: 0}), empty),
    ):
        case = Case(nodes, series)
        case.silent(DOWN, until=14)
        case.silent("GpuRegimeExporterDown", until=18)
        summary = "The fleet service is not judging workloads"
        case.reads(DOWN, 18, {"severity": "warning"}, summary, needs + cause)
        case.run(tmp_path)


def test_a_restart_or_one_copy_of_two_that_is_down_warns_of_nothing(tmp_path):
    series = stale({0: 0, 5: GONE, 7: 1, 12: 0}, "a") | own("up", {0: 0}, "b")
    case = Case({"a": {0: node(SERVING)}}, series | own("gpu_regime_fleet_workloads", {0: 1}))
    case.silent(DOWN, until=30)
    case.run(tmp_path)


def test_a_workload_whose_series_stop_arriving_shows_and_a_deleted_one_does_not(tmp_path):
    deleted = verdict("stale", {0: 0, 5: 1, 28: GONE}, workload="deleted")
    cut_off = verdict("stale", {0: 0, 30: 1}, cluster="west")
    case = Case({}, stale({0: 0}) | deleted | cut_off)
    case.silent(DOWN, until=58)
    case.firing(DOWN, 61, 65, cluster="west")
    case.run(tmp_path)


def test_saturation_a_slow_replica_and_a_bad_config_each_warn_once_through_a_restart(tmp_path):
    during = {2: 1, 10: GONE, 16: 1, 20: GONE}
    replica = {"revision": "v1", "replica": "chat-7", "workload_pod": "chat-7", "node": "n7"}
    case = Case(
        {},
        stale({0: 0, 10: GONE, 12: 1, 16: 0})
        | own("gpu_regime_config_last_reload_successful", {20: 0})
        | verdict("saturated", {0: 0} | during | {20: 0})
        | verdict("saturated_info", during, shortage="kv_cache", first_step="Add memory.")
        | verdict("replica_slowdown_ratio", during | {2: 1.3, 16: 1.3}, **replica)
        | verdict("replica_slow_info", during, reason="heat", first_step="Move it.", **replica),
    )
    for alert in (SATURATED, REPLICA):
        case.firing(alert, 7, 19)
        case.silent(alert, since=20, until=25)
    case.firing("GpuRegimeConfigReloadFailed", 31, 32)
    case.reads(
        SATURATED,
        8,
        CHAT | {"severity": "warning"},
        "Requests queue at prod/chat",
        "Requests for chat wait in a queue, so their first token is late. Shortage: kv_cache. "
        "Add memory.",
    )
    case.reads(
        REPLICA,
        8,
        CHAT | replica | {"severity": "warning"},
        "A replica of prod/chat on n7 is slow",
        "At like load, the inter-token latency of chat-7 is 1.30 times that of the other replicas "
        "of chat. Cause: heat. Move it.",
    )
    case.run(tmp_path)


def test_a_workload_that_serves_and_gets_no_baseline_shows(tmp_path):
    series = {}
    for name, judged, rate in (("blind", 0, 5), ("idle", 0, 0), ("new", 1, 5)):
        series |= verdict("judged", {0: 0, 60: judged}, workload=name)
        series |= verdict("requests_per_second", {0: rate}, workload=name)
    case = Case({}, series, every_minutes=2)
    case.silent("GpuDecodeNotObservable", until=140)
    case.firing("GpuDecodeNotObservable", 150, 160)
    case.firing("GpuDecodeNotObservable", 150, 160, workload="blind", reason="no_baseline")
    case.run(tmp_path)


def test_the_gate_has_no_figure_while_stale_or_while_a_slowdown_could_hide(tmp_path):
    series = stale({0: 0, 5: 1})
    for name, ratio, other_model in (("same", 1, 1), ("unsure", 1, 0), ("slower", 1.5, 0)):
        series |= verdict("rollout_slowdown_ratio", {0: ratio}, workload=name)
        series |= verdict("rollout_conclusive", {0: other_model}, workload=name, model="other")
    case = Case({}, series)
    case.expect(f'sum({GATE}{{workload="same"}})', 4, 1)
    case.expect(f'sum({GATE}{{workload="slower"}})', 4, 1.5)
    case.expect(f"count({GATE})", 4, 2)
    case.expect(f"count({GATE}) or vector(0)", 5, 0)
    case.run(tmp_path)
