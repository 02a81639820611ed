import random
import re
from itertools import groupby, permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.core.gpus import Counters, GpuSample
from gpu_regime.core.regime.evidence import best_evidence
from gpu_regime.core.regime.tracker import RegimeTracker
from gpu_regime.core.regime.window import Window


def gpm(busy, pipe, dram):
    return best_evidence(None, Counters(busy, busy * 0.9, dram, pipe, 0, 0, 0, 0), None)


def nvml(busy, memory, watts=None, dcgm=None):
    sample = GpuSample("GPU-0", busy, memory, power_watts=watts, power_limit_watts=700)
    return best_evidence(sample, None, dcgm)


def decoding(fill=1.0):
    return gpm(fill, 0.1 * fill, 0.73 * fill)


REST = gpm(0, 0, 0)
STEADY = {
    "compute": gpm(1, 0.71, 0.39),
    "memory": gpm(1, 0.39, 0.71),
    "balanced": gpm(1, 0.61, 0.61),
    "latency": gpm(1, 0.39, 0.39),
    "idle": REST,
    "unknown": None,
}


def labels(samples, tracker=None, seconds=1.0, **engine):
    tracker = tracker or RegimeTracker()
    return [tracker.add(each, seconds, max(10, seconds), **engine) for each in samples]


def changes(samples, **engine):
    return [label for label, _ in groupby(labels(samples, **engine))]


def test_nothing_is_known_before_the_first_sample():
    verdict = RegimeTracker().verdict()
    assert (verdict.regime, verdict.source, verdict.dram_ratio) == ("unknown", None, None)


@pytest.mark.parametrize("seconds", [0.2, 0.999, 1.001, 5, 15])
def test_the_label_settles_within_15_seconds_of_any_change(seconds):
    for before, after in permutations(STEADY, 2):
        tracker = RegimeTracker()
        labels([STEADY[before]] * round(30 / seconds), tracker, seconds)
        later = labels([STEADY[after]] * round(45 / seconds), tracker, seconds)
        assert set(later[int(15 / seconds) - 1 :]) == {after}, (before, after)


FIGURES = (
    st.none() | st.builds(gpm, *[st.floats(0, 1)] * 3) | st.builds(nvml, *[st.floats(0, 1)] * 2)
)


@given(st.lists(st.tuples(FIGURES, st.booleans()), max_size=25), st.sampled_from(list(STEADY)))
def test_the_corners_hold_after_any_history(history, regime):
    tracker = RegimeTracker()
    for evidence, in_flight in history:
        assert tracker.add(evidence, 1, 10, in_flight=in_flight) is tracker.verdict().regime
    assert labels([STEADY[regime]] * 15, tracker)[-1] == regime


def test_work_that_sits_on_a_line_does_not_flap():
    noise = random.Random(0).uniform
    assert len(changes([gpm(1, 0.1, noise(0.35, 0.45)) for _ in range(600)])) <= 2
    assert len(changes([gpm(1, noise(0.45, 0.55), noise(0.45, 0.55)) for _ in range(600)])) <= 2


def test_short_stalls_and_missed_samples_do_not_change_the_label():
    cycle = [decoding()] * 6 + [decoding(0.3), REST, REST, decoding(0.4), None]
    assert changes(cycle * 10) == ["memory"]


def test_a_lone_blip_does_not_end_idleness():
    assert changes(([REST] * 20 + [gpm(0.5, 0.01, 0.02)]) * 3) == ["idle"]


def test_sparse_requests_are_idle_between_and_never_latency():
    request = [decoding(0.2), decoding(), decoding(0.15)]
    assert changes(([REST] * 12 + request) * 3) == ["idle", "memory"] * 3


def test_requests_that_an_engine_shows_to_fill_half_a_sample_are_judged_as_they_ran():
    tracker = RegimeTracker()
    assert set(labels([decoding(0.6)] * 10, tracker, requests_ratio=0.4)) == {"memory"}
    verdict = tracker.verdict()
    assert (verdict.dram_ratio, verdict.confidence) == (pytest.approx(0.73), "low")
    assert "DRAM at 44% of peak" in verdict.reason
    assert "include pauses" in verdict.reason


def test_the_last_part_of_a_request_does_not_lower_its_figure():
    tracker = RegimeTracker()
    labels([decoding()] * 3 + [decoding(0.2), REST], tracker)
    assert tracker.verdict().dram_ratio == pytest.approx(0.73)


GEMM = gpm(1, 0.95, 0.25)


@pytest.mark.parametrize(
    "cycle",
    [
        [GEMM] * 2 + [REST] * 3,
        [gpm(0.5, 0.47, 0.12), GEMM, gpm(0.5, 0.47, 0.12), REST, REST],
        [GEMM] + [REST] * 10,
        [GEMM] * 8 + [REST] * 9,
        [nvml(1, 0.3, 650)] * 2 + [nvml(0, 0, 120)] * 3,
    ],
)
def test_recurring_waits_that_take_most_of_the_time_are_latency_with_gaps(cycle):
    tracker = RegimeTracker()
    assert set(labels(cycle * 6, tracker)[2 * len(cycle) :]) == {"latency"}
    verdict = tracker.verdict()
    busy = sum(each.busy_ratio for each in cycle) / len(cycle)
    assert (verdict.cause, verdict.evidence.busy_ratio) == ("gaps", pytest.approx(busy))
    assert "input data" in verdict.reason
    assert labels([GEMM] * 13, tracker)[-1] == "compute"


def test_gaps_between_kernels_do_not_count_as_waits_for_data():
    tracker = RegimeTracker()
    labels(([gpm(0.4, 0.02, 0.1)] * 8 + [REST] * 2) * 5, tracker)
    reason = tracker.verdict().reason
    assert "launch overhead" in reason
    assert "20% spent waiting" in reason


def test_samples_without_figures_between_short_bursts_do_no_harm():
    assert labels(([GEMM, REST] + [None] * 3) * 3 + [GEMM] * 13)[-1] == "compute"


def test_one_long_wait_is_enough_to_doubt_the_label():
    tracker = RegimeTracker()
    labels([GEMM] * 3 + [REST] * 4 + [GEMM] * 3, tracker)
    assert (tracker.verdict().regime, tracker.verdict().confidence) == ("compute", "low")


@pytest.mark.parametrize(("work", "wait"), [(7, 3), (14, 6), (28, 7)])
def test_shorter_waits_keep_the_label_and_appear_in_the_reason(work, wait):
    tracker = RegimeTracker()
    seen = labels(([GEMM] * work + [REST] * wait) * 5, tracker)
    assert set(seen[3 * (work + wait) :]) == {"compute"}
    assert f"{wait / (work + wait):.0%} spent waiting" in tracker.verdict().reason
    labels([GEMM] * 70, tracker)
    assert "waiting" not in tracker.verdict().reason


def test_waits_are_no_gaps_when_they_are_long_or_an_engine_had_no_requests():
    assert "latency" not in labels(([GEMM] * 3 + [REST] * 12) * 5)
    assert "latency" not in labels(([GEMM] * 2 + [REST] * 3) * 9, has_engine=True)


def test_a_job_that_ends_between_bursts_is_idle_within_11_seconds():
    assert labels(([GEMM] * 2 + [REST] * 3) * 4 + [REST] * 8)[-1] == "idle"


SHARE = st.sampled_from([0, 0, 0.05]) | st.floats(0, 1)


@given(st.lists(st.tuples(SHARE, st.floats(0, 1)), max_size=40), st.sampled_from([None, 0.2, 0.9]))
def test_no_reason_quotes_a_busy_share_above_the_highest_sample(samples, requests_ratio):
    tracker, highest = RegimeTracker(), 0
    for busy, memory in samples:
        tracker.add(nvml(busy, memory * busy), 1, 10, requests_ratio=requests_ratio)
        highest = max(highest, busy)
        for quoted in re.findall(r"(\d+)% of the time", tracker.verdict().reason):
            assert int(quoted) <= 100 * highest + 0.51


@given(st.lists(st.tuples(SHARE, st.floats(0, 1), st.none() | st.floats(1.51, 20)), max_size=30))
def test_no_power_reading_over_one_and_a_half_limits_changes_a_label(samples):
    glitched = [
        nvml(busy, memory, 200 if over is None else over * 700) for busy, memory, over in samples
    ]
    unread = [nvml(busy, memory, 200 if over is None else None) for busy, memory, over in samples]
    assert labels(glitched) == labels(unread)


def test_contradictions_that_do_not_follow_each_other_never_add_up():
    # Once in each cycle the window's mean is under the line, for less than 3 s.
    tracker = RegimeTracker()
    cycle = [gpm(1, 0.1, 0.42)] * 12 + [gpm(1, 0.1, 0.0), gpm(1, 0.1, 0.84)]
    assert set(labels(cycle * 8, tracker)) == {"memory"}


def test_samples_a_millisecond_apart_give_the_same_mean_from_a_few_rows():
    window = Window()
    for tick in range(1, 2_001):
        window.add(gpm(1, 0.1, 0.2 if tick % 2 else 0.6), tick / 1000, 0.001, 0.001)
        window.mean(tick / 1000, 1)
    mean, seconds = window.mean(2, 1)
    assert (mean.dram_ratio, seconds) == (pytest.approx(0.4, abs=0.01), pytest.approx(1, abs=0.06))
    assert sum(map(len, window._rows.values())) <= 22


def test_sparse_requests_are_not_judged_by_a_dcgm_mean_over_their_pauses():
    mean = Counters(graphics=0.2, tensor=0.02, dram=0.146)
    cycle = [nvml(0, 0, dcgm=mean)] * 12 + [nvml(1, 0.95, dcgm=mean)] * 3
    assert changes(cycle * 3) == ["unknown", "memory"] + ["idle", "memory"] * 2


def test_the_engine_tells_pauses_from_gaps():
    half_full = [decoding(0.5)] * 20
    assert changes(half_full, requests_ratio=0.5) == ["memory"]
    tracker = RegimeTracker()
    labels(half_full, tracker, requests_ratio=1, in_flight=True)
    verdict = tracker.verdict()
    assert (verdict.regime, verdict.cause, verdict.confidence) == ("latency", "gaps", "high")


@pytest.mark.parametrize("stalled", [REST, nvml(0, 0.23)])
def test_a_stalled_engine_is_latency_and_never_idle(stalled):
    tracker = RegimeTracker()
    seen = labels([decoding()] * 20 + [stalled] * 15, tracker, in_flight=True)
    assert [label for label, _ in groupby(seen)] == ["memory", "latency"]
    assert "0% of the time although requests are in flight" in tracker.verdict().reason


def test_a_change_of_source_keeps_the_label_and_never_mixes_figures():
    tracker = RegimeTracker()
    seen = set()
    for evidence in [decoding()] * 12 + [nvml(1, 0.8)] * 12 + [decoding()] * 4:
        tracker.add(evidence, 1, 10)
        verdict = tracker.verdict()
        seen.add((verdict.regime, verdict.source, round(verdict.dram_ratio, 3)))
    assert seen == {("memory", "gpm", 0.73), ("memory", "nvml", 0.616)}
    assert verdict.source == "gpm"


def test_a_label_that_is_being_contradicted_keeps_its_own_figures_and_is_not_sure():
    tracker = RegimeTracker()
    labels([decoding()] * 20 + [gpm(1, 0.01, 0.05)] * 6, tracker)
    verdict = tracker.verdict()
    assert (verdict.regime, verdict.confidence) == ("memory", "low")
    assert verdict.dram_ratio >= 0.4


def test_a_regression_is_never_high_confidence_under_the_old_label():
    tracker = RegimeTracker()
    labels([decoding()] * 20, tracker)
    for _ in range(15):
        tracker.add(gpm(0.3, 0.02, 0.18), 1, 10, in_flight=True)
        assert (tracker.verdict().regime, tracker.verdict().confidence) != ("memory", "high")
    assert (tracker.verdict().regime, tracker.verdict().confidence) == ("latency", "high")


def test_a_first_guess_from_nvml_gives_way_to_counters_at_once():
    assert labels([nvml(1, 0.95), GEMM]) == ["memory", "compute"]


def test_one_sample_gives_a_label_and_three_make_it_sure():
    tracker = RegimeTracker()
    confidences = []
    for _ in range(3):
        assert tracker.add(decoding(), 1, 10) == "memory"
        confidences.append(tracker.verdict().confidence)
    assert confidences == ["low", "low", "high"]


@pytest.mark.parametrize("percents", [(9, 10), (8, 11), (7, 13)])
def test_work_that_wavers_around_the_line_for_idle_keeps_one_label(percents):
    draw = random.Random(0)
    light = [nvml(draw.randint(*percents) / 100, 0.02) for _ in range(600)]
    assert changes([REST, *light, *[nvml(0.05, 0.02)] * 5]) == ["idle", "latency", "idle"]


def test_a_fall_from_full_work_to_just_under_that_line_is_idle():
    assert changes([*[decoding()] * 20, *[gpm(0.09, 0, 0.02)] * 20]) == ["memory", "idle"]
