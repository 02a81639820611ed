"""Pages that real servers gave."""

import pytest

from gpu_regime.collectors.engines.readers import read_page
from tests.support.components import recordings
from tests.support.decode import TrackedGpu, sample_of


def read(name):
    sample = read_page((recordings("engines") / name).read_bytes(), 0)
    (rank,) = sample.ranks
    return sample, rank


def test_vllm_v1_gives_steps_and_only_the_prompt_tokens_that_were_computed():
    sample, rank = read("vllm-v1-t4-qwen1.5b.prom")
    assert (sample.kind, sample.model_name, sample.no_phase) == ("vllm", "qwen2.5-1.5b", None)
    assert (rank.steps_total, rank.generated_tokens_total, rank.prefill_tokens_total) == (
        137,
        584,
        98,
    )
    assert rank.token_gap_seconds_total / rank.token_gaps_total == pytest.approx(0.01564, abs=1e-5)


def test_an_old_sglang_gives_its_load_and_says_that_it_cannot_show_the_phase():
    sample, rank = read("sglang-docs-capture.prom")
    assert (sample.kind, rank.running, rank.waiting, rank.kv_used_tokens) == (
        "sglang",
        162,
        2826,
        123859,
    )
    assert "upgrade SGLang" in sample.no_phase


def test_tgi_gives_decode_steps_and_misses_the_timings_that_this_capture_lacks():
    sample, rank = read("tgi.prom")
    assert (sample.kind, rank.steps_total, rank.finished_total, rank.running) == (
        "tgi",
        1509,
        111,
        0,
    )
    assert "tgi_batch_inference_duration" in sample.no_phase


def test_a_llama_cpp_fork_with_no_step_counter_says_so():
    sample, rank = read("llamacpp-ik-fork-partial.prom")
    assert (sample.kind, rank.token_gaps_total, rank.token_gap_seconds_total) == (
        "llamacpp",
        3469,
        3544.27,
    )
    assert "n_decode_total" in sample.no_phase


def test_the_names_in_tritons_documentation_are_read():
    sample, rank = read("triton-trtllm-docs-example.prom")
    assert (sample.kind, sample.model_name) == ("triton", "tensorrt_llm")
    assert (rank.running, rank.prefilling, rank.steps_total, rank.kv_used_tokens) == (0, 1, 0, 64)


def test_a_recorded_llama_cpp_session_is_decode_and_then_idle():
    folder = recordings("engines") / "llamacpp-live"
    lines = (folder / "timeline.txt").read_text().splitlines()
    times = [float(line.split()[0][:-1]) for line in lines if "END" not in line]
    pages = [path.read_text() for path in sorted(folder.glob("scrape-*.txt"))]
    tracked = TrackedGpu("engine")
    for at, page in [*zip(times, pages, strict=True), *((at, pages[-1]) for at in range(20, 90))]:
        tracked.tick(at, [sample_of(page, at)], gpm_dram_ratio=0.6)
    assert tracked.status.steps_total == 302
    assert tracked.judged_seconds > 13
    # Requests show from the scrape at 1.8 s to the one at 17.7 s, and the last ended at 18.7 s.
    assert 17.7 - 1.8 <= tracked.health.phase_seconds["decode"] <= 18.7
    assert tracked.health.phase_seconds["prefill"] < 1
