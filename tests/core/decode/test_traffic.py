"""What users get, and why they queue."""

import math

import pytest
from msgspec.structs import replace

from gpu_regime.collectors.engines.tips import queue_advice
from gpu_regime.core.engines import EngineSample, Role
from gpu_regime.core.traffic import Shortage, why_queued
from gpu_regime.demo.jobs import llama
from gpu_regime.demo.simulated_engine import EngineSetup
from tests.standins.engine_pages import ENGINES, TrtllmServe, lines
from tests.standins.vllm import Scheduler, chat, light, steady
from tests.support.decode import TrackedGpu, sample_of
from tests.support.true_engine import Traffic, TrueEngine

SERVER = EngineSetup(llama(4096, 14336, layers=32, heads=32))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("traffic", [chat(16, 0.02, spread=0.5), light(3.3, 2.2, 0.02)])
def test_inter_token_latency_is_what_clients_get_with_the_prefill_in_it(engine, traffic):
    tracked, scheduler = TrackedGpu("engine"), Scheduler(traffic)
    tracked.run(scheduler, 60, page=engine(scheduler).page)
    totals, status = scheduler.totals, tracked.status
    assert status.inter_token_seconds == pytest.approx(totals["gap_seconds"] / totals["gaps"], 0.1)
    assert status.tokens_per_second == pytest.approx(totals["gaps"] / 60, rel=0.12)
    assert status.shortage is None
    if engine is TrtllmServe:
        assert status.requests_per_second == pytest.approx(totals["finished"] / 60, rel=0.1)


def test_speculation_divides_a_step_among_its_tokens():
    tracked = TrackedGpu("engine")
    tracked.run(Scheduler(steady(8, 0.03, tokens_per_step=3, output_tokens=3000)), 30)
    assert tracked.status.inter_token_seconds == pytest.approx(0.01, rel=0.02)


def test_the_counters_never_fall_over_a_restart_and_leave_out_time_that_was_not_watched():
    tracked = TrackedGpu("engine")
    tracked.run(Scheduler(steady()), 11)
    (before,) = tracked.status.traffic.values()
    tracked.now += 100
    tracked.run(Scheduler(steady(), tracked.now), 11)
    (after,) = tracked.status.traffic.values()
    assert (before.seconds, after.seconds) == (10, 20)
    assert after.tokens == pytest.approx(2 * before.tokens, rel=0.01)


def test_a_prefill_worker_and_a_worker_that_reads_its_leader_count_no_traffic():
    for role, from_leader in ((Role.PREFILL, False), (None, True)):
        tracked = TrackedGpu("engine", role=role)
        tracked.tick(0, [replace(sample_of(Scheduler().page(), 0), from_leader=from_leader)])
        assert tracked.status.traffic == {}


def test_ranks_share_the_requests_that_sglangs_front_end_counts_for_all_of_them():
    tracked = TrackedGpu("engine")
    for second in range(11):
        rows = [
            ("sglang:num_running_reqs", "", 4),
            ("sglang:realtime_tokens_total", 'mode="decode"', 200 * second),
        ]
        page = lines(rows, 'dp_rank="0"') + lines(rows, 'dp_rank="1"')
        page += f"sglang:num_requests_total {2 * second}\n"
        page += f"sglang:inter_token_latency_seconds_sum {8 * second}\n"
        page += f"sglang:inter_token_latency_seconds_count {400 * second}\n"
        tracked.tick(second, [sample_of(page, second)])
    status = tracked.status
    assert (status.requests_per_second, status.tokens_per_second) == (2, 400)
    assert status.inter_token_seconds == pytest.approx(0.02)


def shortages(*stretches, server=SERVER):
    engine, tracked, seen = TrueEngine(server, Traffic(1, 1)), TrackedGpu("engine"), []
    for seconds, rate in stretches:
        engine.traffic = Traffic(1000, 250, requests_per_second=rate)
        for _ in range(seconds):
            engine.advance(1)
            now = tracked.now + 1
            tracked.tick(now, [EngineSample("engine", now, ranks=(engine.reading(),))])
            seen.append(tracked.status.shortage)
    return seen


def test_overload_is_named_after_half_a_minute_and_ends_with_the_queue():
    seen = shortages((60, 40), (120, 1))
    assert set(seen[:30]) == {None}
    assert set(seen) == {None, Shortage.CAPACITY}
    assert (seen[59], seen[-1]) == (Shortage.CAPACITY, None)


def test_a_low_batch_limit_is_named():
    assert shortages((60, 8), server=replace(SERVER, largest_batch=8))[-1] is Shortage.BATCH_LIMIT


def test_a_burst_that_drains_is_no_shortage():
    assert set(shortages((20, 5), (3, 150), (60, 5))) == {None}


QUEUE = {
    "waiting": 20,
    "running": 16,
    "most_running": 16,
    "requests_per_second": 2,
    "kv_usage_ratio": 0.3,
    "preemptions_per_second": 0,
}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, Shortage.BATCH_LIMIT),
        ({"waiting": 0.9, "requests_per_second": 0.1}, None),
        ({"requests_per_second": 50}, None),
        ({"waiting": math.nan}, None),
        ({"kv_usage_ratio": 0.95}, Shortage.KV_CACHE),
        ({"preemptions_per_second": 0.1}, Shortage.KV_CACHE),
        ({"preemptions_per_second": 0.001}, Shortage.BATCH_LIMIT),
        ({"most_running": 24}, Shortage.CAPACITY),
        ({"has_room": False, "kv_usage_ratio": 0.95}, Shortage.CAPACITY),
        ({"running": 256, "most_running": 256}, Shortage.CAPACITY),
        ({"running": 256, "most_running": 256, "has_room": True}, Shortage.BATCH_LIMIT),
        (dict.fromkeys(QUEUE.keys() - {"waiting"}), Shortage.CAPACITY),
        (dict.fromkeys(QUEUE.keys() - {"waiting"}, math.nan), Shortage.CAPACITY),
    ],
)
def test_why_requests_queue(change, expected):
    assert why_queued(**QUEUE | change) is expected


def test_the_first_step_has_the_engines_own_flag():
    def first_step(shortage, kind):
        return queue_advice(shortage, kind).helps[0]

    assert first_step(Shortage.BATCH_LIMIT, "vllm") == "Raise the batch limit (--max-num-seqs)"
    assert "--mem-fraction-static" in first_step(Shortage.KV_CACHE, "sglang")
    assert first_step(Shortage.BATCH_LIMIT, None) == "Raise the batch limit"
