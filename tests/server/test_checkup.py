import re

import pytest
from msgspec.structs import replace

from gpu_regime.core.clock_test_settings import ClockTestSettings
from gpu_regime.core.cluster import ClusterView, KubernetesSettings, OperatorMode
from gpu_regime.core.engines import EngineSample, EngineTarget
from gpu_regime.core.gpus import Counters, Gpu, GpuSample, NvmlReport
from gpu_regime.core.pipeline import Pipeline
from gpu_regime.core.settings import GpmSettings, Settings
from gpu_regime.core.snapshot import Observation
from gpu_regime.server.checkup import Level, Watched, checkup, has_heard_from_all
from tests.support import reports
from tests.support.chart import CHART

CHAT = EngineTarget("chat-v1", ("http://127.0.0.1:1/metrics",), (0,))


def watched(report=None, targets=(), answers=None, gpu_faults=None, mode=None, **settings):
    nvml, cluster = NvmlReport(gpu_faults=gpu_faults or {}), ClusterView(operator_mode=mode)
    seen = Observation(0, 0, nvml, engines=targets, cluster=cluster)
    return Watched(Settings(**settings), seen, (report or reports.demo()).snapshot, answers or {})


def levels(findings):
    return [each.level for each in findings]


def test_a_gpu_that_is_missing_lost_or_without_any_source_fails():
    found = checkup(watched(reports.troubled()), [])
    assert levels(found["Driver"]) == [Level.OK, Level.FAIL]
    assert [(each.level, each.text.split(" (")[0]) for each in found["GPUs"]] == [
        (Level.OK, "GPU 0/1"), (Level.FAIL, "GPU 0/2"), (Level.FAIL, "GPU 1"), (Level.OK, "GPU 2")
    ]  # fmt: skip


def test_the_remedy_for_plain_nvml_follows_from_what_is_configured():
    def remedy(faults, **settings):
        report = reports.with_node(reports.demo(), source_faults=faults)
        return checkup(watched(report, **settings), [])["GPUs"][7].remedy

    assert "set dcgm.url" in remedy({})
    assert "cannot be read" in remedy({"dcgm": "refused"})
    assert "check its counters" in remedy({"dcgm": None})
    assert "set gpm.enabled" in remedy({}, gpm=GpmSettings(enabled=False))


def test_gpm_that_reads_zero_is_named_from_the_first_sample():
    sample = GpuSample("GPU-0", 0.99, 0.9, gpm=Counters(*[0] * 8))
    seen = Observation(0, 0, NvmlReport((Gpu("GPU-0", 0),), (sample,)))
    snapshot = Pipeline().step(seen, Settings())
    (finding,) = checkup(Watched(Settings(), seen, snapshot, {}), [])["GPUs"]
    assert "reads 0 while kernels run" in finding.remedy


def test_an_engine_that_hides_its_phase_is_given_its_flag():
    answer = EngineSample(CHAT.id, 0, no_phase="Start it without --disable-log-stats.")
    finding = checkup(watched(targets=(CHAT,), answers={CHAT.id: answer}), [])["Engines"][0]
    assert (finding.level, finding.remedy) == (Level.WARN, answer.no_phase)


def test_an_engines_gpus_are_named_by_index_however_they_were_given():
    by_uuid = replace(CHAT, gpus=(reports.demo().snapshot.gpus[0].key.uuid,))
    finding = checkup(watched(targets=(by_uuid,)), [])["Engines"][0]
    assert finding.text == "chat-v1: vllm serving llama-3.1-8b on GPU 0"


def test_a_pod_that_may_be_no_engine_is_only_noted():
    pod = replace(CHAT, id="trainer", tentative=True)
    finding = checkup(watched(targets=(pod,)), [])["Engines"][0]
    assert finding.level is Level.NOTE
    assert "--enable-metrics" in finding.remedy


def test_an_obstacle_to_the_clock_test_is_a_warning_only_when_the_test_is_on():
    on = watched(perturbation=ClockTestSettings(enabled=True))
    assert levels(checkup(on, [])["Clock test"]) == [Level.OK]
    assert levels(checkup(on, ["no privilege"])["Clock test"]) == [Level.NOTE, Level.WARN]
    assert levels(checkup(watched(), ["no privilege"])["Clock test"]) == [Level.NOTE, Level.NOTE]


def test_it_keeps_watching_until_each_source_has_answered_or_failed():
    assert has_heard_from_all(watched())
    assert has_heard_from_all(watched(reports.no_driver()))
    assert not has_heard_from_all(watched(reports.observed(NvmlReport())))
    assert not has_heard_from_all(watched(targets=(CHAT,)))
    one_slow = reports.with_node(reports.demo(), gpus_expected=9)
    assert not has_heard_from_all(watched(one_slow))
    assert has_heard_from_all(watched(one_slow, gpu_faults={"index 8": "GPU is lost"}))
    in_cluster = watched(kubernetes=KubernetesSettings(enabled=True))
    assert not has_heard_from_all(in_cluster)
    assert levels(checkup(in_cluster, [])["Other sources"]) == [Level.WARN, Level.WARN]


@pytest.mark.parametrize(
    ("mode", "examples"),
    [(OperatorMode.NRI, ["nri"]), (OperatorMode.DRA, ["dra"]), (None, ["nri", "dra"])],
)
def test_a_pod_with_no_driver_is_told_the_values_file_for_the_operators_mode(mode, examples):
    in_pod = watched(reports.no_driver(), mode=mode, kubernetes=KubernetesSettings(enabled=True))
    (finding,) = checkup(in_pod, [])["Driver"]
    named = re.findall(r"examples/\S+yaml", finding.remedy)
    assert named == [f"examples/gpu-operator-{each}.yaml" for each in examples]
    assert all((CHART / each).exists() for each in named)
    assert checkup(watched(reports.no_driver()), [])["Driver"][0].remedy is None


def test_a_gpu_under_mig_with_no_instance_gets_the_remedy_for_hidden_ones():
    report = reports.observed(
        NvmlReport((Gpu("GPU-a", 0, mig_enabled=True),), (GpuSample("GPU-a"),))
    )
    in_pod = watched(report, kubernetes=KubernetesSettings(enabled=True))
    assert "privileged: true" in checkup(in_pod, [])["GPUs"][0].remedy
    assert "/dev/nvidia-caps" in checkup(watched(report), [])["GPUs"][0].remedy


def test_with_neither_the_kubelet_nor_dcgm_exporter_it_says_why_there_is_no_workload():
    restricted = KubernetesSettings(enabled=True, pod_resources_socket=None)
    finding = checkup(watched(kubernetes=restricted), [])["Other sources"][-1]
    assert "podAttribution.source" in finding.remedy
