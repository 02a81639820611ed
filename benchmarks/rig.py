"""Exporters as their users install them, and a Kubernetes node to run ours on."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.standins.kubelet import FakeKubelet
from tests.standins.nvml import DECODE, FakeDriver
from tests.support.cluster import ControlPlane, pod
from tests.support.components import ROOT
from tests.support.waiting import free_port, wait_until

PEERS = {"nvitop-exporter": "1.7.2", "nvsonar": "2.4.0"}
# As Prometheus 2.42 asks.
_HEADERS = {
    "Accept": "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5",
    "Accept-Encoding": "gzip",
}


def install(name, *requirements):
    """A venv with nothing else in it, since libraries import more when more is installed."""
    folder = ROOT / f".venv-bench-{name}"
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", *requirements], check=True)
    return folder / "bin"


def install_ours(source=ROOT, name="ours"):
    return install(name, "--constraint", source / "requirements-dev.txt", source)


def scratch(stack):
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))


def busy_driver(stack, gpus):
    driver = stack.enter_context(FakeDriver(scratch(stack), gpus))
    for gpu in driver.gpus:
        gpu.set(**DECODE)
    return driver


class Exporter:
    def __init__(self, stack, command, driver, tls=None):
        """`command` is given the port, and `tls` is a client's context."""
        self._tls = tls
        self.port = free_port()
        self.log = scratch(stack) / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command(self.port), env=os.environ | driver.env, stdout=log, stderr=log
            )
        stack.callback(self.process.wait)
        stack.callback(self.process.terminate)
        wait_until(self._answers, "the exporter to listen")

    def page(self, headers=None):
        link = http.client.HTTPConnection("127.0.0.1", self.port)
        if self._tls:
            link = http.client.HTTPSConnection("127.0.0.1", self.port, context=self._tls)
        with contextlib.closing(link):
            link.request("GET", "/metrics", headers=headers or {})
            reply = link.getresponse()
            assert reply.status == 200
            return reply.read()

    def scrape_seconds(self):
        began = time.perf_counter()
        self.page(_HEADERS)
        return time.perf_counter() - began

    def series(self):
        return [line for line in self.page().decode().splitlines() if not line.startswith("#")]

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(OSError):
            return bool(self.page())
        return False


def ours(stack, program, driver, config=None, tls=None):
    folder = scratch(stack)
    (folder / "config").write_text(json.dumps({"state_dir": str(folder)} | (config or {})))
    serve = [*program, "serve", "--config", folder / "config"]
    return Exporter(stack, lambda port: [*serve, "--listen", f"127.0.0.1:{port}"], driver, tls)


class ClusterNode:
    """A node of a real API server that has the chart installed with the clock test on."""

    def __init__(self, stack):
        self._api = stack.enter_context(ControlPlane(scratch(stack)))
        self._api.install("gpu-regime", "clock-test")
        self._name = self._api.add_node()
        self._kubelet = stack.enter_context(FakeKubelet())

    def config(self, cron):
        account = self._api.account("gpu-regime", "gpu-regime-clock-test")
        return {
            "kubernetes": {
                "enabled": True,
                "node_name": self._name,
                "api_server": self._api.url,
                "service_account_dir": str(account),
                "pod_resources_socket": self._kubelet.socket,
            },
            "perturbation": {
                "enabled": True,
                "maintenance_windows": [{"cron": cron, "duration": "1h"}],
            },
        }

    def add_engine(self, name, port, gpu):
        # In a kubelet's order: a pod has its devices before it is reported as running.
        self._kubelet.hold("ml", name, {"main": [gpu.uuid]})
        self._api.add_pod(self._name, pod(name, ports=[port], owner=("StatefulSet", name)))

    def remove_engine(self, name):
        self._kubelet.drop("ml", name)
        self._api.delete_pod(name)
