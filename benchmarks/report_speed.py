"""Times `gpu-regime report` on a large simulated fleet in real servers, and shows its peak memory.

    python -m benchmarks.report_speed [prometheus | victoria-metrics]...

Each server is given 7 days of 528 GPUs and their engines, scraped every 30 s: about 120 million
samples, which takes minutes. The exit status is 1 if a target is missed.
"""

import contextlib
import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import cpu_seconds, peak_mebibytes
from benchmarks.remote_write import field, varint
from gpu_regime.demo.fleet import Fleet
from tests.support.history import SERVERS, START, empty_server, rows_of, scraped, truth
from tests.support.waiting import wait_until

COPIES = 11
DAY_SECONDS = 86400
END = START + 7 * DAY_SECONDS
SCRAPE_SECONDS = 30
FLEET = Fleet(START, END)
# These labels get the copy's number, so that each copy is other GPUs and other workloads.
RENAMED = ("UUID", "Hostname", "namespace", "exported_namespace")


def write_request(series):
    """Remote write's protobuf, as one uncompressed Snappy block."""
    stamps = {}
    parts = []
    for (name, labels), points in series.items():
        for at, _ in points:
            stamps[at] = stamps.get(at) or b"\x10" + varint(1000 * at)
        samples = b"".join(
            field(2, b"\x09" + struct.pack("<d", value) + stamps[at]) for at, value in points
        )
        for copy in range(COPIES):
            own = {key: f"{value}-{copy}" if key in RENAMED else value for key, value in labels}
            pairs = sorted((own | {"__name__": name, "copy": str(copy)}).items())
            head = (
                field(1, field(1, key.encode()) + field(2, text.encode())) for key, text in pairs
            )
            parts.append(field(1, b"".join(head) + samples))
    body = b"".join(parts)
    return varint(len(body)) + b"\xfc" + struct.pack("<I", len(body) - 1) + body


def load(server):
    """Counters start again each hour, which no more disturbs a rate than a restart does."""
    for start in range(START, END, 3600):
        hour = scraped(FLEET, SCRAPE_SECONDS, start, start + 3600)
        server.post("api/v1/write", write_request(hour))

    def is_loaded():
        getattr(server, "flush", lambda: None)()
        return len(server.query("DCGM_FI_DEV_GPU_UTIL", time=END)) >= 47 * COPIES

    wait_until(is_loaded, "the server to hold the last hour")


def measure(server, days, *options):
    span = ["--since", f"{days}d", "--until", str(END)]
    command = [sys.executable, "-m", "gpu_regime", "report", "--json", *span, *options]
    command += ["--prometheus", f"http://{server.address}"]
    began, server_began = time.monotonic(), cpu_seconds(server.process.pid)
    with tempfile.TemporaryFile() as output, subprocess.Popen(command, stdout=output) as process:
        # The peak that wait4 gives includes this process's memory, from before the exec.
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with contextlib.suppress(TypeError):  # it has just exited
                mebibytes = peak_mebibytes(process.pid)
            time.sleep(0.02)
        seconds, (_, status, usage) = time.monotonic() - began, ended
        output.seek(0)
        if status or (report := json.load(output))["partial"]:
            sys.exit("report failed")
    gpus = report["gpu_hours"] / 24 / days
    print(
        f"  {gpus:4.0f} GPUs {days:4g} d  step {report['step_seconds']:5.0f} s  {seconds:5.1f} s  "
        f"{usage.ru_utime + usage.ru_stime:5.1f} s of CPU  {mebibytes:4.0f} MiB  "
        f"and {cpu_seconds(server.process.pid) - server_began:.1f} s of the server's CPU"
    )
    return seconds, mebibytes, report


def print_errors(report):
    hours, dram = truth(FLEET, SCRAPE_SECONDS)
    rows = {
        (space[:-2], name): row
        for (space, name), row in rows_of(report).items()
        if space.endswith("-0")
    }
    worst_hours = max(
        abs(each - hours[key][regime]) / hours[key].total()
        for key, row in rows.items()
        for regime, each in row["hours"].items()
    )
    worst_dram = max(abs(rows[key]["decode_dram_active_ratio"] - dram[key]) for key in dram)
    print(
        f"  worst error: {worst_hours:.1%} of a workload's hours, "
        f"{100 * worst_dram:.1f} points of dram%"
    )


def run(kind):
    print(kind)
    with tempfile.TemporaryDirectory() as folder, empty_server(kind, Path(folder)) as server:
        load(server)
        seconds, mebibytes, report = measure(server, 7)
        print_errors(report)
        tenths = [measure(server, 0.7), measure(server, 7, "--selector", "copy=0")]
    return (
        seconds <= 60
        and mebibytes <= 300
        and all(seconds <= 12 * each[0] and mebibytes <= 2 * each[1] for each in tenths)
    )


if __name__ == "__main__":
    met = [run(each) for each in sys.argv[1:] or SERVERS]
    sys.exit(None if all(met) else "a target was missed")
