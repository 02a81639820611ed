"""The few calls that we make to the API server. docs/how-to/discovery.md says why by hand."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TypeVar

import aiohttp
import msgspec

from gpu_regime.collectors.kubernetes.objects import Listing, Object, Status
from gpu_regime.core.cluster import KubernetesSettings
from gpu_regime.core.engines import ClientTls
from gpu_regime.system import http
from gpu_regime.system.http import FetchError

ANSWER_SECONDS = 10.0
# A node's 110 pods come to about 2 MB, and etcd takes no object over 1.5 MB.
LARGEST_REPLY_BYTES = 32 << 20
_LARGEST_REFUSAL_BYTES = 64 << 10
_LONGEST_CAUSE_CHARACTERS = 300

T = TypeVar("T")
_Query = Mapping[str, str] | None


def decode(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise FetchError("the answer is not the JSON that Kubernetes sends") from None


class Api:
    def __init__(self, settings: KubernetesSettings) -> None:
        self._address = (settings.api_server or _address_in_cluster()).rstrip("/")
        self._account = Path(settings.service_account_dir)
        self._session: aiohttp.ClientSession | None = None
        self._date = ""
        self.answer_seconds: float | None = None  # until the latest answer began

    def server_time(self) -> datetime:
        """The server's clock at its latest answer, to the second: one clock for all nodes."""
        try:
            return parsedate_to_datetime(self._date)
        except ValueError:
            raise FetchError("the answer has no Date header") from None

    async def get(self, path: str, kind: type[T], query: _Query = None) -> T:
        return decode(await self._ask("GET", path, query), kind)

    async def find(self, path: str, kind: type[T]) -> T | None:
        try:
            return await self.get(path, kind)
        except FetchError as error:
            if error.status == 404:
                return None
            raise

    async def named(self, collection: str, name: str, kind: type[T]) -> T | None:
        """As `find`, for an account that may only list."""
        query = {"fieldSelector": f"metadata.name={name}"}
        listing = await self.get(collection, Listing[kind], query)  # type: ignore[valid-type]
        return listing.items[0] if listing.items else None

    async def post(self, collection: str, document: object) -> None:
        await self._ask("POST", collection, None, document)

    async def patch(self, collection: str, old: Object, spec: object, **metadata: object) -> None:
        """Fails with a 409 if the object has changed since `old` was read."""
        metadata["resourceVersion"] = old.metadata.resource_version
        path = f"{collection}/{old.metadata.name}"
        await self._ask("PATCH", path, None, {"metadata": metadata, "spec": spec})

    async def watch(
        self, path: str, query: _Query, seconds: float, hear: Callable[[list[bytes]], None]
    ) -> None:
        """The server must end it within these seconds. `hear` gets no lines when it opens."""
        async with self._exchange("GET", path, query, b"", seconds) as response:
            hear([])
            pending = b""
            while chunk := await response.content.readany():
                *lines, pending = (pending + chunk).split(b"\n")
                hear(lines)
                http.check_size(pending, LARGEST_REPLY_BYTES)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _ask(self, method: str, path: str, query: _Query, document: object = None) -> bytes:
        body = b"" if document is None else msgspec.json.encode(document)
        async with self._exchange(method, path, query, body, ANSWER_SECONDS) as response:
            return await http.bounded_body(response, LARGEST_REPLY_BYTES)

    @asynccontextmanager
    async def _exchange(
        self, method: str, path: str, query: _Query, body: bytes, seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if not self._address:
            raise FetchError("KUBERNETES_SERVICE_HOST is not set: set kubernetes.api_server")
        merge = "merge-patch+" if method == "PATCH" else ""
        headers, context = {"Content-Type": f"application/{merge}json"}, None
        try:
            # Plain HTTP is for `kubectl proxy`, which needs no token and must not be shown one.
            if self._address.lower().startswith("https:"):
                headers |= await http.authorization(str(self._account / "token"))
                context = await http.tls_context(ClientTls(ca_file=str(self._account / "ca.crt")))
            self._session = self._session or http.new_session("application/json")
            began = time.monotonic()  # Requests overlap, so they cannot share one Stopwatch.
            try:
                async with asyncio.timeout(ANSWER_SECONDS):
                    response = await self._session.request(
                        method,
                        self._address + path,
                        params=query,
                        data=body or None,
                        headers=headers,
                        ssl=context or True,
                        allow_redirects=False,
                        timeout=aiohttp.ClientTimeout(total=seconds),
                    )
            finally:
                self.answer_seconds = time.monotonic() - began
            async with response:
                self._date = response.headers.get("Date", "")
                if response.status >= 300:
                    raise FetchError(await _refusal(response), response.status)
                yield response
        except (aiohttp.ClientError, OSError) as error:
            raise FetchError(http.cause_of(error)) from None


def _address_in_cluster() -> str:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    if not host:
        return ""
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"


async def _refusal(response: aiohttp.ClientResponse) -> str:
    cause = f"answered HTTP {response.status}"
    with suppress(FetchError):
        # Always read to its end, so that the connection can be used again.
        body = await http.bounded_body(response, _LARGEST_REFUSAL_BYTES)
        # A 403's message names the missing right. Others vary, and would be logged again each time.
        if response.status == 403:
            cause += f": {decode(body, Status).message[:_LONGEST_CAUSE_CHARACTERS]}"
    return cause
