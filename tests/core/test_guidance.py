import pytest
from msgspec.structs import replace

from gpu_regime.collectors.engines.readers import READERS
from gpu_regime.collectors.engines.tips import SETTINGS, advice_and_gains
from gpu_regime.core.advice.by_regime import ADVICE
from gpu_regime.core.cluster import Workload
from gpu_regime.core.engines import EngineStatus
from gpu_regime.core.gpus import Counters, Gpu, GpuKey
from gpu_regime.core.regime.evidence import best_evidence
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.regime.rule import decide
from gpu_regime.core.regime.stragglers import stragglers
from gpu_regime.core.regime.verdict import explain
from gpu_regime.core.snapshot import GpuStatus
from gpu_regime.core.traffic import Shortage
from tests.support.demo import demo_observations, snapshots

KERNEL_TIPS = ("Coalesced", "vectorised", "bank conflicts", "divergence", "occupancy", ".item()")
COUNTERS = {
    "works": Counters(1, 0.95, 0.3, 0.8, 0, 0, 0, 0),
    "waits": Counters(1, 0.1, 0.03, 0.02, 0, 0, 0, 0),
    "gaps": Counters(0.3, 0.1, 0.1, 0.02, 0, 0, 0, 0),
    "stalls": Counters(1, 0.95, 0.1, 0.02, 0, 0, 0, 0),
    "streams": Counters(1, 0.9, 0.55, 0.1, 0, 0, 0, 0),
    "half fed": Counters(1, 0.9, 0.2, 0.55, 0, 0, 0, 0),
    "over": Counters(1, 0.7, 0.2, 0.41, 0, 0, 0, 0),
    "under": Counters(1, 0.68, 0.2, 0.39, 0, 0, 0, 0),
    "idle": Counters(0, 0, 0, 0, 0, 0, 0, 0),
}


def status(index, work, pod="job", **more):
    evidence = best_evidence(None, COUNTERS[work], None)
    verdict = explain(Regime.IDLE if work == "idle" else decide(evidence), evidence)
    workloads = (Workload("ns", pod, (), "train"),) if pod else ()
    gpu = Gpu(f"GPU-{index}", index)
    return GpuStatus(GpuKey(gpu.uuid), gpu, True, verdict=verdict, workloads=workloads, **more)


@pytest.mark.parametrize("work", sorted(COUNTERS.keys() - {"idle"}))
def test_an_engines_operator_gets_its_flags_and_no_tips_for_kernels(work):
    advice, _ = advice_and_gains(status(0, work, engines=(EngineStatus("e", True, "vllm"),)))
    assert any("--" in line for line in advice.helps)
    assert not [line for line in advice.helps if any(tip in line for tip in KERNEL_TIPS)]
    assert advice_and_gains(status(0, work))[0] == ADVICE[advice.id]


@pytest.mark.parametrize(
    ("kind", "flag"),
    [
        ("vllm", "--enforce-eager"),
        ("sglang", "--disable-decode-cuda-graph"),
        ("tgi", "--cuda-graphs"),
    ],
)
def test_each_engine_has_its_own_flags(kind, flag):
    advice, _ = advice_and_gains(status(0, "gaps", engines=(EngineStatus("e", True, kind),)))
    assert flag in advice.helps[0]


def test_every_flag_of_a_reader_is_for_a_setting_that_some_tip_is_about():
    assert {setting for reader in READERS for setting in reader.flags} == SETTINGS.keys()


def test_a_low_dram_warning_never_advises_moving_fewer_bytes():
    gpu = snapshots(demo_observations(15))[-1].gpus[0]
    assert any("Quantise" in line for line in advice_and_gains(gpu)[0].helps)
    advice, _ = advice_and_gains(replace(gpu, threshold_ratio=0.95))
    text = " ".join((advice.title, *advice.helps))
    assert not [word for word in ("fewer bytes", "uantis", "context") if word in text]


@pytest.mark.parametrize(
    ("shortage", "step"),
    [
        (Shortage.CAPACITY, "Add replicas"),
        (Shortage.BATCH_LIMIT, "--max-num-seqs"),
        (Shortage.KV_CACHE, "--gpu-memory-utilization"),
    ],
)
def test_a_server_whose_requests_queue_is_not_told_to_quantise(shortage, step):
    gpu = snapshots(demo_observations(15))[-1].gpus[0]
    gpu = replace(gpu, engines=(replace(gpu.engines[0], shortage=shortage),))
    advice, gains = advice_and_gains(gpu)
    assert step in advice.helps[0]
    assert not gains
    assert not [tip for tip in advice.helps if "uantis" in tip]


def named(works, hot=(), **more):
    gpus = [(status(at, work, **more), at in hot) for at, work in enumerate(works.split())]
    return {key.uuid: each.text for key, each in stragglers(gpus).items()}


def test_the_gpu_that_works_or_is_throttled_while_the_others_wait_is_named():
    assert named("waits works waits") == {
        "GPU-1": "It is the likely straggler of its job: it works while GPU 0, 2 wait."
    }
    assert "is throttled while GPU 0 waits" in named("waits waits", hot=[1])["GPU-1"]
    assert "if they run one job" in named("waits waits works waits", pod=None)["GPU-2"]


@pytest.mark.parametrize(
    ("works", "more"),
    [
        ("waits waits waits", {}),
        ("works works waits", {}),
        ("works idle idle", {}),
        ("over under under", {}),  # the same work, on either side of a line
        ("works waits waits", {"pod": None}),
        ("works waits waits", {"engines": (EngineStatus("e", True, ranks=3),)}),
    ],
)
def test_no_gpu_is_named_without_that_contrast_inside_one_job(works, more):
    assert named(works, **more) == {}


def test_gpus_of_different_pods_are_not_compared():
    gpus = [status(0, "works", "a"), status(1, "waits", "b"), status(2, "waits", "c")]
    assert stragglers((gpu, False) for gpu in gpus) == {}
