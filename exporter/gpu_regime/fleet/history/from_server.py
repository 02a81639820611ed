"""Reads a range of history a piece at a time, so that memory does not grow with its length."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import pairwise
from typing import TypeVar

from msgspec.structs import replace

from gpu_regime.core.errors import InputError
from gpu_regime.core.quantities import HOUR
from gpu_regime.fleet.curve.load import Workloads
from gpu_regime.fleet.history.dcgm_series import read_dcgm
from gpu_regime.fleet.history.holders import Clusters
from gpu_regime.fleet.history.ledger import Ledger
from gpu_regime.fleet.history.own_counters import SIGN, read_own
from gpu_regime.fleet.history.piece import Piece
from gpu_regime.fleet.history.points import Points
from gpu_regime.fleet.history.records import DataGap, History, Progress
from gpu_regime.fleet.history.survey import survey
from gpu_regime.fleet.history.time_steps import Steps
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.failures import UnansweredError
from gpu_regime.fleet.prometheus.labels import PodKey, signs_among
from gpu_regime.fleet.prometheus.pod_owners import PodOwners
from gpu_regime.fleet.prometheus.target import Server, TimeRange
from gpu_regime.fleet.serving.reader import WINDOW_SECONDS, in_pieces, look_up_owners, read_tracks
from gpu_regime.fleet.serving.replicas import workloads_of
from gpu_regime.fleet.serving.tracks import Tracks, extend

_GPU_POINTS_IN_A_PIECE = 260_000
_STEPS_IN_A_PIECE = (8, 1000)
# A fleet has fewer engines than GPUs, so a piece of their series can be longer.
_WINDOWS_FOR_A_STEP = 4
# After this many pieces in a row have failed, the server is left alone.
_MOST_FAILURES = 2
# The share of the work that is done before and after each kind of series is read.
_PROGRESS = {"engine": (0, 0.4), "GPU": (0.4, 1)}
_SHORT_RANGE_SECONDS = 600
_SHORT_WINDOW_SECONDS = 15
# The curve wants every window of the last two hours.
_DENSE_SECONDS = 2 * HOUR
# Data for less of the range than this is worth a remark, and so is a larger loss than this.
_MOST_OF_THE_RANGE = 0.9
_NOTABLE_SHARE = 0.005
_MOST_NAMED = 3

_Part = TypeVar("_Part")


async def read_server(
    server: Server, span: TimeRange, step_seconds: float | None, progress: Progress
) -> History:
    """Raises InputError if nothing could be read."""
    async with Client(server) as client:
        reader = _Reader(*await survey(client, span, step_seconds), progress)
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
    def __init__(self, dcgm: Piece, own: Piece, gpus: int, progress: Progress) -> None:
        self._client, self._steps, self._dcgm, self._own = dcgm.client, dcgm.steps, dcgm, own
        self._owners, self._progress = PodOwners(), progress
        fewest, most = _STEPS_IN_A_PIECE
        self._steps_in_a_piece = min(max(_GPU_POINTS_IN_A_PIECE // gpus, fewest), most)
        # By the kind of series: the seconds that could not be read, and the last cause.
        self._missed: dict[str, tuple[float, UnansweredError]] = {}
        self._unsure: set[PodKey] = set()

    async def read_engines(self) -> Workloads:
        tracks: Tracks = {}

        async def read(ends: range) -> None:
            found = await read_tracks(self._client, ends, seconds)
            await look_up_owners(self._client, self._owners, found)
            extend(tracks, found)

        times, seconds = engine_times(self._steps)
        pieces = in_pieces(times, self._steps_in_a_piece * _WINDOWS_FOR_A_STEP)
        await self._read_each("engine", {ends: len(ends) * ends.step for ends in pieces}, read)
        return workloads_of(tracks, self._owners.name_of)

    async def read_gpus(self, replicas: Workloads) -> Ledger:
        intervals = (*self._dcgm.intervals, *self._own.intervals) or (WINDOW_SECONDS / 2,)
        ledger, points = Ledger(self._steps, intervals, replicas), Points(replicas, self._owners)

        async def read(steps: Steps) -> None:
            dcgm, own = self._dcgm._replace(steps=steps), self._own._replace(steps=steps)
            names = signs_among(dcgm.held) if dcgm.intervals else []
            counts = await all_of(dcgm.over_shared("count_over_time", name) for name in names)
            signs = [await own.over("count_over_time", SIGN)] if own.intervals else []
            clusters = Clusters(labels for table in (*counts, *signs) for labels in table.labels)
            counted = await read_own(own, signs[0], clusters) if signs and signs[0].labels else None
            named = dict(zip(names, counts, strict=True))
            readings = await read_dcgm(dcgm, named, clusters, self._owners) if counts else None
            ledger.add(counted, readings and points.usage(readings))
            self._unsure.update(readings.unsure if readings else ())

        pieces = self._steps.pieces(self._steps_in_a_piece)
        await self._read_each("GPU", {steps: steps.end - steps.start for steps in pieces}, read)
        return ledger

    async def _read_each(
        self, what: str, pieces: Mapping[_Part, int], read: Callable[[_Part], Awaitable[None]]
    ) -> None:
        """With one field missing the figures would be wrong, so such a piece is left out whole."""
        (first, last), failures = _PROGRESS[what], 0
        for number, (piece, seconds) in enumerate(pieces.items()):
            self._progress(first + (last - first) * number / len(pieces))
            try:
                if failures >= _MOST_FAILURES:
                    raise self._missed[what][1]
                await read(piece)
                failures = 0
            except UnansweredError as error:
                failures += 1
                self._missed[what] = self._missed.get(what, (0.0,))[0] + seconds, error

    def history(self, ledger: Ledger, asked: TimeRange) -> History:
        server, (start, end, _) = self._client.server, self._steps
        has_gpus = bool(self._dcgm.intervals or self._own.intervals)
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
        if names := sorted({"/".join(pod[1:]).rpartition("-")[0] for pod in self._unsure}):
            text = (
                f"Idle pods of {', '.join(names[:_MOST_NAMED])} count as unallocated, since "
                "nothing tells them from dcgm-exporter's own pod. They may be workloads."
            )
            gaps.append(DataGap("exporter_pod", text, "Keep the series `up` of dcgm-exporter."))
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
        longest = sorted(holes, key=lambda each: each.start - each.end)[:_MOST_NAMED]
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
