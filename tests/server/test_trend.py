"""Simulated servers through the real pipeline, to what is said of their past."""

from itertools import chain

import pytest
from msgspec.structs import replace

from gpu_regime.core.cluster import ClusterView
from gpu_regime.core.settings import Settings, paced
from gpu_regime.server.notices import gpu_notices
from gpu_regime.server.trend.change import change_of, means
from tests.support.demo import last_report
from tests.support.replica import Replica
from tests.support.slowdown_cases import HARMLESS, SLOWER, STEADY, rolled_out, with_gaps

START = 1.8e9
EAGER = with_gaps(STEADY, 4)


def ticks(*stages, interval=1.0):
    replica = Replica(interval=interval)
    return list(chain.from_iterable(replica.observations(*stage) for stage in stages))


def told(observations, interval=1.0):
    """The last GPU's trend, and its notices by id."""
    report = last_report(observations, paced(Settings(), interval))
    gpu = report.snapshot.gpus[-1]
    return report.trends.get(gpu.key), {each.id: each for each in gpu_notices(gpu, report)}


@pytest.mark.parametrize("after", [EAGER, rolled_out(EAGER)], ids=["in place", "rolled out"])
def test_a_fall_is_dated_and_set_beside_the_figures_before_it(after):
    trend, notices = told(ticks((STEADY, 42), (after, 30)))
    change = change_of(trend)
    before, now = means(change.before), means(change.now)
    assert notices["decode_low"].since == pytest.approx(START + 42, abs=5)
    assert before.dram_ratio == pytest.approx(0.79, abs=0.03)
    assert now.dram_ratio == pytest.approx(0.79 / 4, abs=0.03)
    assert now.token_seconds / before.token_seconds == pytest.approx(4, rel=0.15)
    assert ("on v1" in notices["decode_low"].detail) is (after.revision == "v2")


def test_what_came_before_outlasts_the_points_and_is_dropped_after_a_day():
    observations = ticks((STEADY, 60), (rolled_out(EAGER), 900), interval=5)
    trend, notices = told(observations, 5)
    assert len(trend.points) == 120
    assert max(point.dram_ratio for point in trend.points) < 0.3
    assert notices["decode_low"].detail.startswith("Before, on v1: dram% 79%")
    late = replace(observations[-1], wall_time=START + 2 * 86400)
    assert told([*observations[:-1], late], 5)[0].before is None


def test_a_workload_that_was_low_from_the_start_has_no_before():
    _, notices = told(ticks((EAGER, 30)))
    assert notices["decode_low"].detail is None


def moved(observation, index, name="chat"):
    """Its pod is on this one of two GPUs."""
    (gpu,), (sample,) = observation.nvml.gpus, observation.nvml.samples
    gpus = tuple(replace(gpu, uuid=f"GPU-{each}", index=each) for each in range(2))
    samples = tuple(replace(sample, uuid=each.uuid) for each in gpus)
    return replace(
        observation,
        nvml=replace(observation.nvml, gpus=gpus, samples=samples),
        engines=(replace(observation.engines[0], gpus=(index,)),),
        cluster=ClusterView((replace(observation.cluster.workloads[0], gpus=(index,), name=name),)),
    )


@pytest.mark.parametrize(
    ("old_gpu", "name", "compared"), [(0, "chat", True), (0, "other", False), (1, "other", False)]
)
def test_a_revision_is_compared_across_gpus_and_never_across_workloads(old_gpu, name, compared):
    played = ticks((STEADY, 30), (rolled_out(EAGER), 30))
    old, new = played[:30], played[30:]
    observations = [moved(each, old_gpu) for each in old] + [moved(each, 1, name) for each in new]
    assert (told(observations)[0].before is not None) is compared


def test_time_without_a_pod_is_a_gap_and_forgets_nothing():
    played = ticks((STEADY, 60), (rolled_out(EAGER), 30))
    played[30:60] = [
        replace(each, engines=(), engine_samples=(), cluster=ClusterView())
        for each in played[30:60]
    ]
    assert told(played[:50])[0] is None
    trend, notices = told(played)
    assert {point.dram_ratio for point in trend.points if 40 < point.time - START < 60} == {None}
    assert notices["decode_low"].detail.startswith("Before, on v1: dram% 80%")


def test_a_revision_that_is_slower_with_the_same_dram_is_a_warning_once_that_is_sure():
    case = SLOWER["quantisation lost"]
    played = ticks((case.before, 140), (case.after, 140), interval=5)
    assert told(played[:40], 5)[1] == {}
    notice = told(played, 5)[1]["decode_slower"]
    assert "more bytes" in notice.text
    assert notice.since == pytest.approx(START + 140, abs=10)  # two ticks


@pytest.mark.parametrize("name", ["4x the traffic", "contexts 4x longer", "FP8 gained"])
def test_a_rollout_under_other_traffic_is_no_warning(name):
    case = HARMLESS[name]
    trend, notices = told(ticks((case.before, 200), (rolled_out(case.after), 200), interval=5), 5)
    assert change_of(trend).is_settled
    assert "decode_slower" not in notices
