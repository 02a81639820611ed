"""Reads one GPU, in the worker. Its dicts have the fields of core.gpus.Gpu and GpuSample."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import pynvml

from gpu_regime.collectors.nvml.calls import LASTING_ERRORS, cause, optional, raise_if_fatal
from gpu_regime.collectors.nvml.field_values import TotalsReader
from gpu_regime.collectors.nvml.gpm import GpmReader
from gpu_regime.core.signals import Unit

Fields: TypeAlias = dict[str, Any]
_Reader: TypeAlias = Callable[[object], Fields]  # from a GPU's handle

# Temperature, memory use, the power limits, video work and the MIG layout move slowly.
_SLOW_ROUNDS = 5
# What was unsupported may start to work, as when MIG is switched off or a profiler ends.
_REPROBE_ROUNDS = 60

_HIGHEST_MHZ = Unit.MHZ.value
_HIGHEST_BYTES = Unit.BYTES.value
_WIDEST_BUS_BITS = 1 << 17

# A MIG device is named as in "NVIDIA H100 80GB HBM3 MIG 1c.3g.40gb", where 1c is its own share.
_MIG_PROFILE = re.compile(r"\bMIG (?:\d+c\.)?(\d+g\.\S+)")


class UnreadableError(Exception):
    """The GPU gave nothing that can be used."""


def _figure(name: str, unit: Unit, call: Callable[..., int], *arguments: int) -> _Reader:
    """For a figure that is never 0 on a GPU that runs."""
    highest, per_unit = unit.value, 1000 if unit is Unit.WATTS else 1  # NVML gives milliwatts

    def read(handle: object) -> Fields:
        value = call(handle, *arguments) / per_unit
        return {name: value} if 0 < value <= highest else {}

    return read


def _video(name: str, call: Callable[[object], list[int]], handle: object) -> Fields:
    percent, _ = call(handle)
    return {name: percent / 100} if percent <= 100 else {}


def _throttle(handle: object) -> Fields:
    mask = _either(
        "nvmlDeviceGetCurrentClocksEventReasons",
        "nvmlDeviceGetCurrentClocksThrottleReasons",
        handle,
    )
    return {"throttle_mask": mask} if mask < 1 << 32 else {}


def _either(newer: str, older: str, *arguments: object) -> Any:
    """For a renamed call, which the driver or pynvml may know only by its older name."""
    if newer not in _absent_calls:
        try:
            return getattr(pynvml, newer)(*arguments)
        except (AttributeError, pynvml.NVMLError_FunctionNotFound):
            _absent_calls.add(newer)
    return getattr(pynvml, older)(*arguments)


_absent_calls: set[str] = set()
_temperature = partial(_either, "nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature")
_FAST_READERS = (
    _figure("sm_clock_mhz", Unit.MHZ, pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
    _figure("memory_clock_mhz", Unit.MHZ, pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
    _figure("power_watts", Unit.WATTS, pynvml.nvmlDeviceGetPowerUsage),
    _throttle,
)
_SLOW_READERS = (
    _figure("power_limit_watts", Unit.WATTS, pynvml.nvmlDeviceGetEnforcedPowerLimit),
    _figure(
        "default_power_limit_watts", Unit.WATTS, pynvml.nvmlDeviceGetPowerManagementDefaultLimit
    ),
    _figure("temperature_celsius", Unit.CELSIUS, _temperature, pynvml.NVML_TEMPERATURE_GPU),
    partial(_video, "encoder_busy_ratio", pynvml.nvmlDeviceGetEncoderUtilization),
    partial(_video, "decoder_busy_ratio", pynvml.nvmlDeviceGetDecoderUtilization),
)


class Device:
    def __init__(self, index: int, driver: str | None) -> None:
        self.gpu: Fields | None = None  # replaced when it changes, never altered
        self.bus_id: str | None = None
        self._index = index
        self._driver = driver
        self._handle: object = None
        self._rounds = 0
        self._unsupported: set[_Reader] = set()
        self._slow: Fields = {}
        self._has_own_memory = True
        self._has_gpm = False
        self._gpm: dict[int | None, GpmReader] = {}
        self._totals = TotalsReader()
        self._last_error: str | None = None

    def read(self, gpm: bool, longest_span_seconds: float) -> Fields:
        """Raises NVMLError or UnreadableError, after which the next call starts afresh."""
        try:
            return self._read(gpm, longest_span_seconds)
        except (pynvml.NVMLError, UnreadableError):
            self._handle = None
            self._rounds = 0
            self._drop_gpm()
            raise

    def _read(self, gpm: bool, longest_span_seconds: float) -> Fields:
        gpu = self._attach() if self._handle is None or self.gpu is None else self.gpu
        if self._rounds % _REPROBE_ROUNDS == 0:
            gpu = self._probe(gpu)
        self._last_error = None
        if self._rounds % _SLOW_ROUNDS == 0:
            gpu = self._follow_mig(gpu)
            self._slow = self._gather(self._memory, *_SLOW_READERS)
        self._rounds += 1
        sample = self._gather(self._utilisation, *_FAST_READERS)
        if gpm and self._has_gpm:
            sample |= self._counters(gpu, longest_span_seconds)
        else:
            self._drop_gpm()
        if sample.keys() <= {"gpm_fault"}:
            raise UnreadableError(
                self._last_error or "the driver gives no utilisation, clock or power for this GPU"
            )
        self._totals.longest_span_seconds = longest_span_seconds
        self._totals.links_wanted = not sample.get("links")
        sample["uuid"] = gpu["uuid"]
        sample |= self._slow
        sample |= self._gather(self._totals.read)
        return sample

    def _attach(self) -> Fields:
        handle = pynvml.nvmlDeviceGetHandleByIndex(self._index)
        try:
            uuid = pynvml.nvmlDeviceGetUUID(handle)
        except UnicodeDecodeError:
            uuid = None
        if not uuid:
            raise UnreadableError("the driver gives no UUID for this GPU")
        if self.gpu and self.gpu["uuid"] != uuid:
            raise UnreadableError("the driver no longer lists this GPU")
        self._handle, self._totals = handle, TotalsReader()
        self.gpu = self.gpu or {"uuid": uuid, "index": self._index, "driver": self._driver}
        return self.gpu

    def _probe(self, gpu: Fields) -> Fields:
        """Fill in whatever constant is still missing, and give unsupported calls another chance."""
        handle = self._handle
        self._unsupported.clear()
        for reader in self._gpm.values():
            reader.try_again()
        max_clock = pynvml.nvmlDeviceGetMaxClockInfo
        constants: dict[str, Callable[[], object]] = {
            "name": lambda: optional(pynvml.nvmlDeviceGetName, handle),
            "minor": lambda: optional(pynvml.nvmlDeviceGetMinorNumber, handle),
            "max_sm_clock_mhz": lambda: _positive(
                optional(max_clock, handle, pynvml.NVML_CLOCK_SM), _HIGHEST_MHZ
            ),
            "max_memory_clock_mhz": lambda: _positive(
                optional(max_clock, handle, pynvml.NVML_CLOCK_MEM), _HIGHEST_MHZ
            ),
            "bus_width_bits": lambda: _positive(
                optional(pynvml.nvmlDeviceGetMemoryBusWidth, handle), _WIDEST_BUS_BITS
            ),
        }
        if self.bus_id is None and (pci := optional(pynvml.nvmlDeviceGetPciInfo, handle)):
            self.bus_id = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        gpu = self._update({key: read() for key, read in constants.items() if gpu.get(key) is None})
        if not self._has_gpm and (support := optional(pynvml.nvmlGpmQueryDeviceSupport, handle)):
            self._has_gpm = bool(support.isSupportedDevice)
        return gpu

    def _update(self, changes: Fields) -> Fields:
        gpu = self.gpu or {}
        if any(gpu.get(key) != value for key, value in changes.items()):
            self.gpu = gpu = gpu | changes
        return gpu

    def _follow_mig(self, gpu: Fields) -> Fields:
        # A failed look gives nothing, and leaves the layout as it was.
        changed = self._update(self._gather(self._mig_layout))
        if changed is not gpu:
            self._unsupported.clear()
            self._drop_gpm()
        return changed

    def _gather(self, *readers: _Reader) -> Fields:
        fields: Fields = {}
        for reader in readers:
            if self._unsupported and reader in self._unsupported:
                continue
            try:
                fields |= reader(self._handle)
            except pynvml.NVMLError as error:
                raise_if_fatal(error)
                if error.value in LASTING_ERRORS:
                    self._unsupported.add(reader)
                else:
                    self._last_error = cause(error)
        return fields

    def _utilisation(self, handle: object) -> Fields:
        rates = pynvml.nvmlDeviceGetUtilizationRates(handle)
        busy, memory = rates.gpu, rates.memory
        fields = {"gpu_busy_ratio": busy / 100} if busy <= 100 else {}
        # A GPU that shares the system's memory, such as GB10, reports a constant 0 as a success.
        if memory <= 100 and (memory or self._has_own_memory):
            fields["memory_busy_ratio"] = memory / 100
        return fields

    def _memory(self, handle: object) -> Fields:
        try:
            try:
                # Version 1 counts the driver's reserve as used, and nvidia-smi does not.
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
            except pynvml.NVMLError_FunctionNotFound:
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        except pynvml.NVMLError_NotSupported:
            self._has_own_memory = False
            raise
        self._has_own_memory = True
        total, used = memory.total, memory.used
        if not 0 < total <= _HIGHEST_BYTES:
            return {}
        self._update({"memory_total_bytes": total})
        return {"memory_used_bytes": used} if used <= total else {}

    def _mig_layout(self, handle: object) -> Fields:
        if pynvml.nvmlDeviceGetMigMode(handle)[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return {"mig_enabled": False, "mig_instances": []}
        # Known even when the instances cannot be listed.
        self._update({"mig_enabled": True})
        instances: dict[int, Fields] = {}
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            try:
                device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            except (pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
                continue
            number = pynvml.nvmlDeviceGetGpuInstanceId(device)
            profile = _MIG_PROFILE.search(optional(pynvml.nvmlDeviceGetName, device) or "")
            blank = {"gpu_instance_id": number, "profile": profile and profile[1], "uuids": []}
            instance = instances.setdefault(number, blank)
            if uuid := optional(pynvml.nvmlDeviceGetUUID, device):
                instance["uuids"].append(uuid)
        return {"mig_instances": [instances[number] for number in sorted(instances)]}

    def _counters(self, gpu: Fields, longest_span_seconds: float) -> Fields:
        if not self._gpm:
            instances = [each["gpu_instance_id"] for each in gpu.get("mig_instances", ())]
            wanted = instances if gpu.get("mig_enabled") else [None]
            self._gpm = {number: GpmReader(self._handle, number) for number in wanted}
        fields: Fields = {}
        for number, reader in self._gpm.items():
            counters, links = reader.read(longest_span_seconds)
            if reader.fault:
                fields["gpm_fault"] = reader.fault
            if not counters:
                continue
            if number is not None:
                fields.setdefault("mig_gpm", {})[number] = counters
            else:
                fields["gpm"], fields["links"] = counters, links or None
        return fields

    def _drop_gpm(self) -> None:
        while self._gpm:
            self._gpm.popitem()[1].free()


def _positive(value: int | None, highest: float) -> int | None:
    return value if value and value <= highest else None
