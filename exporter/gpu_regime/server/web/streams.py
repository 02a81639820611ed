"""A client's bytes, in plain or inside TLS. Nothing is read ahead of what the caller asks for."""

import asyncio
import contextlib
import socket
import ssl

from gpu_regime.server.web.tls import Certificates

# The largest TLS record.
PIECE_BYTES = 16 << 10
_LINGER_PIECES = 16
# Each takes a millisecond or more, and a tick or an unlock needs several rounds of the event loop.
_HANDSHAKES_PER_ROUND = 2


class TlsServer:
    """What the TLS connections of one listener share."""

    def __init__(self, certificates: Certificates) -> None:
        self.certificates = certificates
        self.handshake_turns = asyncio.Semaphore(_HANDSHAKES_PER_ROUND)


class Stream:
    def __init__(self, link: socket.socket) -> None:
        self.is_queued = False  # it waits for us, and not for its client
        self._link = link
        self._loop = asyncio.get_running_loop()

    def has_client_certificate(self) -> bool:
        return False

    async def receive(self) -> bytes:
        """Empty once the client has hung up."""
        return await self._loop.sock_recv(self._link, PIECE_BYTES)

    async def send(self, data: bytes) -> None:
        await self._loop.sock_sendall(self._link, data)

    async def finish(self) -> None:
        """Closing with input unread would reset the connection, and could lose our last reply."""
        self._link.shutdown(socket.SHUT_WR)
        for _ in range(_LINGER_PIECES):
            if not await Stream.receive(self):
                return


class TlsStream(Stream):
    """asyncio's own TLS takes 256 KiB for each connection before the client has sent a byte."""

    def __init__(self, link: socket.socket, server: TlsServer) -> None:
        super().__init__(link)
        self._server = server
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls: ssl.SSLObject | None = None

    def has_client_certificate(self) -> bool:
        return bool(self._tls and self._tls.getpeercert())

    async def receive(self) -> bytes:
        while True:
            if self._tls:
                try:
                    return self._tls.read(PIECE_BYTES)  # the first reads make the handshake
                except ssl.SSLWantReadError:
                    pass
                finally:
                    await self._flush()
                # Records that carry no data could otherwise keep the event loop here.
                await asyncio.sleep(0)
            if not (data := await super().receive()):
                return b""
            self._incoming.write(data)
            if self._tls is None or self._tls.version() is None:
                await self._wait_for_handshake_turn()

    async def _wait_for_handshake_turn(self) -> None:
        self.is_queued = True
        context = None if self._tls else await self._server.certificates.newest()
        async with self._server.handshake_turns:
            await asyncio.sleep(0)
        self.is_queued = False
        if context:
            self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    async def send(self, data: bytes) -> None:
        assert self._tls
        self._tls.write(data)
        await self._flush()

    async def finish(self) -> None:
        assert self._tls
        with contextlib.suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()
        await super().finish()

    async def _flush(self) -> None:
        if self._outgoing.pending:
            await super().send(self._outgoing.read())
