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
    assert "Will not help:\n    - Quantisation" in text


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
