"""What our HTTP clients share, and one that fetches small pages from servers that may misbehave."""

import asyncio
import gzip
import io
import os
import ssl
import zlib
from collections.abc import Callable, Hashable, Sized
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urljoin, urlsplit

from gpu_regime import __version__
from gpu_regime.core.engines import ClientTls
from gpu_regime.core.errors import InputError
from gpu_regime.system.blocking import in_thread
from gpu_regime.system.tls import client_context

# It takes about 10 MiB, and `status`, `run` and `record` mostly do without it.
if TYPE_CHECKING:
    import aiohttp

LARGEST_PAGE_BYTES = 4 << 20
_LARGEST_TOKEN_BYTES = 16 << 10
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


class TooLargeError(FetchError):
    """The reply is over its limit."""


class Fetcher:
    """Stays on one server, uses no proxy, keeps no cookie, and bounds a page's time and size."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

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
        context = await tls_context(tls or ClientTls()) if url.lower().startswith("https") else True
        # Pages come from this node, where compressing them only costs both sides CPU.
        self._session = self._session or new_session("text/plain;version=0.0.4", compress=False)
        try:
            async with asyncio.timeout(timeout_seconds):
                for _ in range(_MOST_REDIRECTS + 1):
                    async with self._session.get(
                        url,
                        allow_redirects=False,
                        headers=headers,
                        ssl=context,
                        server_hostname=tls.server_name if tls else None,
                    ) as response:
                        if response.status == 200:
                            return _inflated(await bounded_body(response, LARGEST_PAGE_BYTES))
                        url = _redirected(url, response)
            raise FetchError(f"redirected over {_MOST_REDIRECTS} times", response.status)
        except TimeoutError:
            raise FetchError(f"no whole answer within {timeout_seconds:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise FetchError(cause_of(error)) from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def new_session(accept: str, *, compress: bool = True) -> "aiohttp.ClientSession":
    """It keeps no cookie, and has no proxy and no deadline but those that a request brings."""
    import aiohttp

    headers = {"Accept": accept, "User-Agent": f"gpu-regime/{__version__}"}
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers=headers if compress else headers | {"Accept-Encoding": "identity"},
        auto_decompress=compress,
        timeout=aiohttp.ClientTimeout(total=None),
    )


def cause_of(error: Exception) -> str:
    """Why one of aiohttp's requests failed, in words that stay the same while the fault does."""
    import aiohttp

    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, aiohttp.ClientSSLError):
        return f"TLS failed: {error.__cause__ or error}"
    if isinstance(error, aiohttp.ClientConnectorError):
        number = error.os_error.errno or 0
        return f"cannot connect: {os.strerror(number) if number > 0 else error.os_error.strerror}"
    return f"broken HTTP exchange ({type(error).__name__})"


def check_size(body: Sized, limit_bytes: int) -> None:
    if len(body) > limit_bytes:
        raise TooLargeError(f"the answer is over the limit of {limit_bytes / 2**20:g} MiB")


async def bounded_body(response: "aiohttp.ClientResponse", limit_bytes: int) -> bytes:
    """Raises TooLargeError as soon as the limit is passed."""
    body = io.BytesIO()
    while chunk := await response.content.readany():
        body.write(chunk)
        check_size(body.getbuffer(), limit_bytes)
    return body.getvalue()


async def tls_context(tls: ClientTls) -> ssl.SSLContext:
    """Raises FetchError."""
    try:
        return await _load_file("cannot load the TLS files", client_context, tls)
    except InputError as error:
        raise FetchError(str(error)) from None


async def _load_file(failure: str, load: Callable[..., T], *arguments: Hashable) -> T:
    """Call something that reads a file, without blocking the event loop. Raises FetchError."""
    try:
        return await in_thread(_FILE_SECONDS, load, *arguments)
    except TimeoutError:
        raise FetchError(f"{failure}: no answer within {_FILE_SECONDS:g} s") from None


async def authorization(token_file: str) -> dict[str, str]:
    """The header. The file is read at each use, because tokens rotate. Raises FetchError."""
    token = await _load_file(f"cannot read the token: {token_file}", _read_token, token_file)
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
    try:
        page = gzip.GzipFile(fileobj=io.BytesIO(body)).read(LARGEST_PAGE_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise FetchError("the page's gzip data is damaged") from None
    check_size(page, LARGEST_PAGE_BYTES)
    return page
