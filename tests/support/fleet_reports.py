"""Fleet reports for the renderers to show."""

import functools

from msgspec.structs import replace

from gpu_regime.demo.simulated_fleet import Fleet
from gpu_regime.fleet.history.from_demo import read_demo
from gpu_regime.fleet.history.records import DataGap
from gpu_regime.fleet.report.build import build_report
from gpu_regime.fleet.report.prices import Prices
from gpu_regime.fleet.report.records import Alert
from tests.support.history import START


@functools.cache
def demo_history(copies=1):
    """Each copy of the fleet has 48 GPUs and 12 workloads."""
    return read_demo(Fleet(START, START + 2 * 86400, copies), 900, lambda _: None)


@functools.cache
def demo_report(*prices, copies=1):
    return build_report(demo_history(copies), Prices(prices))


def with_text(text):
    """The demo's report, with this text wherever a label or a server's words may appear."""
    report = demo_report()
    serving = next(row for row in report.workloads if row.models)
    row = replace(
        serving,
        cluster=text,
        namespace=text,
        workload=text,
        models=(text,),
        gpu_models=(text,),
        first_step=text,
        revisions=tuple(replace(each, revision=text) for each in serving.revisions),
    )
    return replace(
        report,
        source=text,
        partial=True,
        workloads=(row, *report.workloads),
        would_have_fired=(Alert("GpuDecodeSlower", text, text, text, text),),
        quiet_values=text,
        data_gaps=(DataGap("unanswered", text, text),),
    )
