"""Ranks a history's workloads, and adds up the fleet. Every total is the sum of its rows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from gpu_regime.core.quantities import HOUR
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.settings import WorkloadSettings
from gpu_regime.core.sums import total
from gpu_regime.fleet.arrays import grouped
from gpu_regime.fleet.curve.load import WorkloadKey
from gpu_regime.fleet.history.records import History, Periods, Timeline, WorkloadId
from gpu_regime.fleet.report import alerts, workload
from gpu_regime.fleet.report.first_step import first_step
from gpu_regime.fleet.report.gaps import data_gaps
from gpu_regime.fleet.report.prices import Prices
from gpu_regime.fleet.report.records import FleetReport, NamespaceRow, Totals, WorkloadRow


def build_report(
    history: History, prices: Prices, settings: Sequence[WorkloadSettings] = ()
) -> FleetReport:
    held = grouped(history.accounts, lambda each: each.holder.workload)
    curves, several = _curves(held, history), len({key.cluster for key in held}) > 1
    is_one_reading = history.logs and all(each.snapshot for each in history.logs)
    pairs = []
    for key in filter(lambda each: each.workload, held):
        work = workload.WorkloadHistory(history, held[key], curves[key], settings)
        row = workload.row_of(work, history, prices, key.cluster if several else None)
        if not is_one_reading:
            row = replace(row, first_step=first_step(work, row))
        pairs.append((work, row))
    in_money = all(row.saving_cost is not None for _, row in pairs if row.gpu_hours)
    pairs.sort(key=lambda pair: (*_rank(pair[1], in_money=in_money), pair[1].title))
    works, rows = [work for work, _ in pairs], [row for _, row in pairs]

    free = workload.by_gpu_model(x for x in history.accounts if x.holder.key.workload is None)
    free_hours = {model: float(each.seconds.sum()) / HOUR for model, each in free.items()}
    fleet = Timeline.joined(each.timeline for each in history.accounts)
    models = {each.holder.key.gpu_model for each in history.accounts if each.labels}
    per_hour = {model: prices.per_hour(model) for model in sorted(models, key=str)}
    unpriced = [model for model, price in per_hour.items() if prices and price is None]
    unallocated = Totals(
        gpu_hours=float(sum(free_hours.values())) if models else None,
        cost=prices.cost(free_hours) if models else None,
        reclaimable_gpu_hours=0.0 if models else None,
        reclaimable_cost=prices.cost({}),
    )
    totals = added_up([*rows, unallocated])
    totals["energy_kwh"] = workload.energy_kwh(fleet)
    namespaces = (
        NamespaceRow(cluster=cluster, namespace=name, **added_up(some))
        for (cluster, name), some in grouped(rows, lambda x: (x.cluster, x.namespace)).items()
    )
    return FleetReport(
        source=history.source,
        simulated=history.simulated,
        partial=history.partial,
        start=history.start,
        end=history.end,
        step_seconds=history.step_seconds,
        period_seconds=history.period_seconds,
        unallocated_gpu_hours=unallocated.gpu_hours,
        unallocated_cost=unallocated.cost,
        hours={
            x: sum((row.hours[x] or 0 for row in rows), 0.0) if models else None for x in Regime
        },
        workloads=tuple(rows),
        would_have_fired=alerts.would_have_fired(pairs),
        quiet_values=alerts.quiet_values(works),
        data_gaps=(*history.gaps, *data_gaps(works, fleet, unpriced)),
        periods=Periods.of_all(workload.on_one_axis(history.accounts), history.period_seconds),
        covered_seconds=history.covered_seconds,
        gpus=history.gpus or None,
        currency=prices.currency,
        prices={x or "": price for x, price in per_hour.items() if price is not None},
        namespaces=tuple(sorted(namespaces, key=lambda each: -(each.gpu_hours or 0))),
        logs=history.logs,
        **totals,
    )


def _curves(names: Iterable[WorkloadId], history: History) -> dict[WorkloadId, list[WorkloadKey]]:
    """Those of each workload, the busiest first."""
    tokens = {
        key: sum(float(np.nansum(each.load.tokens_per_second)) for each in replicas)
        for key, replicas in history.replicas.items()
    }
    named, curves = grouped(names, lambda each: each[1:]), defaultdict(list)
    for key in sorted(tokens, key=lambda each: -tokens[each]):
        # The engines' series may lack the cluster's label that the GPUs' series have.
        found = [x for x in named.get(key[1:3], []) if key.cluster in (None, x.cluster)]
        if len(found) == 1:
            curves[found[0]].append(key)
    return curves


def _rank(row: WorkloadRow, *, in_money: bool) -> tuple[float, ...]:
    money = (row.saving_cost or 0.0) * in_money
    return tuple(-round(each, 9) for each in (money, row.saving_gpu_hours, row.gpu_hours or 0))


def added_up(rows: Sequence[Totals]) -> dict[str, Any]:
    """The fields of `Totals`. A cost is known only if all of its hours have a price."""
    totals = {"energy_kwh": total((row.energy_kwh for row in rows), None)}
    for part in ("", "reclaimable_", "spare_"):
        hours, cost = f"{part}gpu_hours", f"{part}cost"
        totals[hours] = total((getattr(row, hours) for row in rows), None)
        costs = [getattr(row, cost) for row in rows if getattr(row, hours) is not None]
        totals[cost] = None if None in costs else total(costs, None)
    return totals
