"""Many ill-behaved clients of a server that the test itself runs on loopback."""

import contextlib
import resource
import selectors
import socket
import ssl
import threading

UNFINISHED_HEAD = b"GET /metrics HTTP/1.1\r\n" + b"".join(
    b"X-%d: %s\r\n" % (number, b"a" * 8000) for number in range(120)
)
# Under the limit on a request's size, so that they are answered.
UNREAD_REPLIES = b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n" * 900
# Seven TLS records of a ClientHello that announces 128 KiB, for which OpenSSL sets room aside.
UNFINISHED_HELLO = b"".join(
    b"\x16\x03\x01\x40\x00" + start.ljust(1 << 14, b"\0")
    for start in (b"\x01\x02\x00\x00", *[b""] * 6)
)
_TIMEOUT_SECONDS = 30


class Crowd:
    """`count` connections that each send `data` and read nothing, inside TLS if `tls` is given.

    With `persistent`, each one that the server closes is replaced at once.
    """

    def __init__(self, port, count, data=b"", *, tls=None, persistent=False):
        self.opened = 0
        self._port, self._count, self._data, self._tls = port, count, memoryview(data), tls
        self._persistent = persistent
        self._selector = selectors.DefaultSelector()
        self._links = set()
        self._gathered, self._leaving = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run)
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def __enter__(self):
        """Returns when all have connected, and have sent what the server will take."""
        self._thread.start()
        self._gathered.wait(_TIMEOUT_SECONDS)
        return self

    def __exit__(self, *_):
        self._leaving.set()
        self._thread.join()
        for link in self._links:
            link.close()
        self._selector.close()

    def _run(self):
        while not self._leaving.is_set():
            for _ in range(self._count - (len(self._links) if self._persistent else self.opened)):
                self._connect()
            ready = self._selector.select(0.2)
            for key, _ in ready:
                self._advance(key.fileobj, key.data)
            if not ready or self._persistent:
                self._gathered.set()
            if self._persistent:
                for link in [each for each in self._links if _is_closed(each)]:
                    self._drop(link)

    def _connect(self):
        link = socket.socket()
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 << 10)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 10)
        link.setblocking(False)
        link.connect_ex(("127.0.0.1", self._port))
        self._links.add(link)
        self._selector.register(link, selectors.EVENT_WRITE)
        self.opened += 1

    def _advance(self, link, rest):
        try:
            if rest is None:
                link, rest = self._secured(link) if self._tls else link, self._data
            rest = rest[link.send(rest[: 1 << 14]) :]
        except ssl.SSLWantReadError:
            self._selector.modify(link, selectors.EVENT_READ, rest)
        except (ssl.SSLWantWriteError, BlockingIOError):
            self._selector.modify(link, selectors.EVENT_WRITE, rest)
        except OSError:
            self._drop(link)
        else:
            if rest:
                self._selector.modify(link, selectors.EVENT_WRITE, rest)
            else:
                self._selector.unregister(link)

    def _secured(self, plain):
        self._selector.unregister(plain)
        link = self._tls.wrap_socket(
            plain, server_hostname="127.0.0.1", do_handshake_on_connect=False
        )
        self._links ^= {plain, link}
        self._selector.register(link, selectors.EVENT_WRITE)
        return link

    def _drop(self, link):
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(link)
        self._links.remove(link)
        link.close()


def _is_closed(link):
    established, connecting = 1, 2  # Linux's numbers for the states of a TCP connection
    return link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] not in (
        established,
        connecting,
    )
