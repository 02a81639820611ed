"""Every figure that we read from a GPU: its unit, its range, and its name in each source.

To add one, add a row here and a field of that name to its group's record in gpus.py. GPM, NVML's
field values, dcgm-exporter, logs and recordings then carry it.

The NVML worker imports this module, so it imports no library.
"""

from enum import Enum, auto
from typing import NamedTuple


class Group(Enum):
    """The record of gpus.py that holds a signal."""

    DEVICE = auto()  # GpuSample
    COUNTERS = auto()  # Counters
    LINKS = auto()  # Links


class Unit(Enum):
    """Each value is the highest valid reading: several times what any GPU reaches.

    Drivers do return garbage with success, and DCGM writes a huge number for "no value".
    """

    # A saturated unit may read a little over 1, since its two counts are not taken together.
    RATIO = 1.05
    CELSIUS = 200
    WATTS = 20_000
    MHZ = 50_000
    BITS = 0x7FFFFFEF
    JOULES = 1e12
    BYTES_PER_SECOND = 1e13
    BYTES = 1 << 46


class Signal(NamedTuple):
    name: str
    group: Group
    unit: Unit
    # DCGM's names for it, after DCGM_FI_. Where a page has several, the first is read.
    dcgm: tuple[str, ...] = ()
    # From the unit of DCGM's older names, which a bare number in a log also has, to ours.
    dcgm_scale: float = 1.0
    gpm_id: int | None = None  # nvmlGpmMetricId_t
    # A running total that nvmlDeviceGetFieldValues gives, and the factor from its unit to ours.
    nvml_field: tuple[int, float] | None = None
    # Other column titles in logs: in lower case, without punctuation, a unit or DCGM's prefix.
    # Numbers are DCGM's field ids, and five-letter names are dcgmi's.
    titles: str = ""

    def valid(self, value: float) -> float | None:
        """The value if a GPU can give it, and otherwise None. NaN is never valid."""
        if not 0 <= value <= _HIGHEST[self.name]:
            return None
        return 1.0 if value > 1 and self.unit is Unit.RATIO else value


def _device(
    name: str, unit: Unit, dcgm: str, titles: str, scale: float = 1.0, field: int | None = None
) -> Signal:
    names = tuple(f"DEV_{each}" for each in dcgm.split())
    total = None if field is None else (field, scale)
    return Signal(name, Group.DEVICE, unit, names, scale, None, total, titles)


def _counter(name: str, gpm_id: int, dcgm: str, titles: str) -> Signal:
    names = tuple(f"PROF_{each}" for each in dcgm.split())
    return Signal(name, Group.COUNTERS, Unit.RATIO, names, gpm_id=gpm_id, titles=titles)


def _link(
    name: str, gpm_id: int, field: tuple[int, float] | None, dcgm: str, titles: str
) -> Signal:
    names = (f"PROF_{dcgm}",)
    return Signal(name, Group.LINKS, Unit.BYTES_PER_SECOND, names, 1.0, gpm_id, field, titles)


# fmt: off
SIGNALS = (
    _device("gpu_busy_ratio", Unit.RATIO, "GPU_UTIL GPU_UTIL_RATIO",
            """utilizationgpu gpuutilization gputl 203 utilgpu util utilization gpuusage gpuload
            gpubusy""", 0.01),
    _device("memory_busy_ratio", Unit.RATIO, "MEMORY_UTIL_RATIO MEM_COPY_UTIL",
            """utilizationmemory utilizationmem memutil memoryutil memutilization memoryutilization
            memcopyutilization mcutl 204 utilmem utilmemory gpumemutil gpumemoryutil
            gpumemoryutilization membusy memorybusy membwutil""", 0.01),
    _device("encoder_busy_ratio", Unit.RATIO, "ENC_UTIL_RATIO ENC_UTIL",
            "utilizationencoder encoderutil encoderutilization enc ecutl 206", 0.01),
    _device("decoder_busy_ratio", Unit.RATIO, "DEC_UTIL_RATIO DEC_UTIL",
            "utilizationdecoder decoderutil decoderutilization dec dcutl 207", 0.01),
    _device("sm_clock_mhz", Unit.MHZ, "SM_CLOCK_HERTZ SM_CLOCK",
            "clockssm clockscurrentsm clocksm smclk pclk 100"),
    _device("max_sm_clock_mhz", Unit.MHZ, "SM_MAX_CLOCK_HERTZ MAX_SM_CLOCK",
            "clocksmaxsm smmax 113"),
    _device("memory_clock_mhz", Unit.MHZ, "MEMORY_CLOCK_HERTZ MEM_CLOCK",
            "clocksmem clocksmemory clockscurrentmemory memoryclock clockmem mmclk mclk 101"),
    _device("power_watts", Unit.WATTS,
            "BOARD_POWER_WATTS POWER_USAGE BOARD_POWER_RAW_WATTS POWER_USAGE_INSTANT",
            "powerdraw powerdrawaverage powerdrawinstant power pwr gpupower powinst 155 157"),
    _device("power_limit_watts", Unit.WATTS,
            """BOARD_POWER_LIMIT_ENFORCED_WATTS ENFORCED_POWER_LIMIT
            BOARD_POWER_LIMIT_REQUESTED_WATTS POWER_MGMT_LIMIT""",
            "powerlimit powercap eplmt pmlmt powermanagementlimit 160 164"),
    _device("default_power_limit_watts", Unit.WATTS,
            "BOARD_POWER_LIMIT_DEFAULT_WATTS POWER_MGMT_LIMIT_DEF",
            "powerdefaultlimit defaultpowerlimit pmdef 163"),
    # A running total since the driver was loaded. NVML gives it in millijoules.
    _device("energy_joules", Unit.JOULES, "GPU_ENERGY_JOULES_TOTAL TOTAL_ENERGY_CONSUMPTION",
            "totalenergy energymj totec 156", 0.001, field=83),
    _device("temperature_celsius", Unit.CELSIUS, "GPU_TEMP_CELSIUS GPU_TEMP",
            "temperaturegpu gputemperature temperature temp gtemp tmptr 150"),
    _device("throttle_mask", Unit.BITS, "CLOCKS_EVENT_REASONS CLOCK_THROTTLE_REASONS",
            """clockseventreasonsactive clocksthrottlereasonsactive throttlereasons throttlemask
            currentclockseventreasons dvcctr 112"""),

    _counter("graphics", 1, "GR_ENGINE_UTIL_RATIO GR_ENGINE_ACTIVE",
             "graphicsactive graphicsutil gractive gract 1001"),
    _counter("sm_active", 2, "SM_UTIL_RATIO SM_ACTIVE", "smactivity smact 1002"),
    _counter("dram", 10, "DRAM_UTIL_RATIO DRAM_ACTIVE",
             "dramactivity dramact hbmactive drambwutil drama dram 1005"),
    _counter("tensor", 5, "TENSOR_UTIL_RATIO PIPE_TENSOR_ACTIVE",
             "tensoractivity anytensorutil tensorcoreactive tensor tensoract tenso mmaact 1004"),
    _counter("fp64", 11, "FP64_UTIL_RATIO PIPE_FP64_ACTIVE", "fp64a fp64 1006"),
    _counter("fp32", 12, "FP32_UTIL_RATIO PIPE_FP32_ACTIVE", "fp32a fp32 1007"),
    _counter("fp16", 13, "FP16_UTIL_RATIO PIPE_FP16_ACTIVE", "fp16a fp16 1008"),
    _counter("integer", 4, "INT_UTIL_RATIO PIPE_INT_ACTIVE",
             "integeractive integerutil intac 1016"),

    _link("pcie_transmit", 20, (197, 1), "PCIE_TX_BYTES", "pcietx txpci pcitx 1009"),
    _link("pcie_receive", 21, (198, 1), "PCIE_RX_BYTES", "pcierx rxpci pcirx 1010"),
    _link("nvlink_transmit", 61, (138, 1024), "NVLINK_TX_BYTES", "nvlinktx nvltx 1011"),
    _link("nvlink_receive", 60, (139, 1024), "NVLINK_RX_BYTES", "nvlinkrx nvlrx 1012"),
    # The link between the GPU and the CPU of GH200 and GB200.
    _link("c2c_transmit", 100, None, "C2C_TX_ALL_BYTES", "c2ctx 1076"),
    _link("c2c_receive", 101, None, "C2C_RX_ALL_BYTES", "c2crx 1078"),
)
# fmt: on

SIGNAL_NAMED = {signal.name: signal for signal in SIGNALS}
SIGNAL_OF_DCGM_NAME = {f"DCGM_FI_{name}": signal for signal in SIGNALS for name in signal.dcgm}
# The names that dcgm-exporter 4.9 serves by default end in their unit. These are the factors from
# those units to ours.
_SUFFIX_SCALES = {"_RATIO": 1.0, "_HERTZ": 1e-6, "_JOULES_TOTAL": 1.0}
SCALE_OF_DCGM_NAME = {
    name: next((x for end, x in _SUFFIX_SCALES.items() if name.endswith(end)), signal.dcgm_scale)
    for name, signal in SIGNAL_OF_DCGM_NAME.items()
}
# One of our units, in GPM's: it gives percent and MiB a second.
GPM_UNITS = {Unit.RATIO: 100.0, Unit.BYTES_PER_SECOND: 2.0**-20}

_HIGHEST = {signal.name: signal.unit.value for signal in SIGNALS}
