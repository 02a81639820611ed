"""Reads a range of history a piece at a time, so that memory does not grow with its length."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import pairwise

from msgspec.structs import replace

from gpu_regime.core.errors import InputError
from gpu_regime.core.time_units import HOUR
from gpu_regime.fleet.history import own_counters
from gpu_regime.fleet.history.dcgm_series import read_dcgm
from gpu_regime.fleet.history.engine_work import PodEngines
from gpu_regime.fleet.history.holders import Clusters
from gpu_regime.fleet.history.ledger import Ledger
from gpu_regime.fleet.history.piece import Piece
from gpu_regime.fleet.history.points import usage_of
from gpu_regime.fleet.history.records import DataGap, History, Progress
from gpu_regime.fleet.history.survey import Plan, survey
from gpu_regime.fleet.history.time_steps import Steps
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.failures import UnansweredError
from gpu_regime.fleet.prometheus.labels import signs_among
from gpu_regime.fleet.prometheus.pod_owners import PodOwners
from gpu_regime.fleet.prometheus.target import Server, TimeRange
from gpu_regime.fleet.serving.reader import WINDOW_SECONDS, look_up_owners, read_tracks
from gpu_regime.fleet.serving.replicas import Workloads, workloads_of
from gpu_regime.fleet.serving.tracks import Tracks, extend

_GPU_POINTS_IN_A_PIECE = 260_000
_STEPS_IN_A_PIECE = (8, 1000)
# A fleet has fewer engines than GPUs, so a piece of their series can be longer.
_WINDOWS_FOR_A_STEP = 4
# After this many pieces in a row have failed, the server is left alone.
_MOST_FAILURES = 2
# The engines' series take about this share of the time.
_ENGINES_SHARE = 0.4
_SHORT_RANGE_SECONDS = 600
_SHORT_WINDOW_SECONDS = 15
# The curve wants every window of the last two hours.
_DENSE_SECONDS = 2 * HOUR
# Data for less of the range than this is worth a remark, and so is a larger loss than this.
_MOST_OF_THE_RANGE = 0.9
_NOTABLE_SHARE = 0.005
_HOLES_NAMED = 3


async def read_server(
    server: Server, span: TimeRange, step_seconds: float | None, progress: Progress
) -> History:
    """Raises InputError if nothing could be read."""
    async with Client(server) as client:
        reader = _Reader(client, await survey(client, span, step_seconds), progress)
        return reader.history(await reader.read_gpus(await reader.read_engines()), span)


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


class _Reader:
    def __init__(self, client: Client, plan: Plan, progress: Progress) -> None:
        self._client, self._plan, self._progress = client, plan, progress
        self._owners = PodOwners()
        fewest, most = _STEPS_IN_A_PIECE
        self._steps_in_a_piece = min(max(_GPU_POINTS_IN_A_PIECE // plan.gpus, fewest), most)
        # By the kind of series: the seconds that could not be read, and the last cause.
        self._missed: dict[str, tuple[float, UnansweredError]] = {}
        self._failures_in_a_row: Counter[str] = Counter()

    async def read_engines(self) -> Workloads:
        times, seconds = engine_times(self._plan.steps)
        size = self._steps_in_a_piece * _WINDOWS_FOR_A_STEP
        pieces = [ends[n : n + size] for ends in times for n in range(0, len(ends), size)]

        tracks: Tracks = {}

        async def read(ends: range) -> None:
            found = await read_tracks(self._client, ends, seconds)
            await look_up_owners(self._client, self._owners, found)
            extend(tracks, found)

        for number, ends in enumerate(pieces):
            self._progress(_ENGINES_SHARE * number / len(pieces))
            await self._attempt("engine", len(ends) * ends.step, partial(read, ends))
        return workloads_of(tracks, self._owners.name_of)

    async def read_gpus(self, replicas: Workloads) -> Ledger:
        _, whole, _, dcgm, own = self._plan
        ledger = Ledger(whole, (*dcgm, *own) or (WINDOW_SECONDS / 2,), replicas)
        add = partial(self._add, ledger, PodEngines(replicas, self._owners))
        pieces = [*whole.pieces(self._steps_in_a_piece)]
        for number, steps in enumerate(pieces):
            self._progress(_ENGINES_SHARE + (1 - _ENGINES_SHARE) * number / len(pieces))
            await self._attempt("GPU", steps.end - steps.start, partial(add, steps))
        return ledger

    async def _add(self, ledger: Ledger, engines: PodEngines, steps: Steps) -> None:
        held, intervals = self._plan.names, (self._plan.dcgm_intervals, self._plan.own_intervals)
        dcgm, own = (Piece(self._client, held, steps, each) for each in intervals)
        names = signs_among(held) if dcgm.intervals else []
        counts = await all_of(dcgm.over_shared("count_over_time", name) for name in names)
        signs = [await own.over("count_over_time", own_counters.SIGN)] if own.intervals else []
        clusters = Clusters(labels for table in (*counts, *signs) for labels in table.labels)
        counted = readings = None
        if signs and signs[0].labels:
            counted = await own_counters.read_own(own, signs[0], clusters)
        if counts:
            named = dict(zip(names, counts, strict=True))
            readings = await read_dcgm(dcgm, named, clusters, self._owners)
        ledger.add(steps, counted, readings and usage_of(readings, engines, steps))

    async def _attempt(
        self, what: str, seconds: float, read: Callable[[], Awaitable[None]]
    ) -> None:
        """With one field missing the figures would be wrong, so such a piece is left out whole."""
        try:
            if self._failures_in_a_row[what] >= _MOST_FAILURES:
                raise self._missed[what][1]
            await read()
        except UnansweredError as error:
            self._failures_in_a_row[what] += 1
            self._missed[what] = self._missed.get(what, (0.0,))[0] + seconds, error
        else:
            self._failures_in_a_row[what] = 0

    def history(self, ledger: Ledger, asked: TimeRange) -> History:
        server, (start, end, _) = self._client.server, self._plan.steps
        has_gpus = bool(self._plan.dcgm_intervals or self._plan.own_intervals)
        # Under a selector that picks owners, an engine or a GPU may be left out on purpose.
        is_for_all = server == server.for_any_owner()
        if not has_gpus or (is_for_all and ledger.accounts and "GPU" not in self._missed):
            ledger.add_engines_with_no_gpus()
        if not ledger.accounts:
            if self._missed:
                raise next(reversed(self._missed.values()))[1]
            raise InputError(
                f"{server.url} has too few of each GPU's series that match --selector. Use labels "
                "that all of them have, such as the cluster's or the node's."
                if server.matchers
                else f"{server.url} has series in this range, but none of a GPU or of any traffic"
            )
        stretches, lapsed_seconds = ledger.coverage()
        history = ledger.history(server.url, stretches or [TimeRange(start, end)])
        failures = [
            DataGap(
                "unanswered",
                f"The {what} series of {seconds / (end - start):.0%} of the range are missing: "
                f"{str(error).rstrip('.')}.",
                "Try again, or narrow the query with --selector or a shorter range.",
            )
            for what, (seconds, error) in self._missed.items()
        ]
        said = (f"The server says that data is missing: {each}" for each in self._client.warnings)
        failures += (DataGap("server_warning", each) for each in said)
        gaps = [] if "GPU" in self._missed else [*_holes(history, stretches, asked, is_for_all)]
        gpu_seconds = sum(each.timeline.seconds.sum() for each in history.accounts)
        if is_for_all and lapsed_seconds > _NOTABLE_SHARE * gpu_seconds:
            hours = f"{lapsed_seconds / HOUR:,.1f} GPU-hours"
            text = f"Some GPUs were not scraped for a time, so {hours} are in no figure."
            gaps.append(DataGap("unscraped", text))
        return replace(history, partial=bool(failures), gaps=(*failures, *gaps))


def _holes(
    history: History, stretches: list[TimeRange], asked: TimeRange, is_for_all: bool
) -> Iterator[DataGap]:
    length = history.end - history.start
    if (share := length / (asked.end - asked.start)) < _MOST_OF_THE_RANGE:
        when = _times(TimeRange(history.start, history.end))
        text = f"The server has series for only {share:.0%} of the range, from {when}."
        yield DataGap("short_history", text)
    if (lost := 1 - history.covered_seconds / length) > _NOTABLE_SHARE:
        holes = [TimeRange(before.end, after.start) for before, after in pairwise(stretches)]
        longest = sorted(holes, key=lambda each: each.start - each.end)[:_HOLES_NAMED]
        more = len(holes) - len(longest)
        yield DataGap(
            "hole",
            f"No GPU {'was scraped' if is_for_all else 'matched --selector'} for {lost:.0%} of the "
            f"range, which is in no figure: {', '.join(map(_times, sorted(longest)))}"
            + (f" and {more} shorter times." if more else "."),
        )


def _times(span: TimeRange) -> str:
    first, last = (datetime.fromtimestamp(at, UTC) for at in span)
    return f"{first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC"
