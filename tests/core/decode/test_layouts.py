"""Declared roles, parallel groups and shared GPUs."""

import pytest

from gpu_regime.core.decode.records import UNKNOWN_BATCH, Blindness, DecodeInput
from gpu_regime.core.decode.tracker import DecodeTracker
from gpu_regime.core.engines import EngineSample, EngineTarget, Role
from gpu_regime.core.gpus import GpuKey
from gpu_regime.core.settings import Settings
from tests.standins.vllm import Scheduler, idle, prefill_heavy, steady
from tests.support.decode import TrackedGpu, sample_of


def test_a_gpu_with_no_engine_and_no_role_has_no_metric_however_it_looks():
    tracked = TrackedGpu()
    for second in range(10):
        health = tracked.tick(second, busy_ratio=1.0, gpm_dram_ratio=0.75)
    assert (health.blindness, health.by_batch, health.dram_ratio) == (Blindness.NO_ENGINE, {}, None)


def test_a_declared_decode_role_counts_stretches_of_work_without_their_edges():
    tracked = TrackedGpu(role=Role.DECODE)
    for second, share in enumerate([0, 0, 0.3, 1, 1, 1, 0.5, 0, 0, 0.4, 0, 0]):
        tracked.tick(second, busy_ratio=0.3 * share, gpm_dram_ratio=0.18 * share)
    assert list(tracked.health.by_batch) == [UNKNOWN_BATCH]
    assert (tracked.judged_seconds, tracked.mean_dram) == (3, pytest.approx(0.18))
    assert tracked.health.by_batch[UNKNOWN_BATCH].steps is None
    assert (tracked.health.busy_seconds, tracked.health.stalled) == (None, None)


def test_a_prefill_role_never_has_the_metric_but_keeps_its_busy_time():
    tracked = TrackedGpu("engine", role=Role.PREFILL)
    health = tracked.run(Scheduler(steady()), 10)[-1]
    assert (health.blindness, health.by_batch, health.dram_ratio) == (
        Blindness.PREFILL_ROLE,
        {},
        None,
    )
    assert (health.busy_seconds, health.stalled) == (6, False)


def test_prompts_cost_a_decode_worker_nothing():
    tracked = TrackedGpu("engine", role=Role.DECODE)
    tracked.run(
        Scheduler(steady(prompt_tokens=2000, prompt_tokens_per_second=1e9, output_tokens=200)), 15
    )
    assert tracked.health.by_batch["3-11"].seconds == 11


def test_a_decode_role_stands_in_for_an_engine_with_no_phase_but_not_for_one_that_is_down():
    tracked = TrackedGpu("engine", role=Role.DECODE)
    for second in range(10):
        old = sample_of("sglang:num_running_reqs 3\n", second)
        health = tracked.tick(second, [old], busy_ratio=1.0, gpm_dram_ratio=0.6)
    assert (health.blindness, health.dram_ratio) == (None, pytest.approx(0.6))
    health = tracked.tick(10, [EngineSample("engine", 10, fault="x")], gpm_dram_ratio=0.6)
    assert health.blindness is Blindness.ENGINE_DOWN


def test_each_gpu_of_a_tensor_parallel_group_gets_its_own_figure():
    tracker, scheduler = DecodeTracker(), Scheduler(steady(prompt_tokens=1))
    drams = {GpuKey("GPU-0"): 0.75, GpuKey("GPU-1"): 0.4}
    gpus = [DecodeInput(key, ("engine",), gpm_dram_ratio=dram) for key, dram in drams.items()]
    for second in range(10):
        scheduler.advance(second)
        samples = [sample_of(scheduler.page(), second)]
        targets = [EngineTarget("engine", (), (0, 1))]
        healths, _ = tracker.step(second, Settings(), targets, samples, gpus)
    assert {key: each.dram_ratio for key, each in healths.items()} == pytest.approx(
        drams, abs=0.002
    )


@pytest.mark.parametrize(("other", "judged"), [(steady(), 11), (idle(), 0), (prefill_heavy(), 0)])
def test_ranks_with_no_gpu_identity_count_only_while_all_decode(other, judged):
    tracked, first, second = TrackedGpu("engine"), Scheduler(steady()), Scheduler(other)

    def page():
        second.advance(first.now)
        return first.page(engine="0") + second.page(engine="1")

    tracked.run(first, 15, page=page)
    assert (tracked.judged_seconds, tracked.status.ranks) == (judged, 2)
    # The prompt-heavy rank's few decode steps, with their smaller batch, are in the mean.
    assert tracked.status.batch_size == pytest.approx(
        8, abs=0.2 if other.prompt_tokens > 64 else 0.1
    )
    assert tracked.health.busy_seconds > 5


@pytest.mark.parametrize(("other", "judged"), [(steady(), 11), (idle(), 11), (prefill_heavy(), 0)])
def test_a_gpu_with_two_engines_counts_while_each_decodes_or_is_idle(other, judged):
    tracked = TrackedGpu("one", "two")
    schedulers = {"one": Scheduler(steady()), "two": Scheduler(other)}
    for second in range(1, 16):
        samples = []
        for name, scheduler in schedulers.items():
            scheduler.advance(second)
            samples.append(sample_of(scheduler.page(), second, name))
        health = tracked.tick(second, samples, gpm_dram_ratio=0.7)
    assert tracked.judged_seconds == judged
    assert health.busy_seconds == pytest.approx(sum(health.phase_seconds.values())) == 11


def test_a_sum_of_tokens_over_gpus_is_the_engines_and_each_gpu_has_its_time_per_token():
    tracker, scheduler = DecodeTracker(), Scheduler(steady(prompt_tokens=1))
    gpus = [DecodeInput(GpuKey(f"GPU-{index}"), ("engine",)) for index in range(2)]
    targets = [EngineTarget("engine", (), (0, 1), gpus_elsewhere=2)]
    for second in range(10):
        scheduler.advance(second)
        samples = [sample_of(scheduler.page(), second)]
        healths, _ = tracker.step(second, Settings(), targets, samples, gpus)
    for health in healths.values():
        assert health.generated_tokens == scheduler.totals["generated"] / 4
        sums = health.tokens_by_batch["3-11"]
        assert sums.request_seconds / sums.tokens == pytest.approx(0.01, rel=0.02)
