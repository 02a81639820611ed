"""The figures of a workload that the terminal, the page and the CSV show."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from gpu_regime.core.quantities import percent, scaled
from gpu_regime.core.regime.records import LatencyCause, Regime
from gpu_regime.fleet.report import wording
from gpu_regime.fleet.report.records import FleetReport, Totals, WorkloadRow


class Column(NamedTuple):
    field: str  # of a workload. A namespace has it too if it is one of `Totals`
    title: str  # broken where a terminal needs it
    shown: Callable[[Any, FleetReport], str]
    on_page: Literal["table", "details"] | None = None  # of all workloads, or of the one

    @property
    def name(self) -> str:
        return self.title.replace("\n", " ")

    def cell(self, row: Totals, report: FleetReport) -> str | None:
        """A single reading holds no duration, so it gives only a count of GPUs."""
        value = getattr(row, self.field, None)
        is_known = value is not None and (self.field == "gpus" or not report.is_snapshot)
        return self.shown(value, report) if is_known else None


def _plain(show: Callable[[float], str]) -> Callable[[float, FleetReport], str]:
    return lambda value, _: show(value)


_count = _plain(lambda count: scaled(count, {"G": 1e9, "M": 1e6, "k": 1e3, "": 1}).strip())
_time = _plain(lambda hours: wording.gpu_time(hours, short=True))

# On a narrow terminal the last ones are left out.
COLUMNS = (
    Column("gpu_hours", "GPU\ntime", _time, "table"),
    Column("reclaimable_gpu_hours", "Idle or\nwaiting", _time),
    Column("spare_gpu_hours", "Spare", _time),
    Column("saving_cost", "Could save,\nat most", wording.money),
    Column("inter_token_seconds", "ms per\ntoken", _plain(lambda x: f"{x * 1000:,.1f}")),
    Column("decode_dram_active_ratio", "Decode\ndram%", _plain(percent)),
    Column("cost_per_million_tokens", "Cost per\nM tokens", wording.money, "details"),
    Column("energy_kwh_per_million_tokens", "kWh per\nM tokens", _plain(wording.amount), "details"),
    Column("tokens_per_gpu_hour", "Tokens a\nGPU-hour", _count, "details"),
    Column("energy_kwh", "Energy,\nkWh", _plain(wording.amount), "details"),
    Column("cost", "Total\ncost", wording.money, "table"),
    Column("gpus", "GPUs", _plain(lambda gpus: f"{round(gpus, 1):,g}"), "table"),
)

# Spreadsheets rely on this order, so a new column comes after these. Each is a field of a workload,
# of its capacity or of the report, or is named after its hours.
_FIRST_IN_CSV = (
    *("cluster", "namespace", "workload", "gpu_hours", "reclaimable_gpu_hours"),
    *(f"{regime}_hours" for regime in Regime),
    *(f"latency_{cause}_hours" for cause in LatencyCause),
    *("gap_gpu_hours", "regime", "cause", "confidence", "cost", "reclaimable_cost"),
    *("decode_dram_active_ratio", "token_seconds", "tokens_per_gpu_hour", "energy_kwh"),
    *("sampling_error_ratio", "gpu_models", "models", "first_step", "partial"),
    *("spare_gpu_hours", "spare_cost", "inter_token_seconds", "first_token_seconds"),
    *("cost_per_million_tokens", "energy_kwh_per_million_tokens"),
    *("requests_per_second", "limit", "replicas_needed_at_peak", "gpus"),
)
_STORED = [each.field for each in COLUMNS if each.field in WorkloadRow.__struct_fields__]
CSV_COLUMNS = tuple(dict.fromkeys([*_FIRST_IN_CSV, *_STORED]))
