"""GPM, NVML's profiling counters: a metric is the difference between two samples."""

import ctypes
import math
import struct
import time
from typing import Any, TypeAlias

import pynvml

from gpu_regime.collectors.nvml.calls import cause, raise_if_fatal
from gpu_regime.core.signals import GPM_UNITS, SIGNALS, Group

# The counters and the links' rates, each by the signal's name.
GpmValues: TypeAlias = tuple[dict[str, float], dict[str, float]]

_NOTHING: GpmValues = ({}, {})
_WANTED = [signal for signal in SIGNALS if signal.gpm_id is not None]
_PLAN = [(each.name, GPM_UNITS[each.unit], each.group is Group.LINKS, each) for each in _WANTED]
# pynvml runs Python code for each field that is read. This reads every status and value at once.
_METRIC = pynvml.c_nvmlGpmMetric_t
_RESULTS = struct.Struct(
    f"{pynvml.c_nvmlGpmMetricsGet_t.metrics.offset}x"
    + f"{_METRIC.nvmlReturn.offset}xId{ctypes.sizeof(_METRIC) - _METRIC.metricInfo.offset}x"
    * len(_WANTED)
)
_set_field = ctypes.Structure.__setattr__
# nvml.h asks for more than 100 ms between samples.
_SHORTEST_SPAN_SECONDS = 0.11
# The support flag can be set where sampling always fails, as on a vGPU.
_MOST_FAILURES = 3


class GpmReader:
    """For one GPU or one MIG GPU instance. Call `free` when done."""

    def __init__(self, handle: object, gpu_instance_id: int | None) -> None:
        self.fault: str | None = None  # why the latest try gave nothing
        self._handle = handle
        self._instance = gpu_instance_id
        self._samples: list[Any] = []
        self._sampled_at: float | None = None
        self._values = _NOTHING
        self._failures = 0
        self._request = pynvml.c_nvmlGpmMetricsGet_t()
        self._request.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        self._request.numMetrics = len(_WANTED)
        for signal, metric in zip(_WANTED, self._request.metrics, strict=False):
            metric.metricId = signal.gpm_id

    def read(self, longest_span_seconds: float) -> GpmValues:
        """Means since the call before. Empty on the first call, and after a gap or a failure."""
        if self._failures >= _MOST_FAILURES:
            return _NOTHING
        now = time.monotonic()
        span = math.inf if self._sampled_at is None else now - self._sampled_at
        if span < _SHORTEST_SPAN_SECONDS:
            return self._values
        self._values, self._sampled_at = _NOTHING, None
        try:
            self._take_sample()
            if span <= longest_span_seconds:
                self._values = self._compare()
                self._failures = 0
            self._sampled_at = time.monotonic()
        except pynvml.NVMLError as error:
            raise_if_fatal(error)
            self._failures += 1
            self.fault = cause(error)
        return self._values

    def try_again(self) -> None:
        self._failures = 0

    def free(self) -> None:
        while self._samples:
            try:
                pynvml.nvmlGpmSampleFree(self._samples.pop())
            except pynvml.NVMLError:
                continue  # nothing more can be done for it

    def _take_sample(self) -> None:
        while len(self._samples) < 2:
            self._samples.append(pynvml.nvmlGpmSampleAlloc())
        self._samples.reverse()
        if self._instance is None:
            pynvml.nvmlGpmSampleGet(self._handle, self._samples[1])
        else:
            pynvml.nvmlGpmMigSampleGet(self._handle, self._instance, self._samples[1])

    def _compare(self) -> GpmValues:
        request = self._request
        _set_field(request, "sample1", self._samples[0])
        _set_field(request, "sample2", self._samples[1])
        pynvml.nvmlGpmMetricsGet(request)
        results = _RESULTS.unpack_from(request)
        values: GpmValues = ({}, {})
        for (name, scale, is_link, signal), status, reading in zip(
            _PLAN, results[::2], results[1::2], strict=True
        ):
            # pynvml checks neither a metric's own status nor NaN.
            if status:
                continue
            value = reading / scale
            if 0 <= value <= 1 or (value := signal.valid(value)) is not None:
                values[is_link][name] = value
        self.fault = None if values[0] else "it gives no valid counter"
        return values
