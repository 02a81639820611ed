"""The daemon beside 1,000 ill-behaved loopback clients, while a clock test holds a lock.

    python -m benchmarks.listener [PATTERN ...]

For each kind of client it shows the daemon's peak memory, the slowest scrape, and how long the GPU
stayed locked. It fails past 100 MiB, if the unlock is late, or if a scrape takes a second. Clients
that reconnect without end keep a core busy, so there a scrape need only beat Prometheus's timeout.

The daemon usually drops TLS clients before they have sent their first byte. If they are quicker, a
scrape waits behind 1,000 handshakes, which shows as about 3 s under "its CPU s", and this fails.
"""

import itertools
import multiprocessing
import re
import ssl
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

import trustme

from benchmarks import processes, rig
from tests.support import crowd
from tests.support.waiting import wait_until

CLIENTS = 1000
PHASE_SECONDS = 5
MOST_MIB = 100
SLOWEST_SCRAPE_SECONDS = 1.0
PROMETHEUS_TIMEOUT_SECONDS = 10.0
# A phase ends at a tick, so it can be an interval longer than another.
LATEST_UNLOCK_SECONDS = 1.2
# What each client sends, and whether it makes a TLS handshake first when the server has TLS.
PLAIN = {
    "silent": (b"", False),
    "unfinished headers": (crowd.UNFINISHED_HEAD, True),
    "nearly too long a header": (b"GET / HTTP/1.1\r\nX: " + b"a" * 32_000, True),
    "replies never read": (crowd.UNREAD_REPLIES, True),
}
SECURE = PLAIN | {"unfinished handshake": (crowd.UNFINISHED_HELLO, False)}


def start(stack, program, secure):
    windows = [{"cron": "* * * * *", "duration": "1h"}]
    test = {"enabled": True, "phase": f"{PHASE_SECONDS}s", "gpus": [0]}
    config, context = {"perturbation": test | {"maintenance_windows": windows}}, None
    if secure:
        pem, authority = rig.scratch(stack) / "pem", trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.configure_trust(context)
        config["web"] = {"tls": {"cert_file": str(pem), "key_file": str(pem)}}
    driver = rig.busy_driver(stack, 8)
    return rig.ours(stack, program, driver, config, context), driver.gpus[0], context


@contextmanager
def in_another_process(clients):
    """So that the clients do not compete with the timed scrape for this interpreter."""

    def gather():
        with clients:
            threading.Event().wait()

    process = multiprocessing.get_context("fork").Process(target=gather)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def watch(exporter, gpu):
    """Scrape until a lock has come and gone. Gives each scrape's times, and the lock's."""
    moments, scrapes = [], []

    def time_the_lock():
        for locked in (True, False):
            wait_until(lambda locked=locked: bool(gpu.lock) is locked, "the clock test")
            moments.append(time.monotonic())

    timer = threading.Thread(target=time_the_lock)
    timer.start()
    while timer.is_alive():
        cpu_before = processes.own_cpu_seconds(exporter.process.pid)
        try:
            seconds = exporter.scrape_seconds()
        except OSError:
            seconds = float("inf")
        scrapes.append((seconds, processes.own_cpu_seconds(exporter.process.pid) - cpu_before))
        time.sleep(0.2)
    assert len(moments) == 2, f"the lock is {gpu.lock}; the log:\n{exporter.log.read_text()}"
    return scrapes, moments[1] - moments[0]


def scene(program, secure, data=None, handshake=False, persistent=False):
    with ExitStack() as stack:
        exporter, gpu, context = start(stack, program, secure)
        if data is not None:
            tls = context if handshake else None
            clients = crowd.Crowd(exporter.port, CLIENTS, data, tls=tls, persistent=persistent)
            stack.enter_context(in_another_process(clients))
        scrapes, lock_seconds = watch(exporter, gpu)
        errors = exporter.log.read_text().count('"level": "error"')
        return processes.peak_mebibytes(exporter.process.pid), scrapes, lock_seconds, errors


def main(wanted):
    program, held = [rig.install_ours() / "gpu-regime"], True
    _, _, usual_lock_seconds, _ = scene(program, secure=False)
    print(f"with no other client, the lock lasts {usual_lock_seconds:.1f} s")
    print(f"{'':48} peak RSS MiB  slowest scrape s  its CPU s  lock s  errors logged")
    for secure, kinds in ((False, PLAIN), (True, SECURE)):
        for name, persistent in itertools.product(kinds, (False, True)):
            title = f"{'TLS' if secure else 'plain'}, {name}{', reconnecting' * persistent}"
            if not re.search(wanted, title):
                continue
            mib, scrapes, lock_seconds, errors = scene(program, secure, *kinds[name], persistent)
            seconds, cpu_seconds = max(scrapes)
            print(
                f"{title:48} {mib:12.1f} {seconds:17.2f} {cpu_seconds:10.2f}"
                f" {lock_seconds:7.1f} {errors:14}",
                flush=True,
            )
            slowest = PROMETHEUS_TIMEOUT_SECONDS if persistent else SLOWEST_SCRAPE_SECONDS
            held &= mib < MOST_MIB and seconds < slowest and not errors
            held &= lock_seconds < usual_lock_seconds + LATEST_UNLOCK_SECONDS
    return held


if __name__ == "__main__":
    sys.exit(not main("|".join(sys.argv[1:])))
