import json
import math
import re
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from gpu_regime.core.engines import ClientTls, EngineTarget
from gpu_regime.core.errors import InputError
from gpu_regime.core.pipeline import Pipeline
from gpu_regime.core.settings import Settings
from gpu_regime.files.recording import format as recording
from gpu_regime.files.recording.format import (
    RecordedTick,
    RecordingHeader,
    TickEncoder,
    header_line,
    is_recording,
    read_recording,
)
from gpu_regime.server.node_report import Mode, NodeReport
from gpu_regime.system.textfiles import read_lines
from tests.support.daemon import Metrics
from tests.support.demo import demo_observations
from tests.support.golden import assert_golden
from tests.support.metrics_page import render

V1 = Path(__file__).with_name("recording-v1")
# Written by the first release. Never rewrite it: users have files like it.
TEXT = (V1 / "simulated.jsonl").read_text()
# No release has shown this counter or judged by it, so it is skipped in reading.
NEVER_READ = {"sm_occupancy"}


def read(text):
    return list(read_recording("incident", text.splitlines(keepends=True)))


def holds_all_of(new, old):
    if isinstance(old, dict):
        wanted = old.keys() - NEVER_READ
        return all(key in new and holds_all_of(new[key], old[key]) for key in wanted)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds_all_of, new, old))
    return new == old


def test_a_version_1_file_opens_whole():
    played, encoder = read(TEXT), TickEncoder()
    again = [header_line(played[0][1]), *(encoder.line(each) for each, _ in played)]
    old = [json.loads(line) for line in TEXT.splitlines()]
    del old[0]["exporter_version"]
    assert holds_all_of([json.loads(line) for line in again], old)


def test_a_version_1_file_gives_its_verdicts():
    pipeline = Pipeline()
    decoding, _, first, second, lost = [pipeline.step(*each) for each in read(TEXT)][-1].gpus
    assert [each.verdict.regime for each in (decoding, first, second)] == [
        *("memory", "memory", "compute")
    ]
    # It is too short to measure the price of a prompt, and the assumed price reads a little high.
    assert (decoding.decode.dram_ratio, decoding.threshold_ratio) == pytest.approx(
        (0.82, 0.65), 0.02
    )
    assert (lost.up, lost.role, lost.threshold_ratio) == (False, "decode", 0.5)


def test_the_schema_changes_only_on_purpose():
    (header, tick), definitions = msgspec.json.schema_components([RecordingHeader, RecordedTick])
    for each in definitions.values():
        each.pop("description", None)
    schema = {"anyOf": [header, tick], "$defs": definitions}
    assert_golden(V1 / "schema.json", json.dumps(schema, sort_keys=True, indent=1) + "\n")


def test_addresses_and_the_paths_of_secrets_are_left_out():
    tls = ClientTls(key_file="/secret/key")
    engine = EngineTarget("e", ("http://secret/",), (0,), bearer_token_file="/secret", tls=tls)
    observation = structs.replace(demo_observations(1)[0], engines=(engine,))
    cluster = structs.replace(observation.cluster, engines=(engine,), dcgm_url="http://secret/")
    assert b"secret" not in TickEncoder().line(structs.replace(observation, cluster=cluster))


def with_wide_engines(count):
    observation = demo_observations(3)[-1]
    sample = observation.engine_samples[0]
    ranks = tuple(structs.replace(sample.ranks[0], rank=str(number)) for number in range(512))
    samples = (structs.replace(sample, engine_id=f"e{at}", ranks=ranks) for at in range(count))
    return structs.replace(observation, engine_samples=(sample, *samples))


def saved_and_read(path, observation):
    path.write_bytes(header_line(Settings()) + TickEncoder().line(observation))
    ((played, _),) = read_recording("incident", read_lines(str(path)))
    return played


def test_eight_engines_of_512_ranks_are_read_back(tmp_path):
    observation = with_wide_engines(8)
    assert (
        saved_and_read(tmp_path / "file", observation).engine_samples == observation.engine_samples
    )


def test_a_tick_over_the_limit_loses_only_its_largest_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "LONGEST_JSON_LINE_CHARACTERS", 100_000)
    observation = with_wide_engines(1)
    small, large = saved_and_read(tmp_path / "file", observation).engine_samples
    assert small == observation.engine_samples[0]
    assert (large.engine_id, large.fault) == ("e0", "its figures were too large to record")


@given(st.integers(TEXT.index("\n") + 1, len(TEXT)))
def test_a_file_cut_anywhere_gives_each_whole_line(length):
    whole_lines = TEXT[: length + 1].count("\n") - 1
    assert read(TEXT[:length]) == read(TEXT)[:whole_lines]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text.replace('"version":1', '"version":2'), ":1: .*needs a newer gpu-regime"),
        (lambda text: text.replace('"at":1002.0', '"at":"x"', 1), ":4: .*Expected `float`"),
        (lambda text: text.replace('"at":1002.0', '"at":5', 1), ":4: .*before that of the line"),
        (lambda text: text + text, ":10: .*another recording starts here"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_with_its_line(spoil, message):
    with pytest.raises(InputError, match=f"^incident{message}"):
        read(spoil(TEXT))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("threshold_ratio", "70", ":1: .*threshold_ratio cannot be 70"),
        ("gpu_busy_ratio", "91", ":2: .*gpu_busy_ratio cannot be 91"),
        ("dram", "-0.5", ":2: .*dram cannot be -0.5"),
        ("power_watts", "1e308", ":2: .*power_watts cannot be 1e.308"),
        ("max_memory_clock_mhz", "1e-320", ":2: .*max_memory_clock_mhz cannot be 1e-320"),
        ("memory_used_bytes", "9" * 400, ":2: .*memory_used_bytes cannot be 9{40}$"),
        ("bytes", "0", ":2: .*a model has no weights"),
        ("kv_dtype", '"fp3"', ":2: .*kv_dtype cannot be 'fp3'"),
        ("window_layers", "33", ":2: .*33 of 32 layers have a window"),
        ("experts", '{"weights":{"parameters":1,"bytes":1},"count":0,"per_token":2}', "2 of 0"),
    ],
    ids=lambda each: each[:20],
)
def test_a_figure_that_no_source_gives_is_refused(key, value, message):
    with pytest.raises(InputError, match=message):
        read(re.sub(f'"{key}":[^,}}]+', f'"{key}":{value}', TEXT))


@given(
    st.dictionaries(
        st.sampled_from(sorted(set(re.findall(r'"(\w+)":\d', TEXT)))),
        st.sampled_from(["0", "1", "-1", "1e-320", "1e-3", "1e18", "1e308", "9" * 400]),
        max_size=2,
    )
)
def test_any_figures_are_refused_or_give_a_sound_metrics_page(changes):
    text = re.sub(
        r'"(\w+)":(\d[\d.e-]*)', lambda each: f'"{each[1]}":{changes.get(each[1], each[2])}', TEXT
    )
    try:
        played = read(text)
    except InputError:
        return
    pipeline = Pipeline()
    snapshot = [pipeline.step(*each) for each in played][-1]
    for sample in Metrics(render(NodeReport(Mode.REPLAY, snapshot))[0].decode()).samples:
        assert math.isfinite(sample.value), sample
        assert 0 <= sample.value <= 1 or not sample.name.endswith("active_ratio"), sample


def test_a_counter_that_a_reader_worked_out_may_be_negative():
    text = re.sub(r'"admitted_tokens_total":[^,}]+', '"admitted_tokens_total":-51', TEXT)
    assert read(text)[-1][0].engine_samples[0].ranks[0].admitted_tokens_total == -51


def test_keys_may_be_reordered_and_unknown_ones_are_ignored():
    def extended(pairs):
        return dict(pairs) | ({"later": 1} if {"name", "at", "format"} & dict(pairs).keys() else {})

    lines = [json.loads(line, object_pairs_hook=extended) for line in TEXT.splitlines()]
    text = "".join(json.dumps(line, sort_keys=True) + "\n" for line in lines)
    assert is_recording(text.splitlines()[0])
    assert read(text) == read(TEXT)


def test_a_recording_with_no_ticks_has_none():
    assert read(header_line(Settings()).decode()) == []


def test_an_endless_line_is_refused(tmp_path):
    (tmp_path / "file").write_bytes(header_line(Settings()) + b"{" * (17 << 20))
    with pytest.raises(InputError, match="line 2 is over the limit of 16,777,216"):
        list(read_recording("incident", read_lines(str(tmp_path / "file"))))
