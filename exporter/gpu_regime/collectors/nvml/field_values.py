"""The running totals that one nvmlDeviceGetFieldValues call gives: energy, and bytes on links."""

import struct
import time

import pynvml

from gpu_regime.core.signals import SIGNALS, Group, Signal

# As a scope, this asks for the sum over all NVLinks.
_ALL_LINKS = 0xFFFFFFFF
# A PCIe counter of 32 bits can wrap many times between two reads, and its value does not show how
# often. So a PCIe rate is given only once the counter has shown that it is wider than that.
_PCIE_WRAP_BYTES = 1 << 32
# An answer's type, status and value. pynvml would run Python code for each field that is read.
_ANSWER = struct.Struct(f"{pynvml.c_nvmlFieldValue_t.valueType.offset}xII8s")
# The format of each nvmlValueType_t that a total can have.
_FORMATS = dict(enumerate(map(struct.Struct, "dILQ")))


class _Query:
    def __init__(self, *groups: Group) -> None:
        self.field_ids: list[tuple[int, int]] = []
        self.signals: list[tuple[Signal, float, bool]] = []  # with its scale, and if it is a link
        for signal in SIGNALS:
            if signal.nvml_field and signal.group in groups:
                field, scale = signal.nvml_field
                self.field_ids.append((field, _ALL_LINKS if "nvlink" in signal.name else 0))
                self.signals.append((signal, scale, signal.group is Group.LINKS))
        # ctypes builds this type for each call unless something holds on to it.
        self._array_type = pynvml.c_nvmlFieldValue_t * len(self.field_ids)


_WITH_LINKS, _WITHOUT_LINKS = _Query(Group.DEVICE, Group.LINKS), _Query(Group.DEVICE)


class TotalsReader:
    def __init__(self) -> None:
        self.longest_span_seconds = 0.0  # two totals further apart than this give no rate
        self.links_wanted = True
        self._before: dict[str, float] = {}
        self._read_at = 0.0

    def read(self, handle: object) -> dict[str, object]:
        """Fields of a GpuSample. Links are given as rates since the call before."""
        query = _WITH_LINKS if self.links_wanted else _WITHOUT_LINKS
        before, self._before = self._before, {}
        answers = pynvml.nvmlDeviceGetFieldValues(handle, query.field_ids)
        now = time.monotonic()
        span, self._read_at = now - self._read_at, now
        fields: dict[str, object] = {}
        rates = {}
        for (signal, scale, is_link), (kind, status, value) in zip(
            query.signals, _ANSWER.iter_unpack(answers), strict=True
        ):
            if status or kind not in _FORMATS:
                continue
            total = _FORMATS[kind].unpack_from(value)[0] * scale
            if not is_link:
                fields[signal.name] = signal.valid(total)
                continue
            if "pcie" in signal.name and total < _PCIE_WRAP_BYTES:
                continue
            self._before[signal.name] = total
            if signal.name in before and 0 < span <= self.longest_span_seconds:
                # A total that has fallen gives a negative rate, which is not valid.
                rates[signal.name] = signal.valid((total - before[signal.name]) / span)
        return {**fields, "links": rates} if rates else fields
