"""What a GPU is, and what its sources read from it."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import msgspec
from msgspec import Struct

# An index, a GPU's UUID (GPU-...) or a MIG device's UUID (MIG-...).
GpuSelector: TypeAlias = int | str

# The bits of NVML's clock event reasons that mean "slower than it could be".
THROTTLE_REASONS = {
    "power_cap": 0x4,
    "hardware_slowdown": 0x8,
    "thermal": 0x20 | 0x40,
    "power_brake": 0x80,
    "board_limit": 0x200,
    "reliability": 0x400,
}
# Those that mean that something is wrong. A sound GPU meets its power, board and voltage limits.
THROTTLE_FAULTS = sum(
    THROTTLE_REASONS[each] for each in ("hardware_slowdown", "thermal", "power_brake")
)

# By the signal's name, in the table's units. None is the same as absent.
Values: TypeAlias = Mapping[str, float | None]


class GpuKey(NamedTuple):
    """The join key of everything that gets a verdict: a whole GPU or one MIG instance."""

    uuid: str
    gpu_instance_id: int | None = None


class MigInstance(Struct, frozen=True):
    gpu_instance_id: int
    profile: str | None = None  # as in 3g.40gb
    uuids: tuple[str, ...] = ()  # one MIG-... device for each compute instance


class Gpu(Struct, frozen=True):
    """What stays the same from sample to sample."""

    uuid: str
    index: int
    name: str | None = None
    driver: str | None = None
    minor: int | None = None  # the N of /dev/nvidiaN
    memory_total_bytes: int | None = None
    max_sm_clock_mhz: float | None = None
    max_memory_clock_mhz: float | None = None
    bus_width_bits: int | None = None
    mig_enabled: bool = False
    mig_instances: tuple[MigInstance, ...] = ()
    node: str | None = None  # the host's name, where the source tells it


class Counters(Struct, frozen=True):
    """Profiling counters, as ratios averaged over the time since the reading before."""

    graphics: float | None = None  # a kernel was running
    sm_active: float | None = None
    dram: float | None = None
    tensor: float | None = None
    fp64: float | None = None
    fp32: float | None = None
    fp16: float | None = None
    integer: float | None = None


class Links(Struct, frozen=True, omit_defaults=True):
    """Traffic in bytes a second, averaged over the time since the reading before."""

    pcie_transmit: float | None = None
    pcie_receive: float | None = None
    nvlink_transmit: float | None = None
    nvlink_receive: float | None = None
    c2c_transmit: float | None = None
    c2c_receive: float | None = None


class GpuSample(Struct, frozen=True):
    """One answer from a GPU. A GPU that did not answer has no sample."""

    uuid: str
    gpu_busy_ratio: float | None = None  # utilization.gpu
    memory_busy_ratio: float | None = None  # utilization.memory
    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    temperature_celsius: float | None = None
    memory_used_bytes: int | None = None
    throttle_mask: int | None = None
    gpm: Counters | None = None
    mig_gpm: dict[int, Counters] = {}  # by GPU instance id
    energy_joules: float | None = None  # a running total
    default_power_limit_watts: float | None = None
    encoder_busy_ratio: float | None = None
    decoder_busy_ratio: float | None = None
    links: Links | None = None
    gpm_fault: str | None = None  # why a GPU that has GPM gave no counters
    max_sm_clock_mhz: float | None = None  # only from a log, where it is a column like the others


class DcgmSample(Struct, frozen=True):
    """The counters that DCGM shows now, which it may have taken a whole refresh period ago."""

    key: GpuKey
    counters: Counters
    refresh_seconds: float  # the counters are means over a span this long
    changed_at: float | None = None  # when these values were first seen; None if before our start
    links: Links | None = None
    mig_profile: str | None = None


class DeviceTotals(Struct, frozen=True):
    """Counters of one physical GPU. What the GPU does not report is None or left out."""

    joules: float | None = None
    throttled_seconds: dict[str, float] = {}  # by reason
    held_back_seconds: float = 0.0  # at work, and throttled for a reason that is a fault
    link_bytes: dict[str, float] = {}  # by the name of a field of Links
    link_seconds: dict[str, float] = {}  # for which each of those had a reading


class NvmlReport(Struct, frozen=True):
    """One round of reading the driver."""

    gpus: tuple[Gpu, ...] = ()  # with those that were seen before and do not answer now
    samples: tuple[GpuSample, ...] = ()
    gpu_faults: dict[str, str] = {}  # why there is no sample: by UUID, or by place if it gave none
    fault: str | None = None  # why the driver as a whole cannot be read
    gpus_expected: int | None = None


_NO_COUNTERS = Counters()
_NO_LINKS = Links()
_COUNTER_NAMES = frozenset(Counters.__struct_fields__)
_LINK_NAMES = frozenset(Links.__struct_fields__)


def counters_of(values: Values) -> Counters | None:
    if _COUNTER_NAMES.isdisjoint(values):
        return None
    counters = msgspec.convert(values, Counters)
    return None if counters == _NO_COUNTERS else counters


def links_of(values: Values) -> Links | None:
    if _LINK_NAMES.isdisjoint(values):
        return None
    links = msgspec.convert(values, Links)
    return None if links == _NO_LINKS else links


def sample_of(uuid: str, values: Values, gpm: Counters | None = None) -> GpuSample:
    fields = {**values, "uuid": uuid, "gpm": gpm, "links": links_of(values)}
    # Not strict, so that a throttle mask may come as a float.
    return msgspec.convert(fields, GpuSample, strict=False)
