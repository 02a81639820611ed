"""Histories in the shape of public bug reports, each a cluster of its own in one real server.

A case fills the lab, yields, and is then given its rows by workload and a way to ask for the
whole report on its own cluster.
"""

import csv
import functools
import json
import re
from itertools import product

import pytest

from tests.support.history import SERVERS, START, holding, report_on, run_report
from tests.support.history_lab import (
    A100,
    CHAT,
    END,
    FIRST,
    FREE,
    IDLE,
    NEW_NAMES,
    OLD_NAMES,
    SECOND,
    STARVED,
    TIMES,
    TRAIN,
    Lab,
    held,
)

pytestmark = pytest.mark.xdist_group("history_cases")

A, B, C = "7d9c8b6f54", "5f6b7c9d88", "66b7c9d844"
POD = f"chat-{A}-x2k9q"
IN_MIG = (*TRAIN[:3], None, None, 280)
CASES = []


def case(function):
    CASES.append(function)
    return function


def near(value, share=0.01):
    return pytest.approx(value, rel=share, abs=0.01)


def gaps(report):
    return {each["id"]: each["text"] for each in report["data_gaps"]}


@case
def a_finished_pod_lingers(lab):
    lab.gpu(TRAIN, 0, FIRST, **held("ml", "job-bcdfg"))
    lab.gpu(IDLE, 0, SECOND, **held("ml", "job-bcdfg"))
    # On the second GPU, the next job has begun beside it.
    lab.gpu(TRAIN, 1, **held("ml", "job-bcdfg"))
    lab.gpu(TRAIN, 1, SECOND, **held("ml", "next-0"))
    phase = {"namespace": "ml", "pod": "job-bcdfg", "phase": "Succeeded"}
    lab.put("kube_pod_status_phase", phase, lambda at: int(at in SECOND))
    rows, whole = yield
    assert (rows["job"]["gpu_hours"], rows["next"]["gpu_hours"]) == (near(2), near(1))
    assert rows["job"]["reclaimable_gpu_hours"] == near(0)
    assert whole()["unallocated_gpu_hours"] == near(1)


@case
def short_jobs_leave_the_gpu_and_their_finished_pods_remain(lab):
    for number, letter in enumerate("bcdfghjklmnp"):
        first, pod = 20 * number + 3, f"job-bcdf{letter}"
        times = TIMES[first:][:4]
        lab.gpu(TRAIN, 0, times, **held("ml", pod))
        for phase, replica in product(("Succeeded", "Failed"), "ab"):
            labels = {"namespace": "ml", "pod": pod, "phase": phase, "replica": replica}
            lab.put("kube_pod_status_phase", labels, int(phase == "Failed"), TIMES[first:])
            lab.put("kube_pod_status_phase", labels, 0, times)
    lab.gpu(IDLE, 0, [at for n, at in enumerate(TIMES) if not 3 <= n % 20 < 7], **FREE)
    rows, _ = yield
    assert (rows["job"]["gpu_hours"], rows["job"]["energy_kwh"]) == (near(0.4), near(0.272))


@case
def kube_state_metrics_is_scraped_without_honor_labels(lab):
    lab.gpu(TRAIN, 0, FIRST, **held("ml", "x-bcdfg"))
    lab.gpu(IDLE, 0, SECOND, **held("ml", "x-bcdfg"))
    pod = held("ml", "x-bcdfg") | {"namespace": "kube-system", "pod": "kube-state-metrics-0"}
    lab.put("kube_pod_status_phase", pod | {"phase": "Succeeded"}, lambda at: int(at in SECOND))
    lab.put("kube_pod_owner", pod | {"owner_kind": "Job", "owner_name": "tune"}, 1)
    rows, whole = yield
    assert (rows["tune"]["gpu_hours"], whole()["unallocated_gpu_hours"]) == (near(1), near(1))


@case
def a_finished_pod_lingers_until_its_name_is_reused(lab):
    lab.gpu(TRAIN, 0, **held("ml", "train-0"))
    lab.gpu(IDLE, 0, TIMES[100:160], **held("ml", "train-0"))
    for uid, times in ("a", TIMES[:160]), ("b", TIMES[160:]):
        phase = {"namespace": "ml", "pod": "train-0", "phase": "Failed", "uid": uid}
        lab.put("kube_pod_status_phase", phase, lambda at: int(at in TIMES[100:160]), times)
    rows, _ = yield
    assert (rows["train"]["gpu_hours"], rows["train"]["hours"]["idle"]) == (near(1.5), near(0))


@case
def a_finished_pod_lingers_until_the_next_begins(lab):
    lab.gpu(TRAIN, 0, TIMES[:60], **held("ml", "job-bcdfg"))
    lab.gpu(IDLE, 0, TIMES[60:90], **held("ml", "job-bcdfg"))
    lab.gpu(TRAIN, 0, TIMES[90:], **held("ml", "next-0"))
    phase = {"namespace": "ml", "pod": "job-bcdfg", "phase": "Succeeded"}
    lab.put("kube_pod_status_phase", phase, lambda at: int(at >= TIMES[60]))
    _, whole = yield
    assert (whole()["unallocated_gpu_hours"], whole()["energy_kwh"]) == (near(0.25), near(1.208))


@case
def some_series_of_a_gpu_lack_the_cluster_label(lab):
    own, work = lab.cluster, [(at, "train", "compute", 680) for at in TIMES]
    # For each GPU, the clusters on dcgm-exporter's series and on the daemon's.
    gpus = ((own, None), ()), ((), (own, None)), ((own,), (None,)), ((None,), (own,))
    for number, (dcgm, daemon) in enumerate(gpus, 100):
        for lab.cluster in dcgm:
            lab.gpu(TRAIN, number, **held("ml", "train-0"))
        for lab.cluster in daemon:
            lab.daemon(work, number)
    rows, _ = yield
    assert (rows["train"]["gpu_hours"], rows["train"]["energy_kwh"]) == (near(8), near(5.44))


@case
def time_slices_have_their_own_utilisation_also_under_a_selector(lab):
    lab.gpu((None, None, None, 98, None, None), **FREE)
    for vgpu, (space, pod, busy) in enumerate([("ml", "asleep-0", 0), ("web", "busy-0", 98)], 1):
        lab.gpu((*TRAIN[:3], busy, *TRAIN[4:]), vgpu=vgpu, **held(space, pod))
    rows, whole = yield
    assert (rows["asleep"]["regime"], rows["busy"]["regime"]) == ("idle", "compute")
    alone = whole('exported_namespace="web"')
    assert [(x["regime"], x["gpu_hours"]) for x in alone["workloads"]] == [("compute", near(1))]
    assert alone["gpu_hours"] == near(1)
    assert [x["regime"] for x in whole('exported_namespace="ml"')["workloads"]] == ["idle"]


@case
def time_slices_that_fill_a_gpu_leave_no_gaps(lab):
    for number, shares in enumerate([(60, 38), (49, 49)]):
        for vgpu, (space, busy) in enumerate(zip(("ml", "web"), shares, strict=True)):
            figures = (*TRAIN[:3], busy, *TRAIN[4:])
            lab.gpu(figures, number, vgpu=str(vgpu), **held(space, f"{space}{number}-0"))
    for vgpu in "01":  # These repeat the GPU's figure.
        lab.gpu(STARVED, 2, vgpu=vgpu, **held("batch", f"starved-{vgpu}"))
    rows, whole = yield
    assert rows.pop("starved")["gap_gpu_hours"] == near(2 * (1 - 0.38))
    for row in (*rows.values(), *whole('exported_namespace="web"')["workloads"]):
        assert (row["regime"], row["reclaimable_gpu_hours"]) == ("compute", 0)


@case
def mig_counters_read_zero_at_full_power(lab):
    mig = {"modelName": A100, "GPU_I_ID": 1, "GPU_I_PROFILE": "7g.80gb"}
    lab.gpu((0, 0, 0, None, None, 380), **mig, **held("ml", "train-0"))
    rows, _ = yield
    assert (rows["train"]["regime"], rows["train"]["reclaimable_gpu_hours"]) == ("unknown", 0)


@case
def mig_slices_are_left_over_and_one_rests_beside_others(lab):
    for number in range(3, 7):
        figures = IN_MIG if number > 3 else (0, 0, 0, *IN_MIG[3:])
        mig = {"modelName": A100, "GPU_I_ID": number, "GPU_I_PROFILE": "1g.20gb"}
        lab.gpu(figures, **mig, **held("ml", f"m{number}-0"))
    rows, whole = yield
    assert (rows["m3"]["regime"], rows["m4"]["regime"]) == ("idle", "compute")
    assert (whole()["gpu_hours"], whole()["energy_kwh"]) == (near(2), near(0.56))


@case
def a_small_mig_instance_caps_the_figures_of_a_larger_one(lab):
    capped = (*(each / 3 for each in IN_MIG[:3]), *IN_MIG[3:])
    lab.gpu(capped, GPU_I_ID=1, GPU_I_PROFILE="3g.40gb", **held("ml", "large-0"))
    lab.gpu(IN_MIG, GPU_I_ID=2, GPU_I_PROFILE="1g.10gb", **held("ml", "small-0"))
    rows, _ = yield
    assert (rows["large"]["regime"], rows["small"]["regime"]) == ("unknown", "compute")


@case
def a_mig_id_is_reused(lab):
    for times, profile, pod in (FIRST, "4g.40gb", "a-0"), (SECOND, "3g.40gb", "b-0"):
        lab.gpu(IN_MIG, 0, times, GPU_I_ID=1, GPU_I_PROFILE=profile, **held("ml", pod))
    rows, _ = yield
    assert (rows["a"]["gpu_hours"], rows["b"]["gpu_hours"]) == (near(4 / 7), near(3 / 7))


@case
def the_exporter_freezes(lab):
    lab.gpu(TRAIN, 0, TIMES[:40], **held("ml", "nb-0"))
    last = (0.99731, 0.71844, 0.30917, 100, 40, 677.214)
    lab.gpu(last, 0, TIMES[40:], moves=False, **held("ml", "nb-0"))
    rows, whole = yield
    assert rows["nb"]["hours"]["unknown"] > 1.3
    assert {"frozen_exporter", "no_power"} <= gaps(whole()).keys()


@case
def the_exporter_freezes_for_an_hour_or_less(lab):
    last = (0.99731, 0.71844, 0.30917, 100, 40, 677.214)
    for number, (name, frozen) in enumerate({"hour": TIMES[53:173], "less": TIMES[87:137]}.items()):
        lab.gpu(TRAIN, number, **held("ml", f"{name}-0"))
        lab.gpu(last, number, frozen, moves=False, **held("ml", f"{name}-0"))
    rows, _ = yield
    unknown = [rows[name]["hours"]["unknown"] for name in ("hour", "less")]
    assert unknown == pytest.approx([1, 25 / 60], abs=0.02)


@case
def replicas_of_prometheus_are_down_at_different_times(lab):
    turns = ("own", "compute", 680), (None, "idle", 75)
    for replica, late in ("a", 0), ("b", 8):
        up = [at for n, at in enumerate(TIMES) if (n + late) % 16 >= 6]
        lab.gpu(TRAIN, 0, up, replica=replica, **held("ml", "long-0"))
        lab.gpu(
            TRAIN, 1, [at for at in up if at % 900 < 300], replica=replica, **held("ml", "cron-0")
        )
        lab.gpu(IDLE, 1, [at for at in up if at % 900 >= 300], replica=replica, **FREE)
        lab.daemon([(at, *turns[at in SECOND]) for at in up], 2, replica=replica)
    rows, whole = yield
    assert [rows[name]["gpu_hours"] for name in ("long", "cron", "own")] == near([2, 2 / 3, 1])
    assert (rows["long"]["energy_kwh"], whole()["gpu_hours"]) == (near(1.36), near(6))
    assert not {"hole", "unscraped"} & gaps(whole()).keys()


@case
def replicas_of_prometheus_scrape_at_different_moments(lab):
    for early in (0, 7, 14, 21):
        lab.gpu(TRAIN, 0, [at - early for at in TIMES], replica=f"r{early}", **held("ml", "a-0"))
    rows, _ = yield
    assert rows["a"]["gpu_hours"] == pytest.approx(2, abs=30 / 3600)


@case
def a_selector_spells_the_owner_as_one_kind_of_series_does(lab):
    for number, namespace in enumerate(("prod", "test")):
        lab.gpu(CHAT, number, **held(namespace, POD))
        lab.vllm(namespace=namespace, pod=POD)
    _, whole = yield
    for label in ("exported_namespace", "namespace"):
        (row,) = whole(f"{label}=prod")["workloads"]
        assert (row["namespace"], row["gpu_hours"]) == ("prod", near(2))
        assert row["token_seconds"] == pytest.approx(0.01)


@case
def users_name_their_pods_and_containers_like_an_exporter(lab):
    pods = {"train-0": "ml", "onnx-bcdfg": "ml", "gpu-stats-bcdfg": "monitoring"}
    for number, (pod, namespace) in enumerate(pods.items()):
        lab.gpu(IDLE, number, namespace=namespace, pod=pod, container="exporter")
    # `up` tells which pod was scraped, whatever the names suggest.
    target = {"instance": "10.0.0.2:9400", "container": "exporter"}
    lab.gpu(IDLE, 3, namespace="ml", pod="gpu-burn-bcdfg", **target)
    lab.gpu(IDLE, 4, namespace="monitoring", pod="telemetry-bcdfg", **target)
    lab.put("up", {"namespace": "monitoring", "pod": "telemetry-bcdfg", **target}, 1)
    rows, _ = yield
    assert rows.keys() == {"train", "onnx", "gpu-burn"}


@case
def only_the_engines_are_scraped(lab):
    lab.vllm(TIMES[:160], namespace="prod", pod=POD)
    lab.vllm(TIMES[160:], 0.02, namespace="prod", pod=f"chat-{B}-m4p7c")
    rows, whole = yield
    for row in (rows["chat"], *whole()["workloads"]):
        assert f"roll back to {A}" in row["first_step"]
        assert [x["inter_token_seconds"] for x in row["revisions"]] == pytest.approx([0.01, 0.02])
        assert (row["gpu_hours"], row["regime"], row["energy_kwh"]) == (None, "unknown", None)
    assert [each["alert"] for each in whole()["would_have_fired"]] == ["GpuDecodeSlower"]
    assert gaps(whole()).keys() == {"engines_not_joined"}


@case
def the_exporter_has_another_name(lab):
    job = {"job": "gpu-metrics", "service": "gpu-metrics"}
    lab.gpu(TRAIN, 0, **job, namespace="ml", pod="train-0", container="main")
    lab.gpu(IDLE, 1, **job, namespace="monitoring", pod="gpu-metrics-bcdfg", container="main")
    rows, _ = yield
    assert rows.keys() == {"train"}


@case
def nothing_tells_the_exporters_pod_from_an_idle_job(lab):
    job = {"job": "odd", "namespace": "ml"}
    lab.gpu(TRAIN, 0, **job, pod="train-bcdfg")
    lab.gpu(IDLE, 1, **job, pod="nb-0")
    lab.gpu(IDLE, 2, **job, pod="telemetry-bcdfg")
    lab.gpu(TRAIN, 2, TIMES[:1], **job, pod="telemetry-bcdfg")  # DCGM's means lag behind a job
    lab.gpu(IDLE, 5, **job, pod="rare-bcdfg")
    lab.gpu(TRAIN, 5, TIMES[100:130], **job, pod="rare-bcdfg")
    # The second job gives a free GPU no pod, so each of its pods is an owner.
    lab.gpu(IDLE, 3, job="plain")
    lab.gpu(IDLE, 4, job="plain", namespace="ml", pod="stuck-bcdfg")
    rows, whole = yield
    assert rows.keys() - {"n1"} == {"train", "nb", "rare", "stuck"}
    assert whole()["unallocated_gpu_hours"] == near(4)
    assert "Idle pods of ml/telemetry count" in gaps(whole())["exporter_pod"]


@case
def owners_have_older_or_half_renamed_labels(lab):
    lab.gpu(IDLE, 0, pod_name="old-0", pod_namespace="ml")
    lab.gpu(CHAT, 1, namespace="gpu-operator", exported_namespace="prod", pod=POD)
    lab.vllm(prefix="kserve_vllm:", namespace="prod", pod=POD)
    rows, _ = yield
    assert (rows["old"]["namespace"], rows["old"]["reclaimable_gpu_hours"]) == ("ml", near(2))
    assert rows["chat"]["token_seconds"] == pytest.approx(0.01)


@case
def a_pod_has_two_engines_and_one_has_a_copy(lab):
    for number in range(2):
        lab.gpu(CHAT, number, **held("prod", POD))
    lab.vllm(namespace="prod", pod=POD)
    lab.vllm(namespace="prod", pod=POD, prometheus_replica="b")
    lab.vllm(step=0.02, namespace="prod", pod=POD, instance="p:8001", model_name="n")
    rows, _ = yield
    assert rows["chat"]["tokens_per_gpu_hour"] == near(8.64e6)


@case
def power_is_impossible_now_and_then(lab):
    figures = (*IDLE[:5], lambda at: 12 if at % 120 else 752)
    lab.gpu(figures, modelName="NVIDIA L4", **held("ml", "nb-0"))
    for number, watts in enumerate((65535, 0, -1), 1):
        figures = (*IDLE[:5], lambda at, watts=watts: watts if at in TIMES[4::3] else 12)
        lab.gpu(figures, number, modelName="NVIDIA L4", **held("ml", f"nb{number}-0"))
    rows, _ = yield
    assert [each["energy_kwh"] for each in rows.values()] == pytest.approx([0.024] * 4, rel=0.01)


@case
def some_gpus_have_no_power(lab):
    lab.gpu(TRAIN, 0, **held("ml", "a-0"))
    lab.gpu((*TRAIN[:5], None), 1, **held("ml", "b-0"))
    lab.gpu((*TRAIN[:5], 0), 2, **held("ml", "c-0"))
    rows, whole = yield
    assert rows["b"]["energy_kwh"] is rows["c"]["energy_kwh"] is None
    assert gaps(whole())["no_power"].startswith("67% of GPU-hours")


@case
def a_job_works_one_minute_in_five(lab):
    lab.gpu(TRAIN, 0, [at for at in TIMES if at % 300 < 60], **held("ml", "cron-0"))
    lab.gpu(IDLE, 0, [at for at in TIMES if at % 300 >= 60], **FREE)
    lab.daemon(
        [(at, *(("own", "compute", 680) if at % 300 < 60 else (None, "idle", 75))) for at in TIMES],
        number=1,
    )
    rows, _ = yield
    for row in (rows["cron"], rows["own"]):
        assert (row["hours"]["compute"], row["hours"]["idle"]) == (near(0.4), near(0))
        assert row["energy_kwh"] == near(0.272)


@case
def a_trainer_alternates_with_a_notebook(lab):
    turns = ("train", "compute", 680), ("nb", "idle", 75)
    lab.daemon([(at, *turns[at // 240 % 2]) for at in TIMES])
    rows, _ = yield
    assert (rows["train"]["hours"]["compute"], rows["nb"]["hours"]["idle"]) == (near(1), near(1))
    assert rows["nb"]["energy_kwh"] == near(0.075)


@case
def nodes_live_for_minutes_and_an_exporter_restarts(lab):
    for number in range(4):
        times = TIMES[50 * number + 7 :][:36]
        lab.gpu(TRAIN, number, times, **held("ml", f"spot-{number}"))
        lab.daemon([(at, "own", "compute", 680) for at in times], number + 10)
    for address, times in (("a", TIMES[:101]), ("b", TIMES[101:])):
        lab.gpu(TRAIN, 9, times, instance=address, **held("ml", "long-0"))
    rows, _ = yield
    assert [rows[name]["gpu_hours"] for name in ("spot", "own", "long")] == near([1.2, 1.2, 2])


@case
def the_history_spans_an_upgrade_to_dcgm_exporter_4_9(lab):
    only_util = (None, None, None, 100, None, 480)
    lab.gpu(CHAT, 0, FIRST, **held("ml", "both-0"))
    ratios = (*CHAT[:3], 1, 0.96, 480)
    lab.gpu(ratios, 0, SECOND, names=NEW_NAMES, Hostname="", hostname="n1", **held("ml", "both-0"))
    # DCGM 4.6 had the new name for utilisation, and gave percent under it.
    names = (*NEW_NAMES[:4], *OLD_NAMES[4:])
    lab.gpu(only_util, 1, names=names, **held("ml", "percent-0"))
    lab.gpu((None, None, None, 1, 0.96, 480), 2, names=NEW_NAMES, **held("ml", "ratio-0"))
    rows, _ = yield
    assert (rows["both"]["hours"]["memory"], rows["both"]["energy_kwh"]) == (near(2), near(0.96))
    assert rows["ratio"]["hours"]["memory"] == near(2)
    assert rows["percent"]["reclaimable_gpu_hours"] == 0


@case
def nothing_is_scraped_for_an_hour(lab):
    lab.gpu(TRAIN, 0, [*TIMES[:60], *TIMES[180:]], **held("ml", "train-0"))
    _, whole = yield
    assert (whole()["gpu_hours"], whole()["covered_seconds"]) == (near(1), near(3600))
    assert "00:30 to 2025-06-16 01:30 UTC" in gaps(whole())["hole"]


def serve(lab, revision, number, times, step, node="n1"):
    pod = f"chat-{revision}-m4p7{'bcd'[number]}"
    figures = (0.99, 0.09, lambda at: 0.0076 / (step(at) if callable(step) else step), 99, 80, 450)
    lab.gpu(figures, number, times, Hostname=node, **held("prod", pod))
    lab.vllm(times, step, namespace="prod", pod=pod)


@case
def a_canary_is_slow_after_an_aborted_one(lab):
    serve(lab, A, 0, TIMES, 0.01)
    serve(lab, B, 1, TIMES[60:110], 0.015)
    serve(lab, C, 2, TIMES[160:], 0.013)
    rows, whole = yield
    assert [
        x for x in whole()["would_have_fired"] if x["alert"] == "GpuDecodeSlower" and C in x["text"]
    ]
    assert f"roll back to {A}" in rows["chat"]["first_step"]
    assert rows["chat"]["revisions"][-1]["first_seen"] == pytest.approx(TIMES[160], abs=30)
    assert whole()["quiet_values"] is None


@case
def a_slow_revision_was_rolled_back(lab):
    serve(lab, A, 0, TIMES[:130], 0.01)
    serve(lab, B, 1, TIMES[130:190], 0.02)
    serve(lab, A, 2, TIMES[190:], 0.01)
    rows, _ = yield
    assert [(x["revision"], x["current"]) for x in rows["chat"]["revisions"]] == [
        (B, False),
        (A, True),
    ]
    assert "roll back" not in rows["chat"]["first_step"].lower()


@case
def a_revision_that_never_served_is_not_rolled_back_to(lab):
    serve(lab, A, 0, TIMES[:140], 0.01)
    lab.gpu(IDLE, 1, TIMES[135:150], **held("prod", f"chat-{B}-m4p7c"))
    serve(lab, C, 2, TIMES[150:], 0.02)
    rows, _ = yield
    assert f"roll back to {A}" in rows["chat"]["first_step"]


@case
def a_revision_that_was_slow_too_briefly_to_page_is_not_rolled_back_to(lab):
    serve(lab, A, 0, TIMES[:140], 0.01)
    serve(lab, B, 1, TIMES[140:146], 0.02)
    serve(lab, C, 2, TIMES[146:], 0.02)
    rows, whole = yield
    assert f"roll back to {A}" in rows["chat"]["first_step"]
    assert "hole" not in gaps(whole())


@case
def one_node_of_a_new_revision_is_bad(lab):
    for number, node in enumerate(("n1", "n2", "n3")):
        serve(lab, A, number, TIMES[:150], 0.01, node)
        serve(lab, B, number, TIMES[150:], 0.02 if node == "n3" else 0.01, node)
    rows, whole = yield
    assert "Replace this replica" in rows["chat"]["first_step"]
    assert "roll back" not in rows["chat"]["first_step"].lower()
    assert whole()["quiet_values"] is None


@pytest.fixture(scope="module")
def series():
    lab = Lab()
    for each in CASES:
        lab.cluster = each.__name__
        next(each(lab))
    return lab.series()


@pytest.fixture(scope="module", params=SERVERS)
def ask(request, series, tmp_path_factory):
    with holding(request.param, tmp_path_factory.mktemp("cases"), series) as url:
        yield functools.cache(functools.partial(report_on, url, START, END, "--step"))


@pytest.mark.parametrize("step", ["30s", "10m"])
@pytest.mark.parametrize("each", CASES)
def test_the_report_is_right(ask, step, each):
    def whole(*matchers):
        return ask(step, "--selector", ",".join((f"cluster={each.__name__}", *matchers)))

    rows = {x["workload"]: x for x in ask(step)["workloads"] if x["cluster"] == each.__name__}
    assert all(x["cluster"] for x in ask(step)["workloads"])
    checks = each(Lab())
    next(checks)
    with pytest.raises(StopIteration):
        checks.send((rows, whole))


@pytest.mark.parametrize("server", SERVERS)
def test_hours_are_whole_where_the_scrape_interval_changes(server, tmp_path):
    lab = Lab()
    plans = {"faster": (60, 15, 15), "slower": (15, 15, 60), "back": (30, 120, 30)}
    for lab.cluster, (first, second, third) in plans.items():
        one, two = START + 2640, START + 4680
        times = [*range(START + first, one, first), *range(one, two, second)]
        for pod in ("a-0", "b-0") if lab.cluster == "slower" else ("a-0",):
            lab.gpu(TRAIN, 0, [*times, *range(two, END + 1, third)], **held("ml", pod))
    with holding(server, tmp_path, lab.series()) as url:
        for name, step in product(plans, ("30s", "10m")):
            report = report_on(url, START, END, "--step", step, "--selector", f"cluster={name}")
            assert (report["gpu_hours"], report["energy_kwh"]) == (near(2), near(1.36)), (
                name,
                step,
            )
            assert not {"hole", "unscraped"} & gaps(report).keys()


def hours_and_costs(record):
    """Every one at any depth."""
    for key, value in record.items():
        if key.endswith(("hours", "cost")):
            yield from value.values() if isinstance(value, dict) else [value]
        elif isinstance(value, list):
            yield from (
                x for each in value if isinstance(each, dict) for x in hours_and_costs(each)
            )


@pytest.mark.parametrize("has_gpus", [False, True])
def test_an_engine_with_no_gpu_series_has_no_hours_and_no_cost(tmp_path, has_gpus):
    lab = Lab()
    lab.vllm(namespace="prod", pod=POD)
    lab.vllm(namespace="staging", pod=POD)
    if has_gpus:
        lab.gpu(IDLE, **held("ml", "nb-0"))
    with holding("prometheus", tmp_path, lab.series()) as url:
        options = "--prometheus", url, "--until", END, "--price", "2"
        shown, page, table, data = (
            run_report(*options, *x) for x in ((), ("--html", "-"), ("--csv",), ("--json",))
        )
    report = json.loads(data)
    rows = [*report["workloads"], *report["namespaces"], *csv.DictReader(table.splitlines())]
    engines = [row for row in rows if row["namespace"] == "prod"]
    assert [set(hours_and_costs(each)) for each in engines] == [{None}, {None}, {""}]
    assert ("no GPU series" in shown) != has_gpus
    lines = [each for each in shown.splitlines() if each.startswith("prod")]
    assert lines
    assert not any("0" in each.split() for each in lines)
    assert "prod/chat" in page
    cells = re.findall(r"<td[^>]*>([^<]*)", page)
    assert cells
    assert not {"0", "0 h", "0 GPU-hours"} & {each.strip() for each in cells}
    if has_gpus:
        assert (report["gpu_hours"], report["cost"]) == (near(2), near(4))
    else:
        assert {report["gpus"], *hours_and_costs(report)} == {None}


def test_names_in_lower_case_are_read(tmp_path):
    lab = Lab()
    lab.gpu(TRAIN, GPU_I_ID=1, GPU_I_PROFILE="3g.40gb", **held("ml", "train-0"))
    lower = {
        (name.lower(), tuple((k.lower(), v.lower()) for k, v in labels)): points
        for (name, labels), points in lab.series().items()
    }
    with holding("prometheus", tmp_path, lower) as url:
        (row,) = report_on(url, START, END, "--step", "10m")["workloads"]
    assert (row["regime"], row["gpu_hours"]) == ("compute", near(6 / 7))
