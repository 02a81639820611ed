import csv
import io

from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.files.logs.lines import join_quoted_lines


def joined(text):
    lines = ((number, line, "") for number, line in enumerate(io.StringIO(text), 1))
    return [line[:2] for line in join_quoted_lines(lines)]


@given(st.lists(st.lists(st.text('a,"\n ', max_size=4), min_size=2, max_size=3), max_size=4))
def test_each_row_that_the_csv_module_wrote_comes_back_as_one(rows):
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows(rows)
    assert [next(csv.reader([text])) for _, text in joined(stream.getvalue())] == rows


@given(st.text('a,"\n', max_size=30))
def test_no_text_is_lost_or_moved(text):
    assert "".join(each for _, each in joined(text)) == text


def test_a_stray_quote_swallows_nothing():
    assert [number for number, _ in joined('loss, "low\n1,2\n"a","b\nc"\n3,4\n')] == [1, 2, 3, 5]
