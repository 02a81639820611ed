"""How much more a workload can take, and what it is short of when requests queue."""

from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from gpu_regime.fleet.curve.load import Replica
from tests.support import serving_recordings
from tests.support.serving_simulator import MODELS, Simulated
from tests.support.workloads import DENSE, FAST, SLOW, assessed, at, replica, sampled

TARGET = {"token_time_target_seconds": 0.024}


def latency_at(costs, rate):
    load = Simulated(costs, seed=9).run(30, rate).load()
    return load.decoding.sum() / load.tokens_per_second.sum()


def fleet(count, rate, minutes=90, **fields):
    return [replica((minutes, DENSE, rate), name=f"p{each}", **fields) for each in range(count)]


@pytest.mark.parametrize(
    ("model", "target"), [("dense", 0.02), ("expert", 0.03), ("speculative", 0.01)]
)
def test_the_true_capacity_is_inside_the_range(model, target):
    server = replica((40, MODELS[model], 2.5))
    low, high = assessed(
        server, token_time_target_seconds=target
    ).capacity.requests_per_second_range
    assert latency_at(MODELS[model], low) < target < latency_at(MODELS[model], high)
    assert high < 4 * low


def test_without_a_target_it_is_twice_the_median():
    server = replica((60, DENSE))
    capacity = assessed(server).capacity
    median = np.median(server.load.decoding / server.load.tokens_per_second)
    assert capacity.target_is_default
    assert capacity.token_time_target_seconds == pytest.approx(2 * median, rel=0.01)


def test_the_replicas_needed_hold_steady_as_replicas_come_and_go():
    def needed(count):
        phases = ((60, DENSE, 3), (60, DENSE, 5), (20, DENSE, 18 / count))
        replicas = [replica(*phases, name=f"p{each}") for each in range(count)]
        return assessed(*replicas, **TARGET).capacity.replicas_needed

    assert np.ptp([needed(count) for count in (3, 6, 12)]) <= 1


def test_under_overload_the_share_in_use_and_the_replicas_needed_rise():
    server = replica((60, DENSE, 4), (10, DENSE, 25))
    before, during = (assessed(server, minute=each, **TARGET).capacity for each in (60, 70))
    assert before.used_ratio < 1 < 2 < during.used_ratio
    assert during.replicas_needed >= 4 > before.replicas_needed


def test_spare_gpu_hours_leave_out_idle_hours_and_add_up():
    phases = ((180, DENSE, 1), (180, DENSE, 0), (180, DENSE, 1))
    replicas = [replica(*phases, name=f"p{each}", gpus=2) for each in range(6)]
    capacity = assessed(*replicas, **TARGET).capacity
    assert {each.spare_gpu_hours for each in capacity.by_hour if each.idle} == {0}
    assert capacity.spare_gpu_hours == pytest.approx(
        sum(h.spare_gpu_hours for h in capacity.by_hour)
    )
    assert 2 <= capacity.replicas_needed_at_peak <= 4
    thinned = assessed(*(sampled(each, 540) for each in replicas), **TARGET).capacity
    assert thinned.spare_gpu_hours == pytest.approx(capacity.spare_gpu_hours, rel=0.2)


def test_a_hole_in_the_history_has_no_spare_hours():
    replicas = [
        replica((30, DENSE, 1), name=f"p{n}", start=s, gpus=1) for n in range(6) for s in (0, 600)
    ]
    assert 2 <= assessed(*replicas, **TARGET).capacity.spare_gpu_hours <= 5


def test_with_no_count_of_gpus_spare_hours_are_absent():
    assert assessed(*fleet(3, 1), **TARGET).capacity.spare_gpu_hours is None


def test_a_pod_with_two_ranks_takes_twice_as_much():
    one, two = (assessed(*fleet(2, 2, pod=pod), **TARGET).capacity for pod in (None, "shared"))
    assert two.requests_per_second == pytest.approx(2 * one.requests_per_second)


def test_a_slowdown_lowers_capacity_only_from_when_it_began():
    replicas = [replica((300, DENSE, 3), (60, SLOW, 3), name=name) for name in "abcd"]
    before, during = (assessed(*replicas, minute=each, **TARGET).capacity for each in (300, 360))
    assert during.requests_per_second < 0.8 * before.requests_per_second
    for hour in range(3):
        assert abs(during.by_hour[hour].replicas_needed - before.by_hour[hour].replicas_needed) <= 1


@pytest.mark.parametrize(
    ("costs", "rate", "target", "limit"),
    [
        (DENSE, 2, 0.02, "latency"),
        (replace(DENSE, kv_tokens=25_000), 2, 0.1, "kv_cache"),
        (replace(DENSE, batch_limit=8), 2.6, 0.1, "batch_limit"),
        (DENSE, 0.5, 0.5, "knowledge"),
    ],
)
def test_it_names_what_runs_out_first(costs, rate, target, limit):
    found = assessed(replica((90, costs, rate)), token_time_target_seconds=target)
    assert found.capacity.limit == limit


@pytest.mark.parametrize(
    ("server", "target", "words"),
    [
        (replica((60, DENSE)), 0.005, "No number of replicas meets the target of 5.00 ms"),
        (replica((10, DENSE)), None, "needs 20 minutes"),
        (Replica("a", Simulated().run(60, users=16).load()), None, "hardly varied"),
    ],
)
def test_where_there_is_no_figure_it_says_why(server, target, words):
    found = assessed(server, token_time_target_seconds=target)
    assert found.capacity is None
    assert words in found.no_capacity


def test_the_batch_limit_outlasts_a_rollout():
    limited = replace(DENSE, batch_limit=8)
    old = replica((90, limited, 2.6), revision="1")
    new = replica((40, limited, 1), name="b", start=90, revision="2")
    assert assessed(old, new, token_time_target_seconds=0.1).capacity.limit == "batch_limit"


def test_a_faster_revision_takes_more():
    old, new = (
        replica((120, DENSE), revision="1"),
        replica((180, FAST), name="b", start=120, revision="2"),
    )
    before, after = (assessed(old, new, minute=each, **TARGET).capacity for each in (120, 300))
    assert after.requests_per_second > before.requests_per_second


def test_a_stalled_engine_gives_no_replicas_needed():
    found = assessed(replica((60, DENSE), (5, replace(DENSE, batch_limit=0))), **TARGET)
    assert (found.capacity.replicas_needed, found.capacity.used_ratio) == (None, None)
    assert "generates no tokens" in found.saturation.reason


def test_a_workload_that_is_gone_needs_no_figure_now():
    capacity = assessed(replica((60, DENSE)), minute=90).capacity
    assert (capacity.used_ratio, capacity.replicas_needed) == (None, None)


@pytest.mark.parametrize(
    ("last", "shortage", "step"),
    [
        ((DENSE, 16), "capacity", "Add replicas"),
        ((replace(DENSE, kv_tokens=8000), 5), "kv_cache", "--gpu-memory-utilization"),
        ((replace(DENSE, batch_limit=6), 5), "batch_limit", "--max-num-seqs"),
        ((replace(DENSE, gaps=0.6), 3), "slower", "CUDA graphs"),
    ],
)
def test_a_queue_is_told_by_its_cause(last, shortage, step):
    found = assessed(replica((70, DENSE, 3), (20, *last), engine="vllm"))
    assert (found.saturated, found.saturation.shortage) == (True, shortage)
    assert step in found.saturation.first_step


def test_one_queue_beside_replicas_with_room_is_an_uneven_spread():
    found = assessed(*fleet(2, 1, 30), replica((30, DENSE, 14), name="hot"))
    assert found.saturation.shortage == "uneven"
    assert "hot" in found.saturation.reason


def test_twice_the_rate_within_capacity_or_one_burst_raises_nothing():
    for last in (((20, DENSE, 4),), ((1, DENSE, 15), (4, DENSE, 1))):
        found = assessed(replica((70, DENSE), *last))
        assert (found.saturated, found.slowdowns) == (False, ())


def test_an_engine_that_shows_no_queue_is_neither_saturated_nor_not():
    server = replica((30, DENSE))
    load = structs.replace(server.load, waiting=np.full(30, np.nan))
    assert assessed(structs.replace(server, load=load)).saturated is None


def test_the_real_a10g_reads_saturated():
    load = serving_recordings.a10g(1)
    assert assessed(Replica("a10g", load[:-2])).saturated


def test_the_plot_shows_a_slowdown_above_the_curve():
    plot = assessed(replica((90, DENSE), (20, SLOW))).plot
    batch, _, likely, _ = np.array(plot.curve).T

    def height(points):
        return np.median(
            [p.inter_token_seconds / np.interp(p.batch, batch, likely) for p in points]
        )

    assert height(plot.baseline) == pytest.approx(1, abs=0.03)
    assert height(plot.recent) > 1.3
    assert min(each.at for each in plot.recent) > at(90)
