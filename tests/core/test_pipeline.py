import pytest
from msgspec import structs

from gpu_regime.core.cluster import ClusterView
from gpu_regime.core.engines import EngineSample, EngineTarget, RankReading, Role
from gpu_regime.core.gpus import (
    Counters,
    DcgmSample,
    Gpu,
    GpuKey,
    GpuSample,
    Links,
    MigInstance,
    NvmlReport,
)
from gpu_regime.core.pipeline import Pipeline
from gpu_regime.core.regime.records import Regime, Source
from gpu_regime.core.settings import GpuSettings, Settings
from gpu_regime.core.snapshot import Observation
from tests.standins import vllm
from tests.support.decode import sample_of

PIPES = {"fp64": 0, "fp32": 0, "fp16": 0, "integer": 0}
DECODE = Counters(graphics=1, sm_active=0.9, dram=0.78, tensor=0.1, **PIPES)
GEMM = Counters(graphics=1, sm_active=0.99, dram=0.25, tensor=0.95, **PIPES)
GPU = Gpu("GPU-a", 0)


def sample(counters=DECODE, **fields):
    return GpuSample("GPU-a", 1.0, counters.dram / 0.8, gpm=counters, **fields)


class Node:
    def __init__(self, settings=None):
        self.pipeline, self.settings = Pipeline(), settings or Settings()
        self.at, self.wall_offset, self.gpus = 0.0, 1.8e9, (GPU,)

    def run(self, ticks, *samples, step=1.0, report=None, **fields):
        for _ in range(ticks):
            self.at += step
            nvml = NvmlReport(self.gpus, samples, **(report or {}))
            observation = Observation(self.at, self.at + self.wall_offset, nvml, **fields)
            self.snapshot = self.pipeline.step(observation, self.settings)
        return self.snapshot.gpus[0]


def test_a_missed_sample_loses_neither_the_label_nor_its_time():
    node = Node()
    node.run(10, sample())
    assert node.run(2).verdict.regime is Regime.MEMORY
    assert node.run(1, sample()).state_seconds[Regime.MEMORY] == 13


def test_a_silent_gpu_goes_down_with_no_stale_figures_and_its_counters_resume():
    node = Node()
    node.run(10, sample(throttle_mask=0x4))
    down = node.run(4, report={"gpu_faults": {"GPU-a": "it fell off the bus"}})
    assert (down.up, down.fault) == (False, "it fell off the bus")
    assert (down.sample, down.verdict, down.decode, down.state_seconds) == (None, None, None, {})
    assert node.snapshot.last_sample_time == 1.8e9 + 10

    back = node.run(1, sample(GEMM, throttle_mask=0x4))
    assert back.verdict.regime is Regime.COMPUTE
    assert back.state_seconds[Regime.MEMORY] == 10
    assert back.totals.throttled_seconds["power_cap"] == 11


def test_a_suspended_process_counts_no_time_that_it_did_not_watch():
    node = Node(Settings(gpus=(GpuSettings((0,), Role.DECODE),)))
    node.run(10, sample(throttle_mask=0x20))
    node.run(1, sample(throttle_mask=0x20), step=3600)
    gpu = node.run(10, sample(throttle_mask=0x20))
    assert sum(gpu.state_seconds.values()) == gpu.totals.throttled_seconds["thermal"] == 21
    assert 0 < sum(each.seconds for each in gpu.decode.by_batch.values()) <= 21


@pytest.mark.parametrize("jump", [-86400, 86400])
def test_a_stepped_wall_clock_changes_no_counter_and_no_timeline(jump):
    steady, stepped = Node(), Node()
    stepped.run(10, sample())
    stepped.wall_offset += jump
    assert stepped.run(10, sample()) == steady.run(20, sample())


def test_time_under_a_clock_lock_is_left_out_and_does_not_move_the_label():
    node = Node()
    node.run(10, sample())
    locked = node.run(20, sample(GEMM), under_test=frozenset({"GPU-a"}))
    assert (locked.verdict.regime, locked.evidence.compute_ratio) == (Regime.MEMORY, 0.95)
    assert sum(locked.state_seconds.values()) == 10


def test_throttling_is_absent_where_the_driver_does_not_tell():
    assert Node().run(3, sample()).totals.throttled_seconds == {}


def test_a_snapshot_is_not_changed_by_later_ticks():
    node = Node()
    early = node.run(5, sample(throttle_mask=0x4))
    shown = repr(early)
    node.run(30, sample(GEMM, throttle_mask=0x8))
    assert repr(early) == shown


def test_the_timeline_has_one_span_for_each_stretch_and_only_the_last_minutes():
    node = Node()
    node.run(30, sample())
    assert [span.regime for span in node.run(30, sample(GEMM)).timeline] == ["memory", "compute"]
    assert [span.regime for span in node.run(600, sample(GEMM)).timeline] == ["compute"]


def test_each_mig_instance_is_judged_and_a_new_layout_starts_afresh():
    node = Node()
    node.gpus = (structs.replace(GPU, mig_instances=(MigInstance(1, "3g"), MigInstance(2, "3g"))),)
    dcgm = (DcgmSample(GpuKey("GPU-a", 2), GEMM, 30),)
    node.run(10, GpuSample("GPU-a", power_watts=300, mig_gpm={1: DECODE}), dcgm=dcgm)
    parent, first, second = node.snapshot.gpus
    assert (parent.verdict, parent.sample.power_watts, first.sample) == (None, 300, None)
    assert (first.verdict.regime, first.verdict.source) == (Regime.MEMORY, Source.GPM)
    assert (second.verdict.regime, second.verdict.source) == (Regime.COMPUTE, Source.DCGM)

    node.gpus = (structs.replace(GPU, mig_instances=(MigInstance(1, "7g"),)),)
    node.run(1, GpuSample("GPU-a"))
    _, only = node.snapshot.gpus
    assert (only.verdict.regime, only.state_seconds[Regime.MEMORY]) == (Regime.UNKNOWN, 0)


def test_instances_that_nvml_hides_are_taken_from_dcgm():
    node = Node()
    node.gpus = (structs.replace(GPU, mig_enabled=True),)
    hidden = GpuSample("GPU-a", power_watts=300)
    assert node.run(5, hidden).verdict.regime is Regime.UNKNOWN
    node.run(5, hidden, dcgm=(DcgmSample(GpuKey("GPU-a", 2), GEMM, 30),))
    parent, instance = node.snapshot.gpus
    assert (parent.verdict, instance.key, instance.verdict.regime) == (
        None,
        ("GPU-a", 2),
        "compute",
    )


def mig_node(counters, profile, other):
    """The status of a decode instance that only DCGM shows, beside one of another profile."""
    node = Node(Settings(gpus=(GpuSettings((0,), role=Role.DECODE),)))
    node.gpus = (structs.replace(GPU, mig_enabled=True),)
    dcgm = [
        DcgmSample(GpuKey("GPU-a", number), counters, 30, mig_profile=each)
        for number, each in enumerate((profile, other))
    ]
    node.run(120, GpuSample("GPU-a"), dcgm=tuple(dcgm))
    return node.snapshot.gpus[1]


@pytest.mark.parametrize(
    ("profile", "other", "share"),
    [("3g.40gb", "1g.10gb", 1 / 3), ("4g.40gb", "3g.40gb", 3 / 4), ("4g.40gb", "1g.10gb+me", 0.08)],
)
def test_figures_that_a_smaller_mig_instance_may_cap_give_no_label_or_dram(profile, other, share):
    gpu = mig_node(Counters(graphics=share, dram=0.8 * share, tensor=0.1 * share), profile, other)
    assert (gpu.verdict.regime, gpu.decode.dram_ratio) == (Regime.UNKNOWN, None)
    assert "smaller" in gpu.verdict.reason


@pytest.mark.parametrize(
    ("profile", "other", "share", "regime"),
    [
        ("1g.10gb", "3g.40gb", 0.3, "latency"),
        ("3g.40gb", "3g.40gb", 0.3, "latency"),
        ("3g.40gb", "1g.10gb", 1, "memory"),
        ("3g.40gb", "1g.10gb", 0, "idle"),
    ],
)
def test_other_figures_of_mig_instances_are_judged(profile, other, share, regime):
    gpu = mig_node(Counters(graphics=share, dram=0.8 * share, tensor=0.1 * share), profile, other)
    assert gpu.verdict.regime == regime
    assert gpu.decode.dram_ratio == pytest.approx(0.8 * share or None)


@pytest.mark.parametrize(("running", "regime"), [(0, "memory"), (1, "latency")])
def test_half_filled_samples_are_pauses_or_gaps_as_the_engine_says(running, regime):
    half = Counters(graphics=0.4, sm_active=0.36, dram=0.3, tensor=0.04, **PIPES)
    node, engines = Node(), (EngineTarget("e", (), (0,)),)
    for second in range(20):
        steps = 40 * second
        rank = RankReading(None, running, 0, steps, steps, 0, steps * (running or 0.4) / 40, steps)
        scrape = EngineSample("e", node.at + 1, "vllm", ranks=(rank,))
        gpu = node.run(1, sample(half), engines=engines, engine_samples=(scrape,))
    assert gpu.verdict.regime == regime


@pytest.mark.parametrize(("request_seconds", "pause_seconds"), [(0.3, 0.2), (0.6, 0.5), (2, 1)])
@pytest.mark.parametrize(
    ("busy", "dram", "regime"), [(0.97, 0.75, "memory"), (0.3, 0.2, "latency")]
)
def test_light_traffic_is_labelled_by_what_the_gpu_does_during_its_requests(
    request_seconds, pause_seconds, busy, dram, regime
):
    node, engines = Node(), (EngineTarget("engine", (), (0,)),)
    scheduler, labels = vllm.Scheduler(vllm.light(request_seconds, pause_seconds)), []
    for _ in range(60):
        before = scheduler.seconds["decode"]
        scheduler.advance(node.at + 1)
        share = scheduler.seconds["decode"] - before
        counters = Counters(busy * share, 0.9 * busy * share, dram * share, 0.02, **PIPES)
        scrape = sample_of(scheduler.page(), node.at + 1)
        gpu = node.run(1, sample(counters), engines=engines, engine_samples=(scrape,))
        labels.append(gpu.verdict.regime)
    assert set(labels[15:]) == {regime}
    assert gpu.verdict.dram_ratio == pytest.approx(dram, abs=0.05)


def test_an_idle_engine_does_not_turn_the_gaps_of_other_work_into_pauses():
    launch_bound = Counters(graphics=0.35, sm_active=0.22, dram=0.18, tensor=0.03, **PIPES)
    node, engines = Node(), (EngineTarget("e", (), (0,)),)
    for _ in range(20):
        scrape = EngineSample("e", node.at + 1, "vllm", ranks=(RankReading(None, 0, 0, 40, 40),))
        gpu = node.run(1, sample(launch_bound), engines=engines, engine_samples=(scrape,))
    assert (gpu.verdict.regime, gpu.verdict.dram_ratio) == ("latency", pytest.approx(0.18))


@pytest.mark.parametrize(("configured", "expected"), [(None, 8), (6, 6)])
def test_the_highest_claim_of_gpus_is_expected_unless_the_operator_says(configured, expected):
    node = Node(Settings(gpus_expected=configured))
    node.run(1, report={"gpus_expected": 7}, cluster=ClusterView(gpus_expected=8))
    assert node.snapshot.gpus_expected == expected


@pytest.mark.parametrize(("gpm", "received"), [(None, 12e9), (DECODE, 3e9)])
def test_dcgms_pcie_rates_replace_nvmls_which_wrap_but_not_gpms(gpm, received):
    own = GpuSample("GPU-a", 1.0, 0.5, gpm=gpm, links=Links(1e9, 3e9, 50e9, 50e9))
    dcgm = DcgmSample(GpuKey("GPU-a"), DECODE, 30, links=Links(1e9, 12e9))
    status = Node().run(10, own, dcgm=(dcgm,))
    assert status.links == Links(1e9, received, 50e9, 50e9)
    assert status.totals.link_bytes["pcie_receive"] == 10 * received
