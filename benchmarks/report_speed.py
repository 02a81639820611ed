"""Times `gpu-regime report` on 5,040 simulated GPUs over 7 days, and shows its memory and error.

    python -m benchmarks.report_speed [--server prometheus] [--keep FOLDER] [--program COMMAND]

The server is given the GPUs' and 1,680 engines' series, scraped each minute: 540 million samples,
which take VictoriaMetrics four minutes of CPU and 1 GB of disk, and Prometheus far longer. With
--program, another release's `gpu-regime` is timed on them. It exits 1 if a target is missed.
"""

import argparse
import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.processes import cpu_seconds, peak_mebibytes
from benchmarks.remote_write import as_snappy, field, varint
from gpu_regime.demo.simulated_fleet import Fleet
from tests.support.history import SERVERS, START, empty_server, fleet_series, rows_of, truth
from tests.support.waiting import wait_until

END = START + 7 * 86400
SCRAPE_SECONDS = 60
# Seven fleets of 48 GPUs with noise of their own, each stored 15 times under other names.
FLEET, REPEATS = Fleet(START, END, copies=7), 15
RENAMED = ("UUID", "Hostname", "namespace", "exported_namespace", "instance")
TARGET_SECONDS, TARGET_MEBIBYTES = 60, 400
# Release 0.2.0's errors on the same samples, in a workload's hours, in a regime and in dram%.
TARGET_ERRORS = (0.0083, 0.008, 0.008)
LARGEST_REQUEST_BYTES = 16 << 20


def encoded(times, totals):
    """Each series as remote write's protobuf."""
    cells = np.zeros(len(times), [("head", "S3"), ("value", "<f8"), ("time", "V7")])
    cells["head"] = b"\x12\x10\x09"
    cells["time"] = [b"\x10" + varint(int(each) * 1000) for each in times]
    for name, labels, values in fleet_series(FLEET, times, totals):
        cells["value"] = values
        samples = cells[~np.isnan(values)].tobytes()
        for repeat in range(REPEATS if samples else 0):
            own = {k: f"{v}-r{repeat}" if k in RENAMED else v for k, v in labels.items()}
            pairs = sorted((own | {"__name__": name, "repeat": str(repeat)}).items())
            head = b"".join(field(1, field(1, k.encode()) + field(2, v.encode())) for k, v in pairs)
            yield field(1, head + samples)


def load(server, seconds_at_once):
    totals, body = {}, bytearray()
    for start in range(START, END, seconds_at_once):
        times = start + np.arange(SCRAPE_SECONDS, seconds_at_once + 1.0, SCRAPE_SECONDS)
        for each in encoded(times, totals):
            body += each
            if len(body) > LARGEST_REQUEST_BYTES:
                server.post("api/v1/write", as_snappy(bytes(body)))
                body.clear()
    server.post("api/v1/write", as_snappy(bytes(body)))
    wait_until(lambda: is_loaded(server), "the server to hold the last hour")


def is_loaded(server):
    getattr(server, "flush", lambda: None)()
    return len(server.query("DCGM_FI_DEV_GPU_UTIL", time=END)) >= 47 * FLEET.copies * REPEATS


def measure(server, program):
    command = [*program, "report", "--json", "--since", "7d", "--until", str(END)]
    command += ["--prometheus", f"http://{server.address}"]
    began, server_began = time.monotonic(), cpu_seconds(server.process.pid)
    with tempfile.TemporaryFile() as output, subprocess.Popen(command, stdout=output) as process:
        # The peak that wait4 gives includes this process's memory, from before the exec.
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with contextlib.suppress(TypeError):  # it has just exited
                mebibytes = peak_mebibytes(process.pid)
            time.sleep(0.05)
        seconds, (_, status, usage) = time.monotonic() - began, ended
        output.seek(0)
        if status or (report := json.load(output))["partial"]:
            sys.exit("report failed")
    print(
        f"{report['gpu_hours'] / 168:5.0f} GPUs  step {report['step_seconds']:5.0f} s  "
        f"{seconds:5.1f} s  {usage.ru_utime + usage.ru_stime:5.1f} s of CPU  {mebibytes:4.0f} MiB  "
        f"and {cpu_seconds(server.process.pid) - server_began:.1f} s of the server's CPU"
    )
    are_small = np.less_equal(print_errors(report), TARGET_ERRORS).all()
    return seconds <= TARGET_SECONDS and mebibytes <= TARGET_MEBIBYTES and are_small


def print_errors(report):
    hours, dram = truth(FLEET, SCRAPE_SECONDS)
    rows = {(space[:-3], name): row for (space, name), row in rows_of(report).items()}
    rows = {key: row for key, row in rows.items() if key in hours}
    whole = max(abs(row["gpu_hours"] / hours[key].total() - 1) for key, row in rows.items())
    in_a_regime = max(
        abs(each - hours[key][regime]) / hours[key].total()
        for key, row in rows.items()
        for regime, each in row["hours"].items()
    )
    worst_dram = max(abs(rows[key]["decode_dram_active_ratio"] - dram[key]) for key in dram)
    print(
        f"      worst error: {whole:.2%} of a workload's hours, {in_a_regime:.1%} in a regime, "
        f"{100 * worst_dram:.2f} points of dram%"
    )
    return whole, in_a_regime, worst_dram


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--server", choices=SERVERS, default="victoria-metrics")
    parser.add_argument("--program", type=shlex.split, default=[sys.executable, "-m", "gpu_regime"])
    parser.add_argument("--keep", metavar="FOLDER", help="keeps the samples for the next run")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        empty_server(options.server, Path(options.keep or folder)) as server,
    ):
        if not is_loaded(server):
            # Prometheus refuses a sample that is over an hour older than its newest.
            load(server, 1800 if options.server == "prometheus" else 86400)
        is_met = measure(server, options.program)
    sys.exit(None if is_met else "a target was missed")


if __name__ == "__main__":
    main()
