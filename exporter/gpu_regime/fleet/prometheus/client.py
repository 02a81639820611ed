"""Queries a server politely: few at once, none over its limits, and again after a failure."""

import asyncio
import ssl
import urllib.request
from collections.abc import Awaitable, Callable, Iterable
from typing import Self, TypeVar
from urllib.parse import urlencode, urlsplit

import aiohttp
import msgspec

from gpu_regime import __version__
from gpu_regime.collectors.query_result import QueryError, ReplyError, TimeSeries, parse_reply
from gpu_regime.core.engines import ClientTls
from gpu_regime.core.errors import InputError
from gpu_regime.fleet.prometheus import failures
from gpu_regime.fleet.prometheus.failures import (
    TimedOutError,
    TooLargeError,
    UnansweredError,
    UnreachableError,
)
from gpu_regime.fleet.prometheus.server import Server
from gpu_regime.system.backoff import Backoff
from gpu_regime.system.clock import Clock
from gpu_regime.system.http import FetchError, authorization

# Prometheus runs 20 queries at once, and dashboards and rules need their share.
MOST_IN_FLIGHT = 3
# Prometheus refuses over 11,000 points a series.
MOST_POINTS = 10_000
LARGEST_REPLY_BYTES = 32 << 20
# Until the server has answered once, a failure is likelier a wrong address than a busy server.
FIRST_CONTACT_SECONDS = 8.0
_FIRST_CONTACT_SHARE = 0.1  # of a long --timeout
_FIRST_CONTACT_ATTEMPTS = 4
_ATTEMPTS = 5
_CONNECT_SECONDS = 5.0
_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 30.0
_MOST_WARNINGS = 5
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

_T = TypeVar("_T")


class _Names(msgspec.Struct):
    data: list[str] | None


class Client:
    """Use it with `async with`. Its methods raise the errors in `failures`, all InputError."""

    def __init__(self, server: Server, clock: Clock | None = None) -> None:
        self.server = server
        self.warnings: list[str] = []  # the server's own, each saying that an answer is incomplete
        self._clock = clock or Clock()
        self._slots = asyncio.Semaphore(MOST_IN_FLIGHT)
        self._secrets = set(server.secrets)
        self._answered = False

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=_tls_context(self.server.tls or ClientTls())),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept": "application/json", "User-Agent": f"gpu-regime/{__version__}"},
        )
        self._proxy = _proxy_for(self.server.url)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def names(self, start: float | None = None, end: float | None = None) -> set[str]:
        """The metrics that the server holds, at any time or roughly within the range."""
        span: dict[str, object] = {} if start is None else {"start": start, "end": end}
        try:
            return await self._get("label/__name__/values", span, _names)
        except TooLargeError:
            if not (span and self._answered):
                raise
            return await self.names()

    async def instant(self, query: str, at: float) -> list[TimeSeries]:
        return await self._get("query", {"query": query, "time": at}, self._series)

    async def range(self, query: str, times: range) -> list[TimeSeries]:
        """The query at each of these Unix times, in as many requests as the server needs.

        Make the times multiples of their step, or a caching front end will move them.
        """
        if not times:
            return []
        if len(times) <= MOST_POINTS:
            span = {"query": query, "start": times[0], "end": times[-1], "step": times.step}
            try:
                return await self._get("query_range", span, self._series, len(times) > 1)
            except TooLargeError:
                if len(times) == 1:
                    raise
        half = len(times) // 2
        # One half after the other, so that a query which fails at any size gives up soon.
        return _joined([await self.range(query, part) for part in (times[:half], times[half:])])

    async def _get(
        self,
        route: str,
        query: dict[str, object],
        read: Callable[[bytes], _T],
        can_split: bool = False,
    ) -> _T:
        backoff = Backoff(_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS)
        attempts = 0
        # The slot is kept through the waits, so that a struggling server gets fewer requests.
        async with self._slots:
            while True:
                attempts += 1
                try:
                    answer = read(await self._request(route, query))
                except InputError as error:
                    if not self._is_worth_retrying(error, attempts, can_split):
                        raise type(error)(self._safe(f"{self.server.url} {error}")) from None
                    asked = getattr(error, "retry_after_seconds", 0.0)
                    wait = min(max(backoff.next_seconds(), asked), _LONGEST_WAIT_SECONDS)
                    await self._clock.sleep(wait)
                else:
                    self._answered = True
                    return answer

    def _is_worth_retrying(self, error: InputError, attempts: int, can_split: bool) -> bool:
        if not isinstance(error, UnansweredError):
            return False
        if isinstance(error, TooLargeError) and (can_split or not isinstance(error, TimedOutError)):
            return False
        if self._answered:
            return attempts < _ATTEMPTS
        return attempts < _FIRST_CONTACT_ATTEMPTS and not isinstance(error, UnreachableError)

    async def _request(self, route: str, query: dict[str, object]) -> bytes:
        server = self.server
        seconds = server.timeout_seconds
        if not self._answered:
            seconds = min(seconds, max(FIRST_CONTACT_SECONDS, seconds * _FIRST_CONTACT_SHARE))
        parameters = "&".join(filter(None, (server.parameters, urlencode(query))))
        try:
            async with self._session.get(
                f"{server.url}/api/v1/{route}?{parameters}",
                headers=[*server.headers, *await self._bearer()],
                allow_redirects=False,
                proxy=self._proxy,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS),
            ) as response:
                body = await _bounded_body(response)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            failure = failures.from_exception(error, seconds)
            if isinstance(failure, TooLargeError) and not self._answered:
                failure = TooLargeError(f"{failure}. Check the address, or raise --timeout.")
            raise failure from None
        if response.status != 200:
            failure = failures.from_reply(response, body)
            # Only the right server would speak of its limits.
            self._answered |= isinstance(failure, UnansweredError) and response.status < 500
            raise failure
        return body

    async def _bearer(self) -> list[tuple[str, str]]:
        if self.server.bearer_token_file is None:
            return []
        try:
            header = await authorization(self.server.bearer_token_file)
        except FetchError as error:
            # Someone may have given the token itself in place of its file.
            cause = str(error).replace(self.server.bearer_token_file, "--bearer-token-file")
            raise failures.RefusedError(f"was not asked: {cause}") from None
        # The file may hold the header's whole value.
        token = header["Authorization"].split()[-1]
        self._secrets.add(token)
        return [("Authorization", f"Bearer {token}")]

    def _series(self, body: bytes) -> list[TimeSeries]:
        try:
            reply = parse_reply(body)
        except QueryError as error:
            raise UnansweredError(f"failed a query: {error}") from None
        except ReplyError:
            raise failures.from_wrong_body(body) from None
        for warning in map(self._safe, reply.warnings):
            # Prometheus's remarks on a query's style do not mean that data is missing.
            is_new = warning not in self.warnings and not warning.startswith("PromQL info")
            if is_new and len(self.warnings) < _MOST_WARNINGS:
                self.warnings.append(warning)
        return reply.series

    def _safe(self, text: str) -> str:
        head = self.server.url if text.startswith(self.server.url) else ""
        text = text.removeprefix(head)
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return head + text


async def all_of(requests: Iterable[Awaitable[_T]]) -> list[_T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(each) for each in requests]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _names(body: bytes) -> set[str]:
    try:
        return set(msgspec.json.decode(body, type=_Names).data or ())
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise failures.from_wrong_body(body) from None


def _joined(parts: Iterable[list[TimeSeries]]) -> list[TimeSeries]:
    joined: dict[frozenset[tuple[str, str]], TimeSeries] = {}
    for part in parts:
        for series in part:
            first = joined.setdefault(frozenset(series.labels.items()), series)
            if first is not series:
                first.points.extend(series.points)
    return list(joined.values())


async def _bounded_body(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    while chunk := await response.content.readany():
        body += chunk
        if len(body) > LARGEST_REPLY_BYTES:
            raise TooLargeError(f"answered with over {LARGEST_REPLY_BYTES >> 20} MiB")
    return bytes(body)


def _tls_context(tls: ClientTls) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
        if tls.cert_file:
            context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError as error:
        files = ", ".join(filter(None, (tls.ca_file, tls.cert_file, tls.key_file)))
        raise InputError(f"cannot load {files} as PEM: {error.strerror}") from None
    return context


def _proxy_for(url: str) -> str | None:
    """The system's proxy, as curl would use it, but never for a forwarded port."""
    parts = urlsplit(url)
    if parts.hostname in _LOOPBACK or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)
