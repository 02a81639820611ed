import bz2
import gzip
import io
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.core.errors import InputError
from gpu_regime.system.textfiles import LONGEST_LINE_CHARACTERS, read_lines, read_text
from gpu_regime.terminal.printable import printable

TEXT = "gpu,temp °C\n0,41\n"


@pytest.fixture
def saved(tmp_path):
    def save(data):
        path = tmp_path / "file"
        path.write_bytes(data)
        return str(path)

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_text_reads_the_same_however_it_was_saved(saved, encoding, newline, pack):
    path = saved(pack(TEXT.replace("\n", newline).encode(encoding)))
    assert read_text(path, 100) == "".join(read_lines(path)) == TEXT


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(TEXT.encode()))))
    assert "".join(read_lines("-")) == TEXT


def test_a_closed_standard_input_is_bad_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(InputError, match="standard input is closed"):
        read_text("-", 100)


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (lzma.compress(TEXT.encode()), "xz"),
        (bz2.compress(TEXT.encode()), "bzip2"),
        (b"PK\x03\x04" + TEXT.encode(), "workbook"),
    ],
    ids=["xz", "bzip2", "zip"],
)
def test_a_file_of_another_kind_is_refused_by_name(saved, data, kind):
    with pytest.raises(InputError, match=f"file: this is .*{kind}"):
        list(read_lines(saved(data)))


def test_a_gzip_stream_cut_short_gives_the_lines_that_it_has(saved):
    stream = io.BytesIO()
    with gzip.GzipFile(fileobj=stream, mode="wb") as packed:
        packed.write(b"one\ntwo\n")
        packed.flush()
        cut = stream.getvalue()
    assert list(read_lines(saved(cut))) == ["one\n", "two\n"]


LINES = [f"{number},{number**5}\n" for number in range(40)]


def flushed_after_each_line():
    stream = io.BytesIO()
    with gzip.GzipFile(fileobj=stream, mode="wb", mtime=0) as packed:
        for line in LINES:
            packed.write(line.encode())
            packed.flush()
    return stream.getvalue()


@pytest.mark.parametrize("zeros", [4, 4096, 200_000])
def test_zeros_after_a_cut_gzip_stream_change_nothing(saved, zeros):
    whole = flushed_after_each_line()
    for length in [*range(60, 100), *range(len(whole) - 30, len(whole) + 1)]:
        cut = whole[:length].rstrip(b"\0")
        expected = list(read_lines(saved(cut)))
        assert expected == LINES[: max(len(expected), 1)]
        assert list(read_lines(saved(cut + bytes(zeros)))) == expected
    assert expected == LINES


@pytest.mark.parametrize("size", [1, 256, 65_536])
def test_whole_gzip_streams_are_read_whole_whatever_zeros_they_hold(saved, size):
    packed = gzip.compress(bytes(size), 0) + gzip.compress(bytes(size))
    assert read_text(saved(packed), 1 << 20) == "\0" * 2 * size


def test_a_wrong_gzip_checksum_is_refused(saved):
    packed = bytearray(gzip.compress(TEXT.encode()))
    packed[-8] ^= 1
    with pytest.raises(InputError, match="damaged gzip data"):
        list(read_lines(saved(packed)))


def test_a_windows_code_page_is_borne_in_a_log_and_refused_in_a_config(saved):
    path = saved(TEXT.encode("cp1252"))
    assert list(read_lines(path))[1] == "0,41\n"
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_text(path, 100)


def test_a_file_over_a_limit_is_refused(saved):
    path = saved(b"x" * LONGEST_LINE_CHARACTERS * 2)
    with pytest.raises(InputError, match="over the limit of 100 characters"):
        read_text(path, 100)
    assert [len(each) for each in read_lines(path)] == [LONGEST_LINE_CHARACTERS] * 2


def test_the_null_device_is_an_empty_file():
    assert read_text("/dev/null", 100) == ""


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("", "Is a directory")])
def test_a_file_that_cannot_be_opened_is_named_with_the_cause(tmp_path, name, cause):
    with pytest.raises(InputError, match=f"{tmp_path / name}: {cause}"):
        read_text(str(tmp_path / name), 100)


def test_a_name_that_no_file_can_have_is_bad_input():
    with pytest.raises(InputError, match="null byte"):
        read_text("a\0b", 100)


def test_progress_reaches_the_size_of_the_file(saved):
    seen = []
    list(read_lines(saved(b"line\n" * 50_000), lambda *position: seen.append(position)))
    assert seen[0][0] < 250_000
    assert seen[-1] == (250_000, 250_000)


@given(
    st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b"\x1f\x8b\x08\x00"]), st.binary(max_size=40)
)
def test_any_bytes_are_read_or_refused(saved, start, rest):
    path = saved(start + rest)
    try:
        outcome = "".join(read_lines(path)) + read_text(path, 100)
    except InputError as error:
        outcome = str(error).removeprefix(path)
    assert "\r" not in outcome


@given(st.text())
def test_no_text_can_act_on_a_terminal(text):
    assert printable(f"\x1b[2J\u202e{text}").isprintable()
