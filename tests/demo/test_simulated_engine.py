import pytest
from msgspec.structs import replace

from gpu_regime.demo.jobs import llama
from gpu_regime.demo.simulated_engine import EngineSetup
from tests.support.true_engine import Traffic, TrueEngine

SERVER = EngineSetup(llama(4096, 14336, layers=32, heads=32))
CHAT = Traffic(1000, 250, users=32)


def after(seconds, server=SERVER, traffic=CHAT):
    engine = TrueEngine(server, traffic)
    readings = [engine.advance(1).counters.dram for _ in range(seconds)]
    return engine, sum(readings) / seconds


def test_users_set_the_batch_and_prompts_pull_the_gpus_reading_under_decodes():
    engine, dram = after(30)
    truth = engine.truth
    assert truth.request_steps / truth.steps == pytest.approx(32, abs=0.5)
    assert truth.decode_seconds + truth.prefill_seconds == pytest.approx(30)
    assert dram < 0.7 < truth.decode_dram_seconds / truth.decode_seconds


def test_under_open_loop_traffic_slower_steps_make_the_batch_and_no_more_tokens():
    traffic = Traffic(200, 250, requests_per_second=8)
    fast = after(100, SERVER, traffic)[0].truth
    slow = after(100, replace(SERVER, host_seconds=0.02), traffic)[0].truth
    assert slow.decode_tokens == pytest.approx(fast.decode_tokens, rel=0.1)
    assert slow.request_steps / slow.steps > 3 * fast.request_steps / fast.steps


def test_speculation_gives_more_tokens_a_step_and_the_cache_holds_what_is_running():
    engine, _ = after(30, replace(SERVER, tokens_per_step=2.5))
    reading = engine.reading()
    assert reading.generated_tokens_total / reading.token_gaps_total == pytest.approx(2.5, 0.02)
    cached = reading.kv_usage_ratio * reading.kv_capacity_tokens
    assert cached / reading.running == pytest.approx(1125, rel=0.15)


def test_it_goes_idle_when_its_users_leave():
    engine, _ = after(5)
    engine.traffic = replace(CHAT, users=0)
    engine.advance(10)
    assert (engine.advance(1).gpu_busy_ratio, engine.reading().running) == (0, 0)
