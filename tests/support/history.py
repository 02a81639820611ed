"""Loads series into a real Prometheus or VictoriaMetrics, and runs `report` on them."""

import contextlib
import json
import subprocess
from collections import Counter, defaultdict

from click.testing import CliRunner

from gpu_regime.cli.report import command
from gpu_regime.demo.fleet_series import readings
from gpu_regime.fleet.prometheus.store import is_counter
from tests.support.components import program
from tests.support.prometheus import Prometheus, VictoriaMetrics
from tests.support.waiting import wait_until

# Midnight in UTC, long enough ago for any clock. VictoriaMetrics drops samples from the future.
START = 1_750_032_000
SERVERS = ("prometheus", "victoria-metrics")


def new_series():
    """{(metric, ((label, value), ...)): [(Unix time, value), ...]}"""
    return defaultdict(list)


def scraped(fleet, seconds, start=None, end=None):
    """What scraping the simulated fleet this often would have stored."""
    series = new_series()
    for at in range((start or fleet.start) + seconds, (end or fleet.end) + 1, seconds):
        for name, labels, value in readings(fleet, at):
            points = series[name, labels]
            if is_counter(name):
                points.append((at, round(value * seconds + (points[-1][1] if points else 0), 3)))
            else:
                points.append((at, value))
    return series


def truth(fleet, seconds):
    """GPU-hours by regime and decode dram%, by (namespace, workload). None is the unallocated."""
    hours, decode, dram = defaultdict(Counter), Counter(), Counter()
    for at in range(fleet.start + seconds, fleet.end + 1, seconds):
        for slot, (pods, activity) in fleet.uses(at):
            share = int(slot.profile[0]) / 7 if slot.profile else 1 / max(len(pods), 1)
            for key in [(pod.namespace, pod.workload) for pod in pods] or [None]:
                hours[key][activity.regime] += share * seconds / 3600
                if activity.serving and activity.serving.batch:
                    decode[key] += 1
                    dram[key] += activity.serving.decode_dram_ratio
    return hours, {key: dram[key] / count for key, count in decode.items()}


def empty_server(kind, folder, *flags):
    if kind == "victoria-metrics":
        return VictoriaMetrics(folder, "-retentionPeriod=100y", *flags)
    flags = ("--storage.tsdb.retention.time=100y", "--web.enable-remote-write-receiver", *flags)
    return Prometheus(folder, {}, {"groups": []}, flags=flags)


@contextlib.contextmanager
def holding(kind, folder, series, *flags):
    """The URL of a server that has these series."""
    if kind == "prometheus":
        _backfill(folder, series)
    with empty_server(kind, folder, *flags) as server:
        if kind != "prometheus":
            _import(server, series)
        yield f"http://{server.address}"


def _import(server, series):
    def line(name, labels, points):
        times, values = zip(*points, strict=True)
        stamps = [round(1000 * at) for at in times]
        metric = {"__name__": name, **dict(labels)}
        return json.dumps({"metric": metric, "timestamps": stamps, "values": values})

    def is_whole():
        server.flush()
        found = server.api("series", **{"match[]": '{__name__=~".+"}', "start": START})
        return len(found) >= len(series)

    server.post("api/v1/import", "\n".join(line(*k, v) for k, v in series.items()).encode())
    wait_until(is_whole, "VictoriaMetrics to index the series")


def _backfill(folder, series):
    with (folder / "history.txt").open("w") as file:
        for (name, labels), points in series.items():
            pairs = ",".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in labels)
            file.writelines(f"{name}{{{pairs}}} {value} {at}\n" for at, value in points)
        file.write("# EOF\n")
    load = [program("promtool"), "tsdb", "create-blocks-from", "openmetrics"]
    # It reads the whole file again for each block, so ask for few.
    places = ["--max-block-duration=1000h", folder / "history.txt", folder / "data"]
    subprocess.run([*load, *places], check=True, capture_output=True)
    (folder / "history.txt").unlink()


def run_report(*arguments):
    """What it prints."""
    result = CliRunner().invoke(command, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def report_on(url, start, end, *arguments):
    span = ("--since", int(start), "--until", int(end))
    return json.loads(run_report("--prometheus", url, *span, "--json", *arguments))


def rows_of(report):
    return {(row["namespace"], row["workload"]): row for row in report["workloads"]}
