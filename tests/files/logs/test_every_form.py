"""The same samples give the same observations in every form, however the file was saved."""

import csv
import gzip
import io
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_regime.core.errors import InputError
from gpu_regime.files.logs import saved_series
from tests.support import log_forms
from tests.support.log_forms import FORMS, START, TABLES
from tests.support.logs import open_log, play, summary_of

SECONDS, GPUS = 6, 2


def sample(second, gpu):
    return 90 + second - 50 * gpu, 80 + second - 50 * gpu, 300 + second + gpu


def text_of(form):
    return "".join(form(sample, SECONDS, GPUS))


def check(form, path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    seen = []
    for observation, _ in play(str(path)).ticks:
        samples = {each.uuid: each for each in observation.nvml.samples}
        for gpu in observation.nvml.gpus:
            each = samples[gpu.uuid]
            figures = (each.gpu_busy_ratio, each.memory_busy_ratio, each.power_watts)
            seen.append((observation.wall_time - START, gpu.index, *figures))
    assert seen == [
        (second, gpu, busy / 100, None if form is log_forms.smi_table else memory / 100, watts)
        for second in range(SECONDS)
        for gpu in range(GPUS)
        for busy, memory, watts in [sample(second, gpu)]
    ]


SAVED = {
    "as written": lambda text: text,
    "crlf and a mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "a title": lambda text: "GPU utilization\nRun 7, on Tuesday\n\n" + text,
    "no last line break": lambda text: text.rstrip("\n"),
    "padded by logrotate": lambda text: "\0" * (3 << 20) + text,
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", FORMS)
def test_a_form_however_it_was_saved(form, saved, tmp_path):
    check(form, tmp_path / "log", SAVED[saved](text_of(form)))


@pytest.mark.parametrize(
    ("delimiter", "quoting"), [(";", csv.QUOTE_MINIMAL), ("\t", csv.QUOTE_ALL)]
)
@pytest.mark.parametrize("form", TABLES)
def test_a_table_with_another_separator(form, delimiter, quoting, tmp_path):
    saved = io.StringIO()
    rows = csv.reader(text_of(form).splitlines(), skipinitialspace=True)
    csv.writer(saved, delimiter=delimiter, quoting=quoting).writerows(rows)
    check(form, tmp_path / "log", saved.getvalue())


@pytest.mark.parametrize("prefix", [" 3: ", "node-a: ", "[1,0]<stdout>:", "[pod/a/main] "])
@pytest.mark.parametrize(
    "form", [log_forms.smi_csv, log_forms.smi_table, log_forms.smi_query, log_forms.date_lines]
)
def test_a_form_under_a_launchers_prefix(form, prefix, tmp_path):
    check(form, tmp_path / "log", "".join(prefix + line for line in form(sample, SECONDS, GPUS)))


@pytest.mark.parametrize(
    "changed",
    [
        lambda answer: json.dumps(answer, indent=2, sort_keys=True),
        lambda answer: json.dumps(answer["data"]["result"]),
        lambda answer: "\n".join(
            json.dumps({**answer, "data": {"result": [dict(reversed(each.items()))]}})
            for each in answer["data"]["result"]
        ),
    ],
    ids=["indented", "the result alone", "an answer for each series"],
)
def test_a_querys_answer_as_people_keep_it(changed, tmp_path):
    form = log_forms.query_range
    check(form, tmp_path / "log", changed(json.loads(text_of(form))))


def test_a_querys_answer_may_be_longer_than_a_line(tmp_path):
    form = log_forms.query_range
    check(form, tmp_path / "log", text_of(form).replace('"values"', " " * 400_000 + '"values"'))


def test_a_long_series_keeps_every_point(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_series, "_CHARACTERS_AT_ONCE", 30)
    check(log_forms.query_range, tmp_path / "log", text_of(log_forms.query_range))


PIECES = st.text(max_size=3) | st.sampled_from(
    [*'{}[]|/=,;"#:.-\n\t\0 %\\', "nan", "inf", "1e999", "9" * 400, "-1", "²", "٣", "GPU", "1e-320"]
)


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=40)
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 30), PIECES), max_size=4))
def test_a_damaged_file_is_read_or_refused_and_never_crashes(form, edits):
    text = "".join(form(sample, 3, GPUS))
    for place, removed, piece in edits:
        at = int(place * len(text))
        text = text[:at] + piece + text[at + removed :]
    with suppress(InputError):
        for gpu in summary_of(open_log("log", text.splitlines(keepends=True))).gpus:
            assert 0 <= (gpu.verdict.dram_ratio or 0) <= 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_joined_files_lose_each_of_their_byte_order_marks(encoding, tmp_path):
    lines = text_of(log_forms.smi_csv).splitlines(keepends=True)
    check(log_forms.smi_csv, tmp_path / "log", b"".join(each.encode(encoding) for each in lines))
