"""Ranks a history's workloads, and adds up the fleet."""

from msgspec.structs import replace

from gpu_regime.core.profile import totals as read
from gpu_regime.core.profile.records import Profile, Sums
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.roofline.gains import gains
from gpu_regime.core.sums import added, total
from gpu_regime.fleet.report import alerts
from gpu_regime.fleet.report.first_step import first_step
from gpu_regime.fleet.report.gaps import data_gaps, unpriced
from gpu_regime.fleet.report.known_models import mean_step
from gpu_regime.fleet.report.prices import Prices
from gpu_regime.fleet.report.records import (
    Alert,
    FleetReport,
    History,
    Period,
    WorkloadKey,
    WorkloadRow,
)
from gpu_regime.fleet.report.workload import (
    WorkloadHistory,
    energy_kwh,
    hours_of,
    reclaimable_hours,
    row_of,
)


def build_report(history: History, prices: Prices) -> FleetReport:
    workloads, free = _by_workload(history)
    workloads.sort(
        key=lambda work: (-reclaimable_hours(work.sums), -work.gpu_seconds, str(work.key))
    )
    slower = [alerts.slower_revisions(work) for work in workloads]
    rows = [
        _row(work, found, history, prices) for work, found in zip(workloads, slower, strict=True)
    ]
    held = total((work.sums for work in workloads), Sums())
    free_by_model = read.grouped(free, lambda part: part.key.gpu_model)
    free_hours = {model: sum(hours_of(each).values()) for model, each in free_by_model.items()}
    fleet = added(held, total(free_by_model.values(), Sums()))
    free_cost = prices.cost(free_hours)
    gpu_models = {*free_hours, *(model for work in workloads for model in work.by_gpu_model)}
    return FleetReport(
        source=history.source,
        simulated=history.simulated,
        partial=history.partial,
        start=history.start,
        end=history.end,
        step_seconds=history.step_seconds,
        period_seconds=history.period_seconds,
        gpu_hours=sum(hours_of(fleet).values()),
        unallocated_gpu_hours=float(sum(free_hours.values())),
        reclaimable_gpu_hours=reclaimable_hours(held),
        cost=_sum_if_whole([free_cost, *(row.cost for row in rows)]),
        unallocated_cost=free_cost,
        reclaimable_cost=_sum_if_whole([prices.cost({}), *(row.reclaimable_cost for row in rows)]),
        energy_kwh=energy_kwh(fleet),
        hours=hours_of(held),
        workloads=tuple(rows),
        would_have_fired=_alerts(workloads, rows, slower),
        quiet_values=alerts.quiet_values(zip(workloads, slower, strict=True)),
        data_gaps=(*history.gaps, *data_gaps(workloads, fleet), *unpriced(gpu_models, prices)),
        periods=_periods(rows, free),
    )


def _row(
    work: WorkloadHistory, slower: list[alerts.Slower], history: History, prices: Prices
) -> WorkloadRow:
    step = mean_step(work, history.deployments)
    row = row_of(work, history, prices, first_step(work, slower, step))
    return replace(row, gains=gains(*step)) if step else row


def _by_workload(history: History) -> tuple[list[WorkloadHistory], Profile]:
    """And the unallocated time."""
    profiles: dict[WorkloadKey, Profile] = {}
    free = Profile()
    for cluster, profile in history.profiles.items():
        for part, sums in profile.parts.items():
            if part.key.workload is None:
                free.parts[part] = added(free.parts.get(part, Sums()), sums)
            else:
                key = WorkloadKey(cluster, part.key.namespace or None, part.key.workload)
                profiles.setdefault(key, Profile()).parts[part] = sums
    return [WorkloadHistory(key, profile) for key, profile in profiles.items()], free


def _alerts(
    workloads: list[WorkloadHistory], rows: list[WorkloadRow], slower: list[list[alerts.Slower]]
) -> tuple[Alert, ...]:
    """The pages first."""
    pages, warnings = [], []
    for work, row, found in zip(workloads, rows, slower, strict=True):
        names = (row.cluster, row.namespace, row.workload)
        pages += [Alert("GpuDecodeSlower", *names, each.text) for each in found]
        if low := alerts.low_dram(work):
            warnings.append(Alert("GpuDecodeDramLow", *names, low.text))
    return (*pages, *warnings)


def _periods(rows: list[WorkloadRow], free: Profile) -> tuple[Period, ...]:
    hours: dict[float, dict[Regime, float]] = {}
    for period in (period for row in rows for period in row.periods):
        hours[period.start] = added(hours.get(period.start, {}), period.hours)
    free_hours = {
        start: sum(hours_of(sums).values())
        for start, sums in read.grouped(free, lambda part: part.period or 0.0).items()
    }
    return tuple(
        Period(start, hours.get(start, {}), free_hours.get(start, 0.0))
        for start in sorted({*hours, *free_hours})
    )


def _sum_if_whole(costs: list[float | None]) -> float | None:
    known = [each for each in costs if each is not None]
    return sum(known) if len(known) == len(costs) else None
