"""gpu-regime compare: whether decode got slower between two recordings or two revisions."""

import asyncio
import json
import sys
from itertools import chain

import click
from msgspec.structs import replace

from gpu_regime.cli.prometheus_options import TimeRange, range_options, server_options, time_range
from gpu_regime.core.errors import InputError
from gpu_regime.core.profile.profiler import Profiler
from gpu_regime.core.scalars import Ratio
from gpu_regime.files.played import play_recording
from gpu_regime.fleet.compare.output import document, markdown
from gpu_regime.fleet.compare.records import Outcome, Side
from gpu_regime.fleet.compare.wording import length, quoted
from gpu_regime.fleet.compare.workloads import compare_workloads, narrowed
from gpu_regime.fleet.prometheus.server import Server
from gpu_regime.system.textfiles import display_name
from gpu_regime.terminal.progress import reading_progress

_STATUSES = {Outcome.SAME: 0, Outcome.FASTER: 0, Outcome.SLOWER: 1, Outcome.INCONCLUSIVE: 3}
# An engine's counters are too coarse for less.
_SHORTEST_PERIOD_SECONDS = 1.0
_MOST_PERIODS = 1000
# Unless --since says otherwise, each revision is read for its last day, like the pager's baseline.
_USUAL_SPAN_SECONDS = 86400.0


@click.command()
@click.argument("paths", metavar="[BEFORE AFTER]", nargs=-1)
@click.option(
    "--tolerance",
    metavar="SHARE",
    type=Ratio.parse,
    default="10%",
    show_default=True,
    help="How much longer a token may take.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of Markdown.")
@click.option("--workload", metavar="NAMESPACE/NAME", help="Needed with --prometheus.")
@click.option(
    "--revisions", metavar="BEFORE AFTER", nargs=2, help="[default: the newest two in Prometheus]"
)
@server_options
@range_options
def command(
    paths: tuple[str, ...],
    tolerance: float,
    as_json: bool,
    workload: str | None,
    revisions: tuple[str, str] | None,
    server: Server | None,
    since: str | None,
    until: str | None,
) -> None:
    """Tell whether decode got slower at like load, and why.

    BEFORE and AFTER are recordings from `record` or `run --record`. With --prometheus, two
    revisions of a workload are compared instead.

    Exits with 0 for same or faster, 1 for slower, and 3 for inconclusive.
    """
    notes: list[str] = []
    if server and workload and not paths:
        longest = None if since else _USUAL_SPAN_SECONDS
        reading = _revisions(server, workload, revisions, time_range(since, until), longest)
        (before, after), notes = asyncio.run(reading)
    elif server or len(paths) != 2:
        raise click.UsageError("give two recordings, or --prometheus URL and --workload NAME")
    elif since or until:
        raise click.UsageError("--since and --until need --prometheus")
    else:
        before, after = (
            narrowed(_recording(path), workload, revision)
            for path, revision in zip(paths, revisions or (None, None), strict=True)
        )
    result = compare_workloads(before, after, tolerance)
    result = replace(result, notes=(*result.notes, *notes))
    click.echo(json.dumps(document(result, tolerance), indent=2) if as_json else markdown(result))
    sys.exit(_STATUSES[result.outcome])


def _recording(path: str) -> Side:
    name = display_name(path)
    with reading_progress() as progress:
        ticks = play_recording(path, progress)
        if (first := next(ticks, None)) is None:
            raise InputError(f"{name}: holds no samples")
        period = max(first[1].interval, _SHORTEST_PERIOD_SECONDS)
        profiler = Profiler(by_gpu=True, period_seconds=period, most_periods=_MOST_PERIODS)
        profiler.add_all(chain([first], ticks))
    return Side(name, profiler.profile(), profiler.period_seconds or period)


async def _revisions(
    server: Server,
    workload: str,
    wanted: tuple[str, str] | None,
    within: TimeRange,
    longest_seconds: float | None,
) -> tuple[list[Side], list[str]]:
    from gpu_regime.fleet.prometheus.client import Client
    from gpu_regime.fleet.prometheus.revisions import WARM_UP_SECONDS, find_revisions, read

    async with Client(server) as client:
        revisions = await find_revisions(client, workload, wanted, *within)
        sides = [await read(client, each, longest_seconds) for each in revisions]
    notes = [
        f"The first {length(WARM_UP_SECONDS)} of {quoted(each.name)} are left out, as its warm-up."
        for each in revisions
        if each.skips_warm_up(longest_seconds)
    ]
    if not wanted and revisions[0].start == revisions[1].start:
        notes.append("The two revisions are first seen together. Set their order with --revisions.")
    return sides, [*notes, *(f"The server warns: {quoted(each)}" for each in client.warnings)]
