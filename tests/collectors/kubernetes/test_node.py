"""What the adapter knows of its own node."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.clock_test.cluster.lock_record import lease_name, live_locks
from gpu_regime.collectors.kubernetes.gpu_operator import driver_work, gpus_expected
from gpu_regime.collectors.kubernetes.node_watch import Cluster
from gpu_regime.collectors.kubernetes.objects import Lease, LeaseMeta
from gpu_regime.core.cluster import KubernetesSettings
from gpu_regime.core.errors import SettingError
from gpu_regime.system.clock import Clock


@pytest.mark.parametrize(
    ("label", "value", "work"),
    [
        ("gpu.deploy.client", "paused-for-driver-upgrade", "driver"),
        ("gpu.deploy.device-plugin", "custom_paused-for-driver-upgrade", "driver"),
        ("gpu-driver-upgrade-state", "pod-restart-required", "driver"),
        ("gpu.deploy.dcgm-exporter", "paused-for-mig-change", "MIG"),
        ("mig.config.state", "rebooting", "MIG"),
        ("gpu.deploy.device-plugin", "true", None),
        ("gpu-driver-upgrade-state", "upgrade-required", None),
        ("gpu-driver-upgrade-state", "wait-for-jobs-required", None),
        ("gpu-driver-upgrade-state", "upgrade-failed", None),
        ("mig.config.state", "failed", None),
    ],
)
def test_nvml_is_let_go_only_while_work_needs_it(label, value, work):
    found = driver_work({f"nvidia.com/{label}": value})
    assert work in found if work else found is None


@pytest.mark.parametrize(
    ("count", "product", "expected"),
    [("8", "H100-SHARED", 8), ("56", "H100-MIG-1g.10gb", None), ("0", "", None), ("x", "", None)],
)
def test_only_a_count_of_whole_gpus_is_expected(count, product, expected):
    labels = {"nvidia.com/gpu.count": count, "nvidia.com/gpu.product": product}
    assert gpus_expected(labels) == expected


def locks(entry, boot_id="now"):
    lease = Lease(metadata=LeaseMeta(annotations={"lock.gpu-regime/GPU-0": entry, "note": "x"}))
    return list(live_locks(lease, boot_id))


def test_a_lock_is_void_only_when_it_is_known_to_be_from_another_boot():
    earlier = {"version": 1, "boot_id": "earlier"}
    assert locks(json.dumps(earlier)) == []
    assert locks(json.dumps(earlier), boot_id="") == ["GPU-0"]
    assert locks(json.dumps(earlier | {"version": 2})) == ["GPU-0"]
    assert locks(json.dumps(earlier | {"boot_id": "now"})) == ["GPU-0"]


@given(st.text())
def test_an_entry_that_cannot_be_read_counts_as_a_lock(entry):
    assert locks(entry) == ["GPU-0"]


def test_the_longest_node_names_get_leases_of_their_own():
    first, second = lease_name("a" * 253), lease_name("a" * 252 + "b")
    assert first != second
    assert len(first) <= 253


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "kubernetes.node_name: not known: set it, or the variable NODE_NAME"),
        ({"node_name": "a,b=c"}, "kubernetes.node_name: 'a,b=c' is not a Kubernetes name"),
        ({"node_name": "a"}, "kubernetes.namespace: not known"),
    ],
)
def test_a_daemon_that_cannot_know_its_place_says_so(settings, message, monkeypatch, tmp_path):
    monkeypatch.delenv("NODE_NAME", raising=False)
    monkeypatch.delenv("POD_NAMESPACE", raising=False)
    with pytest.raises(SettingError, match=message):
        Cluster(KubernetesSettings(service_account_dir=str(tmp_path), **settings), Clock())
