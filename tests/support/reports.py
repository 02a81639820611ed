"""Reports of a node in a chosen state, and the real routes serving them from a thread."""

import asyncio
import contextlib
import functools
import threading

from msgspec.structs import replace

from gpu_regime.clock_test.records import (
    ClockTestResult,
    ClockTestStatus,
    ClockTestStop,
    Exclusion,
    Reason,
)
from gpu_regime.core.cluster import Workload
from gpu_regime.core.gpus import Counters, Gpu, GpuSample, MigInstance, NvmlReport
from gpu_regime.core.scalars import ListenAddress
from gpu_regime.core.snapshot import Observation
from gpu_regime.server.node_report import Mode
from gpu_regime.server.web.routes import node_routes
from gpu_regime.server.web.server import HttpServer
from tests.support.demo import demo_observations, last_report

MARKUP = '<img src=x onerror="document.title=1">\x1b]0;title\x07\x1b[2J\u202e&amp;'
RESULT = ClockTestResult(
    1.8e9, "memory", None, "At 75% of the clock the work ran at 99% of its rate.",
    0.03, 1980, 1485, "engine", "high", "memory", True,
)  # fmt: skip
_DECODING = Counters(1, 0.9, 0.78, 0.14, 0, 0.03, 0, 0)


@functools.cache
def demo(seconds=60):
    """GPU 1 has regressed by 60 s, and has not at 20 s."""
    return last_report(demo_observations(seconds))


def with_gpu(report, index, **changes):
    gpus = list(report.snapshot.gpus)
    gpus[index] = replace(gpus[index], **changes)
    return with_node(report, gpus=tuple(gpus))


def with_node(report, **changes):
    return replace(report, snapshot=replace(report.snapshot, **changes))


def after_clock_test():
    report = demo()
    first, second, third = (gpu.key.uuid for gpu in report.snapshot.gpus[:3])
    window = (1.8e9 + 86400, 1.8e9 + 90000)
    status = ClockTestStatus(True, {third: "low"}, results={first: RESULT}, next_window=window)
    status = replace(
        status,
        locked_mhz={third: 1485},
        stops={second: ClockTestStop(1.8e9, False, Reason.OPTED_OUT, "pod ml/chat opts out")},
        exclusions={second: Exclusion("opted_out", "pod ml/chat opts out")},
    )
    return replace(with_gpu(report, 2, under_test=True), clock_test=status)


def near_threshold(ratio, threshold):
    report = demo(20)
    decode = replace(report.snapshot.gpus[0].decode, dram_ratio=ratio)
    return with_gpu(report, 0, decode=decode, threshold_ratio=threshold)


def with_long_names():
    """GPUs 0 and 1 have workloads whose names differ only at the end."""
    report = demo(20)
    for index, end in enumerate(("canary", "stable")):
        name = f"llama-3-1-70b-instruct-fp8-decode-europe-west4-{end}"
        pod = Workload("inference-production", f"{name}-0", (index,), name)
        report = with_gpu(report, index, workloads=(pod,))
    return report


def observed(nvml, seconds=5):
    faults = {"nvml": nvml.fault}
    ticks = [Observation(at, 1.8e9 + at, nvml, source_faults=faults) for at in range(seconds)]
    return last_report(ticks, mode=Mode.LIVE)


def no_driver():
    return observed(NvmlReport(fault="cannot start NVML: libnvidia-ml.so.1 was not found"))


def troubled():
    """GPU 0 is split by MIG, 1 is lost, 2 may still be locked, and a fourth was never listed."""
    instances = (MigInstance(1, "3g.40gb"), MigInstance(2, "3g.40gb"))
    gpus = (
        Gpu("GPU-a", 0, "NVIDIA H100", mig_enabled=True, mig_instances=instances),
        Gpu("GPU-b", 1, "NVIDIA H100"),
        Gpu("GPU-c", 2, "NVIDIA H100"),
    )
    samples = (GpuSample("GPU-a", mig_gpm={1: _DECODING}), GpuSample("GPU-c", 1, gpm=_DECODING))
    report = observed(NvmlReport(gpus, samples, {"GPU-b": "GPU is lost"}, gpus_expected=4))
    return replace(report, clock_test=ClockTestStatus(restore_pending=frozenset({"GPU-c"})))


def named(text):
    """The regressed GPU, with this text wherever others choose the words."""
    report = demo()
    gpu = report.snapshot.gpus[1]
    engine = replace(gpu.engines[0], id=text, model_name=text, fault=text)
    report = with_node(report, engines=(engine,), source_faults={"nvml": None, "dcgm": text})
    pod = Workload(text, text, (1,), text, text, text)
    return with_gpu(report, 1, workloads=(pod,), engines=(engine,), gpu=replace(gpu.gpu, name=text))


class Served:
    """Set `report` at any time. With `prefix`, it answers only under that path, as a proxy does."""

    def __init__(self, report, *, tls=None, prefix=""):
        self.report = report
        self.url = None
        self._tls, self._prefix = tls, prefix
        routes = node_routes(lambda: self.report)
        self._routes = {prefix + path: route for path, route in routes.items()}
        self._address = "127.0.0.1:0"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)

    def __enter__(self):
        self._thread.start()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self):
        """Again after `stop`, at the same address."""

        async def start():
            self._server = HttpServer(self._routes)
            return await self._server.start(ListenAddress(self._address), self._tls)

        origin = asyncio.run_coroutine_threadsafe(start(), self._loop).result()
        self.url, self._address = origin + self._prefix, origin.partition("://")[2]

    def stop(self):
        async def stop():
            self._server.close()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await task

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
