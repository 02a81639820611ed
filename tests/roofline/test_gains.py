import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks import what_if as benchmark
from gpu_regime.core.advice.by_regime import ADVICE
from gpu_regime.core.roofline.gains import CALIBRATION, advice_with_gains, gains, predict
from gpu_regime.core.roofline.gpu_table import PEAKS
from gpu_regime.core.roofline.models import Deployment
from gpu_regime.core.roofline.peaks import peaks_named
from gpu_regime.core.roofline.step import decode_floor
from gpu_regime.roofline.estimate import Estimate
from tests.support.components import ROOT, recordings
from tests.support.models import LLAMA_70B, TINY_FAMILIES, TINY_MLA, TINY_MOE, model_of

H100 = peaks_named("H100 SXM")
LLAMA_8B = LLAMA_70B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
SERVING = Deployment(model_of(LLAMA_8B), H100, 32, 4096)
FLOOR = decode_floor(SERVING).seconds
# They have no effect on a floor, which counts neither activations nor slow kernels.
NOT_ABOUT_THE_FLOOR = {"Fusing element-wise kernels", "More kernel tuning"}
# This one is about trusting NVML's figures, and names no change.
NOT_ABOUT_THE_FLOOR.add("Choosing a GPU or a precision from these figures")


def test_quantising_the_weights_helps_although_the_cache_is_larger():
    advice = Estimate(SERVING).advice
    assert advice.id == "memory_kv"
    assert "Quantise the weights to int4: 1.47x" in advice.helps
    assert advice.will_not_help == ("A GPU with twice the arithmetic rate: the same speed",)


def changed(line, config, dtype, now):
    """The deployment that a line of advice describes, built from its words alone."""
    change = line.partition(":")[0]
    words, peaks = change.replace(",", "").split(), now.peaks
    if "weights" in change.lower():
        return replace(now, model=model_of(config, words[-1]))
    if words[0] == "Batch":
        return replace(now, batch=int(words[1]))
    faster = replace(peaks, flops={key: 2 * rate for key, rate in peaks.flops.items()})
    wider = replace(peaks, bandwidth_bytes_per_second=2 * peaks.bandwidth_bytes_per_second)
    return {
        "Quantise the KV cache to fp8": replace(now, model=model_of(config, dtype, "fp8")),
        "Half the context": replace(now, context=now.context / 2),
        "Twice the batch": replace(now, batch=2 * now.batch),
        "A GPU with twice the memory bandwidth": replace(now, peaks=wider),
        "A GPU with twice the arithmetic rate": replace(now, peaks=faster),
    }[change]


@settings(max_examples=300)
@given(
    config=st.sampled_from([LLAMA_8B, LLAMA_70B, TINY_MOE, TINY_MLA, *TINY_FAMILIES.values()]),
    dtype=st.sampled_from([None, "fp8", "int4", "nvfp4", "q4_k"]),
    gpu=st.sampled_from(list(PEAKS)),
    batch=st.integers(0, 11).map(lambda n: 2**n),
    context=st.integers(0, 17).map(lambda n: 2**n),
    tp=st.sampled_from([1, 2, 4]),
    over_floor=st.none() | st.floats(1, 20),
)
def test_nothing_that_will_not_help_improves_the_floor_by_over_a_tenth(
    config, dtype, gpu, batch, context, tp, over_floor
):
    now = Deployment(model_of(config, dtype), peaks_named(gpu), batch, context, tp)
    floor = decode_floor(now).seconds
    seconds = over_floor and floor * over_floor
    result = Estimate(now, seconds)
    # The counters may give any verdict beside this arithmetic, so every advice must hold.
    live = [
        ADVICE[key]
        for key in ADVICE
        if not key.startswith(("short", "cache", "throttled", "queue"))
    ]
    weighed = [advice_with_gains(each, result.gains, result.decode.regime) for each in live]
    lines = {line for each in [result.advice, *weighed] for line in each.will_not_help}
    for line in lines - NOT_ABOUT_THE_FLOOR:
        after = changed(line, config, dtype, now)
        assert floor / batch <= 1.1 * decode_floor(after).seconds / after.batch, line
    figures = [line.rpartition(": ")[2] for line in result.advice.helps]
    speedups = [float(each[:-1]) for each in figures if each[0].isdigit()]
    assert speedups == sorted(speedups, reverse=True)


def test_decodes_gains_are_not_advice_for_a_gpu_that_prefill_holds():
    advice = advice_with_gains(ADVICE["compute"], gains(SERVING), "memory")
    assert advice.helps == ADVICE["compute"].helps


def test_a_larger_batch_is_advised_only_as_far_as_it_fits():
    def batch_advice(batch):
        return [each.change for each in gains(replace(SERVING, batch=batch)) if each.id == "batch"]

    assert batch_advice(100) == ["Batch 122, the most that fits"]
    assert batch_advice(122) == []


def test_a_step_that_beats_its_floor_has_no_gains():
    assert gains(SERVING, 0.9 * FLOOR) == ()


def test_no_change_predicts_the_measured_step():
    step = predict(SERVING, 2 * FLOOR, SERVING)
    assert step.low_seconds == step.high_seconds == pytest.approx(2 * FLOOR)


def test_a_faster_gpu_shortens_the_floor_and_leaves_the_overhead():
    after = replace(SERVING, peaks=peaks_named("H200"))
    assert predict(SERVING, FLOOR + 0.02, after).seconds == pytest.approx(
        FLOOR * 3350 / 4800 + 0.02
    )


def test_the_calibration_and_the_docs_are_what_the_measured_steps_give():
    steps = benchmark.read_steps(recordings("steps").parent)
    pairs = benchmark.pairs_of(steps)
    results = benchmark.held_out(pairs)
    assert benchmark.misses(steps, results) == []
    assert benchmark.calibrate(pairs) == CALIBRATION
    assert (
        "\n".join(benchmark.table(results)) in (ROOT / "docs/how-it-works/roofline.md").read_text()
    )
