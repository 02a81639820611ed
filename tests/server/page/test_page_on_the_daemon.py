"""The status page in real Chromium, served by the installed daemon."""

import contextlib
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme
from playwright.sync_api import expect

from tests.standins import nvml, vllm
from tests.support.browser import open_all
from tests.support.clock_daemon import ON
from tests.support.daemon import Daemon
from tests.support.locked_driver import kill

pytestmark = pytest.mark.xdist_group("chromium")

PREFIX = "/api/v1/namespaces/a/pods/b/proxy"


@contextlib.contextmanager
def behind_a_prefix(daemon):
    """As the API server's proxy serves a pod."""

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            inside = self.path.startswith(f"{PREFIX}/")
            status, headers, body = daemon.get(self.path[len(PREFIX) :] if inside else "/outside")
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            with contextlib.suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{PREFIX}"
        finally:
            proxy.shutdown()


def test_the_demo_shows_under_a_prefix_with_no_console_error_or_outside_request(page, tmp_path):
    with Daemon(tmp_path, "--demo") as daemon, behind_a_prefix(daemon) as url:
        reply = page.goto(f"{url}/")
        expect(page.locator("#gpu-0 .regime")).to_contain_text("memory-bound")
        expect(page.locator("#gpu-2 .regime")).to_contain_text("compute-bound")
        expect(page.locator("#gpu-4 .regime")).to_contain_text("idle")
        expect(page.locator("#gpu-7 .regime")).to_contain_text("latency-bound low confidence")
        expect(page.locator("#source")).to_contain_text("every figure is simulated")
        open_all(page)
        expect(page.locator(".details")).to_have_count(8)
        expect(page.locator("#gpu-0 .plot[role=img]")).to_have_count(2)
        expect(page.locator("#gpu-0 .past")).to_have_count(4)
        expect(page.locator("#gpu-1 .stack")).to_contain_text("It is left out of the test: ")
        assert page.url == f"{url}/#gpu-7"
        assert all(each.startswith(f"{url}/") for each in page.asked)
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        page.goto("about:blank")


def test_a_replayed_log_is_named_and_its_estimate_explained(page, tmp_path):
    rows = "".join(f"{1_800_000_000 + second}, 0, 100 %, 80 %\n" for second in range(20))
    log = tmp_path / "night <b>run.csv"
    log.write_text(f"timestamp, index, utilization.gpu [%], utilization.memory [%]\n{rows}")
    config = {"gpus": [{"match": [0], "role": "decode"}]}
    with Daemon(tmp_path, "--replay", log, config=config) as daemon:
        page.goto(daemon.url)
        expect(page.locator("#source")).to_contain_text("come from night <b>run.csv, and no GPU")
        expect(page.locator("#gpu-0 .regime")).to_contain_text("low confidence · estimate")
        expect(page.locator("#gpu-0 .why")).to_contain_text("measures memory utilisation at 80%")
        expect(page.locator("#gpu-0 .methods")).to_contain_text(
            "Low confidence. The label rests on an estimate"
        )
        expect(page.locator("#notices")).to_contain_text("The estimate of decode dram% is 62%")
        page.goto("about:blank")


def test_a_replay_says_that_it_loops_and_that_its_log_has_no_timestamps(page, tmp_path):
    log = tmp_path / "run.csv"
    log.write_text("index, utilization.gpu [%], utilization.memory [%]\n" + "0, 100 %, 80 %\n" * 3)
    with Daemon(tmp_path, "--replay", log) as daemon:
        page.goto(daemon.url)
        expect(page.locator("#source")).to_contain_text("starts over when it ends")
        expect(page.locator("#source")).to_contain_text("no timestamps")
        page.goto("about:blank")


@pytest.fixture
def node(tmp_path):
    """Over TLS. GPU 0 gets a clock test, 1 is split by MIG, and 2 has an engine."""
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    pem = tmp_path / "tls.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    with nvml.FakeDriver(tmp_path, 4) as driver, vllm.FakeVllm(vllm.steady()) as engine:
        tested, split, serving, _ = driver.gpus
        tested.set(**nvml.GEMM)
        split.set_mig([(1, "3g.40gb"), (2, "3g.40gb")])
        split.set_instance(1, **nvml.DECODE)
        serving.set(**nvml.DECODE)
        config = {
            "interval": "500ms",
            "window": "2s",
            "decode": {"stall_after": "2s"},
            "engines": [{"name": "chat", "url": engine.url, "gpus": [2]}],
            "perturbation": ON | {"phase": "5s"},
            "web": {"tls": {"cert_file": str(pem), "key_file": str(pem)}},
        }
        try:
            with Daemon(tmp_path, config=config, env=driver.env, ssl_context=trusting) as daemon:
                yield daemon, driver, engine
        finally:
            kill(*driver.users())


def test_mig_a_lock_a_pending_restore_a_stall_and_a_lost_gpu_over_tls(page, node):
    daemon, driver, engine = node
    assert daemon.url.startswith("https://")
    driver.gpus[0].fail(nvml.UNKNOWN, nvml.UNLOCK)
    page.goto(f"{daemon.url}/#gpu-1-1")
    clocks, notices = page.locator("#clocks"), page.locator("#notices")

    expect(clocks).to_have_text("GPU 0 is locked at 1485 MHz by a clock test.")
    expect(page.locator("#gpu-0 .dram")).to_contain_text("25% paused")
    expect(page.locator("#gpu-0 .regime")).to_contain_text("compute-bound locked at 1485 MHz")

    expect(page.locator("[id^=gpu-1] .regime")).to_contain_text(["by MIG", "memory-bound", "idle"])
    expect(page.locator("#gpu-1-1 .which")).to_have_text("GPU 1/1 3g.40gb")
    expect(page.locator("#gpu-1-1 .details")).to_contain_text("has no clock of its own")

    expect(clocks).to_have_text("GPU 0 may still be locked at 1485 MHz by a clock test.")
    expect(notices).to_contain_text("Try first Run gpu-regime restore-clocks")
    driver.gpus[0].heal()
    engine.play(vllm.stalled())
    expect(notices.locator(".notice")).to_contain_text("GPU 2 · chat Its engine has stalled")
    expect(page.locator("#gpu-2 .decode")).to_contain_text("stalled")
    expect(clocks).to_have_text("No GPU is locked by a clock test.")

    driver.gpus[3].fail(nvml.GPU_IS_LOST)
    expect(notices).to_contain_text("GPU 3 It does not answer")
    expect(page.locator("#gpu-3 .regime")).to_have_text("no answer")
    assert "0%" not in page.locator("#gpu-3").inner_text()
    assert page.title().startswith("Needs attention")
    page.goto("about:blank")
