import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from gpu_regime.collectors.metrics_parser import MOST_SERIES, PageError, Picker

PICKER = Picker(["up", "up_total", "vllm:running"])


def test_only_the_wanted_names_are_picked():
    page = b'up 1\n# HELP up x\nup_total{a="b",} 2 1700000\r\nup_to 3\nsetup 4\nother NaN\n'
    assert PICKER.pick(page) == {"up": [({}, 1)], "up_total": [({"a": "b"}, 2)]}


def test_an_exemplar_is_not_taken_for_the_value():
    assert PICKER.pick(b'up{a="b"} 2 # {trace="x"} 9\n') == {"up": [({"a": "b"}, 2)]}


@given(st.text(st.sampled_from('ab"\\{}# ,=\né'), max_size=12), st.floats(-1e30, 1e30))
def test_what_the_official_client_writes_is_read_back(label, value):
    registry = CollectorRegistry()
    Gauge("up", "", ["a", "b"], registry=registry).labels(label, label).set(value)
    assert PICKER.pick(generate_latest(registry)) == {"up": [({"a": label, "b": label}, value)]}


def test_a_value_that_is_not_finite_is_left_for_the_reader_to_judge():
    found = PICKER.pick(b'up{a="1"} NaN\nup{a="2"} +Inf\n')
    assert [str(each.value) for each in found["up"]] == ["nan", "inf"]


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (b"\n <!DOCTYPE html>", "HTML"),
        (b'up{a="b" 1\n', "malformed"),
        (b"up{a=b} 1\n", "malformed"),
        (b"up \n", "malformed"),
        (b'up{a="' + b"x" * 9000 + b'"} 1\n', "limit"),
        (b"up 1\n" * (MOST_SERIES + 1), "series"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_page_is_refused_with_its_cause(page, cause):
    with pytest.raises(PageError, match=cause):
        PICKER.pick(page)


@given(
    st.lists(st.sampled_from([b"up", b"{", b"}", b'"', b"a=", b" ", b"1", b"\n", b"\\", b"\xff"]))
)
def test_any_page_gives_finite_values_or_is_refused(pieces):
    try:
        found = PICKER.pick(b"".join(pieces))
    except PageError:
        return
    assert all(abs(each.value) < float("inf") for series in found.values() for each in series)
