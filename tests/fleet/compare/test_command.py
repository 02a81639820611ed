"""`gpu-regime compare` on recordings."""

import json

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from gpu_regime.cli import main
from gpu_regime.core.cluster import ClusterView
from tests.support.components import ROOT
from tests.support.sides import observed, recording
from tests.support.slowdown_cases import STEADY, rolled_out, with_gaps

EAGER = with_gaps(STEADY, 4)


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def saved(name, ticks):
        recording(tmp_path / name, ticks)
        return name

    return saved


def compare(*arguments):
    return CliRunner().invoke(main, ["compare", *arguments], catch_exceptions=False)


def as_json(*arguments):
    result = compare(*arguments, "--json")
    return result.exit_code, json.loads(result.stdout)


def engines(**setups):
    """One node, with a GPU and an engine of that name for each."""
    for ticks in zip(*(observed(each, 30) for each in setups.values()), strict=True):
        parts = []
        for index, (name, tick) in enumerate(zip(setups, ticks, strict=True)):
            parts.append(
                (
                    replace(tick.nvml.gpus[0], uuid=f"GPU-{index}", index=index),
                    replace(tick.nvml.samples[0], uuid=f"GPU-{index}"),
                    replace(tick.engines[0], id=name, gpus=(index,)),
                    replace(tick.engine_samples[0], engine_id=name),
                )
            )
        gpus, samples, targets, pages = zip(*parts, strict=True)
        nvml = replace(tick.nvml, gpus=gpus, samples=samples)
        yield replace(tick, nvml=nvml, engines=targets, engine_samples=pages, cluster=ClusterView())


def test_each_verdict_has_its_exit_status(save):
    usual, eager = save("usual", observed(STEADY, 30)), save("eager", observed(EAGER, 30))
    short = save("short", observed(STEADY, 5))
    found = [as_json(*pair) for pair in ((usual, usual), (eager, usual), (usual, eager))]
    found += [as_json(usual, short), as_json(usual, eager, "--tolerance", "100%")]
    assert [(status, each["verdict"]) for status, each in found] == [
        (0, "same"),
        (0, "faster"),
        (1, "slower"),
        (3, "inconclusive"),
        (1, "slower"),
    ]
    slower = found[2][1]
    low, high = slower["token_time_ratio_range"]
    assert low <= slower["token_time_ratio"] <= high
    assert slower["token_time_ratio"] == pytest.approx(4, rel=0.02)
    assert slower["causes"] == ["gaps", "regime_change"]
    old, new = slower["before"], slower["after"]
    assert new["decode_dram_active_ratio"] < old["decode_dram_active_ratio"] / 3
    assert new["joules_per_token"] > old["joules_per_token"]


def test_the_manual_shows_what_is_printed(save):
    before = save("before.jsonl", observed(STEADY, 60, 1))
    after = save("after.jsonl", observed(with_gaps(STEADY, 1.3), 60, 2))
    printed = compare(before, after).stdout
    assert printed.startswith("### Slower: `after.jsonl` against `before.jsonl`\n\nTokens take")
    rows = [line.split("|")[1] for line in printed.splitlines() if line.startswith("|")]
    manual = (ROOT / "docs/how-to/compare.md").read_text()
    assert len(rows) > 10
    assert [each for each in rows if f"|{each}|" not in manual] == []


def test_with_no_engine_the_regimes_are_still_shown(save):
    def bare(setup):
        return (replace(tick, engines=(), engine_samples=()) for tick in observed(setup, 30))

    result = compare(save("a", bare(STEADY)), save("b", bare(EAGER)))
    assert result.exit_code == 3
    assert "No engine counted any decode before or after" in result.stdout
    assert "| memory 100% | latency 100% |" in result.stdout


def test_other_models_and_gpus_are_compared_with_a_note_and_their_names_stay_text(save):
    def elsewhere(tick):
        gpus = (replace(tick.nvml.gpus[0], name="NVIDIA H200"),)
        return replace(tick, nvml=replace(tick.nvml, gpus=gpus))

    odd = STEADY.but(model_name="a`<b>@team\n# \x1b[2J")
    result = compare(save("a", observed(STEADY, 30)), save("b", map(elsewhere, observed(odd, 30))))
    assert result.exit_code == 0
    assert (
        "- The models differ: `llama` before, and `a'<b>@team\\n# \\x1b[2J` after." in result.stdout
    )
    assert "`NVIDIA H100 80GB HBM3` before, and `NVIDIA H200` after." in result.stdout


def test_of_several_engines_the_worst_decides_and_one_can_be_picked(save):
    files = (
        save("a", engines(chat=STEADY, code=STEADY, gone=STEADY)),
        save("b", engines(chat=STEADY, code=EAGER)),
    )
    status, result = as_json(*files)
    assert (status, result["after"]["workloads"][0]["workload"]) == (1, "code")
    assert "`chat`: same" in result["notes"][1]
    assert "`gone`" in result["notes"][2]
    assert as_json(*files, "--workload", "chat")[0] == 0
    unknown = compare(*files, "--workload", "chatt")
    assert unknown.exit_code == 2
    assert "It has: `chat`, `code`, `gone`" in unknown.stderr


def test_a_lone_engine_may_change_its_name(save):
    assert as_json(save("a", engines(old=STEADY)), save("b", engines(new=EAGER)))[0] == 1


def test_an_unknown_revision_lists_those_in_the_recording(save):
    files = save("a", observed(STEADY, 30)), save("b", observed(rolled_out(STEADY), 30))
    assert compare(*files, "--revisions", "v1", "v2").exit_code == 0
    result = compare(*files, "--revisions", "v1", "v3")
    assert result.exit_code == 2
    assert "b has no revision `v3`. It has: `v2`" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("good", "log.csv"), "log.csv: not a recording"),
        (("good", "missing"), "missing"),
        (("good", "empty"), "empty: holds no samples"),
        (("good",), "give two recordings"),
        (("good", "good", "--tolerance", "10"), "write 10% or 0.1"),
        (("good", "good", "--since", "1d"), "need --prometheus"),
    ],
)
def test_bad_input_exits_2_with_its_cause(save, tmp_path, arguments, cause):
    save("good", observed(STEADY, 2))
    save("empty", ())
    (tmp_path / "log.csv").write_text("index, utilization.gpu [%]\n0, 50 %\n")
    result = compare(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
