"""Slots and lock records against a real API server, under the chart's own accounts."""

import asyncio
import json

import msgspec
import pytest
from msgspec.structs import replace

from gpu_regime.clock_test import journal
from gpu_regime.clock_test.cluster import permit
from gpu_regime.clock_test.cluster.lock_record import lease_name, leases_path
from gpu_regime.clock_test.records import PermitError
from gpu_regime.clock_test.recovery import restore_now
from gpu_regime.clock_test.state_dir import StateDir
from gpu_regime.collectors.kubernetes.api_server import Api
from gpu_regime.core.settings import Settings
from gpu_regime.system.http import FetchError
from tests.support.cluster import pod
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("kubernetes")

LEASES = leases_path("gpu-regime")
SLOT = f"{LEASES}/gpu-regime-test-slot-0"


async def granted(node):
    try:
        await node.permit.acquire()
    except PermitError:
        return False
    return True


def on_record(api, node):
    (lease,) = api.must("GET", f"{LEASES}?labelSelector=gpu-regime/lock-record")["items"]
    assert [each["name"] for each in lease["metadata"]["ownerReferences"]] == [node.name]
    return lease["spec"].get("holderIdentity")


def events(api):
    found = api.must("GET", "/api/v1/namespaces/gpu-regime/events?fieldSelector=source=gpu-regime")[
        "items"
    ]
    found.sort(key=lambda each: int(each["metadata"]["resourceVersion"]))
    return [(each["reason"], each["message"]) for each in found]


async def lock(node, *uuids):
    await node.permit.acquire()
    await node.permit.record_lock(uuids, 44)


@pytest.mark.parametrize("limit", [1, 2])
async def test_of_nodes_that_ask_together_only_as_many_as_the_limit_get_a_slot(join, limit):
    nodes = [await join(max_concurrent_tests=limit) for _ in range(4)]
    for _ in range(3):
        assert sum(await asyncio.gather(*map(granted, nodes))) == limit
        assert sum(node.permit.held() for node in nodes) == limit
        await asyncio.gather(*(node.permit.release() for node in nodes))
        assert not any(node.permit.held() for node in nodes)


async def test_a_dead_holders_slot_passes_on_when_it_expires_by_the_servers_clock(api, join):
    holder, other = await join(), await join()
    await holder.permit.acquire()
    first = api.must("GET", SLOT)["spec"]["renewTime"]
    await eventually(lambda: api.must("GET", SLOT)["spec"]["renewTime"] > first, "a renewal")
    await holder.end()
    other.clock.skew_seconds = 3600
    with pytest.raises(PermitError, match="other nodes hold every test slot"):
        await other.permit.acquire()
    api.must("PATCH", SLOT, {"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}})
    assert await granted(other)


async def test_a_long_test_keeps_its_slot_for_as_long_as_its_lock_may_last(api, join):
    node = await join()
    await node.permit.acquire()
    await node.permit.record_lock(["GPU-0"], 600.5)
    assert api.must("GET", SLOT)["spec"]["leaseDurationSeconds"] > 600


async def test_a_slot_above_a_lowered_limit_still_counts(join):
    first, second = [await join(max_concurrent_tests=2) for _ in range(2)]
    await first.permit.acquire()
    await second.permit.acquire()
    await first.permit.release()
    assert not await granted(await join(max_concurrent_tests=1))


async def test_a_slot_that_was_taken_away_is_not_held_and_not_given_back(api, join):
    node = await join()
    await node.permit.acquire()
    api.must("PATCH", SLOT, {"spec": {"holderIdentity": "another"}})
    await eventually(lambda: not node.permit.held(), "the loss")
    await node.permit.release()
    assert api.must("GET", SLOT)["spec"]["holderIdentity"] == "another"


async def test_a_permit_that_cannot_be_renewed_lapses_for_good(join):
    node = await join()
    await node.permit.acquire()
    node.link.go_silent()
    node.clock.skew_seconds = permit.TRUSTED_SECONDS + 1
    assert not node.permit.held()
    node.clock.skew_seconds = 0
    assert not node.permit.held()
    with pytest.raises(PermitError, match="holds no test slot"):
        await node.permit.record_lock(["GPU-0"], 44)


async def test_one_command_stops_the_fleet_and_one_lets_it_go_on(api, join):
    node = await join()
    await node.permit.acquire()
    api.kubectl("-n", "gpu-regime", "create", "configmap", "gpu-regime-stop")
    await eventually(lambda: not node.permit.held(), "the stop")
    with pytest.raises(PermitError, match="the fleet is stopped"):
        await node.permit.acquire()
    api.kubectl("-n", "gpu-regime", "delete", "configmap", "gpu-regime-stop")
    assert await granted(node)


async def test_no_api_server_no_test_and_no_kubelet_no_test(join):
    node = await join()
    await node.stop_kubelet()
    with pytest.raises(PermitError, match="kubelet: cannot connect"):
        await node.permit.acquire()
    node.kubelet.start()
    await node.source("kubelet", up=True)
    node.link.cut()
    assert not await granted(node)
    await node.permit.release()


async def test_a_pod_that_opts_out_and_whose_gpus_are_unknown_ends_the_test(api, join):
    node = await join()
    await node.permit.acquire()
    api.add_pod(node.name, pod("careful", annotations={"gpu-regime/clock-test": "false"}))
    await eventually(lambda: not node.permit.held(), "the opt-out")
    node.kubelet.hold("ml", "careful", {"main": ["GPU-1"]})
    view = await node.sees(lambda view: view.workloads)
    assert not view.workloads[0].allows_clock_test
    assert await granted(node), "its neighbours may be tested"


async def test_the_unprivileged_account_can_take_no_slot(join):
    node = await join(account="gpu-regime")
    with pytest.raises(PermitError, match="403"):
        await node.permit.acquire()


async def test_a_lock_is_on_record_until_it_is_restored_and_both_are_events(api, join):
    node = await join()
    await lock(node, "GPU-0", "GPU-1")
    assert on_record(api, node) == "GPU-0,GPU-1"
    reader = await join(node.name, account="gpu-regime")
    assert reader.view().restore_pending == {"GPU-0", "GPU-1"}
    assert node.view().restore_pending == set(), "its own test is no pending restore"
    node.permit.record_unlock(["GPU-0", "GPU-3"])
    await reader.sees(lambda view: view.restore_pending == {"GPU-1"})
    await node.permit.flush()
    assert events(api) == [
        ("ClockLocked", f"Locking the SM clock for a clock test on {node.name}: GPU-0, GPU-1"),
        ("ClockUnlocked", f"Restored the SM clock on {node.name}: GPU-0"),
    ]


async def test_an_unlock_during_an_outage_is_written_afterwards(api, join):
    node = await join()
    await lock(node, "GPU-0")
    node.link.cut()
    node.permit.record_unlock(["GPU-0"])
    await node.permit.flush()
    assert on_record(api, node) == "GPU-0"
    node.link.mend()
    await eventually(lambda: on_record(api, node) is None, "the record to clear")


@pytest.mark.parametrize("restarted", [False, True])
async def test_a_late_unlock_leaves_a_newer_lock_on_record(api, join, restarted):
    daemon = await join()
    await lock(daemon, "GPU-0")
    await daemon.permit.release()
    if restarted:
        await daemon.end()
        daemon = await join(daemon.name)
    daemon.link.cut()
    daemon.permit.record_unlock(["GPU-0"])
    perturb = await join(daemon.name)
    perturb.permit.record_unlock(["GPU-0"])  # as it does on finding the restored journal
    await lock(perturb, "GPU-0")
    daemon.link.mend()
    await daemon.source("apiserver", up=True)
    await daemon.permit.flush()
    assert on_record(api, daemon) == "GPU-0"
    await daemon.sees(lambda view: view.restore_pending == {"GPU-0"})


async def test_a_daemon_that_learns_late_of_its_locks_end_leaves_a_newer_one_on_record(api, join):
    frozen = await join()
    await lock(frozen, "GPU-0")
    await frozen.permit.release()
    perturb = await join(frozen.name)
    perturb.permit.record_unlock(["GPU-0"])
    await lock(perturb, "GPU-0")
    frozen.permit.record_unlock(["GPU-0"])
    await frozen.permit.flush()
    assert on_record(api, frozen) == "GPU-0"


async def test_a_cleared_lock_is_not_pending_while_the_watch_lags(api, join, monkeypatch):
    killed = await join()
    await lock(killed, "GPU-0")
    await killed.permit.release()
    await killed.end()
    node = await join(killed.name)
    assert node.permit.left_by_others() == {"GPU-0"}
    monkeypatch.setattr(node.permit._mirror, "_apply", lambda _: None)
    node.permit.record_unlock(["GPU-0"])
    await node.permit.flush()
    assert on_record(api, node) is None
    assert not node.permit.left_by_others()
    assert await granted(node)


async def test_a_record_that_lands_after_its_lock_was_given_up_is_withdrawn(api, join):
    node = await join()
    await lock(node, "GPU-0")
    path = f"{LEASES}/{lease_name(node.name)}"
    entry = api.must("GET", path)["metadata"]["annotations"]["lock.gpu-regime/GPU-0"]
    api.must("PATCH", path, {"metadata": {"annotations": {"lock.gpu-regime/GPU-1": entry}}})
    await eventually(lambda: len(api.must("GET", path)["metadata"]["annotations"]) == 1, "it to go")
    assert on_record(api, node) == "GPU-0"


async def test_a_lock_left_behind_blocks_tests_on_its_node_until_the_next_boot(api, join):
    killed = await join()
    await lock(killed, "GPU-0")
    await killed.permit.release()
    await killed.end()
    node = await join(killed.name)
    with pytest.raises(PermitError, match="still on record"):
        await node.permit.acquire()
    path = f"{LEASES}/{lease_name(node.name)}"
    earlier = json.dumps({"version": 1, "boot_id": "an earlier boot", "writer": "x"})
    api.must("PATCH", path, {"metadata": {"annotations": {"lock.gpu-regime/GPU-0": earlier}}})
    await node.sees(lambda view: not view.restore_pending)
    await lock(node, "GPU-1")
    assert list(api.must("GET", path)["metadata"]["annotations"]) == ["lock.gpu-regime/GPU-1"]


async def test_restore_clocks_fails_until_it_has_seen_the_record_cleared(api, join, tmp_path):
    killed = await join()
    await lock(killed, "GPU-0")
    await killed.end()

    async def problems(**changes):
        kubernetes = replace(killed.cluster.settings, enabled=True, read_pods=False, **changes)
        return " ".join(await restore_now(Settings(state_dir=str(tmp_path), kubernetes=kubernetes)))

    assert "GPU-0 is still on record" in await problems(), "this directory has no evidence"
    restored = journal.Journal(1, "any", 0, 0, ("GPU-0",), 1485, None)
    (tmp_path / journal.RESTORED_JOURNAL).write_bytes(msgspec.json.encode(restored))
    reader = str(api.account("gpu-regime", "gpu-regime"))
    assert "GPU-0 is still on record" in await problems(service_account_dir=reader)
    assert "no Node is named astray" in await problems(node_name="astray")
    assert (await problems(), on_record(api, killed)) == ("", None)


async def test_restore_clocks_writes_the_record_only_while_no_test_can_start(
    api, join, tmp_path, monkeypatch
):
    killed, could_test = await join(), []
    await lock(killed, "GPU-0")
    await killed.end()
    restored = journal.Journal(1, "any", 0, 0, ("GPU-0",), 1485, None)
    (tmp_path / journal.RESTORED_JOURNAL).write_bytes(msgspec.json.encode(restored))

    async def refuse(*_, **__):
        with StateDir(tmp_path).ownership() as owned:
            could_test.append(owned)
        raise FetchError("answered HTTP 500", 500)

    monkeypatch.setattr(Api, "patch", refuse)
    kubernetes = replace(killed.cluster.settings, enabled=True, read_pods=False)
    (problem,) = await restore_now(Settings(state_dir=str(tmp_path), kubernetes=kubernetes))
    assert "GPU-0 is still on record" in problem
    assert could_test == [False]
