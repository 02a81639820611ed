"""Reads a range of history a piece at a time, so that memory does not grow with its length."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime

from gpu_regime.core.errors import InputError
from gpu_regime.fleet.history.adding import Books
from gpu_regime.fleet.history.dcgm_series import Readings, read_dcgm
from gpu_regime.fleet.history.engine_work import PodEngines
from gpu_regime.fleet.history.own_series import Counted, read_own
from gpu_regime.fleet.history.records import DataGap, History, period_for
from gpu_regime.fleet.history.store import PrometheusStore, Store
from gpu_regime.fleet.history.survey import Plan, survey
from gpu_regime.fleet.history.time_steps import Steps
from gpu_regime.fleet.prometheus.client import Client
from gpu_regime.fleet.prometheus.failures import UnansweredError
from gpu_regime.fleet.prometheus.pod_owners import PodOwners
from gpu_regime.fleet.prometheus.target import Server, TimeRange
from gpu_regime.fleet.serving.reader import WINDOW_SECONDS, look_up_owners, read_tracks
from gpu_regime.fleet.serving.replicas import Workloads, workloads_of
from gpu_regime.fleet.serving.tracks import merged

Progress = Callable[[float], None]  # the share that is done

_GPU_POINTS_IN_A_PIECE = 100_000
_STEPS_IN_A_PIECE = (8, 1000)
# A fleet has fewer engines than GPUs, so a piece of their series can be longer.
_WINDOWS_FOR_A_STEP = 5
# After this many pieces in a row have failed, the server is left alone.
_MOST_FAILURES = 2
# The engines' series take about this share of the time.
_ENGINES_SHARE = 0.4
_SHORT_RANGE_SECONDS = 600
_SHORT_WINDOW_SECONDS = 15
# The curve wants every window of the last two hours.
_DENSE_SECONDS = 7200
# Data for less of the range than this is worth a remark, and so is a larger loss than this.
_MOST_OF_THE_RANGE = 0.9
_NOTABLE_SHARE = 0.005
_HOLES_NAMED = 3


async def read_server(
    server: Server, span: TimeRange, step_seconds: float | None, progress: Progress
) -> History:
    """Raises InputError if nothing could be read."""
    async with Client(server) as client:
        plan, owners = await survey(client, span, step_seconds), PodOwners()
        reader = Reader(PrometheusStore(client, owners), plan, client)
        return await reader.read(server.url, span, await reader.engines(client, progress), progress)


def engine_times(steps: Steps) -> tuple[list[range], int]:
    """The ends of the engines' windows, and their length.

    There is one for each step, and every one of the last hours.
    """
    start, end, step = steps
    seconds = WINDOW_SECONDS if end - start >= _SHORT_RANGE_SECONDS else _SHORT_WINDOW_SECONDS
    dense = start if step < 2 * seconds else max(end - _DENSE_SECONDS, start)
    recent = range((dense // seconds + 1) * seconds, end + 1, seconds)
    older = range((start // step + 1) * step, recent.start - seconds + 1, step)
    return [each for each in (older, recent) if each], seconds


class Reader:
    def __init__(self, store: Store, plan: Plan, client: Client | None = None) -> None:
        self._store = store
        self._plan = plan
        self._client = client
        self._missed: dict[str, tuple[float, UnansweredError]] = {}  # seconds, by what they lack

    async def engines(self, client: Client, progress: Progress) -> Workloads:
        times, seconds = engine_times(self._plan.steps)
        size = self._steps_in_a_piece() * _WINDOWS_FOR_A_STEP
        pieces = [ends[n : n + size] for ends in times for n in range(0, len(ends), size)]
        parts, failures = [], 0
        for number, ends in enumerate(pieces):
            progress(_ENGINES_SHARE * number / len(pieces))
            try:
                if failures == _MOST_FAILURES:
                    raise self._missed["engine"][1]
                parts.append(await read_tracks(client, ends, seconds))
                await look_up_owners(client, self._store.owners, parts[-1])
                failures = 0
            except UnansweredError as error:
                failures = min(failures + 1, _MOST_FAILURES)
                self._miss("engine", Steps(ends[0] - ends.step, ends[-1], ends.step), error)
        return workloads_of(merged(parts), self._store.owners.name_of)

    async def read(
        self, source: str, asked: TimeRange, replicas: Workloads, progress: Progress
    ) -> History:
        plan, steps = self._plan, self._plan.steps
        engines, intervals = PodEngines(replicas), (*plan.dcgm_intervals, *plan.own_intervals)
        period = period_for(steps.end - steps.start, steps.step)
        books = Books(period, max(intervals), self._store.owners, engines)
        await self._read_pieces(books, progress)
        if (span := books.coverage.span) is None or not books.ledger.accounts:
            if self._missed:
                raise next(reversed(self._missed.values()))[1]
            if self._client and self._client.server.matchers:
                raise InputError(
                    f"{source} has too few of each GPU's series that match --selector. Use labels "
                    "that all of them have, such as the cluster's or the node's."
                )
            raise InputError(f"{source} has GPU series in this range, but none that names a GPU")
        warnings = self._client.warnings if self._client else []
        holes = books.coverage.holes
        gaps = [*self._failures(warnings), *self._blind_spots(books, span, asked)]
        if replicas and plan.dcgm_intervals and not (engines.joined or plan.own_intervals):
            gaps.append(
                DataGap(
                    "engines_not_joined",
                    "There are engine series, but none has the namespace and pod of a GPU's owner.",
                    "Scrape each engine's pod, as a PodMonitor or a ServiceMonitor does.",
                )
            )
        return History(
            source=source,
            accounts=list(books.ledger.accounts.values()),
            start=span.start,
            end=span.end,
            period_seconds=period,
            covered_seconds=span.end - span.start - sum(end - start for start, end in holes),
            gpus=len(books.coverage.since_seen),
            presence=books.presence,
            replicas=replicas,
            step_seconds=steps.step if steps.step >= 2 * min(intervals) else None,
            partial=bool(self._missed or warnings),
            gaps=tuple(gaps),
        )

    async def _read_pieces(self, books: Books, progress: Progress) -> None:
        """The server works on one piece while the one before it is added up."""
        whole = self._plan.steps
        adding: Awaitable[None] = asyncio.sleep(0)
        failures = 0
        for steps in whole.pieces(self._steps_in_a_piece()):
            done = (steps.start - whole.start) / (whole.end - whole.start)
            progress(_ENGINES_SHARE + (1 - _ENGINES_SHARE) * done)
            if failures == _MOST_FAILURES:
                self._miss("GPU", steps, self._missed["GPU"][1])
                continue
            piece, _ = await asyncio.gather(self._fetch(steps), adding)
            failures = 0 if piece else failures + 1
            adding = asyncio.to_thread(books.add, steps, *(piece or (None, None)))
        await adding

    async def _fetch(self, steps: Steps) -> tuple[Readings | None, Counted | None] | None:
        """With one field missing the labels would be wrong, so such a piece is left out whole."""
        names, _, _, dcgm, own = self._plan
        try:
            readings = await read_dcgm(self._store, names, steps, dcgm) if dcgm else None
            client = self._client if own else None
            return readings, await read_own(client, names, steps, own) if client else None
        except UnansweredError as error:
            self._miss("GPU", steps, error)
            return None

    def _steps_in_a_piece(self) -> int:
        fewest, most = _STEPS_IN_A_PIECE
        return min(max(_GPU_POINTS_IN_A_PIECE // self._plan.gpus, fewest), most)

    def _miss(self, what: str, steps: Steps, error: UnansweredError) -> None:
        before = self._missed.get(what, (0.0, error))[0]
        self._missed[what] = (before + steps.end - steps.start, error)

    def _failures(self, warnings: list[str]) -> Iterator[DataGap]:
        whole = self._plan.steps
        for what, (seconds, error) in self._missed.items():
            yield DataGap(
                "unanswered",
                f"The {what} series of {seconds / (whole.end - whole.start):.0%} of the range are "
                f"missing: {str(error).rstrip('.')}.",
                "Try again, or narrow the query with --selector or a shorter range.",
            )
        for warning in warnings:
            yield DataGap("server_warning", f"The server says that data is missing: {warning}")

    def _blind_spots(self, books: Books, span: TimeRange, asked: TimeRange) -> Iterator[DataGap]:
        coverage, length = books.coverage, span.end - span.start
        server = self._client.server if self._client else None
        # Under a selector that picks owners, a GPU is also missing while others hold it.
        of_every_owner = server is None or server == server.for_any_owner()
        if "GPU" not in self._missed:
            if length < _MOST_OF_THE_RANGE * (asked.end - asked.start):
                yield DataGap(
                    "short_history",
                    f"The server has GPU series for only {length / (asked.end - asked.start):.0%} "
                    f"of the range, from {_times(span)}.",
                )
            holes = sorted(coverage.holes, key=lambda each: each.start - each.end)
            if (lost := sum(end - start for start, end in holes)) > _NOTABLE_SHARE * length:
                more = len(holes) - _HOLES_NAMED
                what = "was scraped" if of_every_owner else "matched --selector"
                yield DataGap(
                    "hole",
                    f"No GPU {what} for {lost / length:.0%} of the range, which is in no "
                    f"figure: {', '.join(map(_times, sorted(holes[:_HOLES_NAMED])))}"
                    + (f" and {more} shorter times." if more > 0 else "."),
                )
        if of_every_owner and coverage.lapsed_gpu_seconds > _NOTABLE_SHARE * coverage.gpu_seconds:
            yield DataGap(
                "unscraped",
                "Some GPUs were not scraped for a time, so "
                f"{coverage.lapsed_gpu_seconds / 3600:,.1f} GPU-hours are in no figure.",
            )
        if books.frozen_seconds:
            yield DataGap(
                "frozen_exporter",
                f"For {books.frozen_seconds / 3600:,.1f} GPU-hours no reading moved by a digit, so "
                "they count as unknown.",
                "Restart dcgm-exporter on the nodes whose readings stand still.",
            )


def _times(span: TimeRange) -> str:
    first, last = (datetime.fromtimestamp(at, UTC) for at in span)
    return f"{first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC"
