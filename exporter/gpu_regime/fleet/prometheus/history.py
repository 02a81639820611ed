"""Reads a range of history a piece at a time, so that memory does not grow with its length."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from gpu_regime.collectors.query_result import TimeSeries
from gpu_regime.core.errors import InputError
from gpu_regime.core.profile.records import Profile
from gpu_regime.fleet.prometheus import engine_series, gpu_series
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.engine_series import EngineReaders, Target
from gpu_regime.fleet.prometheus.failures import UnansweredError
from gpu_regime.fleet.prometheus.gpu_series import GpuSeries, NodeKey
from gpu_regime.fleet.prometheus.labels import PodKey
from gpu_regime.fleet.prometheus.nodes import Nodes, pod_key
from gpu_regime.fleet.prometheus.own_counters import Counted, OwnCounters
from gpu_regime.fleet.prometheus.store import PrometheusStore, Store, StoredSeries, columns
from gpu_regime.fleet.prometheus.survey import OWN_SIGN, QueryPlan, survey
from gpu_regime.fleet.report.records import DataGap, History
from gpu_regime.fleet.report.unowned import add_parts

Progress = Callable[[float], None]  # the share that is done

_PERIODS = 56
_GPU_POINTS_IN_A_PIECE = 12_000
_POINTS_IN_A_PIECE = (8, 500)
# After this many pieces in a row have failed, the server is left alone.
_MOST_FAILURES = 2
# Data for less of the range than this is worth a remark.
_MOST_OF_THE_RANGE = 0.9


async def read_server(
    client: Client,
    start: float,
    end: float,
    readers: EngineReaders,
    *,
    step_seconds: float | None = None,
    progress: Progress | None = None,
) -> History:
    """Raises InputError if nothing could be read."""
    signs = [names[0] for names in readers.names.values()]
    plan = await survey(client, start, end, signs, step_seconds)
    reader = HistoryReader(PrometheusStore(client, plan.scrape_seconds), plan, readers, client)
    return await reader.read(client.server.url, end - start, progress)


class _Piece(NamedTuple):
    times: range
    nodes: dict[NodeKey, list[GpuSeries]]
    engines: dict[PodKey | None, list[Target]]
    counted: Counted | None


class HistoryReader:
    """Without a client there are only the store's points, and pods go by their names."""

    def __init__(
        self, store: Store, plan: QueryPlan, readers: EngineReaders, client: Client | None = None
    ) -> None:
        self._store = store
        self._plan = plan
        self._client = client
        self._engine_names = readers.names_among(plan.names)
        # Whole steps, or the periods would hold different numbers of points.
        self._period_seconds = plan.times.step * math.ceil(len(plan.times) / _PERIODS)
        self._nodes = Nodes(readers, plan.times.step, self._period_seconds)
        self._own = None
        if client and OWN_SIGN in plan.names:
            self._own = OwnCounters(client, plan, self._period_seconds)
        self._seen: list[int] = []  # the first and last time in each piece at which a GPU was
        self._missed: dict[str, tuple[int, UnansweredError]] = {}  # points, by what they lack
        self._saw_engines = False

    async def read(self, source: str, asked_seconds: float, progress: Progress | None) -> History:
        await self._read_pieces(progress)
        if not self._seen:
            if self._missed:
                raise next(iter(self._missed.values()))[1]
            raise InputError(
                f"{source} has GPU series in this range, but no valid sample at the times read: "
                "narrow the range with --since and --until, or give a shorter --step"
            )
        profiles = self._nodes.profiles()
        for cluster, node, parts in self._own.parts() if self._own else ():
            add_parts(profiles.setdefault(cluster, Profile()), parts, node)
        step = self._plan.times.step
        start, end = min(self._seen) - step, max(self._seen)
        warnings = self._client.warnings if self._client else []
        return History(
            source=source,
            profiles=profiles,
            start=start,
            end=end,
            period_seconds=self._period_seconds,
            step_seconds=step if step > 1.5 * self._plan.scrape_seconds[0] else None,
            points=self._nodes.points,
            partial=bool(self._missed or warnings),
            gaps=tuple(self._gaps(warnings, start, end, asked_seconds)),
        )

    async def _read_pieces(self, progress: Progress | None) -> None:
        """The server works on one piece while the one before it is judged."""
        times, (fewest, most) = self._plan.times, _POINTS_IN_A_PIECE
        size = min(max(_GPU_POINTS_IN_A_PIECE // self._plan.gpus, fewest), most)
        piece = None
        failures = 0
        for first in range(0, len(times), size):
            judged = asyncio.to_thread(self._judge, piece)
            piece, _ = await asyncio.gather(self._fetch(times[first : first + size]), judged)
            if progress:
                progress(first / len(times))
            failures = 0 if piece else failures + 1
            if failures == _MOST_FAILURES:
                self._miss("GPU", times[first + size :], self._missed["GPU"][1])
                break
        await asyncio.to_thread(self._judge, piece)

    async def _fetch(self, times: range) -> _Piece | None:
        """With one field missing the labels would be wrong, so such a piece is left out whole."""
        store, client = self._store, self._client
        try:
            names = gpu_series.dcgm_names(self._plan.names)
            nodes = gpu_series.by_node(await _answers(store.gpu_points, names, times))
            counted = await self._own.fetch(times) if self._own else None
        except UnansweredError as error:
            self._miss("GPU", times, error)
            return None
        pods = {
            pod
            for node, gpus in nodes.items()
            for gpu in gpus
            for owner in gpu.owners()
            if (pod := pod_key(node, owner))
        }
        engines = {}
        try:
            if client:
                await self._nodes.owners.look_up(client, pods, times[0] - times.step, times[-1])
            if nodes:
                answers = await _answers(store.engine_points, self._engine_names, times)
                engines = engine_series.by_pod(answers)
        except UnansweredError as error:
            self._miss("engine and pod", times, error)
        self._saw_engines |= bool(engines)
        return _Piece(times, nodes, engines, counted)

    def _judge(self, piece: _Piece | None) -> None:
        if piece is None:
            return
        times, counted = piece.times, piece.counted
        seen = self._nodes.add(times, piece.nodes, piece.engines, counted and counted.covers)
        if self._own and counted:
            seen |= self._own.add(counted, times)
        if seen:
            self._seen += (times[min(seen)], times[max(seen)])

    def _miss(self, what: str, times: range, error: UnansweredError) -> None:
        self._missed[what] = (self._missed.get(what, (0, error))[0] + len(times), error)

    def _gaps(
        self, warnings: list[str], start: float, end: float, asked_seconds: float
    ) -> Iterator[DataGap]:
        for what, (points, error) in self._missed.items():
            yield DataGap(
                "unanswered",
                f"The {what} series of {points / len(self._plan.times):.0%} of the range are "
                f"missing: {str(error).rstrip('.')}.",
                "Try again, or narrow the query with --selector or a longer --step.",
            )
        for warning in warnings:
            yield DataGap("server_warning", f"The server says that data is missing: {warning}")
        if not self._missed and end - start < _MOST_OF_THE_RANGE * asked_seconds:
            first, last = (datetime.fromtimestamp(at, UTC) for at in (start, end))
            yield DataGap(
                "short_history",
                f"The server has GPU series for only {(end - start) / asked_seconds:.0%} of the "
                f"range, from {first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC.",
            )
        if self._saw_engines and not self._nodes.joined_engines and self._nodes.points:
            yield DataGap(
                "engines_not_joined",
                "There are engine series, but none has the namespace and pod of a GPU's owner.",
                "Scrape each engine's pod, as a PodMonitor or a ServiceMonitor does.",
            )


async def _answers(
    ask: Callable[[str, range], Awaitable[list[TimeSeries]]], names: list[str], times: range
) -> dict[str, list[StoredSeries]]:
    async def answer(name: str) -> list[StoredSeries]:
        return columns(await ask(name, times), times)

    return dict(zip(names, await all_of(map(answer, names)), strict=True))
