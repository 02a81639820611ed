import math
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from gpu_regime.collectors.engines.readers import READERS, read_page
from gpu_regime.collectors.metrics_parser import PageError
from gpu_regime.core.decode.records import Blindness
from gpu_regime.core.engines import Role
from tests.standins.engine_pages import ENGINES, lines
from tests.standins.vllm import Scheduler, steady
from tests.support.decode import TrackedGpu, sample_of


def read(page):
    return read_page(page.encode(), 0)


def busy_page(engine):
    scheduler = Scheduler(steady(4, output_tokens=40))
    page = engine(scheduler).page
    scheduler.advance(1)
    return page()


PAGES = [busy_page(engine) for engine in ENGINES]


def test_each_engine_is_told_from_its_metrics_alone():
    kinds = ["vllm", "vllm", "sglang", "tgi", "llamacpp", "trtllm", "triton"]
    assert [(read(page).kind, read(page).no_phase) for page in PAGES] == [(k, None) for k in kinds]


@pytest.mark.parametrize(
    ("page", "old", "new"),
    [(PAGES[0], "vllm:", "vllm_"), (PAGES[0], "vllm:", "kserve_vllm:"), (PAGES[2], "g:", "g_")],
    ids=["vllm_", "kserve_vllm:", "sglang_"],
)
def test_another_spelling_of_an_engines_names_reads_the_same(page, old, new):
    assert read(page.replace(old, new)) == read(page)


def test_each_worker_behind_sglangs_router_is_read_apart():
    page = Path(__file__).with_name("sglang-underscore.prom").read_text()
    assert (read(page).kind, read(page).no_phase, read(page).ranks[0].running) == (
        "sglang",
        None,
        8,
    )
    both = "".join(page.replace("{", f'{{worker_addr="{name}",') for name in "ab")
    assert [each.running for each in read(both).ranks] == [8, 8]


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        ("", "empty"),
        ("<!doctype html><p>vllm:num_requests_running 1", "HTML"),
        ("go_goroutines 7\n", "no metrics of a known engine"),
        ("vllm:num_requests_running NaN\n", "NaN"),
        ("vllm:num_requests_running -1\n", "negative"),
        ("vllm:num_requests_running 1e300\n", "absurdly large"),
        ("vllm:num_requests_running{a=\n", "malformed"),
        (lines(("vllm:num_requests_running", f'engine="{n}"', 1) for n in range(600)), "over 512"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_page_is_refused_with_its_cause(page, cause):
    with pytest.raises(PageError, match=cause):
        read(page)


def test_a_value_that_we_do_not_read_may_be_infinite():
    # llama.cpp shows this after a request for one token.
    assert read(PAGES[4] + "llamacpp:predicted_tokens_seconds inf\n").no_phase is None


@pytest.mark.parametrize(
    "page",
    [
        "vllm:num_requests_running 1\n",
        "sglang:num_running_reqs 1\n",
        "tgi_request_count 2\ntgi_request_success 1\n",
        "llamacpp:prompt_tokens_total 9\n",
        "trtllm_request_success_total 9\n",
        'nv_trt_llm_request_metrics{request_type="active"} 1\n',
        'dynamo_component_requests_total{dynamo_component="backend"} 1\n',
    ],
)
def test_a_page_that_cannot_show_the_phase_leaves_the_engine_up_and_the_gpu_blind(page):
    tracked = TrackedGpu("engine")
    health = tracked.tick(0, [sample_of(page, 0)], gpm_dram_ratio=0.7)
    assert (tracked.status.up, health.blindness, health.by_batch) == (True, Blindness.NO_PHASE, {})
    assert health.reason == read(page).no_phase


@pytest.mark.parametrize("value", ["-0.01", "NaN", "+Inf", "7"])
def test_a_bad_kv_usage_costs_only_the_context_length(value):
    tracked, scheduler = TrackedGpu("engine"), Scheduler(steady())

    def page():
        return re.sub(r"(kv_cache_usage_perc\S+) \S+", rf"\1 {value}", scheduler.page())

    tracked.run(scheduler, 10, page=page)
    assert (tracked.judged_seconds, tracked.status.context_tokens) == (6, None)
    assert tracked.health.tokens_by_batch["3-11"].cached_token_seconds is None


def test_an_embedding_server_has_no_decode_to_judge_and_nothing_to_warn_of():
    def pooling(second):
        page = Scheduler().page()
        for name in ("request_success_total", "prompt_tokens_by_source_total"):
            page = re.sub(rf"({name}\S+) \S+", rf"\1 {100 * second}", page)
        return page

    for page in (pooling, lambda _: "te_queue_size 3\n"):
        tracked = TrackedGpu("engine")
        for second in range(1, 9):
            health = tracked.tick(second, [sample_of(page(second), second)], gpm_dram_ratio=0.2)
        assert (tracked.status.up, health.blindness) == (True, Blindness.PREFILL_ROLE)
        assert (health.by_batch, health.tokens_by_batch) == ({}, {})


def test_each_replica_on_a_ray_node_is_read_apart_although_its_counters_have_not_appeared():
    rows = [("ray_vllm_num_requests_running", f'WorkerId="{n}",engine="0"', n) for n in (1, 2)]
    sample = read(lines(rows))
    assert {each.rank: each.running for each in sample.ranks} == {"1/0": 1, "2/0": 2}
    assert (sample.no_phase, sample.role) == (None, None)


def test_a_sleeping_vllm_has_nothing_in_flight():
    page = "vllm:num_requests_running 0\nvllm:num_requests_waiting 4\n"
    page += 'vllm:engine_sleep_state{sleep_state="awake"} 0\n'
    assert read(page).ranks[0].waiting == 0


def test_sglang_counts_each_rank_once_whatever_its_gpus_and_priorities_report():
    page = ""
    for rank, gpu in [(0, 0), (0, 1), (1, 10), (1, 9)]:
        rows = [
            ("sglang:num_running_reqs", 'priority="5"', 1),
            ("sglang:num_running_reqs", 'priority=""', 3 + rank),
            ("sglang:realtime_tokens_total", 'priority="",mode="decode"', 70),
        ]
        page += lines(rows, f'dp_rank="{rank}",tp_rank="{gpu}"')
    found = {each.rank: (each.running, each.generated_tokens_total) for each in read(page).ranks}
    assert found == {"0": (3, 70), "1": (4, 70)}


@pytest.mark.parametrize(
    ("engine_type", "role"), [("prefill", Role.PREFILL), ("decode", Role.DECODE), ("unified", None)]
)
def test_sglang_declares_its_own_role(engine_type, role):
    assert read(PAGES[2].replace("unified", engine_type)).role is role


@pytest.mark.parametrize(
    ("component", "blindness"), [("prefill", Blindness.PREFILL_ROLE), ("backend", None)]
)
def test_only_a_dynamo_prefill_worker_goes_without_the_decode_metric(component, blindness):
    tracked, scheduler = TrackedGpu("engine"), Scheduler(steady())
    own = f'dynamo_component_requests_total{{dynamo_component="{component}"}} 3\n'
    tracked.run(scheduler, 10, page=lambda: own + scheduler.page())
    assert (tracked.status.kind, tracked.health.blindness) == ("vllm", blindness)
    assert (tracked.judged_seconds > 0) == (blindness is None)


NAMES = [name for reader in READERS for each in reader.figures().values() for name in each.names]


@given(
    st.lists(st.tuples(st.sampled_from(NAMES), st.binary(max_size=12) | st.just(b" 1")), max_size=6)
)
def test_any_page_gives_a_sample_or_a_page_error(rows):
    try:
        sample = read_page(b"\n".join(name.encode() + rest for name, rest in rows), 0)
    except PageError:
        return
    assert sample.ranks or sample.no_phase or sample.role


@given(st.sampled_from(PAGES), st.randoms(use_true_random=True))
def test_no_sequence_of_values_makes_a_counter_fall_or_a_figure_infinite(page, chance):
    rows = [line.rpartition(" ") for line in page.splitlines()]
    values = [float(value) for _, _, value in rows]
    tracked, counted = TrackedGpu("engine"), 0
    for second in range(12):
        moves = (0, 0, 1e-310, 1e-5, 1, 50, 1e17)
        values = [value * (chance.random() > 0.02) + chance.choice(moves) for value in values]
        text = "".join(f"{row[0]} {value!r}\n" for row, value in zip(rows, values, strict=True))
        health = tracked.tick(second, [sample_of(text, second)], gpm_dram_ratio=0.5)
        assert counted <= tracked.judged_seconds <= second
        assert sum(health.phase_seconds.values()) <= second + 1e-6
        assert min(health.phase_seconds.values(), default=0) >= 0
        assert all(
            0 <= each < math.inf for each in astuple(tracked.status) if isinstance(each, float)
        )
        counted = tracked.judged_seconds
