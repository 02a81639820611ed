import math

import pytest

from gpu_regime.collectors.engines.tips import advice_and_gains
from gpu_regime.core.advice.by_regime import STARVED
from gpu_regime.core.regime.records import LatencyCause
from gpu_regime.demo.jobs import (
    FIRST_REGRESSION_SECONDS,
    RELEASE_SECONDS,
    TRAINING_TROUBLE_AFTER_SECONDS,
    jobs_at,
)
from gpu_regime.demo.simulated_node import SimulatedNode
from gpu_regime.server.node_report import Mode, NodeReport
from gpu_regime.server.notices import gpu_notices
from tests.support.demo import demo_observations, snapshots

REGRESSION = int(FIRST_REGRESSION_SECONDS)


@pytest.fixture(scope="module")
def played():
    return snapshots(demo_observations(REGRESSION + 16))


def test_each_simulated_job_gets_the_label_of_its_physics(played):
    assert [gpu.verdict.regime for gpu in played[REGRESSION - 1].gpus] == [
        *("memory", "memory", "compute", "compute"),
        *("idle", "memory", "memory", "latency"),
    ]


def test_only_decoding_gpus_have_decode_dram_and_it_is_healthy(played):
    ratios = {gpu.gpu.index: gpu.decode.dram_ratio for gpu in played[REGRESSION - 1].gpus}
    assert [index for index, ratio in ratios.items() if ratio is not None] == [0, 1, 5, 6]
    assert all(0.7 < ratio < 0.9 for ratio in ratios.values() if ratio is not None)


def test_prompt_heavy_chat_is_judged_healthy_although_its_gpu_reads_under_the_threshold(played):
    gpu = played[-1].gpus[5]
    assert gpu.decode.phase_seconds["prefill"] > 0.2 * gpu.decode.busy_seconds
    assert (
        sum(each.seconds for each in gpu.decode.by_batch.values()) > 0.9 * gpu.decode.busy_seconds
    )
    assert gpu.verdict.evidence.dram_ratio < 0.7 < gpu.decode.dram_ratio


def test_the_regression_shows_within_15_seconds_under_its_new_revision(played):
    gpu = played[-1].gpus[1]
    assert (gpu.verdict.regime, gpu.verdict.cause) == ("latency", LatencyCause.GAPS)
    assert gpu.decode.dram_ratio < 0.3
    assert gpu.roofline.step_over_floor > 4
    assert gpu.workloads[0].revision == "v2"


def test_later_one_job_waits_for_its_data_and_another_for_a_hot_gpu():
    snapshot = snapshots(demo_observations(REGRESSION + int(TRAINING_TROUBLE_AFTER_SECONDS) + 20))[
        -1
    ]
    waiting, hot, starved = (snapshot.gpus[index] for index in (3, 4, 7))
    assert (starved.verdict.cause, advice_and_gains(starved)[0]) == ("gaps", STARVED)
    assert waiting.verdict.regime == "latency"
    notices = gpu_notices(hot, NodeReport(Mode.DEMO, snapshot))
    assert [notice.id for notice in notices] == ["throttled", "straggler"]
    assert "while GPU 3 waits" in notices[1].text


def test_the_bad_release_is_rolled_back():
    assert jobs_at(REGRESSION + RELEASE_SECONDS) == jobs_at(0) != jobs_at(REGRESSION)


@pytest.mark.parametrize(("index", "sensitivity"), [(0, 0), (2, 1)], ids=["decode", "prefill"])
def test_a_lower_clock_slows_arithmetic_and_not_memory(index, sensitivity):
    def steps(share):
        node = SimulatedNode()
        node.clock_limits_mhz[node.gpus[index].uuid] = share * node.gpus[index].max_sm_clock_mhz
        first, *_, last = demo_observations(REGRESSION, node)
        before, after = (each.engine_samples[index].ranks[0] for each in (first, last))
        return after.steps_total - before.steps_total

    measured = math.log(steps(0.75) / steps(1)) / math.log(0.75)
    assert measured == pytest.approx(sensitivity, abs=0.1)
