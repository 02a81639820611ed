"""What our daemon measured of a revision: regimes, energy, and decode without prefill."""

import math
from collections import defaultdict

from gpu_regime.core.decode.records import BatchTotals, TokenTotals
from gpu_regime.core.gpus import DeviceTotals
from gpu_regime.core.profile.records import Label, LabelSums, Sums
from gpu_regime.core.regime.records import Regime
from gpu_regime.fleet.curve.load import WorkloadKey
from gpu_regime.fleet.prometheus.client import Client, all_of
from gpu_regime.fleet.prometheus.labels import CLUSTER_LABELS, cluster_of
from gpu_regime.fleet.prometheus.target import TimeRange, matcher
from gpu_regime.fleet.serving.own_series import OWNERS

_CLUSTER = ",".join(CLUSTER_LABELS)
_GPU = f"{_CLUSTER},instance,uuid,gpu_instance_id"
_MOST_PERIODS = 240
_SHORTEST_PERIOD_SECONDS = 60
# A rate needs two samples, also from a target that is scraped once a minute.
_SHORTEST_RANGE_SECONDS = 130
_COUNTERS = {
    "regime": "gpu_regime_state_seconds_total",
    "joules": "gpu_regime_energy_joules_total",
    "generated": "gpu_regime_engine_generated_tokens_total",
    "judged_seconds": "gpu_regime_decode_seconds_total",
    "dram_seconds": "gpu_regime_decode_dram_active_seconds_total",
    **{name: f"gpu_regime_engine_decode_{name}_total" for name in TokenTotals.__struct_fields__},
}


async def read_sums(client: Client, key: WorkloadKey, revision: str, span: TimeRange) -> list[Sums]:
    """For each period. The server adds up its GPUs, however many they are."""
    step = max(math.ceil((span.end - span.start) / _MOST_PERIODS), _SHORTEST_PERIOD_SECONDS)
    times = range(math.ceil(span.start / step + 1) * step, int(span.end) + 1, step)
    window = f"[{max(step, _SHORTEST_RANGE_SECONDS)}s]"
    names = {"workload_namespace": key.namespace or "", "workload": key.workload}

    def holders(*matchers: str) -> str:
        seen = f"count_over_time({client.select(*OWNERS.names, *matchers)}{window})"
        return f"count by ({_GPU}) (group by ({_GPU},workload,revision) ({seen}))"

    # A GPU that changed hands within the window would make each revision look like the other.
    own = holders(*(matcher(*each) for each in (names | {"revision": revision}).items()))
    gpus = f"({own} and {holders()} == 1)"
    tables = await all_of(
        client.table(
            f"sum by ({_CLUSTER},regime,batch) (max by ({_GPU},regime,batch) "
            f"(rate({client.select(metric)}{window})) and on ({_GPU}) {gpus})",
            times,
        )
        for metric in _COUNTERS.values()
    )
    periods: dict[int, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for name, table in zip(_COUNTERS, tables, strict=True):
        for labels, rates in zip(*table, strict=True):
            label = labels.get("regime") or labels.get("batch", "")
            for at, rate in zip(times, rates.tolist(), strict=True):
                if rate > 0 and cluster_of(labels) == key.cluster:
                    periods[at][name][label] = rate * step
    return [*map(_sums, periods.values())]


def _sums(read: dict[str, dict[str, float]]) -> Sums:
    more = TokenTotals.__struct_fields__[1:]
    return Sums(
        {Label(x): LabelSums(read["regime"][x]) for x in Regime if x in read["regime"]},
        DeviceTotals(read["joules"].get("")),
        {
            batch: BatchTotals(seconds, read["dram_seconds"].get(batch, 0.0))
            for batch, seconds in read["judged_seconds"].items()
        },
        {
            batch: TokenTotals(seconds, *(read[name].get(batch) for name in more))
            for batch, seconds in read["seconds"].items()
        },
        read["generated"].get(""),
    )
