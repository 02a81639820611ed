"""Pods in the shapes that the serving stacks make, with no annotation of ours."""

import msgspec
import pytest

from gpu_regime.collectors.kubernetes.attribution import attribute
from gpu_regime.collectors.kubernetes.endpoints import MOST_WORKERS, engine_targets
from gpu_regime.collectors.kubernetes.known_pod import KnownPod
from gpu_regime.collectors.kubernetes.objects import Pod
from gpu_regime.core.gpus import Gpu
from tests.support import stacks
from tests.support.cluster import pod

LEADER = ("ml", "big-0")


def targets(document, gpus=2, leader=None):
    each = msgspec.convert(document, Pod)
    held = {each.spec.containers[0].name: tuple(f"GPU-{n}" for n in range(gpus))}
    leaders = {LEADER: KnownPod(msgspec.convert(leader, Pod))} if leader else {}
    return engine_targets(KnownPod(each), held, leaders)


def ports(target):
    return [int(url.rpartition(":")[2]) for url in target.urls]


def worker(position=1, size=2, **details):
    return stacks.group_member(position, size, 8001, ip="127.0.0.2", **details)


def test_kserves_own_port_comes_before_that_of_its_metrics_proxy():
    document = stacks.kserve(8080)
    document["metadata"]["annotations"]["prometheus.io/port"] = "9088"
    assert ports(*targets(document))[0] == 8080


def test_no_http_goes_to_the_ports_that_carry_kv_cache_or_grpc():
    assert ports(*targets(stacks.production_stack(8000, 55555, 9999))) == [8000]
    assert ports(*targets(stacks.nim(8000, 8001))) == [8000]


@pytest.mark.parametrize(
    ("gpus", "expected"), [(2, [(0,), (1,)]), (4, [(0, 1), (2, 3)])], ids=["tp1", "tp2"]
)
def test_each_rank_port_speaks_for_its_own_gpus(gpus, expected):
    found = targets(stacks.llm_d([8200, 8201], 8208), gpus)
    assert [ports(each) for each in found] == [[8200], [8201]]
    assert [each.gpus for each in found] == [tuple(f"GPU-{n}" for n in e) for e in expected]
    assert not any(each.gpus_elsewhere or each.tentative for each in found)


def test_rank_ports_that_do_not_divide_the_gpus_are_not_guessed_at():
    (target,) = targets(stacks.llm_d([8200, 8201], 8208), gpus=3)
    assert (target.urls, target.tentative) == ((), False)
    assert "3 GPU(s) and 2 rank ports" in target.fault


@pytest.mark.parametrize(
    ("label", "role"), [("prefill", "prefill"), ("decode", None), ("both", None)]
)
def test_only_llm_ds_prefill_label_is_a_role(label, role):
    (target,) = targets(pod("p", ports=[8000], labels={"llm-d.ai/role": label}))
    assert target.role == role


def test_an_llm_d_pod_with_no_port_is_reported_with_the_fix():
    (target,) = targets(pod("p", labels={"llm-d.ai/role": "decode"}))
    assert "gpu-regime/port" in target.fault
    assert not target.tentative


def test_a_headless_worker_reads_its_leader_and_both_know_the_groups_gpus():
    leader = stacks.group_member(0, 3, 8001, annotations={"gpu-regime/threshold": "40%"})
    (own,), (theirs,) = targets(leader), targets(worker(size=3), leader=leader)
    assert theirs.urls == own.urls == ("http://127.0.0.1:8001",)
    assert (theirs.id, theirs.threshold_ratio) == ("ml/big-0-1", 0.4)
    assert theirs.gpus_elsewhere == own.gpus_elsewhere == 4


def test_a_leader_with_no_gpu_has_no_share_of_the_tokens():
    leader = stacks.group_member(0, 3, 8001)
    del leader["spec"]["containers"][0]["resources"]
    assert targets(worker(size=3), leader=leader)[0].gpus_elsewhere == 2


def test_a_worker_that_may_serve_is_asked_first_and_one_that_says_so_alone():
    leader = stacks.group_member(0, 2, 8001)
    (unsure,) = targets(worker(flags="--node-rank 1"), leader=leader)
    assert unsure.urls == ("http://127.0.0.2:8001", "http://127.0.0.1:8001")
    (hybrid,) = targets(worker(flags="--data-parallel-hybrid-lb"), leader=leader)
    assert (hybrid.urls, hybrid.gpus_elsewhere) == (("http://127.0.0.2:8001",), 0)


@pytest.mark.parametrize("size", [2, 5, 18, 25, 100])
def test_a_group_of_any_size_asks_its_leader_at_most_eight_times_a_second(size):
    leader = stacks.group_member(0, size, 8001)
    found = [targets(worker(n, size), leader=leader)[0] for n in range(1, size)]
    assert sum(1 / each.scrape_seconds for each in found if each.urls) <= 8 + 1e-9
    assert [bool(each.fault) for each in found] == [n > MOST_WORKERS for n in range(1, size)]


def test_a_worker_reads_no_pod_but_a_running_leader_of_its_own_set_that_allows_it():
    (stranger,) = targets(worker(), leader=pod("big-0", ports=[8001]))
    assert (stranger.urls, "another LeaderWorkerSet" in stranger.fault) == ((), True)
    for details in ({"annotations": {"gpu-regime/scrape": "false"}}, {"phase": "Pending"}):
        assert targets(worker(), leader=stacks.group_member(0, 2, 8001, **details)) == []


@pytest.mark.parametrize(
    ("labels", "owns"),
    [
        ({"app": "nvidia-dcgm-exporter-dra"}, False),
        ({"app": "nvidia-operator-validator"}, False),
        ({"app.kubernetes.io/name": "gpu-regime"}, False),
        ({"app": "transcoder"}, True),
    ],
)
def test_a_monitors_admin_claim_does_not_make_it_an_owner(labels, owns):
    claims = {"resourceClaims": [{"name": "gpus"}]}
    each = msgspec.convert(pod("p", labels=labels, owner=("DaemonSet", "d"), spec=claims), Pod)
    known = {("ml", "p"): KnownPod(each)}
    holdings = {("ml", "p"): {"main": ["GPU-0"]}}
    found = attribute(holdings, known, [Gpu("GPU-0", 0)], {}, {}, pods_current=True)
    assert bool(found.workloads) == owns
