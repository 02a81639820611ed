"""Decode's own figures beside prompts, on the simulated engine, whose truth is known."""

import dataclasses
import random
import re

import pytest
from msgspec.structs import replace

from gpu_regime.core.decode.records import TokenTotals
from gpu_regime.core.engines import EngineSample, RankReading, UpdateTiming, When
from gpu_regime.core.gpus import Counters, DcgmSample
from gpu_regime.core.regime.records import Source
from gpu_regime.core.settings import Settings, paced
from gpu_regime.core.sums import increase, total
from gpu_regime.demo.jobs import llama
from gpu_regime.demo.simulated_engine import EngineSetup
from tests.standins.engine_pages import OldVllm, Sglang, Vllm
from tests.standins.vllm import Scheduler, chat, light, steady
from tests.support.decode import KEY, TrackedGpu, sample_of
from tests.support.true_engine import Traffic, TrueEngine

SERVER = EngineSetup(llama(4096, 14336, layers=32, heads=32))
EAGER = replace(SERVER, host_seconds=0.02)
CHAT = Traffic(1000, 250, users=32)
OPEN_CHAT = Traffic(1000, 250, requests_per_second=12)


class Run:
    """Each `measure` gives the exporter's figures for that stretch, over the true ones."""

    def __init__(self, traffic, server=SERVER, interval=1, source=Source.GPM):
        self.engine = TrueEngine(server, traffic)
        self.engine.advance(20)
        self.tracked = TrackedGpu("engine", settings=paced(Settings(), interval))
        self._interval, self._source = interval, source

    def play(self, seconds):
        for _ in range(seconds // self._interval):
            now = self.tracked.now + self._interval
            dram = self.engine.advance(self._interval).counters.dram
            figures = {
                Source.GPM: {"gpm_dram_ratio": dram},
                Source.NVML: {"estimated_dram_ratio": dram},
                Source.DCGM: {"dcgm": DcgmSample(KEY, Counters(dram=dram), self._interval, now)},
            }
            sample = EngineSample("engine", now, ranks=(self.engine.reading(),))
            self.tracked.tick(now, [sample], **figures[self._source])

    def measure(self, seconds):
        self.play(max(20, 3 * self._interval))
        health, truth = self.tracked.health, replace(self.engine.truth)
        self.play(seconds)
        now, truth = self.tracked.health, increase(truth, self.engine.truth)
        judged = total(increase(health.by_batch, now.by_batch).values(), None)
        sums = total(increase(health.tokens_by_batch, now.tokens_by_batch).values(), TokenTotals())
        self.token_seconds = sums.request_seconds / sums.tokens
        self.dram = judged.dram_seconds / judged.seconds
        step_seconds = truth.decode_seconds / truth.steps
        return {
            "judged": judged.seconds / seconds,
            "dram": self.dram / (truth.decode_dram_seconds / truth.decode_seconds),
            "step": judged.seconds / judged.steps / step_seconds,
            "batch": sums.request_seconds / sums.seconds / (truth.request_steps / truth.steps),
            "tokens": sums.tokens / truth.decode_tokens,
        }


def assert_right(ratios, tolerance=0.07):
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1.0), abs=tolerance)


@pytest.mark.parametrize("source", [Source.GPM, Source.NVML])
@pytest.mark.parametrize("traffic", [CHAT, OPEN_CHAT])
def test_chat_is_judged_with_decodes_own_figures(traffic, source):
    assert_right(Run(traffic, source=source).measure(60))


@pytest.mark.parametrize("interval", [15, 60])
def test_scrapes_that_are_far_apart_are_judged(interval):
    assert_right(Run(CHAT, interval=interval, source=Source.DCGM).measure(4 * interval))


@pytest.mark.parametrize("traffic", [CHAT, replace(OPEN_CHAT, requests_per_second=6)])
def test_slower_steps_show_in_full_and_do_not_pass_for_prefill(traffic):
    run = Run(traffic)
    run.measure(30)
    healthy = run.dram
    run.engine.server = EAGER
    assert_right(run.measure(40), 0.1)
    assert run.dram < 0.4 < 0.75 < healthy


def test_longer_prompts_alone_neither_lower_dram_nor_slow_tokens_beyond_their_cache():
    run = Run(replace(CHAT, prompt_tokens=200))
    run.measure(30)
    run.engine.traffic = replace(CHAT, prompt_tokens=2500)
    ratios = run.measure(60)
    assert ratios["dram"] >= 1
    assert ratios["step"] == pytest.approx(1, abs=0.07)


def test_speculation_shows_as_tokens_over_request_steps_and_the_cache_as_context():
    run = Run(CHAT, replace(SERVER, tokens_per_step=2.5))
    run.play(30)
    sums = run.tracked.health.tokens_by_batch["12-47"]
    assert sums.tokens / sums.request_steps == pytest.approx(2.5, rel=0.01)
    assert sums.cached_token_seconds / sums.request_seconds == pytest.approx(1125, rel=0.1)


def older_vllm_from_sparse_points(traffic):
    """Its page does not say whether a request's prefill time spans one step or, as here, two."""
    tracked, scheduler = TrackedGpu("engine", settings=paced(Settings(), 30)), Scheduler(traffic)
    tracked.run(scheduler, 120, page=lambda: scheduler.page(old_names=True))
    return tracked


def test_an_older_vllm_is_judged_from_sparse_points_where_one_step_a_request_matters_little():
    tracked = older_vllm_from_sparse_points(chat(output_tokens=1000, spread=0.5))
    assert tracked.judged_seconds >= 60
    assert tracked.mean_dram == pytest.approx(0.73, abs=0.04)


def test_an_older_vllm_is_not_judged_from_sparse_points_where_that_step_could_hide_a_regression():
    tracked = older_vllm_from_sparse_points(chat(spread=0.5))
    assert tracked.judged_seconds == 0
    assert tracked.health.tokens_by_batch["12-47"].tokens > 100_000


def judged_seconds(prefill_share, *, timed):
    """Of ten seconds at batch 8. The GPU's ridge makes a step worth 163.5 prompt tokens."""
    tracked = TrackedGpu("engine")
    for second in range(11):
        reading = RankReading(running=8, waiting=1, steps_total=100 * second)
        if timed:
            reading = replace(reading, prefill_seconds_total=prefill_share * second)
        else:
            tokens = 100 * 163.5 * prefill_share / (1 - prefill_share)
            reading = replace(reading, prefill_tokens_total=tokens * second)
        tracked.tick(second, [EngineSample("engine", second, ranks=(reading,))], gpm_dram_ratio=0.2)
    return tracked.judged_seconds


def test_a_second_is_judged_with_up_to_two_thirds_of_measured_prefill():
    assert [judged_seconds(share, timed=True) for share in (0.65, 0.68)] == [10, 0]


def test_a_second_is_judged_with_up_to_a_fifth_of_prefill_whose_cost_is_assumed():
    assert [judged_seconds(share, timed=False) for share in (0.19, 0.21)] == [10, 0]


def test_seconds_that_may_hold_a_long_prompt_are_dropped_when_scrapes_are_missed():
    tracked, scheduler = TrackedGpu("engine"), Scheduler(steady(output_tokens=40_000))
    tracked.run(scheduler, 10)
    scheduler.submit(150_000)
    tracked.run(scheduler, 5)
    scheduler.advance(25)  # the prompt ends, and is reported, while nobody looks
    for second in range(16, 26):
        tracked.tick(second, [EngineSample("engine", second, fault="x")], gpm_dram_ratio=0.73)
    tracked.run(scheduler, 10)
    assert tracked.judged_seconds > 14
    assert tracked.mean_dram == pytest.approx(0.73, abs=0.01)


@pytest.mark.parametrize("api_servers", [1, 2, 4])
def test_a_step_that_each_api_server_counts_is_one_step(api_servers):
    tracked = TrackedGpu("engine")
    tracked.run(Scheduler(chat(api_servers=api_servers)), 40)
    assert tracked.status.batch_size == pytest.approx(32, rel=0.03)
    assert tracked.status.step_seconds == pytest.approx(0.012, rel=0.1)
    assert tracked.judged_seconds >= 30


def test_the_idle_time_after_a_disconnect_is_not_slow_decode():
    tracked = TrackedGpu("engine")
    traffic = light(0.9, 0.15)
    tracked.run(Scheduler(type(traffic)(**vars(traffic) | {"disconnects": True})), 30)
    assert tracked.status.step_seconds == pytest.approx(0.01, rel=0.05)
    assert tracked.mean_dram == pytest.approx(0.73, abs=0.02)


def test_a_page_that_moves_every_ten_seconds_as_rays_does_is_judged():
    tracked, scheduler = TrackedGpu("engine"), Scheduler(steady())
    shown = {}

    def page():
        text = scheduler.page().replace("vllm:", "ray_vllm_")
        return shown.setdefault(scheduler.now // 10, text)

    healths = tracked.run(scheduler, 70, page=page)
    assert sample_of(page(), 0).ranks[0].timing == UpdateTiming(
        When.AT_FIRST_TOKEN, gauges=When.PERIODICALLY, steps_in_prefill=2
    )
    assert {each.blindness for each in healths} == {None}
    assert tracked.judged_seconds > 50
    assert tracked.mean_dram == pytest.approx(0.73, abs=0.01)
    assert tracked.status.step_seconds == pytest.approx(0.01, rel=0.03)


@pytest.mark.parametrize("chunk_tokens", [512, 2048])
@pytest.mark.parametrize(
    ("batch", "prompt", "output"), [(4, 4000, 300), (32, 4000, 300), (32, 4000, 20), (32, 500, 30)]
)
def test_prefill_alone_never_reads_as_slow_decode(batch, prompt, output, chunk_tokens):
    lengths = {"prompt_tokens": prompt, "output_tokens": output, "spread": 0.8}
    tracked = TrackedGpu("engine")
    tracked.run(Scheduler(chat(batch, chunk_tokens=chunk_tokens, **lengths)), 45)
    # GpuDecodeDramLow needs a tenth of the time to have been judged.
    assert tracked.judged_seconds < 4 or tracked.mean_dram > 0.7


@pytest.mark.parametrize("interval", [1, 15])
@pytest.mark.parametrize(("batch", "prompt", "output"), [(4, 4000, 20), (8, 2000, 40)])
def test_evenly_spaced_prompts_never_read_as_slow_decode(batch, prompt, output, interval):
    tracked = TrackedGpu("engine", settings=paced(Settings(), interval))
    tracked.run(Scheduler(chat(batch, prompt_tokens=prompt, output_tokens=output)), 60)
    assert tracked.judged_seconds < 4 or tracked.mean_dram > 0.7


@pytest.mark.parametrize(
    ("batch", "prompt", "output", "least_seconds"),
    # In the last, prompts leave few seconds clear. GpuDecodeDramLow needs a tenth of the time.
    [(32, 2000, 250, 20), (8, 8000, 200, 20), (16, 16_000, 500, 6)],
)
def test_beside_long_prompts_only_slower_steps_cross_the_threshold(
    batch, prompt, output, least_seconds
):
    lengths = {"prompt_tokens": prompt, "output_tokens": output, "spread": 0.5}
    tracked, scheduler = TrackedGpu("engine"), Scheduler(chat(batch, **lengths))
    scheduler.advance(20)
    tracked.now = 20
    tracked.run(scheduler, 80)
    assert tracked.mean_dram > 0.7
    scheduler.traffic = chat(batch, 1.4 * scheduler.traffic.step_seconds, **lengths)
    before = tracked.run(scheduler, 20, dram=0.73 / 1.4)[-1].by_batch
    after = tracked.run(scheduler, 60, dram=0.73 / 1.4)[-1].by_batch
    judged = total(increase(before, after).values(), None)
    assert judged.seconds > least_seconds
    assert judged.dram_seconds / judged.seconds < 0.62


class RandomPrompts(Scheduler):
    """Beside two users, prompts arrive at random and take this share of the time."""

    def __init__(self, tokens, share):
        super().__init__(chat(2, output_tokens=4000))
        self._tokens, self._rate = tokens, share * self.traffic.prompt_tokens_per_second / tokens
        self._chance, self._next_at = random.Random(0), 0.0

    def advance(self, until):
        while self._next_at < until:
            super().advance(self._next_at)
            self.submit(round(self._tokens * self._chance.uniform(0.5, 1.5)), 400)
            self._next_at += self._chance.expovariate(self._rate)
        super().advance(until)


@pytest.mark.parametrize("engine", [Vllm, OldVllm, Sglang])
@pytest.mark.parametrize(("prompt", "share"), [(8000, 0.3), (20_000, 0.5)])
def test_long_prompts_that_arrive_at_random_move_dram_by_under_three_points(engine, prompt, share):
    tracked, scheduler = TrackedGpu("engine"), RandomPrompts(prompt, share)
    tracked.run(scheduler, 120, page=engine(scheduler).page)
    assert tracked.judged_seconds > 36
    assert tracked.mean_dram == pytest.approx(0.73, abs=0.03)


@pytest.mark.parametrize("interval", [1, 15])
@pytest.mark.parametrize("engine", [Vllm, OldVllm, Sglang])
def test_long_prompts_that_take_most_of_the_time_give_the_right_dram_or_none(engine, interval):
    tracked = TrackedGpu("engine", settings=paced(Settings(), interval))
    scheduler = Scheduler(chat(16, prompt_tokens=16_000, output_tokens=500, spread=0.5))
    tracked.run(scheduler, 120, page=engine(scheduler).page)
    assert tracked.judged_seconds < 12 or tracked.mean_dram == pytest.approx(0.73, abs=0.03)


def test_very_long_prompts_that_cost_more_for_each_token_do_not_read_as_slow_decode():
    traffic = Traffic(64_000, 1000, requests_per_second=0.085, spread=0.9)
    assert Run(traffic).measure(240)["dram"] == pytest.approx(1, abs=0.04)


def test_chat_on_a_page_that_counts_no_requests_is_not_taken_for_long_prompts():
    tracked, scheduler = TrackedGpu("engine"), Scheduler(chat(spread=0.5))
    page = Sglang(scheduler).page
    tracked.run(scheduler, 90, page=lambda: re.sub("sglang:num_requests_total.*\n", "", page()))
    assert tracked.judged_seconds > 45
    assert tracked.mean_dram == pytest.approx(0.73, abs=0.04)


class EvenPrompts(Scheduler):
    """A load generator's prompts, which take this share of the time."""

    def __init__(self, tokens, share, **costs):
        super().__init__(chat(0, **costs))
        self._tokens, self._chance, self._next_at = tokens, random.Random(0), 0.0
        self._pause = tokens / self.traffic.prompt_tokens_per_second / share

    def advance(self, until):
        while self._next_at < until:
            super().advance(self._next_at)
            self.submit(round(self._tokens * self._chance.uniform(0.9, 1.1)), 400)
            self._next_at += self._pause
        super().advance(until)


class SglangWhoseClientsAbort(Sglang):
    """Nine requests in ten are not counted as finished."""

    def page(self):
        return re.sub(r"(num_requests_total.*\d)\d\n", r"\1\n", super().page())


@pytest.mark.parametrize(
    ("engine", "scheduler", "interval"),
    [
        (Vllm, lambda: EvenPrompts(25_500, 0.52), 1),
        (Vllm, lambda: EvenPrompts(4600, 0.48, prompt_tokens_per_second=7000), 1),
        (Sglang, lambda: EvenPrompts(11_600, 0.37, chunk_tokens=2048), 1),
        (SglangWhoseClientsAbort, lambda: Scheduler(chat(24, spread=0.5)), 1),
        (Vllm, lambda: Scheduler(chat(4, 0.03, prompt_tokens_per_second=2000, spread=0.5)), 1),
        (Vllm, lambda: Scheduler(chat(8, prompt_tokens=8000, output_tokens=400, spread=0.5)), 15),
    ],
    ids=["even", "even-slow-gpu", "even-sglang", "aborts", "slow-gpu", "sparse"],
)
def test_beside_long_prompts_a_slowdown_alerts_and_health_does_not(engine, scheduler, interval):
    tracked, scheduler = TrackedGpu("engine", settings=paced(Settings(), interval)), scheduler()
    page = engine(scheduler).page

    def judged_dram(dram):
        before = tracked.run(scheduler, 30, dram, page)[-1].by_batch
        after = tracked.run(scheduler, 60, dram, page)[-1].by_batch
        judged = total(increase(before, after).values(), None)
        assert judged.seconds > 6  # GpuDecodeDramLow needs a tenth of the time.
        return judged.dram_seconds / judged.seconds

    assert judged_dram(0.8) > 0.7
    slower = 2 * scheduler.traffic.step_seconds
    scheduler.traffic = dataclasses.replace(scheduler.traffic, step_seconds=slower)
    assert judged_dram(0.4) == pytest.approx(0.4, abs=0.08)
