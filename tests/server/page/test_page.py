"""The status page in real Chromium."""

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from gpu_regime.clock_test.records import ClockTestStatus, ClockTestStop, Reason
from gpu_regime.core.regime.records import REGIME_COLOURS
from gpu_regime.core.traffic import Shortage
from gpu_regime.server.node_report import Mode
from tests.server.test_trend import STEADY, heavier, ticks
from tests.support import reports
from tests.support.browser import LEAST_CONTRAST, open_all
from tests.support.demo import last_report
from tests.support.queued_node import queueing
from tests.support.reports import Served

pytestmark = pytest.mark.xdist_group("chromium")


@pytest.fixture
def visit(page):
    """The page is left before the server stops, or its next request would be an error."""
    served = []

    def visit(report, fragment="", **options):
        served.append(Served(report, **options).__enter__())
        page.goto(f"{served[0].url}/{fragment}")
        page.wait_for_selector("#notices .notice")
        return served[0]

    yield visit
    page.goto("about:blank")
    served[0].__exit__()


def open_rows(page):
    return page.locator(".gpu.open").evaluate_all("(rows) => rows.map((row) => row.id)")


def test_a_regression_is_named_at_the_top_and_opened_with_its_advice(page, visit):
    visit(reports.demo())
    page.set_viewport_size({"width": 390, "height": 700})
    warning = page.locator("#notices .warning")
    for words in (
        "GPU 1 · inference/support-bot since 08:00:30 UTC (29 s)",
        "Decode dram% is 18%, under its threshold of 70%.",
        "Try first Make sure that CUDA graphs are on (no --enforce-eager).",
        "Pod inference/support-bot-v2",
        "tokens/s, dram% 79%. Now, on v2: 2",
    ):
        expect(warning.locator("p", has_text=words)).to_be_in_viewport(ratio=0.99)
    assert page.title().startswith("Needs attention · Simulated")
    gpu = page.locator("#gpu-1")
    expect(page.locator(".details")).to_have_count(1)
    expect(gpu.locator(".why")).to_contain_text("although requests are in flight")
    expect(gpu.locator(".decode")).to_contain_text("18% under 70%")
    expect(gpu.locator(".helps")).to_contain_text("CUDA graphs")
    expect(gpu.locator(".will-not-help")).to_contain_text("twice the arithmetic rate")
    expect(gpu.locator(".gains")).to_contain_text("Quantise the weights to fp81.")
    expect(gpu.locator("figcaption")).to_contain_text(
        ["ms was 6", "8 was 8", "Tokens a second", "18% was 79%"]
    )
    expect(gpu.locator(".trend")).to_contain_text("Revision v2, after v1, since 08:00:30 UTC")
    for key in (
        "what a decode step achieves",
        "18% of peak memory bandwidth (MBU)",
        "0.5% of peak FLOPs (MFU)",
    ):
        expect(gpu.locator(".methods")).to_contain_text(key)
    expect(gpu.locator(".disagreements")).to_contain_text("should be memory-bound")
    spoken = gpu.locator(".timeline").get_attribute("aria-label")
    assert spoken.startswith("memory-bound for ")
    assert ", then latency-bound for " in spoken


def test_each_dot_lies_in_the_region_of_its_regime(page, visit):
    visit(reports.demo())
    open_all(page)
    regions_under_dot = """(plot) => {
        const { cx, cy } = plot.querySelector(".here");
        const dot = new DOMPoint(cx.baseVal.value, cy.baseVal.value);
        return [...plot.querySelectorAll(".region")].filter((each) => each.isPointInFill(dot))
            .map((each) => each.classList[1] ?? each.parentNode.classList[0]);
    }"""
    found = page.locator(".plot[role=img]:has(.here)").evaluate_all(
        f"(plots) => plots.map({regions_under_dot}).slice(0, 6).flat()"
    )
    # The plane and the roofline of GPUs 0 and 1, then the planes of 2 and 3.
    assert found == ["memory", "memory", "latency", "memory", "compute", "compute"]


def test_the_clock_tests_result_phase_and_window_are_shown(page, visit):
    visit(reports.after_clock_test(), "#gpu-0")
    method = page.locator("#gpu-0 .method", has_text="Clock test")
    for text in (reports.RESULT.reason, "0.03", "1980 to 1485 MHz", "opens Sat 16 Jan, 08:00 UTC"):
        expect(method).to_contain_text(text)
    expect(method).to_contain_text("where 1 follows the SM clock and 0 ignores it")


def test_a_lock_is_told_at_the_top_and_apart_from_the_last_result(page, visit):
    report = reports.after_clock_test()
    _, _, locked, skipped, *_ = (gpu.key.uuid for gpu in report.snapshot.gpus)
    status = report.clock_test
    stop = ClockTestStop(1.8e9, False, Reason.UNSTEADY, "the work is not steady")
    status = replace(status, results={locked: reports.RESULT}, stops={skipped: stop})
    served = visit(replace(report, clock_test=status))
    open_all(page)
    expect(page.locator("#clocks")).to_have_text("GPU 2 is locked at 1485 MHz by a clock test.")
    expect(page.locator("#gpu-2 .regime")).to_contain_text("locked at 1485 MHz")
    expect(page.locator("#gpu-2 .pipe")).to_contain_text("paused")
    expect(page.locator("#gpu-2 .running")).to_contain_text("has locked its SM clock at 1485 MHz")
    expect(page.locator("#gpu-2 .result")).to_contain_text("Last result, 59 s ago: memory-bound")
    expect(page.locator("#gpu-1 .stack")).to_contain_text("left out of the test: pod ml/chat opts")
    expect(page.locator("#gpu-3 .stack")).to_contain_text("was skipped: the work is not steady")
    served.report = reports.demo()
    expect(page.locator("#clocks")).to_have_text("No GPU is locked by a clock test.")
    expect(page.locator("#gpu-2 .row")).not_to_contain_text("paused")


def test_a_dry_run_claims_no_change_of_clock(page, visit):
    report = reports.demo(20)
    status = ClockTestStatus(True, {report.snapshot.gpus[0].key.uuid: "recovery"}, dry_run=True)
    visit(replace(report, clock_test=status), "#gpu-0")
    expect(page.locator("#gpu-0 .running")).to_contain_text("It changes no clock")
    assert "restored" not in page.locator("main").inner_text()


def test_tokens_that_take_three_times_as_long_on_one_revision_are_never_ok(page, visit):
    visit(last_report(ticks((STEADY, 60), (heavier(STEADY, 3.4), 30))))
    expect(page.locator("#notices .warning")).to_contain_text("times as long as before")
    expect(page.locator("#gpu-0 .trend")).to_contain_text("Changed since 08:01:0")
    expect(page.locator(".calm")).to_have_count(0)


def test_the_address_follows_the_open_row_and_one_that_names_no_gpu_says_so(page, visit):
    served = visit(reports.demo(), "#gpu-9")
    expect(page.get_by_role("status")).to_contain_text("#gpu-9, and this node has no such GPU")
    assert open_rows(page) == ["gpu-1"]
    page.locator("#gpu-5 .workload").click()
    expect(page.get_by_role("status")).to_be_empty()
    assert page.url == f"{served.url}/#gpu-5"
    served.report = reports.no_driver()  # as just after a restart
    page.reload()
    expect(page.locator("#notices")).to_contain_text("No GPU can be read")
    served.report = reports.demo()
    expect(page.locator("#gpu-5 .details")).to_be_in_viewport()
    assert open_rows(page) == ["gpu-5"]
    page.locator("#gpu-5 button").click()
    assert page.url == f"{served.url}/"
    page.goto(f"{served.url}/#{served.report.snapshot.gpus[3].key.uuid}")
    expect(page.locator("#gpu-3 .details")).to_be_visible()


def test_a_gpu_that_appears_late_is_no_longer_said_to_be_absent(page, visit):
    report = reports.demo()
    served = visit(reports.with_node(report, gpus=report.snapshot.gpus[:4]), "#gpu-5")
    expect(page.get_by_role("status")).to_contain_text("#gpu-5, and this node has no such GPU")
    served.report = report
    expect(page.locator("#gpu-5")).to_be_visible()
    expect(page.get_by_role("status")).to_be_empty()


def test_the_worst_warning_comes_first_and_the_table_stays_put(page, visit):
    def tops():
        found = []
        for width in (1280, 900):
            page.set_viewport_size({"width": width, "height": 900})
            found.append(page.locator("#gpus").bounding_box()["y"])
        return found

    served, report = visit(reports.demo(20)), reports.demo(110)
    calm = tops()
    slowest = replace(report.snapshot.gpus[4].sample, sm_clock_mhz=300)
    served.report = reports.with_gpu(report, 4, sample=slowest)
    expect(page.locator("#notices a")).to_contain_text(["GPU 4", "GPU 1"])
    expect(page.locator("#notices .notice")).to_contain_text("likely straggler of its job")
    assert tops() == calm
    served.report = report
    expect(page.locator("#notices a")).to_contain_text(["GPU 1", "GPU 4"])
    page.locator(".others a").click()
    expect(page.locator("#gpu-4 .own-notices")).to_contain_text("Try first Check airflow")
    expect(page.locator("#gpu-4 .inventory")).to_contain_text("NVLink 1.50 GB/s in")


def test_a_regression_casts_doubt_on_the_old_label_at_once(page, visit):
    served = visit(reports.demo(30))
    expect(page.locator("#gpu-1 .regime")).to_contain_text("memory-bound high confidence")
    served.report = reports.demo(31)
    expect(page.locator("#gpu-1 .regime")).to_contain_text("memory-bound low confidence")
    open_all(page)
    expect(page.locator("#gpu-1 .methods")).to_contain_text("Low confidence. ")


def test_a_reason_can_be_selected_and_a_refresh_keeps_the_selection(page, visit):
    served = visit(reports.demo(20))
    reason = page.locator("#gpu-1 .why")
    text = reason.inner_text()
    reason.click(click_count=3)
    served.report = reports.demo()
    expect(page.locator("#gpu-1 .regime")).to_contain_text("latency-bound")
    assert page.evaluate("getSelection().toString().trim()") == text
    assert open_rows(page) == []
    page.locator("h1").click()
    expect(reason).to_contain_text("although requests are in flight")


def test_a_figure_near_its_threshold_does_not_contradict_itself(page, visit):
    served = visit(reports.near_threshold(0.79999, 0.8))
    expect(page.locator("#gpu-0 .decode")).to_contain_text("79.9% under 80%")
    served.report = reports.near_threshold(0.8004, 0.8)
    expect(page.locator("#gpu-0 .decode")).to_contain_text("80.1% over 80%")


def test_long_names_are_shown_to_their_end(page, visit):
    visit(reports.with_long_names())
    for index, end in enumerate(("canary", "stable")):
        name = page.locator(f"#gpu-{index} .workload .main")
        expect(name).to_contain_text(end)
        assert name.evaluate("(name) => name.scrollWidth <= name.clientWidth")


SET_HIDDEN = """(hidden) => {
    Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def test_a_hidden_tab_keeps_a_true_title_and_seldom_asks(page, visit):
    page.clock.install()
    served = visit(replace(reports.demo(20), mode=Mode.LIVE))
    title = page.title()
    page.evaluate(SET_HIDDEN, True)
    asked = len(page.asked)
    page.clock.run_for(8000)
    assert page.title() == title
    assert len(page.asked) <= asked + 1
    served.report = replace(reports.demo(), mode=Mode.LIVE)
    page.clock.fast_forward(30000)
    expect(page).to_have_title(f"Needs attention · {title}")
    page.clock.fast_forward(8000)
    page.evaluate(SET_HIDDEN, False)
    expect(page.get_by_role("alert")).to_be_empty()
    expect(page.locator(".mode")).to_have_text("Live")


def test_it_works_by_keyboard_under_a_prefix_and_a_refresh_keeps_the_focus(page, visit):
    served = visit(reports.demo(20), prefix="/api/v1/namespaces/a/pods/b/proxy")
    expect(page.locator("#notices")).to_contain_text("No GPU needs attention")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#gpu-0 .details")).to_be_visible()
    served.report = reports.demo()
    expect(page.locator("#gpu-1 .regime")).to_contain_text("latency-bound")
    expect(page.locator("#gpu-0 button")).to_be_focused()
    page.locator("#notices a").focus()
    page.keyboard.press("Enter")
    expect(page.locator("#gpu-1 .details")).to_be_visible()
    assert all(url.startswith(f"{served.url}/") for url in page.asked)


def test_figures_are_marked_as_old_while_the_daemon_is_away(page, visit):
    served = visit(replace(reports.demo(20), mode=Mode.LIVE))
    expect(page.locator(".mode")).to_have_text("Live")
    served.stop()
    expect(page.get_by_role("alert")).to_contain_text(
        f"does not answer at {served.url}/api/v1/gpus"
    )
    expect(page.locator(".mode")).to_have_text("Not live")
    expect(page.get_by_text("No GPU needs attention")).to_be_hidden()
    expect(page.locator("#figures")).to_have_css("filter", "grayscale(1)")
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(LEAST_CONTRAST) >= 4.5
    served.start()
    expect(page.locator(".mode")).to_have_text("Live")
    expect(page.get_by_role("alert")).to_be_empty()
    page.complaints[:] = [each for each in page.complaints if "net::ERR_" not in each]


def test_figures_are_marked_as_old_while_the_daemon_answers_and_does_not_sample(page, visit):
    def at(second):
        return replace(reports.with_node(reports.demo(20), wall_time=second), mode=Mode.LIVE)

    served = visit(at(1))
    served.report = at(2)
    expect(page.locator("#freshness")).to_contain_text("00:00:02")
    page.evaluate("() => { const now = Date.now; Date.now = () => now() + 10000; }")
    expect(page.get_by_role("alert")).to_contain_text("answers, but takes no new samples")
    expect(page.locator(".mode")).to_have_text("Not live")
    served.report = at(13)
    expect(page.locator(".mode")).to_have_text("Live")


def test_lost_gpus_mig_a_pending_restore_and_no_driver_are_each_told(page, visit):
    served = visit(reports.troubled())
    open_all(page)
    expect(page.locator("#notices .critical")).to_contain_text(
        ["should have 4 GPUs", "GPU 1 It does not answer: GPU is lost", "may have left it slow"]
    )
    expect(page.locator(".gpu .regime")).to_contain_text(
        ["split by MIG", "memory-bound", "unknown", "no answer", "memory-bound"]
    )
    expect(page.locator("#notices")).not_to_contain_text("move fewer bytes")
    for absent in ("#gpu-0-2", "#gpu-1"):
        assert "0%" not in page.locator(absent).inner_text()
    for slip in ("null", "undefined", "NaN", "false"):
        assert slip not in page.content().replace('aria-expanded="false"', "")
    served.report = reports.no_driver()
    expect(page.locator("#notices")).to_contain_text("libnvidia-ml.so.1 was not found")
    expect(page.locator(".gpu, .calm")).to_have_count(0)


CUT_OFF = """() => [...document.querySelectorAll("#notices, #notices *")].filter((each) =>
    getComputedStyle(each).display !== "inline"
    && (each.scrollHeight > each.clientHeight + 1 || each.scrollWidth > each.clientWidth + 1)
).length"""


def test_no_warning_and_no_long_name_is_cut_off(page, visit):
    report = reports.with_long_names()
    for index in range(8):
        report = reports.with_gpu(report, index, decode=reports.demo().snapshot.gpus[1].decode)
    visit(report)
    expect(page.locator("#notices .warning")).to_have_count(8)
    expect(page.locator("#gpu-0 .row")).to_be_in_viewport()
    for width in (1280, 900, 390):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(CUT_OFF) == 0


def test_a_link_to_the_worst_gpu_scrolls_to_its_row_and_no_link_leaves_the_warning_in_view(
    page, visit
):
    page.set_viewport_size({"width": 390, "height": 400})
    served = visit(reports.demo())
    page.reload()
    expect(page.locator("#gpu-1 .details")).to_be_visible()
    expect(page.locator("#notices .text")).to_be_in_viewport()
    page.goto("about:blank")
    page.goto(f"{served.url}/#gpu-1")
    expect(page.locator("#gpu-1 .which")).to_be_in_viewport(ratio=1)


def test_a_queue_is_never_ok_and_the_row_leads_with_what_users_get(page, visit):
    visit(queueing(Shortage.KV_CACHE))
    expect(page.locator("#notices .notice")).to_contain_text("Out of KV cache")
    expect(page.locator("#notices .line").first).to_contain_text("--gpu-memory-utilization")
    expect(page.locator(".calm")).to_have_count(0)
    expect(page.locator("#gpu-0 .why")).to_contain_text(
        "72.0 ms between tokens in the last minute, 278 waiting."
    )
    expect(page.locator("#gpu-0 .methods")).to_contain_text("A decode-only step takes")


def test_names_stay_text_and_long_ones_fit_a_phone(page, visit):
    name = reports.MARKUP + "x" * 200
    visit(reports.named(name))
    open_all(page)
    assert name in page.locator("#gpu-1 .inventory").text_content()
    assert name in page.locator("#notices").text_content()
    expect(page.locator("main img")).to_have_count(0)
    for width in (320, 800, 1100):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_it_reads_in_light_and_dark_and_without_colour(page, visit):
    visit(replace(reports.demo(), unhealthy="for a fault's colours"))
    grounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        grounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert page.evaluate(LEAST_CONTRAST) >= 4.5
    assert len(grounds) == 2
    looks = set()
    for regime, colour in REGIME_COLOURS.items():
        swatch = page.locator(f"#legend .{regime} .fill")
        expect(swatch).to_have_css("fill", f"rgb{tuple(bytes.fromhex(colour[1:]))}")
        looks.add((page.locator(f"#texture-{regime}").inner_html(), swatch.get_attribute("height")))
    assert len(looks) == len(REGIME_COLOURS)
