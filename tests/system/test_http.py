import asyncio
import contextlib
import gzip
import ssl

import pytest
import trustme

from gpu_regime.core.engines import ClientTls
from gpu_regime.system.http import Fetcher, FetchError
from tests.support.waiting import LIMIT_SECONDS, free_port

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nhi"


@pytest.fixture
async def fetcher():
    fetcher = Fetcher()
    yield fetcher
    await fetcher.close()


@contextlib.asynccontextmanager
async def server(reply, *, endless=b"", hang=False, context=None):
    """Yields its URL, and the requests that it has had."""
    requests = []

    async def answer(reader, writer):
        with contextlib.suppress(OSError, asyncio.IncompleteReadError), contextlib.closing(writer):
            requests.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(reply)
            while endless:
                writer.write(endless)
                await writer.drain()
            if hang:
                await reader.read()

    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=context) as listening:
        port = listening.sockets[0].getsockname()[1]
        yield f"{'https' if context else 'http'}://127.0.0.1:{port}/metrics", requests


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n", "HTTP 503"),
        (b"\x00\x01garbage\r\n\r\n", "broken HTTP"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\ncut", "broken HTTP"),
    ],
)
async def test_a_bad_answer_is_an_error_with_its_cause(fetcher, reply, cause):
    async with server(reply) as (url, _):
        with pytest.raises(FetchError, match=cause):
            await fetcher.get(url, LIMIT_SECONDS)


async def test_a_closed_port_is_an_error_with_its_cause(fetcher):
    with pytest.raises(FetchError, match="cannot connect: Connection refused"):
        await fetcher.get(f"http://127.0.0.1:{free_port()}/", LIMIT_SECONDS)


async def test_a_redirect_to_another_server_is_not_followed(fetcher):
    async with server(OK) as (elsewhere, reached):
        reply = f"HTTP/1.1 302 Found\r\nLocation: {elsewhere}\r\nContent-Length: 0\r\n\r\n"
        async with server(reply.encode()) as (url, _):
            with pytest.raises(FetchError, match="HTTP 302"):
                await fetcher.get(url, LIMIT_SECONDS)
    assert reached == []


async def test_a_redirect_on_the_same_server_is_followed_a_few_times(fetcher):
    reply = b"HTTP/1.1 307 Go\r\nLocation: /metrics/\r\nConnection: close\r\n\r\n"
    async with server(reply) as (url, requests):
        with pytest.raises(FetchError, match="redirected over 3 times"):
            await fetcher.get(url, LIMIT_SECONDS)
    assert [each.split()[1] for each in requests] == [b"/metrics", *[b"/metrics/"] * 3]


async def test_a_gzipped_page_is_read_and_the_limit_is_on_what_it_holds(fetcher):
    async def get(body):
        async with server(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + body) as (url, _):
            return await fetcher.get(url, LIMIT_SECONDS)

    assert await get(gzip.compress(b"up 1\n")) == b"up 1\n"
    with pytest.raises(FetchError, match="damaged"):
        await get(gzip.compress(b"up 1\n")[:-6])
    with pytest.raises(FetchError, match="over the limit"):
        await get(gzip.compress(bytes(5 << 20)))


async def test_an_endless_page_is_given_up_at_the_size_limit(fetcher):
    async with server(b"HTTP/1.1 200 OK\r\n\r\n", endless=b"x" * 65536) as (url, _):
        with pytest.raises(FetchError, match="over the limit of 4 MiB"):
            await fetcher.get(url, LIMIT_SECONDS)


async def test_a_page_that_stops_half_way_is_given_up_at_the_deadline(fetcher):
    async with server(b"HTTP/1.1 200 OK\r\n\r\nup 1", hang=True) as (url, _):
        with pytest.raises(FetchError, match=r"no whole answer within 0\.1 s"):
            await fetcher.get(url, 0.1)


async def test_a_rotated_token_is_used_at_once(fetcher, tmp_path):
    token = tmp_path / "token"
    async with server(OK) as (url, requests):
        for text in ("first\n", "second"):
            token.write_text(text)
            await fetcher.get(url, LIMIT_SECONDS, bearer_token_file=str(token))
    assert b"Bearer first\r\n" in requests[0]
    assert b"Bearer second\r\n" in requests[1]


async def test_a_server_is_trusted_only_through_the_given_ca(fetcher, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("engine.test").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    tls = ClientTls(ca_file=str(tmp_path / "ca.pem"), server_name="engine.test")
    async with server(OK, context=context) as (url, _):
        assert await fetcher.get(url, LIMIT_SECONDS, tls=tls) == b"hi"
        with pytest.raises(FetchError, match=r"TLS failed.*certificate verify failed"):
            await fetcher.get(url, LIMIT_SECONDS)


@pytest.mark.parametrize("path", ["/dev/zero", __file__, "/absent"])
async def test_a_file_that_holds_no_certificate_is_refused_with_its_path(fetcher, path):
    for tls in (ClientTls(ca_file=path), ClientTls(cert_file=path)):
        with pytest.raises(FetchError, match=f"cannot load the TLS files: {path}: "):
            await fetcher.get(f"https://127.0.0.1:{free_port()}/", LIMIT_SECONDS, tls=tls)
