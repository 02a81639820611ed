"""gpu-regime compare: whether tokens got slower between two recordings or two revisions."""

import asyncio
import json
import math
import sys

import click

from gpu_regime.cli.prometheus_options import range_options, server_options, time_range
from gpu_regime.core.quantities import DAY
from gpu_regime.core.scalars import Ratio
from gpu_regime.files.recording.format import read_recording
from gpu_regime.fleet.compare.output import document, markdown
from gpu_regime.fleet.compare.recordings import compare_recordings, recording_of
from gpu_regime.fleet.compare.revisions import Question, compare_revisions
from gpu_regime.fleet.prometheus.target import Server
from gpu_regime.system.textfiles import display_name, read_lines
from gpu_regime.terminal.progress import reading_progress

_STATUSES = {"same": 0, "faster": 0, "slower": 1, "inconclusive": 3}
# Unless --since says otherwise, each revision is read for its last day.
_USUAL_SPAN_SECONDS = DAY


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
    "--revisions",
    metavar="BEFORE AFTER",
    nargs=2,
    help="[default: what serves now, against what serves beside it or served before it]",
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
    """Tell whether tokens got slower at like load, and why.

    BEFORE and AFTER are recordings from `record` or `run --record`. With --prometheus, two
    revisions of a workload are compared instead.

    Exits with 0 for same or faster, 1 for slower, and 3 for inconclusive.
    """
    if server and workload and not paths:
        longest = math.inf if since else _USUAL_SPAN_SECONDS
        question = Question(workload, revisions, time_range(since, until), longest, tolerance)
        result = asyncio.run(compare_revisions(server, question))
    elif server or len(paths) != 2:
        raise click.UsageError("give two recordings, or --prometheus URL and --workload NAME")
    elif since or until:
        raise click.UsageError("--since and --until need --prometheus")
    else:
        with reading_progress() as progress:
            before, after = (
                recording_of(name, read_recording(name, read_lines(path, progress)))
                for path, name in zip(paths, map(display_name, paths), strict=True)
            )
        result = compare_recordings((before, after), tolerance, workload, revisions or (None, None))
    answer = document(result, tolerance)
    click.echo(json.dumps(answer, indent=2) if as_json else markdown(result))
    sys.exit(_STATUSES[answer["verdict"]])
