import pytest

from gpu_regime.core.cluster import Workload
from gpu_regime.core.engines import EngineStatus, EngineTarget, Role
from gpu_regime.core.gpus import Gpu, GpuKey, MigInstance
from gpu_regime.core.ownership import SHARED, Owner, owner_of, place
from gpu_regime.core.settings import GpuSettings, Settings, WorkloadSettings
from gpu_regime.core.snapshot import GpuStatus

WHOLE = Gpu("GPU-a", 0)
SPLIT = Gpu("GPU-b", 1, mig_instances=(MigInstance(1, uuids=("MIG-x",)), MigInstance(2)))


def assigned(engines=(), pods=(), rules=()):
    return place([WHOLE, SPLIT], engines, pods, Settings(gpus=rules)).assignments


def pod(name="chat-1", namespace="prod", **fields):
    return Workload(namespace, name, (0,), **fields)


@pytest.mark.parametrize(
    ("selector", "key"), [(0, ("GPU-a", None)), ("GPU-a", ("GPU-a", None)), ("MIG-x", ("GPU-b", 1))]
)
def test_an_engine_is_placed_by_index_or_uuid(selector, key):
    found = assigned([EngineTarget("e", (), (selector,))])
    assert [each for each in found if found[each].engines] == [key]


@pytest.mark.parametrize(("selector", "fault"), [(7, "no GPU 7"), (1, "several MIG instances")])
def test_an_engine_that_cannot_be_placed_is_reported_and_not_guessed_at(selector, fault):
    placement = place([WHOLE, SPLIT], [EngineTarget("e", (), (selector,))], (), Settings())
    assert fault in placement.unplaced_engines["e"]
    assert not any(each.engines for each in placement.assignments.values())


def test_a_rule_for_a_gpu_covers_its_mig_instances():
    found = assigned(rules=(GpuSettings((1,), Role.DECODE),))
    assert [each.role for each in found.values()] == [None, Role.DECODE, Role.DECODE]


def test_the_workloads_own_threshold_beats_the_gpus_which_beats_the_default():
    rules = (GpuSettings((0,), threshold=0.6),)
    key = GpuKey("GPU-a")
    assert assigned()[key].threshold_ratio == 0.7
    assert assigned(rules=rules)[key].threshold_ratio == 0.6
    assert assigned(pods=[pod(threshold_ratio=0.0)], rules=rules)[key].threshold_ratio == 0.0


def test_one_pods_role_does_not_speak_for_a_shared_gpu():
    alone = [pod(role=Role.DECODE)]
    assert assigned(pods=alone)[GpuKey("GPU-a")].role is Role.DECODE
    assert assigned(pods=[*alone, pod("other")])[GpuKey("GPU-a")].role is None


def owner(*pods, engines=()):
    return owner_of(GpuStatus(GpuKey("GPU-a"), WHOLE, True, workloads=pods, engines=engines))


def owned(workload, revision, namespace="prod"):
    return Workload(namespace, "pod", (0,), workload, revision)


def test_pods_of_one_workload_keep_its_name_and_others_are_shared():
    assert owner(owned("a", "1"), owned("a", "2")) == Owner("prod", "a", SHARED)
    assert owner(owned("a", "1"), owned("b", "1")) == Owner("prod", SHARED, SHARED)
    assert owner(owned("a", "1"), owned("a", "1", "dev")).workload == SHARED


def test_outside_a_cluster_the_engine_names_the_workload():
    engines = (EngineStatus("chat", True, "vllm", "llama"),)
    assert owner(engines=engines) == Owner(workload="chat", model="llama", engine="vllm")
    assert owner() == Owner()


def configured(*entries, engines=(), pods=(), models=None):
    settings = Settings(workloads=tuple(WorkloadSettings(**entry) for entry in entries))
    return place([WHOLE], engines, pods, settings, models or {}).assignments[GpuKey("GPU-a")]


@pytest.mark.parametrize(
    ("names", "matches"),
    [
        ({"namespace": "prod"}, True),
        ({"namespace": "prod", "workload": "ch*"}, True),
        ({"model": "*/llama[8b]"}, True),
        ({"namespace": "test", "workload": "chat"}, False),
        ({"workload": "cha?"}, False),
        ({"model": "llama"}, False),
    ],
)
def test_an_entry_in_workloads_overrides_a_pods_annotation_if_all_its_names_match(names, matches):
    found = configured(
        names | {"threshold": 0.5},
        engines=[EngineTarget("e", (), (0,), threshold_ratio=0.3)],
        pods=[Workload("prod", "chat-1", (0,), "chat", threshold_ratio=0.3)],
        models={"e": "meta/llama[8b]"},
    )
    assert found.threshold_ratio == (0.5 if matches else 0.3)


def test_later_entries_win_key_by_key_and_an_engines_name_is_its_workload():
    found = configured(
        {"workload": "*", "threshold": 0.5, "role": Role.PREFILL},
        {"workload": "e", "threshold": 0.0},
        engines=[EngineTarget("e", (), (0,))],
    )
    assert (found.threshold_ratio, found.role) == (0, Role.PREFILL)


def test_an_entry_for_one_tenant_of_a_shared_gpu_gives_no_role_and_the_lowest_threshold_holds():
    pods = [Workload("a", "a", (0,), "a"), Workload("b", "b", (0,), "b", threshold_ratio=0.4)]
    found = configured({"namespace": "a", "threshold": 0.6, "role": Role.PREFILL}, pods=pods)
    assert (found.threshold_ratio, found.role) == (0.4, None)
