"""Runs rules over simulated series: in Prometheus's own ruler, or by vmalert's replay.

Series are {selector: an array with a value, or NaN, for each scrape from time 0}.
"""

import contextlib
import json
import math
import re
import subprocess
import time
from datetime import UTC, datetime

import numpy as np
import yaml

from benchmarks import remote_write
from deploy.rules.narrowing import SERIES
from tests.support.components import program
from tests.support.prometheus import VictoriaMetrics
from tests.support.tapes import SCRAPE_SECONDS

_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


def promtool(folder, rules, every_seconds, series, checks):
    """Evaluates all the rules in their order, and fails unless promtool's `checks` hold."""
    test = {
        "interval": f"{SCRAPE_SECONDS}s",
        "input_series": [{"series": name, "values": _cells(each)} for name, each in series.items()],
    }
    document = {
        "rule_files": ["rules.yaml"],
        "evaluation_interval": f"{every_seconds}s",
        "tests": [test | checks],
    }
    groups = {"groups": [{"name": "all", "rules": rules}]}
    (folder / "rules.yaml").write_text(yaml.dump(groups, Dumper=_DUMPER))
    (folder / "test.yaml").write_text(yaml.dump(document, Dumper=_DUMPER))
    _run([program("promtool"), "test", "rules", "test.yaml"], folder)


def _cells(values):
    cells = [f"{each:.4f}" if each == each else "_" for each in values.tolist()]
    for at in _ends(values):
        cells[at] = "stale"
    return " ".join(cells)


def _ends(values):
    """The scrapes at which the series has just gone, where a scraper marks it as stale."""
    return (np.flatnonzero(np.isnan(values[1:]) & ~np.isnan(values[:-1])) + 1).tolist()


def _run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stderr


def labels_of(selector):
    name, _, labels = selector.partition("{")
    pairs = re.findall(r'(\w+)=("(?:[^"\\]|\\.)*")', labels)
    return {"__name__": name} | {key: json.loads(value) for key, value in pairs}


def selector_of(labels):
    pairs = (
        f"{k}={json.dumps(str(v))}" for k, v in sorted(labels.items()) if v and k != "__name__"
    )
    return f"{labels['__name__']}{{{','.join(pairs)}}}"


def reads(rule):
    return set(SERIES.findall(rule["expr"]))


def in_order(rules):
    """The records in their order, and then the alerts, which may read a later group's records."""
    return sorted(rules, key=lambda rule: "alert" in rule)


def start_for(series):
    """A whole hour that leaves the last scrape in the past."""
    seconds = max(map(len, series.values())) * SCRAPE_SECONDS
    return int(time.time() - seconds - 600) // 3600 * 3600


@contextlib.contextmanager
def victoria_metrics(folder, series, start, staleness="5m"):
    """A running server that holds the series."""
    # A replay writes no staleness markers, and by default a sparse series would linger for hours.
    with VictoriaMetrics(folder, f"-search.maxStalenessInterval={staleness}") as server:
        for some in np.array_split(list(series), len(series) // 200 + 1):
            lines = (_as_json(name, series[name], start) for name in some)
            server.post("api/v1/import", "\n".join(lines).encode())
        # The import's format has no staleness markers.
        markers = b"".join(
            remote_write.stale_marker(labels_of(name), start + at * SCRAPE_SECONDS)
            for name, values in series.items()
            for at in _ends(values)
        )
        if markers:
            server.post("api/v1/write", remote_write.as_snappy(markers))
        server.flush()
        yield server


def _as_json(name, values, start):
    known = np.flatnonzero(~np.isnan(values))
    times = (start + known * SCRAPE_SECONDS) * 1000
    line = {"values": values[known].round(4).tolist(), "timestamps": times.tolist()}
    return json.dumps(line | {"metric": labels_of(name)})


def replay(folder, server, groups, start, end, alert_delay="1ms"):
    """vmalert evaluates each rule over the whole range, and writes the result to the server.

    That works only because no rule reads itself. A server takes a moment to show what it has been
    sent, so vmalert is run once for each depth of the rules. It exits without waiting long for
    its last writes, so a week of alerts needs an `alert_delay` after each rule.
    """
    depths, rounds = {}, {}
    for group in groups:
        for rule in group["rules"]:
            depth = 1 + max(depths.get(name, 0) for name in reads(rule))
            if "alert" in rule:
                depth = math.inf  # all in the last round, so that no other rule waits the delay
            depths[rule.get("record")] = depth
            # In a replay, an annotation cannot run a query.
            bare = {key: value for key, value in rule.items() if key != "annotations"}
            rounds.setdefault(depth, {}).setdefault(group["interval"], []).append(bare)
    url = f"http://{server.address}"
    since, until = (datetime.fromtimestamp(each, UTC).isoformat() for each in (start, end))
    for depth in sorted(rounds):
        some = [{"name": each, "interval": each, "rules": r} for each, r in rounds[depth].items()]
        (folder / "round.yaml").write_text(yaml.dump({"groups": some}, Dumper=_DUMPER))
        delay = alert_delay if depth == math.inf else "1ms"
        command = [program("vmalert"), "-rule=round.yaml", "-disableAlertgroupLabel"]
        command += [f"-datasource.url={url}", f"-remoteWrite.url={url}"]
        command += [f"-replay.timeFrom={since}", f"-replay.timeTo={until}"]
        # One query for the whole range, since `for` starts afresh in each.
        command += ["-replay.maxDatapointsPerQuery=30000", f"-replay.rulesDelay={delay}"]
        command += ["-replay.disableProgressBar", "-replay.ruleRetryAttempts=1"]
        command += ["-remoteWrite.flushInterval=1ms", "-httpListenAddr=127.0.0.1:0"]
        command += ["-remoteWrite.maxQueueSize=2000000"]
        command += ["-datasource.queryStep=0s"]  # each group's own interval
        log = _run(command, folder)
        assert "\terror\t" not in log, log[-3000:]
        server.flush()
