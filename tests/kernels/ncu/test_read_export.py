import contextlib
import csv
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.core.errors import InputError
from gpu_regime.files.logs.rows import LogPass
from gpu_regime.kernels.ncu import read_export
from gpu_regime.kernels.ranking import summarise
from gpu_regime.system.textfiles import read_lines
from tests.support.ncu import LAUNCHES, PEAK, as_csv, as_text, details_rows, raw_rows

LAYOUTS = {
    "raw": lambda **how: as_csv(raw_rows(**how)),
    "details": lambda **how: as_csv(details_rows(**how)),
    "text": as_text,
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
each_table = pytest.mark.parametrize("rows", [raw_rows, details_rows])


@pytest.fixture
def reading():
    return LogPass("export")


@pytest.fixture
def read(tmp_path, reading):
    def read(content):
        path = tmp_path / "export"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_export(read_lines(str(path)), reading))

    return read


def as_written(launches):
    return tuple(
        (
            each.name,
            each.figures.blocks,
            round(each.seconds * 1e6, 6),
            round(each.figures.sm_ratio * 100, 6),
            round(each.figures.dram_ratio * 100, 6),
        )
        for each in launches
    )


def german(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


SAVED = {
    "clean": lambda text: text,
    "bom": lambda text: text.encode("utf-8-sig"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "program output": lambda text: f'Kernel Name, "timing\n1,2,3\n{text}==PROF== Disconnected\n',
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "web page": lambda text: text.replace(" ", "\xa0"),
    "colour": lambda text: "\x1b[32m" + text.replace("\n", "\x1b[0m\n"),
    "no last newline": str.rstrip,
}


@each_layout
@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_every_layout_reads_the_same_however_it_was_saved(read, reading, layout, save):
    assert as_written(read(save(layout()))) == LAUNCHES
    assert not reading.notes()


@each_layout
@pytest.mark.parametrize(
    "number", [german, lambda value: german(value).replace(".", "\u202f"), str]
)
def test_numbers_read_the_same_in_any_locale(read, layout, number):
    assert as_written(read(layout(number=number))) == LAUNCHES


@each_layout
def test_exports_joined_end_to_end_keep_every_launch(read, layout):
    assert as_written(read(layout() * 2)) == LAUNCHES * 2


@each_table
@pytest.mark.parametrize("delimiter", ";\t")
def test_a_spreadsheets_copy_reads_the_same(read, rows, delimiter):
    header, *body = rows(number=german)
    header = [f"{cell.upper()} " for cell in header]
    table = [["Profile"], header, *body[:2], header, [""] * 6, *body[2:]]
    text = as_csv(table, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL)
    assert as_written(read(text)) == LAUNCHES


def test_a_text_heading_in_capitals_gives_its_grid(read):
    (launch,) = read("  K (5, 2, 1)X(128, 1, 1), CONTEXT 1, STREAM 7\n")
    assert (launch.name, launch.figures.blocks) == ("K", 10)


def test_details_sorted_by_metric_still_make_whole_launches(read):
    header, *body = details_rows()
    assert as_written(read(as_csv([header, *sorted(body, key=lambda row: row[4])]))) == LAUNCHES


def test_the_guis_export_has_its_units_in_the_header(read):
    header, units, *body = raw_rows()
    header = [
        f"{name} [{unit}]" if unit else name for name, unit in zip(header, units, strict=True)
    ]
    header[1] = "Function Name"
    assert as_written(read(as_csv([header, *body]))) == LAUNCHES


def one_launch(duration, unit, sm="20.5", **metrics):
    names = ["gpu__time_duration.sum", f"sm__throughput.{PEAK}", *metrics]
    units = [unit, "%", *[""] * len(metrics)]
    values = [duration, sm, *metrics.values()]
    return as_csv([["ID", "Kernel Name", *names], ["", "", *units], ["0", "k", *values]])


@pytest.mark.parametrize(
    ("duration", "unit", "sm", "microseconds"),
    [
        ("22,144", "ns", "20", 22.144),
        ("22.144", "nsecond", "20,5", 22.144),
        ("1,234,567", "ns", "20.5", 1234.567),
        ("1,234", "us", "20.5", 1234),
        ("1,234", "us", "20,5", 1.234),
        ("0.053", "ms", "20", 53),
        ("1.5 \u00b5s", "", "20.5 %", 1.5),
        ("2.5e-05", "second", "20", 25),
    ],
)
def test_a_duration_follows_its_unit_and_the_files_decimal_mark(
    read, duration, unit, sm, microseconds
):
    assert read(one_launch(duration, unit, sm))[0].seconds == pytest.approx(microseconds * 1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (one_launch("1,234", "us", "20"), "line 3: 1,234 is ambiguous"),
        (one_launch("12", ""), "line 3: the duration 12 has no unit"),
        (one_launch("12", "cycle"), 'the unit "cycle"'),
        (one_launch("1.2.3", "us"), '"1.2.3" is not a number'),
        (one_launch("12", "us").replace('"k"', '""'), "no kernel name"),
        (one_launch("12", "us", "20,5").replace('"', ""), "lost its quotes"),
        ("==ERROR== ERR_NVGPUCTRPERM\n", "ncu said: ==ERROR== ERR_NVGPUCTRPERM"),
        ("NVR\0\x01", "binary report.*ncu --import"),
        pytest.param(f"Kernel Name{',Duration' * 501}\n", "limit of 500 columns", id="wide"),
        ("", "not an Nsight Compute export"),
    ],
)
def test_what_cannot_be_read_is_named(read, content, message):
    with pytest.raises(InputError, match=f"export: .*{message}"):
        read(content)


@pytest.mark.parametrize("sm", ["nan", "(!) nan", "-5.0", "900.0"])
def test_an_impossible_figure_fails_its_launch(read, sm):
    (launch,) = read(one_launch("12", "us", sm))
    assert (launch.failed, launch.figures.sm_ratio) == (True, None)


@each_layout
def test_a_cut_anywhere_never_changes_a_figure(read, layout):
    text = layout()
    for end in range(len(text) - 90, len(text)):
        assert [each.figures.dram_ratio for each in read(text[:end])][2:] in ([], [None], [0.1])


def test_a_cut_that_cannot_be_seen_is_warned_of(read, reading):
    read(as_csv(raw_rows(), quoting=csv.QUOTE_MINIMAL)[:-5])
    assert "no line ending" in reading.notes()[0]


def test_a_summary_counts_its_invocations(read):
    header = ["Kernel Name", "Invocations", "Metric Name", "Metric Unit", "Minimum", "Average"]
    (launch,) = read(as_csv([header, ["k", "14", "Duration", "ms", "1", "2"]]))
    assert (launch.count, launch.seconds) == (14, 0.002)


def test_the_commonest_stall_comes_from_the_raw_metrics(read):
    cycles = {"selected": "9", "wait": "2.5", "barrier": "7.5"}
    metrics = {
        f"smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio": value
        for reason, value in cycles.items()
    }
    assert read(one_launch("12", "us", **metrics))[0].stall == "barrier"


def test_the_commonest_stall_comes_from_the_advice_of_the_details_page(read):
    first = "each warp spends 8.2 cycles being stalled waiting for a scoreboard dependency"
    rest = "on a L1TEX operation."
    assert read(f"{as_text()}    OPT   {first}\n      {rest}\n")[-1].stall == "long_scoreboard"
    header, *body = details_rows()
    rule = [*body[-1][:4], "", "", "", f"{first} {rest}"]
    assert read(as_csv([[*header, "Rule Description"], *body, rule]))[-1].stall == "long_scoreboard"


def test_text_from_before_2021_and_rows_with_no_unit(read):
    (launch,) = read(
        "  add(int, float*), 2020-Oct-28 10:36:31, Context 1, Stream 7\n"
        "    SOL DRAM      %   42.50\n    SM [%]   %   15.00\n    Waves Per SM   0.25\n"
        "    Elapsed Cycles  cycle  2,000\n    SM Active Cycles  cycle  1,000.00\n"
    )
    figures = launch.figures
    assert (launch.name, figures.dram_ratio, figures.sm_ratio) == ("add(int, float*)", 0.425, 0.15)
    assert (figures.waves, figures.sm_active_ratio) == (0.25, 0.5)


@given(st.sampled_from([*LAYOUTS]), st.data())
def test_any_damage_is_refused_or_gives_sound_figures(read, layout, data):
    text = LAYOUTS[layout]()
    for _ in range(3):
        start = data.draw(st.integers(0, len(text)))
        noise = data.draw(st.text('",;.\n\r\0 -e09%(\u00b2\u0661', max_size=4))
        text = text[:start] + noise + text[start + data.draw(st.integers(0, 5)) :]
    with contextlib.suppress(InputError):
        profile = summarise(read(text))
        assert 0 <= (profile.dram_throughput_ratio or 0) <= 1.25
        assert (profile.duration_seconds or 0) >= 0
