import subprocess
from collections import Counter
from pathlib import Path

import pytest
from msgspec import structs
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from gpu_regime import __version__
from gpu_regime.clock_test.judging import verdict
from gpu_regime.clock_test.records import ClockTestResult, ClockTestStatus
from gpu_regime.core.cluster import Workload
from gpu_regime.core.engines import EngineStatus
from gpu_regime.core.gpus import Counters, Gpu, GpuSample, MigInstance
from gpu_regime.server.metrics import exposition
from gpu_regime.server.metrics.collector import CATALOGUE
from gpu_regime.server.node_report import Mode, NodeReport
from tests.support.components import program
from tests.support.daemon import Metrics
from tests.support.demo import demo_observations, snapshots
from tests.support.golden import assert_golden
from tests.support.metrics_page import render

GOLDEN = Path(__file__).with_name("golden.prom")
DECODING, UNCOUNTED = "GPU-simulated-0000-0", "GPU-simulated-0000-7"
SPLIT = Gpu("GPU-split", 8, mig_instances=(MigInstance(1, "3g.40gb"), MigInstance(2, "3g.40gb")))
LOST = Gpu("GPU-lost", 9, "NVIDIA L4", "570.1")
AWKWARD = 'a"b\\c\\nd} 0.0 <é> %s'


def with_every_kind_of_gpu(observation):
    """A decoding GPU, one with plain NVML, one split by MIG and one lost."""
    kept = (DECODING, UNCOUNTED)
    nvml = observation.nvml
    split = GpuSample(SPLIT.uuid, power_watts=300, mig_gpm={1: Counters(1, 0.9, 0.8, 0.1)})
    guest = Workload("dev", AWKWARD, (UNCOUNTED,), "notebook")
    return structs.replace(
        observation,
        nvml=structs.replace(
            nvml,
            gpus=(*(gpu for gpu in nvml.gpus if gpu.uuid in kept), SPLIT, LOST),
            samples=(*(each for each in nvml.samples if each.uuid in kept), split),
            gpus_expected=4,
        ),
        engines=observation.engines[:1],
        engine_samples=observation.engine_samples[:1],
        cluster=structs.replace(
            observation.cluster,
            workloads=(*observation.cluster.workloads, guest),
            restore_pending=frozenset({"GPU-unlisted", UNCOUNTED}),
        ),
    )


@pytest.fixture(scope="module")
def report():
    snapshot = snapshots(map(with_every_kind_of_gpu, demo_observations(20)))[-1]
    result = ClockTestResult(1.8e9, "memory", None, "", 0.04, 1980, 1485, agrees=True)
    result = verdict.with_energy(result, rates=(50, 40, 50), watts=(400, 280, 400))
    clock_test = ClockTestStatus(
        enabled=True,
        phases={UNCOUNTED: "low"},
        results={DECODING: result},
        skips={"idle": 2},
        aborts={"queue": 1},
    )
    return NodeReport(
        Mode.DEMO,
        snapshot,
        clock_test,
        tick_seconds=0.004,
        read_seconds={"nvml": 0.003},
        reloaded_at=1.7e9,
    )


@pytest.fixture(scope="module")
def metrics(report):
    return Metrics(render(report)[0].decode())


def test_the_page_changes_only_on_purpose(metrics):
    page = metrics.text.replace(f'version="{__version__}"', 'version="VERSION"')
    assert_golden(GOLDEN, page)


def test_the_golden_page_has_every_metric_and_passes_promtool():
    page = GOLDEN.read_text()
    assert {each.name for each in Metrics(page).samples} == {each.name for each in CATALOGUE}
    check = [program("promtool"), "check", "metrics"]
    result = subprocess.run(check, input=page, text=True, capture_output=True, check=False)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


@pytest.mark.parametrize("accept", ["", "application/openmetrics-text"])
def test_a_page_is_the_same_whatever_was_written_before_it(report, accept, monkeypatch):
    monkeypatch.setattr(exposition, "_written", {})
    first = render(report, accept)
    fewer = structs.replace(report.snapshot, gpus=report.snapshot.gpus[1:])
    other, _ = render(structs.replace(report, snapshot=fewer), accept)
    assert DECODING.encode() not in other
    assert render(report, accept) == render(report, accept) == first


def test_openmetrics_has_the_same_series(report, metrics):
    page, content_type = render(report, "application/openmetrics-text;version=1.0.0")
    assert content_type.startswith("application/openmetrics-text")
    families = text_string_to_metric_families(page.decode())
    assert [s[:3] for family in families for s in family.samples] == [
        s[:3] for s in metrics.samples
    ]


def test_no_gpu_has_over_110_series(metrics):
    counts = Counter(each.labels["uuid"] for each in metrics.samples if "uuid" in each.labels)
    assert max(counts.values()) == counts[DECODING] <= 110


def test_a_lost_gpu_keeps_its_identity_and_no_figures(metrics):
    left = {each.name for each in metrics.samples if each.labels.get("uuid") == LOST.uuid}
    assert {name.removeprefix("gpu_regime_") for name in left} == {
        *("gpu_up", "gpu_info", "workload_info", "decode_dram_threshold_ratio"),
        *("perturbation_active", "perturbation_restore_pending"),
    }
    assert metrics.value("gpu_up", uuid=LOST.uuid) == 0


def test_under_mig_the_instances_have_the_labels_and_the_parent_the_device_figures(metrics):
    regimes = [metrics.regime(uuid=SPLIT.uuid, gpu_instance_id=each) for each in ("", 1, 2)]
    assert regimes == [None, "memory", "unknown"]
    assert metrics.value("power_watts", uuid=SPLIT.uuid) == 300
    assert metrics.value("gpu_up", uuid=SPLIT.uuid) == 1
    assert metrics.value("dram_active_ratio", uuid=SPLIT.uuid, gpu_instance_id=2) is None


def test_a_shared_gpu_has_one_workload_and_each_of_its_pods_as_text(metrics):
    assert metrics.value("workload_info", uuid=UNCOUNTED, workload="(shared)") == 1
    assert len(metrics.series("workload_info", uuid=UNCOUNTED)) == 1
    pods = [each.labels["workload_pod"] for each in metrics.series("pod_info", uuid=UNCOUNTED)]
    assert pods == ["ranker-v1", AWKWARD]


def test_a_lock_on_record_is_pending_unless_its_test_is_running(metrics):
    assert metrics.value("perturbation_restore_pending", uuid="GPU-unlisted") == 1
    assert metrics.value("perturbation_restore_pending", uuid=UNCOUNTED) == 0


def test_label_values_are_bounded_free_of_control_characters_and_still_distinct(report):
    names = ["x" * 200_000 + "1", "x" * 200_000 + "2", "a\x1b[2J\n\0b", r"a\x1b[2J\n\x00b"]
    engines = tuple(EngineStatus(name, up=True) for name in names)
    page, _ = render(NodeReport(Mode.LIVE, structs.replace(report.snapshot, engines=engines)))
    shown = [each.labels["engine_id"] for each in Metrics(page.decode()).series("engine_up")]
    assert len(set(shown)) == len(names)
    assert all(len(each) <= 512 and each.isprintable() for each in shown)
    assert shown[2].startswith(shown[3] + "~")
