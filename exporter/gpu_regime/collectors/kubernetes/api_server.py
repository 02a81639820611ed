"""The few calls that we make to the API server. docs/how-to/discovery.md says why by hand."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TypeVar

import aiohttp
import msgspec

from gpu_regime.core.cluster import KubernetesSettings
from gpu_regime.core.engines import ClientTls
from gpu_regime.system.http import (
    FetchError,
    authorization,
    bounded_body,
    cause_of,
    check_size,
    new_session,
    tls_context,
)

ANSWER_SECONDS = 10.0
# A node's 110 pods come to about 2 MB, and etcd takes no object over 1.5 MB.
LARGEST_REPLY_BYTES = 32 << 20
_LARGEST_REFUSAL_BYTES = 64 << 10
_LONGEST_CAUSE_CHARACTERS = 300

T = TypeVar("T")


class ApiError(FetchError):
    """The API server refused, or could not be reached."""


class _Status(msgspec.Struct):
    message: str = ""


def decode(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise ApiError("the answer is not the JSON that Kubernetes sends") from None


class Api:
    def __init__(self, settings: KubernetesSettings) -> None:
        self._address = (settings.api_server or _address_in_cluster()).rstrip("/")
        self._account = Path(settings.service_account_dir)
        self._session: aiohttp.ClientSession | None = None
        self._date = ""
        self.answer_seconds: float | None = None  # until the latest answer began

    def server_time(self) -> float:
        """The server's clock at its latest answer, to the second: one clock for all nodes."""
        try:
            return parsedate_to_datetime(self._date).timestamp()
        except ValueError:
            raise ApiError("the answer has no Date header") from None

    async def get(self, path: str, kind: type[T], query: Mapping[str, str] | None = None) -> T:
        async with self._exchange("GET", path, query, None, ANSWER_SECONDS) as response:
            return decode(await bounded_body(response, LARGEST_REPLY_BYTES), kind)

    async def find(self, path: str, kind: type[T]) -> T | None:
        try:
            return await self.get(path, kind)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def write(self, method: str, path: str, document: object) -> None:
        """POST a new object, or PATCH one. A patch with a stale resourceVersion gets a 409."""
        async with self._exchange(method, path, None, document, ANSWER_SECONDS) as response:
            await bounded_body(response, LARGEST_REPLY_BYTES)

    async def lines(
        self, path: str, query: Mapping[str, str], seconds: float, opened: Callable[[], None]
    ) -> AsyncGenerator[bytes, None]:
        """The lines of a stream that the server must end within these seconds."""
        async with self._exchange("GET", path, query, None, seconds) as response:
            opened()
            pending = bytearray()
            while chunk := await response.content.readany():
                *whole, rest = chunk.split(b"\n")
                for end in whole:
                    yield bytes(pending) + end
                    pending = bytearray()
                pending += rest
                check_size(pending, LARGEST_REPLY_BYTES)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    @asynccontextmanager
    async def _exchange(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None,
        document: object,
        seconds: float,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if not self._address:
            raise ApiError("KUBERNETES_SERVICE_HOST is not set: set kubernetes.api_server")
        headers = {}
        if document is not None:
            merge = "merge-patch+" if method == "PATCH" else ""
            headers["Content-Type"] = f"application/{merge}json"
        try:
            # Plain HTTP is for `kubectl proxy`, which needs no token and must not be shown one.
            context = None
            if self._address.lower().startswith("https:"):
                headers |= await authorization(str(self._account / "token"))
                context = await tls_context(ClientTls(ca_file=str(self._account / "ca.crt")))
            self._session = self._session or new_session("application/json")
            with self._timed():
                async with asyncio.timeout(ANSWER_SECONDS):
                    response = await self._session.request(
                        method,
                        self._address + path,
                        params=query,
                        data=None if document is None else msgspec.json.encode(document),
                        headers=headers,
                        ssl=context or True,
                        allow_redirects=False,
                        timeout=aiohttp.ClientTimeout(total=seconds),
                    )
            async with response:
                self._date = response.headers.get("Date", "")
                if response.status >= 300:
                    raise ApiError(await _refusal(response), response.status)
                yield response
        except FetchError as error:
            raise ApiError(str(error), error.status) from None
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(cause_of(error)) from None

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """Requests overlap, so they cannot share one Stopwatch."""
        began = time.monotonic()
        try:
            yield
        finally:
            self.answer_seconds = time.monotonic() - began


def _address_in_cluster() -> str:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    if not host:
        return ""
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"


async def _refusal(response: aiohttp.ClientResponse) -> str:
    cause = f"answered HTTP {response.status}"
    # A 403's message names the missing right. Others vary, and would be logged again each time.
    if response.status == 403:
        with suppress(FetchError):
            status = decode(await bounded_body(response, _LARGEST_REFUSAL_BYTES), _Status)
            return f"{cause}: {status.message[:_LONGEST_CAUSE_CHARACTERS]}"
    # Read to its end, so that the connection can be used again.
    with suppress(FetchError):
        await bounded_body(response, _LARGEST_REFUSAL_BYTES)
    return cause
