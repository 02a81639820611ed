import json

import pytest
from click.testing import CliRunner

from gpu_regime.cli import main
from tests.support.components import ROOT, recordings
from tests.support.ncu import as_csv, as_text, raw_rows


def run(*arguments, text=None):
    return CliRunner().invoke(main, ["kernels", *map(str, arguments)], input=text)


def recorded(name):
    return json.loads(run(recordings("ncu") / name, "--json").stdout)


def test_kernels_are_ranked_by_time_with_advice_for_most_of_it():
    text = run("-", text=as_text()).stdout
    assert text.startswith("Overall: memory-bound, below the roof (sm 37.7%, dram 62.7%")
    assert text.index("gemv<half, 4>") < text.index("gemm") < text.index("latency, short")
    assert "move fewer bytes (75% of the time)" in text


def test_the_manuals_sample_is_what_the_command_prints():
    sample = (
        (ROOT / "docs/reference/kernels.md")
        .read_text()
        .split("begins:\n\n```\n")[1]
        .split("```")[0]
    )
    assert sample.startswith("Overall")
    assert run("-", text=as_text()).stdout.startswith(sample)


def test_json_has_each_kernel_in_full():
    document = json.loads(run("-", "--json", text=as_text()).stdout)
    assert (document["version"], document["regime"], document["ncu_command"]) == (1, "memory", None)
    assert document["duration_seconds"] == pytest.approx(0.002)
    assert [(each["name"], each["regime"], each["cause"]) for each in document["kernels"]] == [
        ("void gemv<half, 4>(half *, int)", "memory", None),
        ("gemm", "compute", None),
        ("norm", "latency", "few_sms"),
    ]


def test_a_long_list_is_cut_and_says_so():
    text = as_text([(f"k{number}", 999, 100, 90, 10) for number in range(32)])
    assert "and 2 more, 200 us in all" in run("-", text=text).stdout


def test_names_cannot_act_on_the_terminal():
    text = run("-", text=as_text([("a\x1b]0;title\x07", 999, 100, 90, 10)])).stdout
    assert r"a\x1b]0;title\x07" in text


def test_a_missing_metric_is_named_with_the_command_that_collects_it():
    result = run("-", text=as_csv(row[:-1] for row in raw_rows()))
    assert result.exit_code == 2
    assert "lacks dram__throughput. Profile again with: ncu --section" in result.stderr


def test_without_durations_kernels_are_judged_and_there_is_no_total():
    text = run("-", text=as_csv([*row[:3], *row[4:]] for row in raw_rows())).stdout
    assert text.startswith("No total")
    assert "memory" in text
    assert "ncu --section" in text


def test_a_failed_profile_gets_no_verdict():
    result = run("-", text=as_text(number=lambda _: "(!) nan"))
    assert (result.exit_code, result.stdout) == (2, "")
    assert "the profile failed" in result.stderr


@pytest.mark.parametrize(
    ("name", "regime", "sm", "dram"),
    [
        ("a100-vllm-decode-raw.csv", "memory", 0.380, 0.658),
        ("a100-vllm-prefill-raw.csv", "compute", 0.852, 0.134),
        ("rtx5090-decode-gemv-details.csv", "memory", 0.225, 0.544),
        ("rtx5090-flash-splitkv-details.csv", "latency", 0.088, 0.260),
        ("rtx5090-elementwise-cache-bound-details.csv", "latency", 0.121, 0.103),
        ("cc10-cublaslt-fp8-gemm-details.log", "latency", 0.236, 0.007),
    ],
)
def test_recorded_exports_give_their_known_figures(name, regime, sm, dram):
    document = recorded(name)
    assert document["regime"] == regime
    figures = (document["sm_throughput_ratio"], document["dram_throughput_ratio"])
    assert figures == pytest.approx((sm, dram), abs=0.0005)


def test_recorded_traps_are_seen_through():
    assert recorded("rtx5090-elementwise-cache-bound-details.csv")["kernels"][0]["cache_bound"]
    assert recorded("rtx5090-flash-splitkv-details.csv")["kernels"][0]["cause"] == "few_sms"
    gemv = recorded("ada-qwen1.5b-decode-gemv-thousands.csv")["kernels"][0]
    assert (gemv["regime"], gemv["launches"]) == ("memory", 2)
    assert gemv["duration_seconds"] == pytest.approx(44e-6, rel=0.01)
    assert sum(each["launches"] for each in recorded("triton-square-text.txt")["kernels"]) == 17
    assert "profile failed" in run(recordings("ncu") / "failed-launch-nan-text.txt").stderr
