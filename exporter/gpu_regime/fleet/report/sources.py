"""The three places that `report` takes a history from."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from gpu_regime.collectors.engines.readers import read_series, series_names
from gpu_regime.core.errors import InputError
from gpu_regime.core.profile.profiler import Profiler
from gpu_regime.core.profile.records import Profile, ProfileKey
from gpu_regime.core.profile.totals import in_periods
from gpu_regime.core.roofline.models import Deployment
from gpu_regime.demo.fleet import Fleet
from gpu_regime.demo.fleet_series import FleetHistory
from gpu_regime.files.played import Played, play_all
from gpu_regime.fleet.prometheus.client import Client
from gpu_regime.fleet.prometheus.engine_series import EngineReaders
from gpu_regime.fleet.prometheus.history import HistoryReader, Progress, read_server
from gpu_regime.fleet.prometheus.server import Server, TimeRange
from gpu_regime.fleet.prometheus.survey import QueryPlan, times_within, unround_step
from gpu_regime.fleet.report.known_models import deployments_in
from gpu_regime.fleet.report.records import EARLIEST_DATE, DataGap, History
from gpu_regime.fleet.report.unowned import add_parts
from gpu_regime.system.textfiles import display_name

ENGINE_READERS = EngineReaders(series_names(), read_series)
_DEMO_POINTS = 336
_DEMO_GPUS = 48
_DEMO_SCRAPE_SECONDS = (30.0,)
_MOST_PERIODS = 96
# A snapshot costs several ticks' time, and models change only with a revision.
_MODELS_EVERY_TICKS = 10


def from_server(
    server: Server, span: TimeRange, step_seconds: float | None, progress: Progress | None
) -> History:
    async def read() -> History:
        async with Client(server) as client:
            return await read_server(
                client, *span, ENGINE_READERS, step_seconds=step_seconds, progress=progress
            )

    return asyncio.run(read())


def from_demo(span: TimeRange, step_seconds: float | None, progress: Progress | None) -> History:
    """Its series take the same path as a server's."""
    store = FleetHistory(Fleet(*span))
    step = step_seconds or unround_step((span.end - span.start) / _DEMO_POINTS)
    plan = QueryPlan(
        frozenset(store.names), times_within(*span, step), _DEMO_GPUS, _DEMO_SCRAPE_SECONDS
    )
    reader = HistoryReader(store, plan, ENGINE_READERS)
    history = asyncio.run(reader.read("a simulated fleet", span.end - span.start, progress))
    return replace(history, simulated=True)


def from_files(
    paths: Sequence[str],
    span: TimeRange | None,
    progress: Progress | None,
    sample_interval_seconds: float | None = None,
    columns: str | None = None,
) -> History:
    def on_read(position: int, size: int | None) -> None:
        if progress and size:
            progress(position / size)

    opened = play_all(
        paths, sample_interval_seconds=sample_interval_seconds, progress=on_read, columns=columns
    )
    files = [each for played in opened if (each := _file(played, span))]
    if not files:
        within = " within --since and --until" if span else ""
        raise InputError(f"{', '.join(map(display_name, paths))}: no samples of any GPU{within}")
    # In the plots, a log without dates starts with the first one that has them.
    start = min((each.start for each in files if each.start >= EARLIEST_DATE), default=None)
    shifts = [start - each.start if start and each.start < EARLIEST_DATE else 0 for each in files]
    start = min(each.start + shift for each, shift in zip(files, shifts, strict=True))
    end = max(each.end + shift for each, shift in zip(files, shifts, strict=True))
    period = max(each.period_seconds for each in files)
    while period * _MOST_PERIODS < end - start:
        period *= 2
    whole = Profile()
    for each, shift in zip(files, shifts, strict=True):
        parts = each.profiles[None].parts.items()
        moved = {part._replace(period=(part.period or 0) + shift): sums for part, sums in parts}
        add_parts(whole, in_periods(Profile(moved), period).parts.items(), None)
    return History(
        source=files[0].source if len(paths) == 1 else f"{len(paths)} files",
        profiles={None: whole},
        start=start,
        end=end,
        period_seconds=period,
        deployments=dict(item for each in files for item in each.deployments.items()),
        gaps=tuple(gap for each in files for gap in each.gaps),
    )


def _file(played: Played, span: TimeRange | None) -> History | None:
    profiler = None
    start = end = 0.0
    deployments: dict[ProfileKey, Deployment] = {}
    for number, (observation, settings) in enumerate(played.ticks):
        at = observation.wall_time
        if span and not span.start <= at <= span.end:
            continue
        if profiler is None:
            profiler = Profiler(
                by_gpu=True, period_seconds=float(settings.interval), most_periods=_MOST_PERIODS
            )
            start = at
        profiler.add(observation, settings)
        if number % _MODELS_EVERY_TICKS == 0 and any(each.model for each in observation.engines):
            deployments |= deployments_in(profiler.pipeline.snapshot())
        start, end = min(start, at), max(end, at + settings.interval)
    if profiler is None or not (parts := profiler.profile().parts):
        return None
    profile = Profile()
    for part, sums in parts.items():
        node = profiler.gpus[part.gpu].node if part.gpu else None
        add_parts(profile, [(part._replace(gpu=None), sums)], node or Path(played.name).name)
    return History(
        source=played.name,
        profiles={None: profile},
        start=start,
        end=end,
        period_seconds=profiler.period_seconds or 1.0,
        deployments=deployments,
        gaps=tuple(DataGap("file_note", f"{played.name}: {note}") for note in played.notes()),
    )
