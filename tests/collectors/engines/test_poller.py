import asyncio
import contextlib
import ssl

import pytest
import trustme
from aiohttp import web
from structlog.testing import capture_logs

from gpu_regime.collectors.engines import poller as polling
from gpu_regime.collectors.engines.poller import EnginePoller
from gpu_regime.core.engines import ClientTls, EngineTarget
from gpu_regime.system.http import Fetcher
from tests.standins.vllm import FakeVllm, Scheduler, steady
from tests.support.clock import FakeClock
from tests.support.waiting import LIMIT_SECONDS, eventually

VLLM_PAGE = Scheduler().page()
PROBES = ["/prometheus/metrics", "/v1/models", "/metrics"]


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
async def poller(clock):
    fetcher = Fetcher()
    poller = EnginePoller(fetcher, clock)
    yield poller
    await poller.close()
    await fetcher.close()


@pytest.fixture
def poll(poller, clock):
    """One tick, a second after the one before."""

    async def poll(*targets, wait_seconds=LIMIT_SECONDS):
        clock.now += 1
        return await poller.poll(targets, wait_seconds)

    return poll


@contextlib.asynccontextmanager
async def server(pages, context=None):
    """Yields its URL and the requests so far. A page is a text or a handler."""
    requests = []

    async def handle(request):
        requests.append(request)
        page = pages.get(request.path)
        if page is None:
            return web.Response(status=404)
        return web.Response(text=page) if isinstance(page, str) else await page(request)

    runner = web.ServerRunner(web.Server(handle), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
    try:
        yield f"http{'s' if context else ''}://127.0.0.1:{runner.addresses[0][1]}", requests
    finally:
        await runner.cleanup()


def target(*urls, name="engine", **others):
    return EngineTarget(name, urls, (0,), **others)


def paths(requests):
    return [each.path for each in requests]


async def test_a_full_size_vllm_page_is_read_through_garbage_and_back(poll):
    with FakeVllm(steady(), page_bytes=100_000) as vllm:
        (first,) = await poll(target(vllm.url))
        vllm.garbage = b"[1, 2"
        (bad,) = await poll(target(vllm.url))
        vllm.garbage = None
        (again,) = await poll(target(vllm.url))
    assert (first.engine_id, first.kind, first.fault, again.fault) == ("engine", "vllm", None, None)
    assert (bad.ranks, bad.fault) == ((), "the page has no metrics of a known engine")


async def test_a_url_with_no_path_is_probed_once(poll):
    async with server({"/metrics": VLLM_PAGE}) as (url, requests):
        await poll(target(url))
        (sample,) = await poll(target(url))
    assert sample.kind == "vllm"
    assert paths(requests) == [*PROBES, "/metrics"]


async def test_a_nim_is_found_at_its_own_path(poll):
    async with server({"/v1/metrics": VLLM_PAGE.replace("vllm:", "")}) as (url, requests):
        await poll(target(url))
        (sample,) = await poll(target(url))
    assert (sample.kind, sample.no_phase) == ("nim", None)
    assert paths(requests) == [*PROBES, "/v1/metrics", "/v1/metrics"]


async def test_a_page_is_read_through_a_redirect(poll):
    async def moved(request):
        return web.Response(status=307, headers={"Location": f"{request.url}/"})

    async with server({"/metrics": moved, "/metrics/": VLLM_PAGE}) as (url, _):
        (sample,) = await poll(target(f"{url}/metrics"))
    assert sample.kind == "vllm"


async def test_a_defect_of_ours_and_a_bad_figure_are_each_logged_visibly_and_once(
    poll, monkeypatch
):
    page = VLLM_PAGE + "vllm:estimated_read_bytes_per_gpu_total -1\n"
    async with server({"/metrics": page}) as (url, _):
        with capture_logs() as logs:
            for _ in range(2):
                await poll(target(f"{url}/metrics"))
            monkeypatch.setattr(polling, "read_page", lambda *_: 1 / 0)
            for _ in range(2):
                (sample,) = await poll(target(f"{url}/metrics"))
    assert sample.fault == "reading the page failed (ZeroDivisionError)"
    ignored, crashed = logs
    assert (ignored["log_level"], crashed["log_level"]) == ("warning", "error")
    assert "estimated_read_bytes_per_gpu_total is negative" in ignored["cause"]
    assert isinstance(crashed["exc_info"], ZeroDivisionError)


async def busy(_):
    return web.Response(status=503)


@pytest.mark.parametrize("page", ["trtllm_request_success_total 1\n", "", busy])
async def test_the_json_queue_of_trtllm_serve_is_not_read_while_it_has_a_prometheus_path(
    poll, page
):
    async with server({"/metrics": "[]", "/prometheus/metrics": page}) as (url, requests):
        for _ in range(8):
            await poll(target(url))
    assert set(paths(requests)) == {"/prometheus/metrics"}


@pytest.mark.parametrize("path", ["", "/metrics", "/metrics/"])
async def test_trtllm_serve_keeps_its_queue_although_it_has_no_prometheus_path(poll, path):
    pages = {"/metrics": "[]", "/v1/models": '{"data":[{"id":"m","owned_by":"tensorrt_llm"}]}'}
    async with server(pages) as (url, requests):
        samples = [each for _ in range(20) for each in await poll(target(url + path))]
        assert all("return_perf_metrics" in each.fault for each in samples)
        pages["/prometheus/metrics"] = "trtllm_request_success_total 1\n"
        samples = [each for _ in range(6) for each in await poll(target(url + path))]
    assert samples[-1].kind == "trtllm"
    assert set(paths(requests)) == {"/prometheus/metrics", "/v1/models"}


@pytest.mark.parametrize("path", ["", "/metrics"])
async def test_a_json_queue_of_an_unknown_server_is_read_once_at_most(poll, clock, path):
    pages = {"/metrics": '[{"iter": 1}]'}
    async with server(pages) as (url, requests):
        samples = [each for _ in range(20) for each in await poll(target(url + path))]
        assert all("return_perf_metrics" in each.fault for each in samples)
        clock.now += 86_400
        await poll(target(url + path))
        pages["/prometheus/metrics"] = "trtllm_request_success_total 1\n"
        samples = [each for _ in range(6) for each in await poll(target(url + path))]
    assert samples[-1].kind == "trtllm"
    assert paths(requests).count("/metrics") == 1


async def test_a_slow_engine_holds_up_no_other_and_is_asked_once(poll):
    release = asyncio.Event()

    async def slow(_):
        await release.wait()
        return web.Response(text=VLLM_PAGE)

    async with server({"/slow": slow, "/fast": VLLM_PAGE}) as (url, requests):
        targets = target(f"{url}/slow", name="slow"), target(f"{url}/fast", name="fast")
        samples = [*await poll(*targets, wait_seconds=0), *await poll(*targets, wait_seconds=0)]
        while not samples:
            samples += await poll(*targets, wait_seconds=0.01)
            await asyncio.sleep(0)
        await eventually(lambda: "/slow" in paths(requests), "the slow request")
        assert {each.engine_id for each in samples} == {"fast"}
        assert paths(requests).count("/slow") == 1
        release.set()
        while samples[-1].engine_id == "fast":
            samples += await poll(targets[0])
            await asyncio.sleep(0)
    assert samples[-1].kind == "vllm"


async def test_an_endless_page_marks_the_engine_down(poll):
    async def endless(request):
        response = web.StreamResponse()
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            while True:
                await response.write(b"#" * 65536)
        return response

    async with server({"/metrics": endless}) as (url, _):
        (sample,) = await poll(target(f"{url}/metrics"))
    assert "over the limit" in sample.fault


async def test_a_pod_that_is_no_engine_gives_no_sample_and_is_asked_ever_more_rarely(poll):
    pages = {}
    async with server({}) as (other, _), server(pages) as (url, requests):
        pod = target(other, url, tentative=True)
        assert [each for _ in range(300) for each in await poll(pod)] == []
        assert paths(requests).count("/metrics") <= 10
        pages["/metrics"] = VLLM_PAGE
        assert {each.kind for _ in range(61) for each in await poll(pod)} == {"vllm"}
        del pages["/metrics"]
        (sample,) = await poll(pod)
    assert sample.fault == "answered HTTP 404"


async def test_named_ranks_share_one_scrape_and_each_sees_only_itself(poll):
    page = Scheduler().page(engine="0") + Scheduler().page(engine="1")
    async with server({"/metrics": page}) as (url, requests):
        samples = await poll(*(target(f"{url}/metrics", name=f"r{n}", rank=n) for n in range(3)))
    assert [[rank.rank for rank in each.ranks] for each in samples] == [["0"], ["1"], []]
    assert samples[2].fault == "the page has no data-parallel rank 2"
    assert paths(requests).count("/metrics") == 1


async def test_an_engine_behind_tls_gets_the_token_that_is_in_the_file_now(poll, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("engine.test").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    tls, token = ClientTls(str(tmp_path / "ca.pem"), server_name="engine.test"), tmp_path / "token"
    async with server({"/metrics": VLLM_PAGE}, context) as (url, requests):
        for text in ("first\n", "second\n"):
            token.write_text(text)
            (sample,) = await poll(target(f"{url}/metrics", tls=tls, bearer_token_file=str(token)))
            assert sample.kind == "vllm"
        (untrusted,) = await poll(target(f"{url}/metrics", bearer_token_file=str(token)))
    tokens = [each.headers["Authorization"] for each in requests if each.path == "/metrics"]
    assert tokens == ["Bearer first", "Bearer second"]
    assert "TLS failed" in untrusted.fault


async def test_a_target_that_is_removed_in_mid_scrape_leaves_no_task(poll):
    with FakeVllm() as vllm:
        vllm.delay_seconds = LIMIT_SECONDS
        before = asyncio.all_tasks()
        assert await poll(target(vllm.url), wait_seconds=0) == ()
        await eventually(lambda: vllm.requests, "the request")
        assert await poll() == ()
        assert asyncio.all_tasks() == before


async def test_a_target_with_a_pause_between_scrapes_is_read_no_more_often(poll):
    async with server({"/metrics": VLLM_PAGE}) as (url, requests):
        worker = target(f"{url}/metrics", scrape_seconds=3)
        assert [len(await poll(worker)) for _ in range(7)] == [1, 0, 0, 1, 0, 0, 1]
        assert paths(requests).count("/metrics") == 3


async def test_a_target_with_no_address_gives_its_fault_only_if_it_is_an_engine(poll):
    assert await poll(target(fault="no port", tentative=True)) == ()
    assert [each.fault for each in await poll(target(fault="no port"))] == ["no port"]


@pytest.mark.parametrize("has_own_page", [False, True])
async def test_a_worker_knows_whether_it_reads_its_leader(poll, has_own_page):
    pages = {"/metrics": VLLM_PAGE}
    async with server(pages if has_own_page else {}) as (own, _), server(pages) as (leader, _):
        (sample,) = await poll(target(own, leader, leader_urls=1))
    assert (sample.kind, sample.from_leader) == ("vllm", not has_own_page)
