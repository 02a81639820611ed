"""The client against a scripted server on loopback."""

import asyncio
import base64
import html
import json
import ssl
from urllib.parse import quote

import numpy as np
import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from gpu_regime.core.engines import ClientTls
from gpu_regime.core.errors import InputError
from gpu_regime.fleet.prometheus.client import MOST_IN_FLIGHT, Client, all_of
from gpu_regime.fleet.prometheus.failures import TooLargeError, UnansweredError
from gpu_regime.fleet.prometheus.target import matcher, parse_selector, server_at
from gpu_regime.system.clock import Clock
from tests.support.waiting import free_port


class NotedWaits(Clock):
    def __init__(self):
        self.waits = []

    async def sleep(self, seconds):
        self.waits.append(seconds)


@pytest.fixture
async def serve():
    servers = []

    async def start(answer, **options):
        async def handle(request):
            reply = answer(request)
            return await reply if asyncio.iscoroutine(reply) else reply

        servers.append(RawTestServer(handle, host="127.0.0.1"))
        await servers[-1].start_server(**options)
        return str(servers[-1].make_url(""))

    yield start
    for server in servers:
        await server.close()


def matrix(request, **extra):
    start, end, step = (int(request.query.get(name, 1)) for name in ("start", "end", "step"))
    values = [[at, str(at)] for at in range(start, end + 1, step)]
    result = [{"metric": {"gpu": "0"}, "values": values}]
    return web.json_response({"status": "success", "data": {"result": result}} | extra)


def failure(status, text):
    return web.json_response({"status": "error", "error": text}, status=status)


async def refusal(url, **options):
    with pytest.raises(InputError) as caught:
        async with Client(server_at(url, **options), NotedWaits()) as client:
            await client.held(["up"])
    return str(caught.value)


@pytest.mark.parametrize(
    ("typed", "base"),
    [
        ("localhost:9090", "http://localhost:9090"),
        ("https://host/prometheus/", "https://host/prometheus"),
        ("http://host:9090/graph?g0.expr=up", "http://host:9090"),
        ("http://host/select/0/prometheus/api/v1/query", "http://host/select/0/prometheus"),
        ("http://me:secret@[::1]:9090", "http://[::1]:9090"),
    ],
)
def test_an_address_is_taken_as_people_copy_it(typed, base):
    assert server_at(typed).url == base


@pytest.mark.parametrize(
    "typed", ["", "ftp://host", "http://", "http://me:se/cret@host", "http://me:12/cret@host"]
)
def test_a_bad_address_is_refused_without_being_quoted(typed):
    with pytest.raises(InputError, match="needs an address such as") as caught:
        server_at(typed)
    assert "cret" not in str(caught.value)


def test_a_selector_may_lack_braces_and_quotes_but_cannot_add_to_the_query():
    assert parse_selector('{a="x,y", b=~eu-.*}') == ('a="x,y"', 'b=~"eu-.*"')
    assert server_at("host", selector="a=1").select("up", matcher("b", 'x"y')) == (
        'up{b="x\\"y",a="1"}'
    )
    with pytest.raises(InputError, match="--selector"):
        parse_selector('a="x"} or up{')


async def test_prefix_login_and_headers_reach_the_server(serve, tmp_path):
    seen = []
    url = await serve(lambda request: seen.append(request) or matrix(request))
    (tmp_path / "token").write_text("abcdef\n")
    for server in (
        server_at(f"{url}/prom?dedup=true", login=("me", "pässword"), headers=["X-Scope-OrgID: a"]),
        server_at(url, bearer_token_file=str(tmp_path / "token")),
    ):
        async with Client(server) as client:
            await client.instant("up", 5)
    assert (seen[0].path, dict(seen[0].query)) == (
        "/prom/api/v1/query",
        {"dedup": "true", "query": "up", "time": "5", "max_source_resolution": "0s"},
    )
    assert base64.b64decode(seen[0].headers["Authorization"][6:]).decode() == "me:pässword"
    assert seen[0].headers["X-Scope-OrgID"] == "a"
    assert seen[1].headers["Authorization"] == "Bearer abcdef"


async def test_a_private_certificate_needs_its_authority(serve, tmp_path):
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    url = await serve(lambda _: web.json_response({"data": ["up"]}), ssl=context)
    assert "--ca-file" in await refusal(url)
    async with Client(server_at(url, tls=ClientTls(str(tmp_path / "ca.pem")))) as client:
        assert await client.held(["up", "down"]) == {"up"}


@pytest.mark.parametrize(
    ("reply", "says"),
    [
        ({"status": 401, "text": "no org id"}, "X-Scope-OrgID"),
        ({"status": 403}, "refused the login"),
        ({"status": 403, "text": '{"message":"Missing Authentication Token"}'}, "signing proxy"),
        ({"status": 404}, "path prefix"),
        ({"text": "\n<!DOCTYPE html><title>Sign in</title>"}, "login page"),
        ({"text": "# HELP up\nup 1"}, "is an exporter"),
        ({"text": '{"version": 1}'}, "did not answer with the JSON"),
        ({"status": 302, "headers": {"Location": "/login?state=hidden"}}, "/login, which may be"),
        ({"status": 308, "headers": {"Location": "/p/api/v1/query"}}, "--prometheus http"),
        ({"status": 502}, "HTTP 502"),
    ],
)
async def test_a_wrong_server_is_explained(serve, reply, says):
    assert says in await refusal(await serve(lambda _: web.Response(**reply)))


async def test_a_closed_port_fails_at_once():
    clock = NotedWaits()
    with pytest.raises(InputError, match=r"cannot be reached .* port-forward"):
        async with Client(server_at(f"127.0.0.1:{free_port()}"), clock) as client:
            await client.held(["up"])
    assert clock.waits == []


async def test_a_silent_server_times_out(serve):
    url = await serve(lambda _: asyncio.Event().wait())
    assert "raise --timeout" in await refusal(url, timeout_seconds=0.05)


async def test_secrets_that_the_server_repeats_are_blanked_out(serve, tmp_path):
    def repeat(request):
        return web.Response(status=401, text=f"bad {request.headers['Authorization']} s3cret-word")

    url = await serve(repeat)
    (tmp_path / "token").write_text("s3cret-word")
    for message in (
        await refusal(url.replace("//", "//me:s3cret-word@")),
        await refusal(url.replace("//", "//s3cret-word@")),
        await refusal(url, bearer_token_file=str(tmp_path / "token")),
        await refusal(url, headers=["Authorization: Bearer s3cret-word"]),
    ):
        assert message.count("***") == 2
        assert "s3cret" not in message
    assert "s3cret" not in await refusal(url, bearer_token_file="s3cret-word")


@pytest.mark.parametrize("escaped", [str, quote, json.dumps, html.escape, str.upper])
@pytest.mark.parametrize("status", [200, 400, 302])
async def test_cookies_and_tokens_in_the_query_are_blanked_out_in_any_form(serve, escaped, status):
    def repeat(request):
        query = request.rel_url.raw_query_string
        said = escaped(f"{query} {request.query['token']} {request.headers['Cookie']}")
        said += f" cut short: {request.cookies['session'][:12]}... pin {request.cookies['pin']}"
        if status == 200:
            return matrix(request, warnings=[said])
        return web.Response(status=status, text=said, headers={"Location": f"/{quote(said)}"})

    url = await serve(repeat) + "?token=zq1%2Fzq2%26zq3%3D&zq4bare"
    server = server_at(url, headers=["Cookie: session=zq5aaaaaaaazq6; pin=zq7; other=zq8/zq9"])
    async with Client(server, NotedWaits()) as client:
        try:
            await client.instant("up", 1)
            (shown,) = client.warnings
        except InputError as error:
            shown = str(error)
    assert "***" in shown
    assert "zq" not in shown.lower()


async def test_the_first_query_asks_only_for_our_names_within_the_selector(serve):
    seen = []
    url = await serve(lambda request: seen.append(request) or web.json_response({"data": ["a_b"]}))
    async with Client(server_at(url, selector="cluster=eu")) as client:
        assert await client.held(["A_B", "C"], 1, 2) == {"A_B"}
        assert client.select("A_B") == 'a_b{cluster="eu"}'
    assert seen[0].query["match[]"] == '{__name__=~"A_B|C|a_b|c",cluster="eu"}'


@pytest.mark.parametrize("said", [{"warnings": ["a store is down"]}, {"isPartial": True}])
async def test_a_list_of_names_may_be_incomplete_too(serve, said):
    url = await serve(lambda _: web.json_response({"data": []} | said))
    async with Client(server_at(url)) as client:
        assert await client.held(["up"]) == set()
    assert len(client.warnings) == 1


async def test_a_store_that_cannot_list_its_names_in_time_is_asked_for_each(serve):
    def answer(request):
        return asyncio.Event().wait() if "label" in request.path else matrix(request)

    async with Client(server_at(await serve(answer), timeout_seconds=0.5)) as client:
        assert await client.held(["a", "b"]) == {"a", "b"}


@pytest.mark.parametrize(
    "reply", [{"status": 404}, {"status": 408}, {"status": 422}, {"text": '{"status":"succ'}]
)
async def test_one_bad_reply_in_mid_run_is_tried_again(serve, reply):
    replies = [None, reply, None, None]
    url = await serve(lambda r: web.Response(**each) if (each := replies.pop(0)) else matrix(r))
    async with Client(server_at(url), NotedWaits()) as client:
        await client.instant("up", 1)
        assert (await client.table("up", range(10, 30, 10))).values.tolist() == [[10, 20]]


async def test_a_table_has_nan_for_what_is_absent_or_not_finite(serve):
    values = [[10, "1e3"], [30, "NaN"], [40, "-Inf"], [50.001, "-2"], [70, "9"]]
    url = await serve(lambda _: web.json_response({"data": {"result": [{"values": values}]}}))
    async with Client(server_at(url)) as client:
        table = await client.table("up", range(10, 60, 10))
    np.testing.assert_array_equal(table.values, [[1000, np.nan, np.nan, np.nan, -2]])


async def test_overload_is_retried_with_growing_waits(serve):
    replies = [None, (503, {}), (429, {"Retry-After": "7"}), (504, {}), None]

    def answer(request):
        reply = replies.pop(0) if replies else (503, {})
        return web.Response(status=reply[0], headers=reply[1]) if reply else matrix(request)

    clock = NotedWaits()
    async with Client(server_at(await serve(answer)), clock) as client:
        await client.instant("up", 1)
        assert await client.instant("up", 1)
        assert clock.waits == [0.5, 7, 2]
        with pytest.raises(UnansweredError, match="HTTP 503"):
            await client.instant("up", 1)


async def test_a_range_is_split_until_it_fits_and_joined_in_order(serve):
    def answer(request):
        if request.query["query"] == "broken":
            return failure(400, "parse error")
        points = (int(request.query["end"]) - int(request.query["start"])) // 10 + 1
        if points > 3000 or request.query["query"] == "huge":
            return failure(422, "query processing would load too many samples into memory")
        return matrix(request)

    times = range(0, 250_000, 10)
    async with Client(server_at(await serve(answer)), NotedWaits()) as client:
        assert (await client.table("up", times)).values.tolist() == [list(times)]
        with pytest.raises(TooLargeError):
            await client.table("huge", times)
        with pytest.raises(UnansweredError, match="parse error"):
            await client.table("broken", times)


async def test_few_requests_are_in_flight_and_warnings_are_kept(serve):
    running, full = [], asyncio.Event()
    most = 0

    async def answer(request):
        nonlocal most
        running.append(request)
        most = max(most, len(running))
        if most == MOST_IN_FLIGHT:
            full.set()
        await full.wait()
        running.pop()
        return matrix(request, warnings=["a store is down", "PromQL info: not a counter"])

    async with Client(server_at(await serve(answer))) as client:
        await all_of(client.instant("up", 1) for _ in range(12))
    assert most == MOST_IN_FLIGHT
    assert client.warnings == ["a store is down"]
