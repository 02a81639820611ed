from pathlib import Path

import pytest

from gpu_regime.files.logs.rows import LogPass
from gpu_regime.kernels.ncu import read_export
from gpu_regime.kernels.ranking import summarise
from tests.support.ncu import LAUNCHES, as_csv, as_text, details_rows, raw_rows

CASES = Path(__file__).parent / "cases"
SUMMARY = (CASES / "ncu-summary.txt").read_text()
SUMMARY_HEADING = " (512, 1, 1)x(256, 1, 1), Device 0, CC 8.9, Invocations 10"


@pytest.fixture
def profile():
    def profile(text, notes=()):
        reading = LogPass("export")
        result = summarise(read_export(text.splitlines(keepends=True), reading))
        assert reading.notes() == list(notes)
        return result

    return profile


def figures(profile):
    shares = profile.sm_throughput_ratio, profile.dram_throughput_ratio
    return profile.regime, round(profile.duration_seconds, 9), *shares


def test_a_count_of_invocations_may_have_its_digits_grouped(profile):
    assert figures(profile(SUMMARY.replace("Invocations 10", "Invocations 1,200")))[1] == 2.4


@pytest.mark.parametrize(
    "heading",
    [
        SUMMARY_HEADING,
        " (512, 1, 1)x(256, 1, 1), Invocations 10",
        " (512, 1, 1)x(256, 1, 1), Context 1, Stream 7, Device 0, CC 11.0, Invocations 10",
        ", Block Size 256, Grid Size 512, Device 0, 10 invocations ",
    ],
)
def test_a_summary_gives_its_averages_for_each_invocation(profile, heading):
    result = profile(SUMMARY.replace(SUMMARY_HEADING, heading))
    (kernel,) = result.kernels
    assert figures(result) == ("memory", 0.02, 0.12, 0.86)
    assert (kernel.name, kernel.launches, kernel.blocks) == ("scale(float *, int)", 10, 512)


@pytest.mark.parametrize("row", ["1,900.00 2,100.00 2,000.00", "900,00 2 100,00 2 000,00"])
def test_a_summarys_numbers_may_be_grouped(profile, row):
    assert (
        profile(SUMMARY.replace("ms    1.90    2.10    2.00", f"us {row}")).duration_seconds == 0.02
    )


def test_sol_fb_is_dram(profile):
    text = (CASES / "ncu-sol-fb.txt").read_text()
    assert figures(profile(text)) == ("memory", 0.00225, 0.0775, 0.815)


@pytest.mark.parametrize("rows", [raw_rows, details_rows])
@pytest.mark.parametrize("breaks", [1, 99])
def test_a_line_break_in_a_quoted_name_changes_nothing(profile, rows, breaks):
    text = as_csv(rows())
    assert profile(text.replace("void gemv", "void\ngemv", breaks)) == profile(text)


def test_a_heading_that_a_terminal_wrapped_anywhere_is_one_heading(profile):
    text = as_text()
    start = text.index(LAUNCHES[0][0])
    for at in range(start + 1, text.index("Stream 7") + len("Stream ")):
        assert profile(f"{text[:at]}\n{text[at:]}") == profile(text)


def test_a_launch_without_a_heading_is_warned_of(profile):
    notes = ["the launch at line 11 has no heading; left out"]
    result = profile(as_text().replace("norm (1, 1, 1)x(128, 1, 1), Context", ""), notes)
    assert len(result.kernels) == 2
