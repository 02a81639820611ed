"""The live views in Chromium, behind a path prefix."""

import re
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from gpu_regime.fleet.curve.assess import assess
from gpu_regime.fleet.curve.load import Expectations, Replica, WorkloadKey
from gpu_regime.fleet.curve.records import Ending, Judgement, Outcome
from gpu_regime.fleet.pages.live_views import HEADERS, LiveFleet, live_page
from tests.support.assessed_fleet import NOW, live_fleet
from tests.support.browser import LEAST_CONTRAST, OVERFLOW
from tests.support.reports import MARKUP
from tests.support.serving_recordings import a10g, a40, gb300

pytestmark = pytest.mark.xdist_group("chromium")

PREFIX = "/api/v1/namespaces/a/services/fleet/proxy"


class Proxy(BaseHTTPRequestHandler):
    """With no fleet, it answers as a proxy whose service is down."""

    def do_GET(self):
        address, server = urlsplit(self.path), self.server
        status, text = HTTPStatus.BAD_GATEWAY, "no upstream"
        if server.fleet and address.path == PREFIX:
            status, text = live_page(server.fleet, dict(parse_qsl(address.query)), server.now)
        self.send_response_only(status)
        for name, value in (*HEADERS.items(), ("Content-Type", "text/html")):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def served():
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.fleet, server.now = live_fleet(), NOW
        server.url = f"http://127.0.0.1:{server.server_port}{PREFIX}"
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def one(name):
    return next(each for each in live_fleet().assessments.items() if each[0].workload == name)


def test_the_first_screen_leads_to_the_slow_workload_and_back_under_a_prefix(page, served):
    page.goto(served.url)
    expect(page.locator(".now li")).to_contain_text(["Slower inference/support-bot", "Queueing"])
    expect(page.locator(".now")).to_contain_text("unseen in 1 workload with no baseline")
    expect(page.locator(".actions li")).to_contain_text(["inference/chat"])
    page.locator(".now a").first.click()
    assert page.url == f"{served.url}?namespace=inference&workload=support-bot"
    for words in ("since Sep 21 17:3", "Revision v2", "more bytes", "Try first: Roll", "dram% is"):
        expect(page.locator(".problem")).to_contain_text(words)
    expect(page.locator(".by-load .key")).to_contain_text("past capacity")
    page.get_by_role("link", name="All workloads").click()
    expect(page.locator(".workloads tbody tr")).to_have_count(4)
    assert all(url.startswith((served.url, "data:")) for url in page.asked)


# How far each dot of a kind is above the curve, as a share of the curve's height there.
ABOVE_CURVE = """(kind) => {
    const pairs = (name) => [...document.querySelector(`.by-load path.${name}`).getAttribute("d")
        .matchAll(/(-?\\d+) (-?\\d+)/g)].map(([, x, y]) => [+x, 1000 - y]);
    const curve = pairs("curve");
    return pairs(kind).map(([x, y]) => y / curve.find(([at]) => at >= x)[1] - 1);
}"""


def test_a_slowdown_shows_as_dots_above_the_curve_and_the_baseline_lies_on_it(page, served):
    page.goto(f"{served.url}?workload=support-bot")
    ratio = one("support-bot")[1].revisions[0].slowdown.judgement.ratio
    slower, baseline = (page.evaluate(ABOVE_CURVE, each) for each in ("slower", "baseline"))
    assert sum(slower) / len(slower) == pytest.approx(ratio - 1, abs=0.1)
    assert max(map(abs, baseline)) < 0.15
    expect(page.locator(".by-load path.target")).to_have_count(1)
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(LEAST_CONTRAST) >= 4.5


def test_it_says_when_the_verdicts_are_old_and_when_the_service_is_gone(page, served):
    page.clock.install()
    page.goto(f"{served.url}?workload=chat")
    expect(page.locator(".all-clear")).to_be_visible()
    served.fleet = None
    page.clock.run_for(30_000)
    expect(page.get_by_role("alert")).to_contain_text("The fleet service does not answer")
    expect(page.locator(".all-clear")).to_be_hidden()
    served.fleet, served.now = replace(live_fleet(), fault="Prometheus is down."), NOW + 600
    page.clock.run_for(30_000)
    expect(page.get_by_role("alert")).to_contain_text("is down. The verdicts below are from 10 min")
    expect(page.locator(".all-clear")).to_have_count(0)
    assert page.title().startswith("Not live")
    served.fleet, served.now = live_fleet(), NOW
    page.clock.run_for(30_000)
    expect(page.locator(".all-clear")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
    page.complaints[:] = [each for each in page.complaints if "502" not in each]


def test_names_stay_text_and_each_links_to_its_own_view(page, served):
    key, found = one("support-bot")
    name = MARKUP + "</script>&workload=a#b ?%41" + "w" * 200
    revisions = tuple(replace(each, revision=name) for each in found.revisions)
    assessments = {key._make([name] * 5): replace(found, revisions=revisions)}
    served.fleet = LiveFleet(source=name, assessments=assessments, read_at=NOW, fault=name)
    page.set_viewport_size({"width": 320, "height": 700})
    page.goto(served.url)
    assert (page.locator("img").count(), page.evaluate(OVERFLOW)) == (0, 0)
    page.locator(".workloads a").click()
    expect(page.locator("h1")).to_contain_text("<img src=x")
    expect(page.locator(".by-load")).to_be_visible()
    assert (page.locator("img").count(), page.evaluate(OVERFLOW)) == (0, 0)


def test_real_servers_have_their_views(page, served):
    loads = {"gb300": gb300().load(), "a40": a40(1).load(), "a10g": a10g(1)}
    assessments = {
        WorkloadKey(None, None, name, None, None): assess(
            [Replica("a", load)], float(load.end[-1]), Expectations()
        )
        for name, load in loads.items()
    }
    for key, found in assessments.items():
        served.fleet = LiveFleet(source="recordings", assessments={key: found}, read_at=found.at)
        served.now = found.at
        for query in ("", f"?workload={key.workload}"):
            page.goto(served.url + query)
            assert not re.search(r"\b(None|nan|inf)\b", page.locator("main").inner_html())
        expect(page.locator(".by-load")).to_have_count(int(found.plot is not None))
    assert any(each.plot for each in assessments.values())


def test_a_link_without_its_cluster_finds_the_workload_or_lists_those_of_its_name():
    key, found = one("chat")
    query = {"cluster": "", "namespace": "inference", "workload": "chat"}
    east, west = (key._replace(cluster=each) for each in ("east", "west"))
    status, text = live_page(replace(live_fleet(), assessments={east: found}), query, NOW)
    assert (status, "<h1>east/inference/chat</h1>" in text) == (200, True)
    both = replace(live_fleet(), assessments={east: found, west: found})
    assert live_page(both, query, NOW)[1].count('href="?cluster=') == 2
    status, text = live_page(both, {"workload": "<b>"}, NOW)
    assert (status, "<h1>&lt;b&gt;</h1>" in text) == (404, True)


def test_silence_never_passes_for_health():
    key, found = one("chat")
    unsure = Judgement(Outcome.CANNOT_TELL, "Too few windows.")
    unsure = tuple(replace(each, against_baseline=unsure) for each in found.revisions)

    def is_ok(assessments, read_at=NOW):
        fleet = LiveFleet(source="x", assessments=assessments, read_at=read_at)
        return {">OK<" in live_page(fleet, query, NOW)[1] for query in ({}, {"workload": "chat"})}

    assert is_ok({key: found}) == {True}
    assert is_ok({}, None) == is_ok({}) == is_ok({key: found}, NOW - 200) == {False}
    for changed in (
        replace(found, at=NOW - 200),
        replace(found, no_baseline="None yet."),
        replace(found, revisions=unsure),
        replace(found, revisions=()),
    ):
        assert is_ok({key: changed}) == {False}


def test_it_advises_without_a_gpu_count_and_never_fewer_replicas_for_a_workload_in_trouble():
    key, found = one("chat")
    capacity = replace(found.capacity, spare_gpu_hours=None, replicas_needed_at_peak=2)
    found = replace(found, capacity=capacity)
    queueing = replace(found, saturation=one("summarizer")[1].saturation)
    for assessment, advised in ((found, True), (queueing, False)):
        text = live_page(replace(live_fleet(), assessments={key: assessment}), {}, NOW)[1]
        assert ("Run fewer replicas" in text) is advised
        assert ("Fix it, then scale it" in text) is not advised
        assert "Up to" not in text


def test_a_slowdown_that_outlasted_its_alert_is_still_told():
    key, found = one("support-bot")
    (revision,) = found.revisions
    ended = replace(revision.slowdown, until=NOW, ending=Ending.EXPIRED)
    # A later slowdown that was fixed only went back to the slower speed.
    for slowdowns in ((ended,), (ended, replace(ended, ending=Ending.FIXED))):
        found = replace(found, revisions=(replace(revision, slowdown=None),), slowdowns=slowdowns)
        fleet = replace(live_fleet(), assessments={key: found})
        assert "Got slower" in live_page(fleet, {}, NOW)[1]


def test_the_replicas_that_a_slowdown_would_need_are_no_advice(page, served):
    key, found = one("support-bot")
    since, capacity = found.revisions[0].slowdown.since, one("chat")[1].capacity
    hours = tuple(
        replace(each, replicas_needed=270 if each.start > since - 3600 else 1)
        for each in capacity.by_hour
    )
    capacity = replace(capacity, replicas_needed=270, replicas_needed_at_peak=270, by_hour=hours)
    served.fleet = replace(served.fleet, assessments={key: replace(found, capacity=capacity)})
    for query in ("", "?workload=support-bot"):
        page.goto(served.url + query)
        expect(page.locator("main")).to_contain_text("fix it first", ignore_case=True)
        assert "270" not in page.locator("main").inner_text()
    assert int(page.locator("figure", has_text="needed").locator(".y i").last.inner_text()) < 100
