"""Tests of the shipped rules, from what each node does minute by minute.

case = Case({"a": {0: node(SERVING), 20: node(REGRESSED)}})
case.silent("GpuDecodeDramLow", until=25)
case.firing("GpuDecodeDramLow", 35, 50, workload="chat")
case.run(tmp_path)
"""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from urllib.parse import urlencode

import numpy as np

from gpu_regime.core.decode.records import BATCH_BUCKETS
from gpu_regime.core.regime.records import Regime
from gpu_regime.server.metrics.collector import CATALOGUE
from tests.support import rulers
from tests.support.prometheus import in_seconds, shipped_rules
from tests.support.tapes import PER_MINUTE, SCRAPE_SECONDS

H100 = "NVIDIA H100 80GB HBM3"
_UNRECORDED = {"GpuReplicaSlow", "GpuWorkloadSaturated"}
_OWN_LABELS = {metric.name: set(metric.labels) for metric in CATALOGUE}


@dataclass(frozen=True)
class Gpu:
    workload: str = "chat"
    namespace: str = "prod"
    revision: str = "v1"
    model: str = "llama"
    name: str = H100
    mig: tuple[int, int, str] | None = None  # its parent's index, its instance id and its profile
    up: bool = True
    regime: str = "memory"
    advice: str | None = None
    dram: float = 0.78
    compute: float | None = 0.1
    threshold: float = 0.7
    batch: str = "3-11"
    step_seconds: float | None = 0.01
    tokens_per_second: float | None = None
    judged: float = 1.0  # share of time
    busy: float | None = 1.0  # likewise; None with no engine
    blind: str | None = None
    stalled: bool = False
    throttled: tuple[str, float] = ("thermal", 0.0)
    in_test: bool = False
    unrestored: bool = False

    but = replace


@dataclass(frozen=True)
class Node:
    gpus: tuple[Gpu, ...] = ()
    pod: int | None = 1  # another number is a new pod; None is a static target
    process: int = 1  # another number resets the counters
    labels: tuple[tuple[str, str], ...] = ()
    answers: bool = True
    expected: int | str | None = "all"
    released: bool = False
    sampling: bool = True
    journal_damaged: bool = False
    reloaded: bool = True
    source_down: str | None = None
    dropped: str | None = None  # a metric that relabelling removes

    but = replace


SERVING = Gpu()
REGRESSED = Gpu(revision="v2", regime="latency", dram=0.18, compute=0.03, step_seconds=0.04)
IDLE = Gpu(regime="idle", dram=0.0, compute=0.0, judged=0.0, busy=0.0)
TRAINING = Gpu("train", model="", regime="compute", dram=0.3, busy=None, blind="no_engine")
GONE = None  # the target has left service discovery


def node(*gpus, **others):
    return Node(gpus, **others)


def _gpu_rows(gpu):
    """(name, own labels, value). A counter's value is its rate."""
    owner = {"workload_namespace": gpu.namespace, "workload": gpu.workload, "engine": "vllm"}
    yield "workload_info", owner | {"revision": gpu.revision, "model": gpu.model}, 1
    yield "decode_dram_threshold_ratio", {}, gpu.threshold
    if gpu.mig:
        yield "mig_info", {"profile": gpu.mig[2]}, 1
    if not gpu.up:
        return
    for regime in Regime:
        yield "state_seconds_total", {"regime": regime.value}, regime == gpu.regime
    yield "state", {"regime": gpu.regime}, 1
    yield "advice_info", {"advice": gpu.advice}, gpu.advice and 1
    yield "engine_info", {"engine_id": gpu.workload}, None if gpu.busy is None else 1
    yield "dram_active_ratio", {}, gpu.dram
    yield "compute_active_ratio", {}, gpu.compute
    yield "decode_observable", {}, gpu.blind is None
    yield "decode_unobservable_info", {"reason": gpu.blind}, gpu.blind and 1
    yield "engine_busy_seconds_total", {}, gpu.busy
    yield "engine_generated_tokens_total", {}, gpu.tokens_per_second
    yield "engine_stalled", {}, None if gpu.busy is None else gpu.stalled
    for batch in [] if gpu.blind else BATCH_BUCKETS if gpu.step_seconds else ["unknown"]:
        seconds = gpu.judged if batch in (gpu.batch, "unknown") else 0
        yield "decode_seconds_total", {"batch": batch}, seconds
        yield "decode_dram_active_seconds_total", {"batch": batch}, seconds * gpu.dram
        yield (
            "decode_steps_total",
            {"batch": batch},
            gpu.step_seconds and seconds / gpu.step_seconds,
        )


def _device_rows(gpu):
    yield "gpu_up", {}, gpu.up
    yield "gpu_info", {"name": gpu.name, "driver": "570"}, 1
    yield "perturbation_active", {}, gpu.in_test
    yield "perturbation_restore_pending", {}, gpu.unrestored
    yield "throttled_seconds_total", {"reason": gpu.throttled[0]}, gpu.throttled[1]


def _node_rows(state, physical, seconds):
    yield "build_info", {"version": "1", "mode": "live"}, 1
    yield "gpus_expected", {}, physical if state.expected == "all" else state.expected
    yield "nvml_released", {}, state.released
    yield "perturbation_journal_damaged", {}, state.journal_damaged
    yield "config_last_reload_successful", {}, state.reloaded
    yield "source_up", {"source": state.source_down}, 0 if state.source_down else None
    if state.gpus:
        yield "last_sample_timestamp_seconds", {}, seconds if state.sampling else 1


def _selector(name, labels):
    return rulers.selector_of(labels | {"__name__": name})


def _scrape(name, state, seconds):
    """{series: value}, with the labels that the chart's PodMonitor gives, or a static target's."""
    target = {"job": "gpus", "instance": f"{name}:10940"}
    if state.pod:
        pod = {"pod": f"gpu-regime-{name}-{state.pod}", "namespace": "gpu", "container": "exporter"}
        target = {"job": "gpu-regime", "node": name, "instance": f"{name}.{state.pod}:10940"} | pod
    target |= dict(state.labels)
    page = {_selector("up", target): state.answers}
    things, parents = [], set()
    for index, gpu in enumerate(state.gpus):
        parent = gpu.mig[0] if gpu.mig else index
        parents.add(parent)
        device = {"uuid": f"GPU-{name}-{parent}", "gpu": str(parent)}
        own = device | {"gpu_instance_id": gpu.mig and gpu.mig[1]}
        things += [(device, _device_rows(gpu)), (own, _gpu_rows(gpu))]
    things.append(({}, _node_rows(state, len(parents), seconds)))
    for base, rows in things if state.answers else ():
        for metric, labels, value in rows:
            assert _OWN_LABELS[f"gpu_regime_{metric}"] == labels.keys(), metric
            if value is not None and metric != state.dropped:
                page[_selector(f"gpu_regime_{metric}", target | base | labels)] = value
    return page


def _play(name, timeline, scrapes):
    samples = defaultdict(lambda: np.full(scrapes, np.nan))
    totals, process, pages = defaultdict(float), None, {}
    for number in range(scrapes):
        seconds = number * SCRAPE_SECONDS
        state = timeline.get(max((at for at in timeline if at * 60 <= seconds), default=None))
        if state is GONE:
            continue
        if process != state.process:
            process, totals = state.process, defaultdict(float)
        if state not in pages:
            pages[state] = _scrape(name, state, "now")
        for series, value in pages[state].items():
            totals[series] += value * SCRAPE_SECONDS if "_total{" in series else 0
            reading = seconds if value == "now" else value
            samples[series][number] = totals[series] if "_total{" in series else reading
    return samples


def _is_fed(rule, there):
    """Whether the rule reads any of the names in `there`, to which it then adds its own."""
    if is_fed := bool(rulers.reads(rule) & there):
        there.add(rule.get("record"))
    return is_fed


def _view_of(labels):
    names = {"cluster": "cluster", "namespace": "workload_namespace", "workload": "workload"}
    query = urlencode({key: labels.get(label, "") for key, label in names.items()})
    return f"http://localhost:10941/?{query}"


def _labels_to_add(series):
    if os.environ.get("RULER_LABELS") == "none":
        return {}
    has_clusters = any("cluster=" in each for each in series)
    return {"namespace": "watch", "project_id": "p"} | ({} if has_clusters else {"cluster": "c"})


def _with_retention(expr, retention):
    """The expression as it would read a store that keeps no more than that."""
    if retention is None:
        return expr

    def bounded(found):
        if in_seconds(found[2]) < in_seconds(retention):
            return found[0]
        return f"[{retention}" if found[1] == "[" else "offset 999d"

    return re.sub(r"(\[|offset )(\d+[smhd])", bounded, expr)


class Case:
    """`nodes` is {name: {from this minute: Node}}, and `others` {series: {minute: value}}.

    `played` holds further series, as tests.support.tapes.play gives them. The ruler adds labels to
    all that it records, as those of OpenShift and Google do, unless $RULER_LABELS is "none".
    """

    def __init__(self, nodes, others=None, *, played=None, every_minutes=1, retention=None):
        self._retention = retention
        self._nodes, self._others = nodes, others or {}
        self._played = {} if played is None else played
        self._every = round(every_minutes * 60)
        self._queries, self._alerts, self._names, self._end = [], [], set(), 0

    def expect(self, expr, minute, value):
        self._end = max(self._end, minute)
        self._queries.append((expr, minute, value))

    def silent(self, alert, until, since=0, **labels):
        """No such alert fires at any time from `since` to `until`."""
        found = f"count_over_time({self._firing(alert, labels)}[{(until - since) * 60 + 1}s])"
        self.expect(f"count({found}) or vector(0)", until, 0)

    def firing(self, alert, since, until, count=1, **labels):
        """Exactly `count` such alerts fire, each at every evaluation from `since` to `until`."""
        evaluations = until * 60 // self._every - (since * 60 - 1) // self._every
        found = f"count_over_time({self._firing(alert, labels)}[{(until - since) * 60 + 1}s])"
        self.expect(f"count({found})", until, count)
        self.expect(f"min({found})", until, evaluations)

    def reads(self, alert, minute, labels, summary, description):
        self._names.add(alert)
        self._end = max(self._end, minute)
        text = {"summary": summary, "description": description}
        text |= {"dashboard_url": None} if "workload" in labels and "Straggler" not in alert else {}
        text["runbook_url"] = f"docs/runbooks.md#{alert.lower()}"
        expected = [{"exp_labels": dict(labels), "exp_annotations": text}]
        self._alerts.append({"alertname": alert, "eval_time": f"{minute}m", "exp_alerts": expected})

    def run(self, folder, ruler=None):
        """`ruler`, or else $RULER, is prometheus, late or vmalert.

        `late` runs the rules backwards, so that each sees only results of the evaluation before.
        """
        ruler = ruler or os.environ.get("RULER", "prometheus")
        series = self._series()
        groups = self._groups(series)
        added = _labels_to_add(series)
        # An operator's own rule records this one.
        for name in [each for each in series if each.startswith("gpu_regime_node_retired")]:
            values = series.pop(name)
            series[rulers.selector_of(rulers.labels_of(name) | added)] = values
        for rule in (rule for group in groups for rule in group["rules"]):
            rule["labels"] = rule.get("labels", {}) | added
            rule["expr"] = _with_retention(rule["expr"], self._retention)
        for check in self._alerts:
            (expected,) = check["exp_alerts"]
            # A text sees only the labels of the alert's own query.
            seen = expected["exp_labels"] | ({} if check["alertname"] in _UNRECORDED else added)
            expected["exp_labels"] |= added
            if "dashboard_url" in expected["exp_annotations"]:
                expected["exp_annotations"]["dashboard_url"] = _view_of(seen)
        if ruler == "vmalert":
            self._replay(folder, groups, series)
            return
        rules = rulers.in_order([rule for group in groups for rule in group["rules"]])
        queries = [
            {"expr": expr, "eval_time": f"{at}m", "exp_samples": [{"labels": "{}", "value": value}]}
            for expr, at, value in self._queries
        ]
        checks = {"promql_expr_test": queries, "alert_rule_test": self._alerts}
        read = set(rulers.SERIES.findall(str(rules)))
        series = {key: each for key, each in series.items() if key.partition("{")[0] in read}
        rulers.promtool(folder, rules[:: -1 if ruler == "late" else 1], self._every, series, checks)

    def _replay(self, folder, groups, series):
        for group in groups:
            if any("alert" in rule for rule in group["rules"]) or group["interval"] == "30s":
                group["interval"] = f"{self._every}s"
        start = rulers.start_for(series)
        # A running vmalert looks back by one interval.
        with rulers.victoria_metrics(folder, series, start, f"{self._every}s") as server:
            rulers.replay(folder, server, groups, start, start + self._end * 60)
            wrong = []
            for expr, minute, value in self._queries:
                found = server.query(expr, time=start + minute * 60, step=self._every)
                if (got := [float(each["value"][1]) for each in found]) != [value]:
                    wrong.append(f"{expr} at {minute}m is {got}, not {value}")
        assert not wrong, "\n".join(wrong)

    def _firing(self, alert, labels):
        self._names.add(alert)
        return _selector("ALERTS", {"alertname": alert, "alertstate": "firing"} | labels)

    def _groups(self, series):
        """The alerts in question and all that they rest on, as shipped and in their order.

        A rule that reads nothing that exists here would record nothing, and is left out.
        """
        groups = shipped_rules()["groups"]
        rules = [rule for group in groups for rule in group["rules"]]
        assert self._names <= {rule.get("alert") for rule in rules}
        there = {each.partition("{")[0] for each in series}
        alive = [rule for rule in rulers.in_order(rules) if _is_fed(rule, there)]
        wanted = {name for expr, *_ in self._queries for name in rulers.reads({"expr": expr})}
        kept = []
        for rule in reversed(alive):
            if rule.get("alert") in self._names or rule.get("record") in wanted:
                kept.append(rule)
                wanted |= rulers.reads({"expr": rule["expr"] + " " + str(rule.get("annotations"))})
        return [each | {"rules": [r for r in each["rules"] if r in kept]} for each in groups]

    def _series(self):
        scrapes = self._end * PER_MINUTE + 1
        minute = np.arange(scrapes) / PER_MINUTE
        samples = {series: np.full(scrapes, np.nan) for series in self._others}
        for series, timeline in self._others.items():
            for since, value in sorted(timeline.items()):
                samples[series][minute >= since] = np.nan if value is GONE else value
        for name, timeline in self._nodes.items():
            samples |= _play(name.partition("#")[0], timeline, scrapes)
        return samples | self._played
