"""One A100 that serves chat, watched through dcgm-exporter 4.8 and 4.9, from vLLM to a webhook.

    VLLM_FOLDER=FOLDER python -m benchmarks.dcgm_releases [HEALTHY_MINUTES]

vLLM, the daemons, Prometheus and Alertmanager are real, and run at their usual intervals with the
shipped rules. The driver and dcgm-exporter are stand-ins that follow vLLM's step log. After the
healthy minutes, steps become four times slower. The exit status is 1 if the two daemons disagree,
or if GpuDecodeDramLow comes too soon or not at all.
"""

import contextlib
import math
import queue
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.standins import nvml
from tests.standins.dcgm import RELEASES, FakeDcgm
from tests.support.daemon import Daemon
from tests.support.prometheus import Alertmanager, Prometheus, shipped_rules
from tests.vllm import clients, truth
from tests.vllm.real import RealVllm
from tests.vllm.scenarios import slower

# Steps of 30 ms, as of a large model, so that other work on the machine hardly stretches them.
MODEL_SIZE = 3
TRAFFIC = [clients.Arrivals(per_second=1, prompt_tokens=1000, output_tokens=200)]
REFRESH_SECONDS = 30
ALERT = "GpuDecodeDramLow"
LONGEST_WAIT_MINUTES = 30
DRAM = "sum by (job) (rate(gpu_regime_decode_dram_active_seconds_total[5m]))"
DRAM += " / sum by (job) (rate(gpu_regime_decode_seconds_total[5m]))"


def recently(vllm, seconds):
    end = time.monotonic() - 0.2  # a step is logged when it ends
    return truth.between(vllm.steps(end - seconds - 1, math.inf), end - seconds, end)


def follow(vllm, gpu, exporters, stop):
    """NVML shows the last second, and dcgm-exporter the mean of its last refresh period."""
    refresh_at = 0.0
    while not stop.wait(0.2):
        second = recently(vllm, 1)
        busy = round(min(second.busy_seconds, 1), 2)
        memory = round(min(MODEL_SIZE * second.gpu_dram / 0.77, 1), 2)
        watts = 80 + 250 * memory
        gpu.set(gpu_busy=100 * busy, memory_busy=100 * memory, power_watts=watts)
        if time.monotonic() >= refresh_at:
            refresh_at = time.monotonic() + REFRESH_SECONDS
            period = recently(vllm, REFRESH_SECONDS)
            figures = {
                "graphics": min(period.busy_seconds / period.seconds, 1),
                "dram": MODEL_SIZE * period.gpu_dram,
                "tensor": (0.05 * period.busy_seconds + 0.7 * period.prefill_seconds)
                / period.seconds,
            }
            for each in exporters:
                each.set(gpu.uuid, gpu_busy=busy, memory_busy=memory, watts=watts, **figures)


def show(minute, vllm, daemons, prometheus):
    """Prints a row, and gives each daemon's label and decode dram% over five minutes."""
    drams, seen = prometheus.by("job", DRAM), []
    row = f"{minute:3} min  true {MODEL_SIZE * recently(vllm, 300).decode_dram:.1%}"
    for release, daemon in daemons.items():
        (gpu,) = daemon.api()["gpus"]
        seen.append((gpu["regime"], drams.get(release, math.nan)))
        row += f"  |  {release}: {gpu['regime']} from {gpu['source']}, {seen[-1][1]:.1%}"
    states = prometheus.by("alertstate", f'count by (alertstate) (ALERTS{{alertname="{ALERT}"}})')
    print(row, states or "", flush=True)
    return seen


def main(healthy_minutes):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        vllm = stack.enter_context(RealVllm(folder / "vllm"))
        vllm.set_costs(slower(MODEL_SIZE))
        stack.enter_context(clients.running(vllm.port, TRAFFIC))
        time.sleep(REFRESH_SECONDS)
        driver = stack.enter_context(nvml.FakeDriver(folder, [nvml.A100]))
        exporters = [stack.enter_context(FakeDcgm(release=each)) for each in RELEASES]
        stop = threading.Event()
        thread = threading.Thread(target=follow, args=(vllm, driver.gpus[0], exporters, stop))
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop.set)
        daemons = {}
        for each in exporters:
            engine = {"name": f"chat-{each.release}", "url": vllm.url, "gpus": [0]}
            config = {"dcgm": {"url": each.url}, "engines": [engine]}
            daemon = Daemon(folder / each.release, config=config, env=driver.env)
            daemons[each.release] = stack.enter_context(daemon)
        alertmanager = stack.enter_context(Alertmanager(folder / "alertmanager"))
        jobs = {release: [(daemon.url, {})] for release, daemon in daemons.items()}
        options = {"alertmanager": alertmanager, "scrape_interval": "15s"}
        prometheus = Prometheus(folder / "prometheus", jobs, shipped_rules(), **options)
        stack.enter_context(prometheus)

        def minute(number):
            time.sleep(60)
            return show(number, vllm, daemons, prometheus)

        for number in range(1, healthy_minutes + 1):
            (old_label, old_dram), (new_label, new_dram) = minute(number)
        agree = old_label == new_label and abs(old_dram - new_dram) < 0.01
        silent = not prometheus.query(f'max_over_time(ALERTS{{alertname="{ALERT}"}}[1d])')
        print(f"the daemons agree: {agree}; never even pending: {silent}; steps are now 4x slower")

        vllm.set_costs(slower(4 * MODEL_SIZE))
        paged = set()
        for number in range(1, LONGEST_WAIT_MINUTES + 1):
            minute(number)
            with contextlib.suppress(queue.Empty):
                while alert := alertmanager.received.get_nowait():
                    print("webhook:", alert["labels"], alert["annotations"]["description"])
                    if alert["labels"]["alertname"] == ALERT:
                        paged.add(alert["labels"]["workload"])
            if len(paged) == len(daemons):
                return int(not (agree and silent and not prometheus.failed_rules()))
        return 1


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 15))
