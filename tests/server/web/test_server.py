import asyncio
import contextlib
import errno
import gc
import re
import socket
import ssl

import pytest
import trustme
from structlog.testing import capture_logs

from gpu_regime.core.errors import InputError
from gpu_regime.core.scalars import ListenAddress
from gpu_regime.core.settings import ServerTls
from gpu_regime.core.snapshot import Snapshot
from gpu_regime.server.node_report import Mode, NodeReport
from gpu_regime.server.web import certificate
from gpu_regime.server.web import server as server_module
from gpu_regime.server.web.routes import node_routes
from gpu_regime.server.web.server import HttpServer
from tests.support.crowd import UNFINISHED_HELLO
from tests.support.waiting import eventually


@contextlib.asynccontextmanager
async def serving(address="127.0.0.1:0", tls=None, report=None):
    routes = node_routes(report or (lambda: NodeReport(Mode.LIVE, Snapshot(0, 0))))
    with contextlib.closing(HttpServer(routes)) as server:
        yield int((await server.start(ListenAddress(address), tls)).rpartition(":")[2])


async def status(port, path="/metrics", context=None, host="127.0.0.1"):
    """None if the server hangs up instead."""
    reader, writer = await asyncio.open_connection(host, port, ssl=context)
    with contextlib.closing(writer), contextlib.suppress(OSError, IndexError):
        writer.write(f"GET {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n".encode())
        return int((await reader.readline()).split()[1])
    return None


class Certificates:
    def __init__(self, folder):
        self.folder = folder
        self.tls = ServerTls(*(str(folder / name) for name in ("crt", "key", "ca")))
        self.rotate()

    def rotate(self):
        self.authority = trustme.CA()
        issued = self.authority.issue_cert("127.0.0.1")
        files = (issued.cert_chain_pems[0], issued.private_key_pem, self.authority.cert_pem)
        for name, blob in zip(("crt", "key", "ca"), files, strict=True):
            blob.write_to_path(self.folder / "draft")
            (self.folder / "draft").replace(self.folder / name)

    def client(self, signed_by=None):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.authority.configure_trust(context)
        if signed_by:
            signed_by.issue_cert("prometheus").configure_cert(context)
        return context


async def test_it_listens_on_ipv6():
    if not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    async with serving("[::1]:0") as port:
        assert await status(port, host="::1") == 200


def test_a_bare_port_takes_both_families(monkeypatch):
    asked = []
    monkeypatch.setattr(socket, "create_server", lambda *where, **how: asked.append((where, how)))
    for dual in (True, False):
        monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda dual=dual: dual)
        server_module._bind(ListenAddress(":10940"))
    assert asked == [
        ((("::", 10940),), {"family": socket.AF_INET6, "dualstack_ipv6": True}),
        ((("", 10940),), {"family": socket.AF_INET}),
    ]


async def test_a_port_in_use_is_bad_input():
    async with serving() as port:
        with pytest.raises(InputError, match=f"127.0.0.1:{port}: Address already in use"):
            async with serving(f"127.0.0.1:{port}"):
                pass


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
async def test_200_idle_and_half_sent_connections_hold_up_no_scrape(tmp_path, secure):
    certificates = Certificates(tmp_path)
    context = certificates.client(certificates.authority) if secure else None
    async with serving(tls=certificates.tls if secure else None) as port:
        with contextlib.ExitStack() as held:
            for number in range(200):
                # Under TLS, half of them never even begin the handshake.
                own = context if number % 2 else None
                _, writer = await asyncio.open_connection("127.0.0.1", port, ssl=own)
                held.callback(writer.transport.abort)
                writer.write(b"GET /metr" if number % 4 == 1 else b"")
            assert await status(port, context=context) == 200


async def test_more_clients_at_once_than_the_limit_are_all_answered(tmp_path, monkeypatch):
    certificates = Certificates(tmp_path)
    context = certificates.client()
    monkeypatch.setattr(server_module, "MOST_CONNECTIONS", 40)
    async with serving(tls=certificates.tls) as port:
        statuses = await asyncio.gather(*(status(port, "/healthz", context) for _ in range(50)))
    assert statuses == [200] * 50


async def test_a_connection_that_is_closed_in_its_handshake_frees_its_tls_state_at_once(tmp_path):
    def handshakes():
        return sum(type(each) is ssl.SSLObject for each in gc.get_objects())

    gc.collect()
    before = handshakes()
    gc.disable()
    try:
        async with serving(tls=Certificates(tmp_path).tls) as port:
            _, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(UNFINISHED_HELLO[:100])
            await eventually(lambda: handshakes() > before, "the handshake")
        with contextlib.closing(writer):
            await eventually(lambda: handshakes() == before, "its state to be freed")
    finally:
        gc.enable()


async def test_past_the_limit_the_address_with_most_connections_loses_its_oldest(monkeypatch):
    monkeypatch.setattr(server_module, "MOST_CONNECTIONS", 3)
    async with serving() as port:
        with contextlib.ExitStack() as held:
            readers = []
            for source in ("127.0.0.2", "127.0.0.1", "127.0.0.1", "127.0.0.1"):
                reader, writer = await asyncio.open_connection(
                    "127.0.0.1", port, local_addr=(source, 0)
                )
                held.callback(writer.close)
                readers.append(reader)
            assert await readers[1].read() == b""
            assert [each.at_eof() for each in readers] == [False, True, False, False]
            assert await status(port) == 200


GET = b"GET /healthz HTTP/1.1\r\nHost: x\r\n"
POST = GET.replace(b"GET", b"POST")
LAST = GET + b"Connection: close\r\n\r\n"


@pytest.mark.parametrize(
    ("sent", "statuses"),
    [
        (GET + b"\r\n" + LAST, [200]),
        (b"GET /healthz HTTP/1.0\r\n\r\n", [200]),
        (LAST.replace(b"/healthz", b"http://node/%68ealthz?x=1"), [200]),
        (LAST.replace(b"Host", b"Cookie: " + b"a" * 30_000 + b"\r\nHost"), [200]),
        (GET + b"Cookie: " + b"a" * 33_000, [431]),
        (GET + (b"A: " + b"a" * 4000 + b"\r\n") * 9, [431]),
        (GET + b"A: b\r\n" * 128 + b"\r\n", [400]),
        (POST + b"Content-Length: %d\r\n\r\n" % len(LAST) + LAST + LAST, [405]),
        (b"\x16\x03\x01\x02\x00", [400]),
    ],
    ids=[
        "pipelined",
        "http-1.0",
        "proxy",
        "cookie",
        "long",
        "long-in-all",
        "many",
        "body",
        "tls-to-plain",
    ],
)
async def test_each_request_is_answered_or_refused_and_the_connection_ends(sent, statuses):
    async with serving() as port:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            writer.write(sent)
            replies = await reader.read()
    assert [int(each) for each in re.findall(rb"HTTP/1.[01] (\d+)", replies)] == statuses


async def test_a_client_that_sends_nothing_is_dropped(monkeypatch):
    monkeypatch.setattr(server_module, "_FIRST_REQUEST_SECONDS", 0.01)
    async with serving() as port:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            assert await reader.read() == b""


async def test_a_defect_in_a_route_is_a_500_and_is_logged():
    async with serving(report=lambda: 1 / 0) as port:
        with capture_logs() as logged:
            assert await status(port) == 500
    assert [each["event"] for each in logged] == ["cannot answer a request"]


async def test_a_client_that_speaks_no_http_leaves_nothing_in_the_log(caplog):
    async with serving() as port:
        with capture_logs() as logged:
            assert await status(port, "/ \x00garbage") == 400
    assert logged == caplog.records == []


async def test_with_a_client_ca_only_the_probes_answer_without_a_certificate(tmp_path):
    certificates = Certificates(tmp_path)
    bare = certificates.client()
    async with serving(tls=certificates.tls) as port:
        paths = ("/metrics", "/api/v1/gpus", "/", "/healthz", "/readyz")
        assert [await status(port, path, bare) for path in paths] == [403, 403, 403, 200, 503]
        assert await status(port, context=certificates.client(certificates.authority)) == 200
        assert await status(port, context=certificates.client(trustme.CA())) is None


async def test_rotated_certificates_are_used_and_the_old_client_ca_is_not(tmp_path):
    certificates = Certificates(tmp_path)
    old = certificates.authority
    async with serving(tls=certificates.tls) as port:
        certificates.rotate()
        assert await status(port, context=certificates.client(certificates.authority)) == 200
        assert await status(port, context=certificates.client(old)) is None


async def test_a_half_rotated_certificate_keeps_the_old_one_and_is_logged_once(tmp_path):
    certificates = Certificates(tmp_path)
    async with serving(tls=certificates.tls) as port:
        (tmp_path / "key").write_text("not a key")
        with capture_logs() as logged:
            for _ in range(2):
                assert await status(port, "/healthz", certificates.client()) == 200
    assert [each["event"] for each in logged] == ["certificate reload failing"]


async def test_a_rotated_certificate_that_could_not_be_read_once_is_tried_again(
    tmp_path, monkeypatch
):
    def out_of_descriptors(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    certificates = Certificates(tmp_path)
    old = certificates.client()
    async with serving(tls=certificates.tls) as port:
        certificates.rotate()
        with monkeypatch.context() as patch:
            patch.setattr(certificate, "refuse_devices", out_of_descriptors)
            assert await status(port, "/healthz", old) == 200
        assert await status(port, "/healthz", certificates.client()) == 200


async def test_a_certificate_that_does_not_load_at_start_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"web\.tls: cannot load .*absent.*No such file"):
        async with serving(tls=ServerTls(str(tmp_path / "absent"), str(tmp_path / "key"))):
            pass
