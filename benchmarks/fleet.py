"""Times the rules and dashboards in a real Prometheus that holds a simulated fleet's series.

    python -m benchmarks.fleet [GPUS]

Every node is the demo's, so nearly every GPU on it belongs to another workload. History goes in by
remote write: an hour of the exporters' series, and of each recorded series as much as is read, up
to 14 days. The exit status is 1 if a group takes over a third of its interval, or a panel 2 s.
"""

import os
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.remote_write import series, write
from gpu_regime.demo.jobs import GPU_COUNT
from gpu_regime.server.node_report import Mode, NodeReport
from tests.support import rulers
from tests.support.daemon import Metrics
from tests.support.dashboards import Viewer
from tests.support.demo import demo_observations, snapshots
from tests.support.metrics_page import render
from tests.support.prometheus import RULES_PATH, Prometheus, in_seconds, shipped_rules
from tests.support.tapes import SCRAPE_SECONDS as REPLAY_SCRAPE_SECONDS
from tests.support.waiting import wait_until

PANEL_SECONDS = 2.0
INTERVAL_SHARE = 1 / 3
SCRAPE_SECONDS = 15
HOUR = 3600
# So that there are 240 workloads of the demo's six kinds.
WORKLOADS_OF_A_KIND = 40
# Each dashboard's default range, and the step that Grafana picks for a panel 1,000 pixels wide.
VIEWS = {"fleet": (6 * HOUR, 20), "gpu": (HOUR, 15), "decode": (HOUR, 15)}
# Raw series run on past the present, for the rules to evaluate while they are timed.
AHEAD_SECONDS = 900
# Prometheus takes no sample more than an hour older than its newest.
SLICE_SECONDS = 3000
FLAGS = ["--web.enable-remote-write-receiver", "--web.enable-lifecycle", "--query.timeout=10m"]
GROUPS = shipped_rules()["groups"]


def demo_node():
    """(labels, value, rate) for each series that the chart's PodMonitor would store."""

    def page(snapshot):
        text = render(NodeReport(Mode.DEMO, snapshot))[0].decode()
        return {
            (each.name, tuple(each.labels.items())): each.value for each in Metrics(text).samples
        }

    played = snapshots(demo_observations(91))
    before, after = page(played[60]), page(played[90])
    after["up", ()] = 1
    target = {"job": "gpu-regime", "namespace": "gpu-regime", "container": "exporter"}
    target |= {"node": "node", "pod": "gpu-regime", "instance": "node:10940"}
    for (name, pairs), value in after.items():
        moving = name.endswith(("_total", "_timestamp_seconds"))
        rate = (value - before.get((name, pairs), 0)) / 30 if moving else 0.0
        yield {"__name__": name} | target | dict(pairs), value, rate


def fleet_service(node):
    """The series that the rules read of the fleet service, for that node's serving workloads."""
    healthy = {"slower": 0, "slowdown_ratio": 1.01, "rollout_slowdown_ratio": 1.01}
    healthy |= {"judged": 1, "stale": 0, "saturated": 0, "requests_per_second": 5.5}
    serving = {
        (labels["workload_namespace"], labels["workload"])
        for labels, *_ in node
        if labels["__name__"] == "gpu_regime_workload_info" and labels["engine"]
    }
    for namespace, workload in serving:
        labels = {"job": "gpu-regime-fleet", "workload_namespace": namespace, "workload": workload}
        for name, value in healthy.items():
            yield {"__name__": f"gpu_regime_workload_{name}"} | labels, value, 0.0


def recorded_from(folder, node):
    """What the rules make of that node after an hour, with the interval of each."""
    seconds = np.arange(0, HOUR + 600, REPLAY_SCRAPE_SECONDS)
    played = {rulers.selector_of(labels): value + rate * seconds for labels, value, rate in node}
    start = rulers.start_for(played)
    with rulers.victoria_metrics(folder, played, start) as server:
        rulers.replay(folder, server, GROUPS, start, start + int(seconds[-1]))
        for group in GROUPS:
            for name in filter(None, (rule.get("record") for rule in group["rules"])):
                for row in server.query(f"last_over_time({name}[5m])", time=start + seconds[-1]):
                    labels = row["metric"] | {"__name__": name}
                    yield labels, float(row["value"][1]), in_seconds(group["interval"])


def copies(labels, nodes):
    """For each node, or for each workload of its kind if the series names no node."""
    of_a_node = {"node", "instance"} & labels.keys()
    for number in range(nodes if of_a_node else min(nodes, WORKLOADS_OF_A_KIND)):
        own = dict.fromkeys(
            ("node", "instance", "pod", "uuid", "workload_pod", "engine_id"), number
        )
        own["workload"] = (
            None if labels.get("workload") == "(none)" else number % WORKLOADS_OF_A_KIND
        )
        yield {k: f"{v}-{own[k]}" if v and own.get(k) is not None else v for k, v in labels.items()}


def history_seconds():
    """How far back each recorded series is read."""
    back = defaultdict(lambda: HOUR)
    for name, span in re.findall(r"([\w:]+)\[(\d+\w)\]", RULES_PATH.read_text()):
        back[name] = max(back[name], in_seconds(span))
    for part in ("seconds", "dram_active_seconds", "steps"):
        back[f"batch:gpu_regime_decode_{part}:rate2m"] = 48 * HOUR
    for name in ("state_seconds:rate2m", "advice:gpus"):
        back[f"node_workload:gpu_regime_{name}"] = VIEWS["fleet"][0]
    return back


class History:
    def __init__(self, folder, nodes):
        node, back = list(demo_node()), history_seconds()
        node += list(fleet_service(node))
        self.scraped = [series(each, *rest) for one, *rest in node for each in copies(one, nodes)]
        self.recorded = defaultdict(list)  # by seconds back, and seconds between samples
        for labels, value, interval in recorded_from(folder, node):
            some = self.recorded[back[labels["__name__"]], interval]
            some += [series(each, value) for each in copies(labels, nodes)]
        self._began = int(time.time())
        self._sent = {}

    def send(self, prometheus, ahead=0):
        """Whatever is missing up to the present. Scraped series go `ahead` seconds further."""
        parts = {(HOUR, SCRAPE_SECONDS): self.scraped} | self.recorded
        for key in parts:
            self._sent.setdefault(key, self._began - key[0])
        until = min(self._sent.values())
        while True:
            now = int(time.time())
            until = min(until + SLICE_SECONDS, now)
            for (back, step), some in parts.items():
                end = until + ahead * (until == now and some is self.scraped)
                if len(times := np.arange(self._sent[back, step], end, step)):
                    write(prometheus, some, times, self._began - back)
                    self._sent[back, step] = times[-1] + step
            if until == now:
                return now


def own_figure(prometheus, name):
    return float(re.search(rf"^{name} (.*)", prometheus.get("metrics"), re.MULTILINE)[1])


def timed(prometheus, work):
    """(seconds, the server's CPU seconds): the median of three rounds."""
    rounds = []
    for _ in range(3):
        cpu, began = own_figure(prometheus, "process_cpu_seconds_total"), time.perf_counter()
        work()
        seconds = time.perf_counter() - began
        rounds.append((seconds, own_figure(prometheus, "process_cpu_seconds_total") - cpu))
    return tuple(map(statistics.median, zip(*rounds, strict=True)))


def time_queries(prometheus, group, at):
    """A group's queries alone, whose CPU time says the same on a busy machine."""
    exprs = [f"count({rule['expr']})" for rule in group["rules"]]
    return timed(prometheus, lambda: [prometheus.query(each, time=at) for each in exprs])[1]


def time_ruler(prometheus, folder):
    """{group: [seconds]}, with all of them running and writing their results."""
    (folder / "rules.yaml").write_text(RULES_PATH.read_text())
    prometheus.post("-/reload")
    seen = {group["name"]: {} for group in GROUPS}

    def enough():
        time.sleep(5)
        for group in prometheus.api("rules", type="record")["groups"]:
            if group["evaluationTime"]:
                seen[group["name"]][group["lastEvaluation"]] = group["evaluationTime"]
        return all(seen.values()) and max(map(len, seen.values())) >= 8

    wait_until(enough, "every group's evaluation", AHEAD_SECONDS)
    assert not prometheus.failed_rules(), prometheus.failed_rules()
    return {name: list(each.values()) for name, each in seen.items()}


def time_panels(prometheus, name, end):
    """{title: (seconds, CPU seconds)} for a panel's queries, one after another."""
    seconds, step = VIEWS[name]
    viewer = Viewer(prometheus, name, end - seconds, end, step)
    return {
        title + ("" if any(viewer.panel(title)) else " (empty)"): timed(
            prometheus, lambda title=title: viewer.panel(title)
        )
        for title in (panel["title"] for panel in viewer.dashboard["panels"])
    }


def main(gpu_count=10_000):
    sys.stdout.reconfigure(line_buffering=True)
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        history, folder = History(Path(scratch), gpu_count // GPU_COUNT), Path(scratch, "fleet")
        recorded = sum(map(len, history.recorded.values()))
        print(f"{gpu_count} GPUs: {len(history.scraped)} scraped series, {recorded} recorded")
        with Prometheus(folder, {}, {}, flags=FLAGS) as prometheus:
            end = history.send(prometheus)
            cpu = {group["name"]: time_queries(prometheus, group, end) for group in GROUPS}
            for name in VIEWS:
                print(
                    f"\nThe {name} dashboard over {VIEWS[name][0] // HOUR} h: seconds, CPU seconds"
                )
                for title, (seconds, used) in time_panels(prometheus, name, end).items():
                    print(f"  {seconds:5.2f} {used:5.2f}  {title}")
                    missed |= seconds >= PANEL_SECONDS
            history.send(prometheus, AHEAD_SECONDS)
            runs = time_ruler(prometheus, folder)
            memory = own_figure(prometheus, "process_resident_memory_bytes") / 2**30

    print("\nRule groups: median seconds, slowest, CPU seconds of the queries alone, interval")
    for group in GROUPS:
        name, median = group["name"], statistics.median(runs[group["name"]])
        figures = f"{median:5.2f} {max(runs[name]):5.2f} {cpu[name]:5.2f}"
        print(f"  {figures} {group['interval']:>5}  {name}")
        missed |= median > INTERVAL_SHARE * in_seconds(group["interval"])
    cores = sum(cpu[group["name"]] / in_seconds(group["interval"]) for group in GROUPS)
    print(f"\nThe rules' queries take {cores:.3f} of a core")
    print(f"Prometheus's resident memory: {memory:.1f} GiB")
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[1]:.1f}")
    return missed


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
