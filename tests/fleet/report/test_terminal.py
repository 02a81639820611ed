import contextlib
import io

import pytest
from rich.console import Console

from gpu_regime.fleet.pages.rendering import as_html
from gpu_regime.fleet.report.data import as_csv
from gpu_regime.fleet.report.table_columns import COLUMNS
from gpu_regime.fleet.report.terminal import report_parts
from gpu_regime.terminal.drawing import show
from tests.support.fleet_reports import demo_report, with_text
from tests.support.reports import MARKUP


def printed(report, width=120, top=15, encoding="utf-8", **options):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    console = Console(file=file, width=width, **options)
    with contextlib.redirect_stdout(file):
        show(report_parts(report, console, top), console)
    file.seek(0)
    return file.read()


@pytest.mark.parametrize("width", [70, 80, 120])
def test_the_table_fits_and_keeps_names_and_hours_whole(width):
    report = demo_report("H100=2")
    lines = printed(report, width).splitlines()
    assert max(len(line) for line in lines if "threshold:" not in line) <= width
    for row in report.workloads:
        line = next(line for line in lines if line.startswith(f"{row.title} "))
        assert f"{row.gpu_hours:,.0f}" in line.split()


def test_the_workloads_below_the_top_become_one_row():
    report = demo_report()
    line, *_ = [each for each in printed(report, top=3).splitlines() if "more (--top 0)" in each]
    assert line.startswith(f"{len(report.workloads) - 3} more")
    assert f"{sum(row.gpu_hours for row in report.workloads[3:]):,.0f}" in line.split()


def test_other_peoples_text_stays_text():
    text = printed(with_text(f"[red]:smile:\N{SNOWMAN}{MARKUP}"), encoding="ascii")
    assert "[red]:smile:\\u2603<img" in text
    assert "\x1b" not in text
    assert "PARTIAL DATA" in text


def test_each_column_reaches_the_terminal_the_page_and_the_csv():
    report = demo_report("H100=2")
    row = next(each for each in report.workloads if each.spare_gpu_hours)
    line = next(each for each in printed(report, 250).splitlines() if each.startswith(row.title))
    page, header = as_html(report), as_csv(report).partition("\n")[0].split(",")
    for column in COLUMNS:
        assert f" {column.cell(row, report)}" in line, column.field
        assert f">{column.name}<" in page or not column.on_page
        assert column.field in header or column.field == "saving_cost"
