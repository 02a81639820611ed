"""Fetches small pages from servers that may be slow, wrong or hostile."""

import asyncio
import os
import ssl
import zlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urljoin, urlsplit

from gpu_regime import __version__
from gpu_regime.core.engines import ClientTls
from gpu_regime.system.blocking import in_thread
from gpu_regime.system.textfiles import file_version

# It takes about 8 MiB, so it is imported at the first fetch. Many nodes never make one.
if TYPE_CHECKING:
    import aiohttp

LARGEST_PAGE_BYTES = 4 << 20
_TOO_LARGE = f"the page is over the limit of {LARGEST_PAGE_BYTES >> 20} MiB"
_LARGEST_TOKEN_BYTES = 16 << 10
_TLS_CONTEXTS_KEPT = 16
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 3
_GZIP_MAGIC = b"\x1f\x8b"
# A file that takes longer is on a mount that has stopped answering.
_FILE_SECONDS = 3.0

T = TypeVar("T")


class FetchError(Exception):
    """Its text is the same for as long as the fault is, so that it is logged once.

    Hosts and paths go after the first ": ", which is as far as a recording keeps the text.
    """

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status  # the HTTP status, if the server gave one


class Fetcher:
    """Stays on one server, uses no proxy, keeps no cookie, and bounds a page's time and size."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None
        self._contexts: dict[object, ssl.SSLContext] = {}

    async def get(
        self,
        url: str,
        timeout_seconds: float,
        *,
        bearer_token_file: str | None = None,
        tls: ClientTls | None = None,
    ) -> bytes:
        """The body of a 200 reply. Raises FetchError."""
        import aiohttp

        headers = await authorization(bearer_token_file) if bearer_token_file else None
        context = await load_file("cannot load the TLS files", self._context, tls) if tls else True
        try:
            async with asyncio.timeout(timeout_seconds):
                for _ in range(_MOST_REDIRECTS + 1):
                    async with self._open_session().get(
                        url,
                        allow_redirects=False,
                        headers=headers,
                        ssl=context,
                        server_hostname=tls.server_name if tls else None,
                    ) as response:
                        if response.status == 200:
                            return _inflated(await _bounded_body(response))
                        url = _redirected(url, response)
            raise FetchError(f"redirected over {_MOST_REDIRECTS} times", response.status)
        except TimeoutError:
            raise FetchError(f"no whole answer within {timeout_seconds:g} s") from None
        except aiohttp.ClientSSLError as error:
            raise FetchError(f"TLS failed: {error.__cause__ or error}") from None
        except aiohttp.ClientConnectorError as error:
            number = error.os_error.errno or 0
            cause = os.strerror(number) if number > 0 else error.os_error.strerror
            raise FetchError(f"cannot connect: {cause}") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise FetchError(f"broken HTTP exchange ({type(error).__name__})") from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _open_session(self) -> "aiohttp.ClientSession":
        import aiohttp

        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                cookie_jar=aiohttp.DummyCookieJar(),
                # Pages come from this node, where compressing them only costs both sides CPU.
                headers={
                    "Accept": "text/plain;version=0.0.4",
                    "Accept-Encoding": "identity",
                    "User-Agent": f"gpu-regime/{__version__}",
                },
                auto_decompress=False,
            )
        return self._session

    def _context(self, tls: ClientTls) -> ssl.SSLContext:
        """Built again whenever one of the files is rotated."""
        files = [name for name in (tls.ca_file, tls.cert_file, tls.key_file) if name]
        try:
            key = (tls, tuple(map(file_version, files)))
            if key not in self._contexts:
                context = ssl.create_default_context(cafile=tls.ca_file)
                if tls.cert_file:
                    context.load_cert_chain(tls.cert_file, tls.key_file, password="")
                if len(self._contexts) >= _TLS_CONTEXTS_KEPT:
                    self._contexts.clear()
                self._contexts[key] = context
        except OSError as error:
            cause = f"{', '.join(files)}: {error.strerror}"
            raise FetchError(f"cannot load the TLS files: {cause}") from None
        return self._contexts[key]


async def load_file(failure: str, load: Callable[..., T], *arguments: Hashable) -> T:
    """Call something that reads a file, without blocking the event loop. Raises FetchError."""
    try:
        return await in_thread(_FILE_SECONDS, load, *arguments)
    except TimeoutError:
        raise FetchError(f"{failure}: no answer within {_FILE_SECONDS:g} s") from None


async def authorization(token_file: str) -> dict[str, str]:
    """The header. The file is read at each use, because tokens rotate. Raises FetchError."""
    token = await load_file(f"cannot read the token: {token_file}", _read_token, token_file)
    return {"Authorization": f"Bearer {token}"}


def _read_token(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            token = file.read(_LARGEST_TOKEN_BYTES).decode("utf-8-sig", "replace").strip()
    except OSError as error:
        raise FetchError(f"cannot read the token: {path}: {error.strerror}") from None
    if not (token and token.isascii() and token.isprintable()):
        raise FetchError(f"cannot read the token: {path} must hold a token on one line")
    return token


async def _bounded_body(response: "aiohttp.ClientResponse") -> bytes:
    chunks = []
    size = 0
    while chunk := await response.content.readany():
        size += len(chunk)
        if size > LARGEST_PAGE_BYTES:
            raise FetchError(_TOO_LARGE)
        chunks.append(chunk)
    return b"".join(chunks)


def _redirected(url: str, response: "aiohttp.ClientResponse") -> str:
    """Where to ask next. Never another server, which would be sent the token."""
    status, location = response.status, response.headers.get("Location")
    if status not in _REDIRECTS or not location:
        raise FetchError(f"answered HTTP {status}", status)
    old, new = urlsplit(url), urlsplit(urljoin(url, location))
    usual_port = 443 if old.scheme == "https" else 80
    origins = {(each.scheme, each.hostname, each.port or usual_port) for each in (old, new)}
    if len(origins) > 1:
        raise FetchError(f"answered HTTP {status}, a redirect to another server", status)
    return new._replace(netloc=old.netloc).geturl()


def _inflated(body: bytes) -> bytes:
    """Some servers and proxies compress a page although we ask them not to."""
    if not body.startswith(_GZIP_MAGIC):
        return body
    stream = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
    try:
        page = stream.decompress(body, LARGEST_PAGE_BYTES + 1)
    except zlib.error:
        page = b""
    if len(page) > LARGEST_PAGE_BYTES:
        raise FetchError(_TOO_LARGE)
    if not stream.eof or stream.unused_data:
        raise FetchError("the page's gzip data is damaged")
    return page
