"""The HTML file in Chromium."""

import re

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from gpu_regime.fleet.pages.rendering import as_html
from tests.support.browser import LEAST_CONTRAST, OVERFLOW
from tests.support.fleet_reports import demo_report, with_text
from tests.support.reports import MARKUP

pytestmark = pytest.mark.xdist_group("chromium")

INK = "getComputedStyle(document.body).color"
A4_TEXT_AREA = {"width": 688, "height": 1017}


@pytest.fixture
def show(page, tmp_path):
    def go(report, fragment=""):
        (tmp_path / "report.html").write_text(as_html(report))
        page.goto("about:blank")
        page.goto((tmp_path / "report.html").as_uri() + fragment)
        return page

    return go


def cells(page, title):
    return page.locator(f'.workloads td[data-title="{title}"]').all_inner_texts()


@pytest.mark.parametrize(
    ("media", "size"), [("screen", {"width": 390, "height": 664}), ("print", A4_TEXT_AREA)]
)
def test_the_first_screen_says_what_is_wrong_the_saving_and_three_actions(page, show, media, size):
    report = demo_report("H100=$2.49")
    page.set_viewport_size(size)
    page.emulate_media(media=media)
    show(report)
    assert page.asked == [page.url]
    saving = report.reclaimable_cost + report.spare_cost
    expect(page.locator(".now li").first).to_contain_text("Slower inference/support-bot")
    expect(page.locator(".savings .headline")).to_contain_text(
        f"Up to ${saving:,.0f} of ${report.cost:,.0f} spent"
    )
    expect(page.locator(".savings")).to_contain_text("At $2.49 a GPU-hour. An upper bound")
    expect(page.locator(".actions a")).to_have_text([row.title for row in report.workloads[:3]])
    expect(page.locator(".first-screen")).to_be_in_viewport(ratio=1)


def test_a_workloads_cost_and_its_saving_each_have_their_own_column(show):
    report = demo_report("H100=2 EUR")
    page = show(report)
    assert cells(page, "Workload") == [row.title for row in report.workloads]
    assert cells(page, "Total cost")[0] == f"{report.workloads[0].cost:,.0f} EUR"
    assert cells(page, "Could save, at most")[0] == f"{report.workloads[0].saving_cost:,.0f} EUR"
    assert cells(show(demo_report()), "Could save, at most")[0].endswith(" GPU-hours")


def test_a_bars_width_is_its_hours_and_its_gaps_are_not_drawn_as_work(show):
    report = demo_report()
    widths = """(kinds) => [...document.querySelectorAll(".workloads .bar")].map(bar =>
        [...bar.querySelectorAll(kinds)]
            .reduce((sum, i) => sum + i.getBoundingClientRect().width, 0))"""
    whole, gaps = (show(report).evaluate(widths, kinds) for kinds in ("i", ".gaps"))
    most = max(row.gpu_hours for row in report.workloads)
    for drawn, name in ((whole, "gpu_hours"), (gaps, "gap_gpu_hours")):
        assert [each / max(whole) for each in drawn] == pytest.approx(
            [getattr(row, name) / most for row in report.workloads], abs=0.01
        )


def test_a_workloads_view_tells_when_it_was_wasteful_and_explains_its_terms(show):
    page = show(demo_report(), "#research/notebook")
    view = page.locator("article:target")
    expect(page.locator(".fleet")).to_be_hidden()
    expect(view).to_contain_text(re.compile(r"Idle from \d\d:00 to \d\d:00 UTC each day"))
    expect(view.locator(".hours .x i")).to_contain_text(["00:00", "03:00", "21:00"])
    expect(view.locator(".hours .key")).to_contain_text("over 90%")
    view.get_by_role("link", name="All workloads").click()
    page.locator(".now a").first.click()
    expect(view.locator("h1")).to_be_in_viewport()
    expect(view.locator(".revisions tbody tr")).to_have_count(2)
    expect(view.locator("path.rollout")).to_have_count(2)
    expect(view.locator("path.slower")).to_have_count(1)
    expect(view.locator("figcaption", has_text="dram%")).to_contain_text("peak memory bandwidth")


def test_each_of_200_workloads_has_its_view_and_a_link_that_outlasts_its_rank(show):
    report = demo_report(copies=17)
    slow = next(row for row in report.workloads if row.title == "inference/support-bot")
    page = show(
        replace(report, workloads=(*(row for row in report.workloads if row is not slow), slow))
    )
    assert page.locator("article .waste").count() == len(report.workloads) >= 200
    expect(page.locator("[id='list:problems']")).to_contain_text("Slower inference/support-bot ")
    page.get_by_role("link", name=re.compile(r"and \d+ more")).click()
    expect(page.get_by_text("All that is wrong now")).to_be_in_viewport()
    page.locator(".workloads a").last.click()
    fragment = "#" + page.url.partition("#")[2]
    for shown in (lambda: page, lambda: show(demo_report(), fragment)):
        expect(shown().locator("h1:visible")).to_have_text("inference/support-bot")
        expect(page.locator(".by-load:visible")).to_have_count(1)


def test_with_no_gpu_series_it_advises_on_replicas_and_claims_no_hours(show):
    report = demo_report()
    row = next(row for row in report.workloads if row.spare_gpu_hours)
    nothing = {"gpu_hours": 0, "reclaimable_gpu_hours": 0, "spare_gpu_hours": None, "hours": {}}
    nothing |= {"periods": (), "cost": None}
    row = replace(row, gap_gpu_hours=0, latency_hours={}, **nothing)
    page = show(replace(report, workloads=(row,), namespaces=(), **nothing))
    expect(page.locator(".actions li")).to_contain_text([row.title])
    assert not re.search(r"\b0 (GPU-hours|h)\b", page.locator("main").text_content())


def test_hostile_and_long_text_stays_text_and_fits_a_phone(show):
    page = show(with_text(MARKUP + '</style></pre>"#%41/' + "w" * 200))
    assert page.locator("img, script").count() == 0
    assert "Partial data" in page.locator("header").inner_text()
    for is_in_workload in (False, True):
        if is_in_workload:
            page.locator(".workloads a").first.click()
            assert page.locator("h1:visible").inner_text().startswith("<img src=x")
        for width in (320, 700, 900, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(OVERFLOW) == 0


def test_it_reads_on_a_dark_screen_and_always_prints_dark_on_white(show):
    page = show(demo_report())
    light = page.evaluate(INK)
    assert page.evaluate(LEAST_CONTRAST) >= 4.5
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(INK) != light
    assert page.evaluate(LEAST_CONTRAST) >= 4.5
    page.emulate_media(media="print")
    assert page.evaluate(INK) == light
    expect(page.locator("h1:visible", has_text="support-bot")).to_have_count(1)


def test_thousands_of_jobs_make_a_file_that_can_be_mailed():
    report = demo_report()
    job = next(row for row in report.workloads if not row.models)
    text = as_html(replace(report, workloads=(job,) * 2000))
    assert text.count("<article") == 2000
    assert len(text) < 6_000_000
