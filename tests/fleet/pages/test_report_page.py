"""The HTML file in Chromium."""

import pytest
from msgspec.structs import replace

from gpu_regime.fleet.pages.report_page import as_html
from tests.support.fleet_reports import demo_report, with_text
from tests.support.reports import MARKUP

pytestmark = pytest.mark.xdist_group("chromium")

OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
INK = "getComputedStyle(document.body).color"


@pytest.fixture
def show(page, tmp_path):
    def go(report):
        (tmp_path / "report.html").write_text(as_html(report))
        page.goto((tmp_path / "report.html").as_uri())
        return page

    return go


def test_it_needs_no_other_file_and_shows_each_workload_in_order(show):
    report = demo_report("H100=2")
    shown = show(report)
    assert shown.asked == [shown.url]
    titles = [row.title for row in report.workloads]
    assert shown.locator(".ranking td:first-child").all_inner_texts() == titles
    assert shown.locator(".main .figure").inner_text() == f"{report.reclaimable_gpu_hours:,.0f}"
    shown.get_by_role("link", name="inference/support-bot").click()
    card = shown.locator("article:target")
    assert card.locator(".revisions tbody tr").count() == 2
    assert card.locator("path.change").count() == 2


def test_a_bars_width_is_its_hours(show):
    report = demo_report()
    widths = show(report).evaluate(
        """[...document.querySelectorAll(".bar")].map(bar =>
            [...bar.children].reduce((sum, part) => sum + part.getBoundingClientRect().width, 0))"""
    )
    hours = [row.gpu_hours for row in report.workloads]
    assert [each / max(widths) for each in widths] == pytest.approx(
        [each / max(hours) for each in hours], abs=0.01
    )


def test_hostile_and_long_text_stays_text_and_fits_a_phone(show):
    shown = show(with_text(MARKUP + "</style></pre>" + "w" * 200))
    assert shown.locator("img, script").count() == 0
    assert shown.locator("article h3").first.inner_text().startswith("<img src=x")
    assert "Partial data" in shown.locator(".notice").last.inner_text()
    for width in (320, 700, 1280):
        shown.set_viewport_size({"width": width, "height": 800})
        assert shown.evaluate(OVERFLOW) == 0


def test_it_follows_a_dark_screen_and_always_prints_dark_on_white(show):
    shown = show(demo_report())
    light = shown.evaluate(INK)
    shown.emulate_media(color_scheme="dark")
    assert shown.evaluate(INK) != light
    shown.emulate_media(media="print")
    assert shown.evaluate(INK) == light


def test_thousands_of_jobs_make_a_file_that_can_be_mailed():
    report = demo_report()
    assert len(as_html(replace(report, workloads=report.workloads * 500))) < 500_000
