"""Simulated servers through the real pipeline, to what is said of their past."""

import re
from itertools import chain

import pytest
from msgspec.structs import replace

from gpu_regime.core.cluster import ClusterView
from gpu_regime.core.settings import Settings, paced
from gpu_regime.server.notices import gpu_notices
from tests.support.demo import last_report
from tests.support.models import model_of
from tests.support.replica import Replica
from tests.support.slowdown_cases import LLAMA_8B, OPEN, STEADY, rolled_out, with_gaps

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
    before, now = trend.change.before.figures, trend.change.now.figures
    assert notices["decode_low"].since == pytest.approx(START + 42, abs=5)
    assert before.dram_ratio == pytest.approx(0.79, abs=0.03)
    assert now.dram_ratio == pytest.approx(0.79 / 4, abs=0.03)
    assert now.token_seconds / before.token_seconds == pytest.approx(4, rel=0.15)
    assert now.inter_token_seconds / before.inter_token_seconds == pytest.approx(4, rel=0.15)
    assert list(notices) == ["decode_low"]
    assert ("on v1" in notices["decode_low"].detail) is (after.revision == "v2")


def test_what_came_before_outlasts_the_points_and_is_dropped_after_a_day():
    observations = ticks((STEADY, 60), (rolled_out(EAGER), 900), interval=5)
    trend, notices = told(observations, 5)
    assert len(trend.points) == 120
    assert max(point.dram_ratio for point in trend.points) < 0.3
    assert re.match(
        r"Before, on v1: 6.* ms a token, batch 8, .* dram% 79%", notices["decode_low"].detail
    )
    late = replace(observations[-1], wall_time=START + 2 * 86400)
    assert told([*observations[:-1], late], 5)[0].change is None


def test_what_was_already_low_when_the_exporter_started_has_no_since_and_no_before():
    notice = told(ticks((EAGER, 30)))[1]["decode_low"]
    assert (notice.since, notice.detail) == (None, None)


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
    assert (told(observations)[0].change is not None) is compared


def test_time_without_a_pod_is_a_gap_and_forgets_nothing():
    played = ticks((STEADY, 60), (rolled_out(EAGER), 30))
    played[30:60] = [
        replace(each, engines=(), engine_samples=(), cluster=ClusterView())
        for each in played[30:60]
    ]
    assert told(played[:50])[0] is None
    trend, notices = told(played)
    assert {point.dram_ratio for point in trend.points if 40 < point.time - START < 60} == {None}
    assert notices["decode_low"].detail.startswith("Before, on v1: 6")


def heavier(setup, times):
    """Each step reads that many times the weights, so dram% holds and tokens take longer."""
    return setup.serving(model=model_of(LLAMA_8B | {"num_hidden_layers": round(32 * times)}))


@pytest.mark.parametrize("usual", [STEADY, OPEN], ids=["fixed users", "random arrivals"])
def test_tokens_that_take_three_times_as_long_on_one_revision_warn_until_they_recover(usual):
    played = ticks((usual, 120), (heavier(usual, 3), 120), (usual, 90))
    assert told(played[:120])[1] == {}
    for end in range(145, 241, 19):
        trend, notices = told(played[:end])
        notice = notices["decode_slower"]
        assert (notice.severity, notice.since) == ("warning", pytest.approx(START + 120, abs=6))
        assert trend.change.ratio == pytest.approx(3.1, abs=0.6)
    assert re.fullmatch(r"Tokens take [23]\.\d times as long as before\.", notice.text)
    assert len(re.findall(r"batch [\d.]+, [\d,]+ tokens/s", notice.detail)) == 2
    assert told(played)[1] == {}


def test_latency_that_grows_no_more_than_the_traffic_is_a_note_and_beyond_that_a_warning():
    busy = STEADY.under(users=200)
    notice = told(ticks((STEADY, 60), (busy, 90), interval=5), 5)[1]["decode_slower"]
    assert (notice.severity, "times the traffic" in notice.text) == ("info", True)
    slower = heavier(STEADY.under(users=32), 3)
    assert told(ticks((STEADY, 60), (slower, 60)))[1]["decode_slower"].severity == "warning"


def test_a_workload_that_is_always_under_the_threshold_is_still_compared_with_its_past():
    notices = told(ticks((EAGER, 60), (with_gaps(STEADY, 12), 30)))[1]
    assert notices["decode_low"].since is None
    assert notices["decode_slower"].since == pytest.approx(START + 60, abs=6)


def test_a_smaller_rise_is_a_note_after_a_rollout_and_nothing_within_a_revision():
    slower = heavier(STEADY, 1.6)
    notice = told(ticks((STEADY, 60), (rolled_out(slower), 60)))[1]["decode_slower"]
    assert (notice.severity, notice.text) == ("info", "Tokens take 1.5 times as long as before.")
    assert told(ticks((STEADY, 60), (slower, 60)))[1] == {}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (OPEN, OPEN.under(requests_per_second=5.4)),
        (STEADY, STEADY.under(users=2)),
        (STEADY, STEADY.but(clock_tests=True)),
        (STEADY.but(noise=0.08), rolled_out(STEADY.but(noise=0.08))),
    ],
    ids=["4x the rate", "scale-out", "clock tests", "noise"],
)
def test_ordinary_changes_say_nothing_of_latency(before, after):
    assert "decode_slower" not in told(ticks((before, 200), (after, 200), interval=5), 5)[1]


def test_the_pod_of_a_rollback_is_never_blamed_for_the_one_before_it():
    played = ticks((STEADY, 30), (rolled_out(EAGER), 30), (STEADY, 12))
    assert "decode_low" in told(played[:60])[1]
    for end in range(61, 73):
        report = last_report(played[:end])
        (gpu,) = report.snapshot.gpus
        assert gpu_notices(gpu, report) == []
        assert gpu.verdict.regime != "latency"
