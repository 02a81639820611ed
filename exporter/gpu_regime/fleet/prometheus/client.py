"""Queries a server politely: few at once, none over its limits, and again after a failure."""

import asyncio
import urllib.request
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Self, TypeVar
from urllib.parse import parse_qs, urlencode, urlsplit

import aiohttp
import numpy as np

from gpu_regime.collectors import query_result as replies
from gpu_regime.core.errors import InputError
from gpu_regime.fleet.prometheus import failures
from gpu_regime.fleet.prometheus.failures import RefusedError, TooLargeError, UnansweredError
from gpu_regime.fleet.prometheus.labels import matchers_for
from gpu_regime.fleet.prometheus.matrix import Table, parse_table, side_by_side
from gpu_regime.fleet.prometheus.redaction import without_secrets
from gpu_regime.fleet.prometheus.target import Server
from gpu_regime.system import http
from gpu_regime.system.backoff import Backoff
from gpu_regime.system.clock import Clock
from gpu_regime.system.tls import client_context

# Prometheus runs 20 queries at once, and dashboards and rules need their share.
MOST_IN_FLIGHT = 3
# Prometheus refuses over 11,000 points a series.
MOST_POINTS = 10_000
LARGEST_REPLY_BYTES = 32 << 20
# Until the server has answered once, a failure is likelier a wrong address than a busy server.
_FIRST_CONTACT_ATTEMPTS = 4
_ATTEMPTS = 5
_CONNECT_SECONDS = 5.0
_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 30.0
_MOST_WARNINGS = 5
_LONGEST_QUOTE = 300
_LONGEST_TEXT_SEARCHED = 20_000
# Thanos would answer a long step from downsampled blocks, which hold no single samples. Other
# servers ignore this parameter.
_RESOLUTION = "max_source_resolution"
_OF_GPUS = ("DCGM_", "gpu_regime_")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_NAMES = partial(replies.unwrap, shape=replies.Body[list[str]], null=[])

_T = TypeVar("_T")
_Parse = Callable[[bytes], tuple[_T, Sequence[str]]]  # into the data and the server's warnings


class Client:
    """Use it with `async with`. Its methods raise the errors in `failures`, all InputError."""

    def __init__(self, server: Server, clock: Clock | None = None) -> None:
        self.server = server
        self.warnings: list[str] = []  # the server's own, each saying that an answer is incomplete
        self._clock = clock or Clock()
        self._slots = asyncio.Semaphore(MOST_IN_FLIGHT)
        self._secrets = set(server.secrets)
        self._answered = False
        self._spellings: dict[str, tuple[str, Server]] = {}  # of a metric, and of --selector for it
        # A resolution in the user's own URL stands.
        self._raw = {} if _RESOLUTION in parse_qs(server.parameters) else {_RESOLUTION: "0s"}

    async def __aenter__(self) -> Self:
        client_context(self.server.tls)  # so that a bad file is refused before any request
        self._session = http.new_session("application/json")
        self._proxy = _proxy_for(self.server.url)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def held(
        self,
        names: Collection[str],
        start: float | None = None,
        end: float | None = None,
        *,
        of_any_owner: bool = False,
    ) -> set[str]:
        """Those of these metrics that the server holds, at any time or roughly within the range.

        `select` then spells each as the server does. Azure Monitor gives names in lower case. A
        pod's labels are often exported_* on dcgm-exporter's series, and seldom on an engine's.
        """
        span: dict[str, object] = {} if start is None else {"start": start, "end": end}
        given = self.server.for_any_owner() if of_any_owner else self.server
        spellings = (
            (given, names),
            (given.with_owners_as("exported_"), [x for x in names if x.startswith("DCGM_")]),
            (given.with_owners_as(""), [x for x in names if not x.startswith(_OF_GPUS)]),
        )
        found: dict[str, tuple[str, Server]] = {}
        for server, some in spellings:
            if server is not given and server == given:
                continue
            asked = {each: x for x in some if x not in found for each in (x.lower(), x)}
            for choice in matchers_for("__name__", asked):
                query = span | {"match[]": server.select("", choice)}
                try:
                    listed = await self._get("label/__name__/values", query, _NAMES)
                except TooLargeError:
                    # A store too large to list still answers quickly for a metric that it lacks.
                    await self.instant("vector(1)", end or 0)
                    return set(names)
                found |= {name: (x, server) for x, name in asked.items() if x in listed}
        self._spellings |= found
        return set(found)

    def select(self, name: str, *matchers: str) -> str:
        """A PromQL selector for the metric as the server spells it, within --selector."""
        spelled, server = self._spellings.get(name, (name, self.server))
        return server.select(spelled, *matchers)

    def select_for_any_owner(self, name: str, *matchers: str) -> str:
        spelled, server = self._spellings.get(name, (name, self.server))
        return server.for_any_owner().select(spelled, *matchers)

    async def instant(self, query: str, at: float) -> list[replies.TimeSeries]:
        return await self._get("query", {"query": query, "time": at}, replies.parse_reply)

    async def table(self, query: str, times: range) -> Table:
        """The query at each of these Unix times, in as many requests as the server needs.

        Make the times multiples of their step, or a caching front end will move them.
        """
        if not times:
            return Table([], np.empty((0, 0)))
        if len(times) <= MOST_POINTS:
            span = {"query": query, "start": times[0], "end": times[-1], "step": times.step}
            try:
                return await self._get("query_range", span, lambda body: parse_table(body, times))
            except TooLargeError:
                if len(times) == 1:
                    raise
        half = len(times) // 2
        # One half after the other, so that a query which fails at any size gives up soon.
        return side_by_side([await self.table(query, x) for x in (times[:half], times[half:])])

    async def _get(self, route: str, query: Mapping[str, object], parse: _Parse[_T]) -> _T:
        backoff, attempts = Backoff(_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS), 0
        can_split = route == "query_range" and query["start"] != query["end"]
        # The slot is kept through the waits, so that a struggling server gets fewer requests.
        async with self._slots:
            while True:
                attempts += 1
                try:
                    return self._parsed(await self._request(route, query), parse)
                except InputError as failure:
                    # The address and the login have worked, so the fault may pass.
                    passing = self._answered and isinstance(failure, RefusedError)
                    error = UnansweredError(str(failure)) if passing else failure
                    if not self._is_worth_retrying(error, attempts, can_split):
                        raise type(error)(f"{self.server.url} {error}") from None
                    asked = getattr(error, "retry_after_seconds", 0.0)
                    wait = min(max(backoff.next_seconds(), asked), _LONGEST_WAIT_SECONDS)
                    await self._clock.sleep(wait)

    def _is_worth_retrying(self, error: InputError, attempts: int, can_split: bool) -> bool:
        if not isinstance(error, UnansweredError):
            return False
        may_be_busy = isinstance(error, failures.TimedOutError) and not can_split
        if isinstance(error, TooLargeError) and not may_be_busy:
            return False
        first = 0 if isinstance(error, failures.UnreachableError) else _FIRST_CONTACT_ATTEMPTS
        return attempts < (_ATTEMPTS if self._answered else first)

    async def _request(self, route: str, query: Mapping[str, object]) -> bytes:
        server, seconds = self.server, self.server.timeout_seconds
        parameters = "&".join(filter(None, (server.parameters, urlencode({**query, **self._raw}))))
        try:
            async with self._session.get(
                f"{server.url}/api/v1/{route}?{parameters}",
                headers=[*server.headers, *await self._bearer()],
                allow_redirects=False,
                proxy=self._proxy,
                ssl=await http.tls_context(server.tls) if server.url.startswith("https") else True,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS),
            ) as response:
                body = await http.bounded_body(response, LARGEST_REPLY_BYTES)
        except http.TooLargeError:
            raise TooLargeError(f"answered with over {LARGEST_REPLY_BYTES >> 20} MiB") from None
        except http.FetchError as error:
            raise RefusedError(f"was not asked: {error}") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise failures.from_exception(error, seconds) from None
        if response.status != 200:
            failure = failures.from_reply(response, body, self._quoted)
            # Only the right server would speak of its limits.
            self._answered |= isinstance(failure, UnansweredError) and response.status < 500
            raise failure
        return body

    async def _bearer(self) -> list[tuple[str, str]]:
        if self.server.bearer_token_file is None:
            return []
        try:
            header = await http.authorization(self.server.bearer_token_file)
        except http.FetchError as error:
            # Someone may have given the token itself in place of its file.
            cause = str(error).replace(self.server.bearer_token_file, "--bearer-token-file")
            raise RefusedError(f"was not asked: {cause}") from None
        # The file may hold the header's whole value.
        token = header["Authorization"].split()[-1]
        self._secrets.add(token)
        return [("Authorization", f"Bearer {token}")]

    def _parsed(self, body: bytes, parse: _Parse[_T]) -> _T:
        try:
            data, warnings = parse(body)
        except replies.QueryError as error:
            raise UnansweredError(f"failed a query: {self._quoted(str(error))}") from None
        except (replies.ReplyError, ValueError):
            raise failures.from_wrong_body(body) from None
        self._answered = True
        self.note(warnings)
        return data

    def note(self, warnings: Iterable[str]) -> None:
        # Prometheus's remarks on a query's style do not mean that data is missing.
        for warning in (self._quoted(x) for x in warnings if not x.startswith("PromQL info")):
            if warning not in self.warnings and len(self.warnings) < _MOST_WARNINGS:
                self.warnings.append(warning)

    def _quoted(self, text: str) -> str:
        """The server's own words on one short line. They are cut only once they hold no secret."""
        words = " ".join(without_secrets(text[:_LONGEST_TEXT_SEARCHED], self._secrets).split())
        if len(text) > _LONGEST_TEXT_SEARCHED:
            return words[:_LONGEST_QUOTE]
        return words[-_LONGEST_QUOTE:]


async def all_of(requests: Iterable[Awaitable[_T]]) -> list[_T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(each) for each in requests]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _proxy_for(url: str) -> str | None:
    """The system's proxy, as curl would use it, but never for a forwarded port."""
    parts = urlsplit(url)
    if parts.hostname in _LOOPBACK or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)
