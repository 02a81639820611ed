import json

import pytest
from click.testing import CliRunner

from gpu_regime.cli import main
from tests.support.models import LLAMA_70B


@pytest.fixture
def run():
    def run(*arguments):
        defaults = ["--model", "-", "--gpu-model", "NVIDIA H100 80GB HBM3"]
        command = ["roofline", *defaults, *map(str, arguments)]
        return CliRunner().invoke(main, command, input=json.dumps(LLAMA_70B))

    return run


@pytest.fixture
def document(run):
    return lambda *arguments: json.loads(run("--json", *arguments).stdout)


@pytest.mark.parametrize(
    ("batch", "intensity", "regime"),
    [(1, 1, "memory"), (32, 32, "memory"), (128, 124, "memory"), (512, 445, "compute")],
)
def test_short_contexts_cross_the_ridge_as_the_batch_grows(document, batch, intensity, regime):
    result = document("--context", 128, "--batch", batch)
    assert (result["version"], round(result["ridge"]), result["regime"]) == (1, 295, regime)
    assert result["intensity"] == pytest.approx(intensity, rel=0.01)


def test_the_crossing_is_the_first_compute_bound_batch(document):
    crossing = document("--context", 128)["ridge_batch"]
    regimes = [document("--context", 128, "--batch", n)["regime"] for n in (crossing - 1, crossing)]
    assert regimes == ["memory", "compute"]


def test_long_contexts_never_cross_and_point_at_the_cache(run, document):
    result = document("--context", 2048, "--batch", 512)
    assert (result["regime"], result["ridge_batch"]) == ("memory", None)
    assert (result["advice"]["id"], result["prefill"]["regime"]) == ("memory_kv", "compute")
    assert "never crosses" in run("--context", 2048).stdout


def test_a_step_far_above_the_floor_points_at_latency_and_not_at_quantisation(run, document):
    assert document("--tp", 8)["floor_step_seconds"] == pytest.approx(0.0052, rel=0.002)
    text = run("--tp", 8, "--step-ms", 45).stdout
    assert "8.7 times the floor" in text
    assert "points at latency" in text
    assert "helps     - Cut the overhead" in text
    assert (
        "until the overhead is cut\n            ~ Quantise the weights to int4: 1.09x now" in text
    )


@pytest.mark.parametrize(("step_ms", "advice"), [(6.5, "memory"), (10, "memory_below_roof")])
def test_a_step_near_the_floor_points_at_memory(document, step_ms, advice):
    assert document("--tp", 8, "--step-ms", step_ms)["advice"]["id"] == advice


def test_a_step_that_beats_the_floor_gets_no_advice(run, document):
    assert document("--step-ms", 5)["advice"] is None
    assert "No step can beat its floor" in run("--step-ms", 5).stdout


def test_a_model_given_by_size_has_no_cache_figures(run, document):
    result = document("--model", "70B", "--dtype", "fp8")
    assert (result["weight_bytes"], result["kv_bytes"], result["kv_dominates"]) == (
        70e9,
        None,
        None,
    )
    assert "no attention or KV cache" in run("--model", "70B").stdout


def test_a_mixture_of_experts_given_by_size_reads_its_active_part(document):
    result = document("--model", "235B-A22B")
    assert (result["parameters"], result["active_parameters"]) == (235e9, 22e9)
    assert result["weight_bytes"] == pytest.approx(44e9, rel=0.001)
    assert result["sweep"][-1]["weight_bytes"] == pytest.approx(470e9)


def test_what_does_not_fit_gets_no_speed(run, document):
    result = document()
    assert (result["fits"], result["largest_batch"], result["tokens_per_second"]) == (
        False,
        0,
        None,
    )
    text = run().stdout
    assert "It would fit with --tp 2" in text
    assert " ms" not in text
    assert "helps" not in text


def test_the_largest_batch_is_the_last_that_fits(document):
    largest = document("--tp", 2)["largest_batch"]
    fits = [document("--tp", 2, "--batch", n)["fits"] for n in (largest, largest + 1)]
    assert fits == [True, False]


def test_each_what_if_gets_a_step_within_a_range_or_does_not_fit(run, document):
    changes = ["gpu-model=H200", "tp=8,dtype=fp8,kv-dtype=fp8", "batch=16", "gpu-model=L4"]
    arguments = ["--tp", 4, "--step-ms", 16, *(f"--what-if={each}" for each in changes)]
    *fitting, small = results = document(*arguments)["what_if"]
    assert [each["change"] for each in results] == changes
    assert [each["step_seconds"] < 0.016 for each in fitting] == [True, True, False]
    for each in fitting:
        low, high = each["step_seconds_range"]
        assert each["floor_step_seconds"] <= low < each["step_seconds"] < high
    assert (small["fits"], small["step_seconds"], small["step_seconds_range"]) == (
        False,
        None,
        None,
    )
    assert "needs 35.4 GB of 23.0 GB" in run(*arguments).stdout


def test_a_what_if_dtype_has_the_floor_that_the_option_gives(document):
    what_if = document("--tp", 4, "--step-ms", 16, "--what-if", "dtype=int4")["what_if"][0]
    direct = document("--tp", 4, "--dtype", "int4")
    assert what_if["floor_step_seconds"] == direct["floor_step_seconds"]


@pytest.mark.parametrize(
    ("arguments", "note"),
    [
        (["--what-if", "tp=16"], "spans nodes"),
        (["--what-if", "batch=512", "--model", "70B"], "leaves out the KV cache of a larger"),
        (["--what-if", "gpu-model=A100 SXM 80GB,dtype=fp8"], "A100-SXM4-80GB has no fp8 peak"),
    ],
)
def test_a_what_if_says_what_it_leaves_out(document, arguments, note):
    def times_noted(*more):
        return sum(note in each for each in document("--tp", 4, "--step-ms", 16, *more)["notes"])

    assert times_noted(*arguments, *arguments) == 1
    assert times_noted("--what-if", "tp=8,batch=2,dtype=fp8") == 0


def test_the_title_does_not_put_the_cache_first_against_the_computed_order(document):
    advice = document("--tp", 8, "--batch", 120, "--context", 4096)["advice"]
    assert advice["title"] == "Memory-bound on the KV cache"
    order = [line.partition(":")[0] for line in advice["helps"]]
    assert order.index("Quantise the weights to int4") < order.index("Half the context")


def test_config_adds_a_gpu(document, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        "gpu_peaks: [{name: NVIDIA X1, bandwidth_gb_per_second: 500, fp16_tflops: 50}]"
    )
    assert document("--gpu-model", "x1", "--config", config)["ridge"] == 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tp", 3], "does not divide the model's 64 attention heads"),
        (["--what-if", "tp=2"], "give its time with --step-ms"),
        (["--step-ms", 5, "--what-if", "tp=2"], "beats its floor"),
        (["--step-ms", 50, "--what-if", "tp=3"], '--what-if "tp=3": a tensor-parallel size'),
        (["--what-if", "gpus=2"], "with a key of gpu-model, tp"),
        (["--what-if", "batch=0"], "batch must be a whole number"),
        (["--what-if", "tp=2,tp=4"], "tp is given twice"),
        (["--what-if", "dtype=fp7"], 'unknown dtype "fp7"'),
        (["--model", "7B-A70B"], "the active parameters need a total"),
        (["--batch", 0], "--batch"),
        (["--step-ms", "nan"], "--step-ms is nan"),
        (["--dtype", "fp7"], 'unknown dtype "fp7"'),
        (["--model", "70"], "70 is not a parameter count"),
        (["--gpu-model", "\x1b[2JH101"], r"\x1b[2JH101"),
    ],
)
def test_bad_usage_exits_2_with_its_cause(run, arguments, message):
    result = run(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr
