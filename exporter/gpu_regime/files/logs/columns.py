"""The names under which tools and people log each figure."""

import re
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from gpu_regime.core.gpus import THROTTLE_REASONS
from gpu_regime.core.signals import SIGNAL_NAMED, SIGNAL_OF_DCGM_NAME, SIGNALS, Group, Signal, Unit

THROTTLE = SIGNAL_NAMED["throttle_mask"]
GPU_BUSY = SIGNAL_NAMED["gpu_busy_ratio"]
MEMORY_BUSY = SIGNAL_NAMED["memory_busy_ratio"]
COUNTERS = frozenset(signal for signal in SIGNALS if signal.group is Group.COUNTERS)
# A log needs one of these to be judged.
SHARES = COUNTERS | {GPU_BUSY, MEMORY_BUSY}

# dcgm-exporter's label for each title that names a GPU's owner.
OWNER_LABELS = {
    "pod": "pod",
    "podname": "pod_name",
    "namespace": "namespace",
    "podnamespace": "pod_namespace",
    "exportedpod": "exported_pod",
    "exportednamespace": "exported_namespace",
    **dict.fromkeys(("hpcjob", "slurmjobid", "jobid"), "hpc_job"),
}


class ColumnRole(Enum):
    """A column that holds no signal, but helps to read them, with its titles.

    The titles are written as those in the table of signals are.
    """

    TIME = """timestamp time ts datetime timeutc timestamputc unixtime unixts epochtime walltime
        timeiso timestampiso timeunix timestampunix timestampepoch isotime utctime utc currenttime
        sampletime samplets unixtimestamp"""
    DATE = "date"
    ELAPSED = "elapsed elapsedtime timeelapsed reltime trel t seconds relativetime"
    INDEX = """index gpu gpuindex gpuid gpuidx idx device deviceid deviceindex entityid id gpunum
        gpuno gpunumber cudadevice minornumber"""
    UUID = "uuid gpuuuid 54"
    BUS = "pcibusid gpubusid busid serial"
    HOST = """hostname host node nodename kubernetesnode nodeid hostip nodeip server servername
        machine computer"""
    NAME = "name gpuname gpumodel modelname devicename dvnam 50"
    INSTANCE = "gpuiid gpuinstanceid"
    MIG_PROFILE = "gpuiprofile migprofile"
    ENTITY = "entity"  # dcgmi's "GPU 0" or "GPU-I 3"
    TARGET = "instance"  # Prometheus's
    OWNER = " ".join(OWNER_LABELS)
    LABELS = "labels labelsraw"  # a series' labels, all in one cell
    # These three make a table of one metric a row.
    METRIC = "metric metricname field fieldname fieldid variable key tag series"
    VALUE = "value val metricvalue fieldvalue valuea"
    UNIT = "unit units"
    MEMORY_USED = """memused memoryused usedmem usedmemory fbused vramused gpumemused gpumemoryused
        memusage memoryusage memallocated memoryallocated"""
    MEMORY_FREE = "memfree memoryfree freemem freememory fbfree vramfree gpumemfree"
    MEMORY_TOTAL = """memtotal memorytotal totalmem totalmemory fbtotal vramtotal gpumemtotal
        gpumemorytotal memcapacity memorycapacity gpumemorycapacity fbcapacity"""


# The roles that say which GPU a row is about, and who holds it.
IDENTITY = frozenset(
    {ColumnRole.ENTITY, ColumnRole.INDEX, ColumnRole.UUID, ColumnRole.BUS, ColumnRole.NAME}
    | {ColumnRole.INSTANCE, ColumnRole.MIG_PROFILE, ColumnRole.HOST, ColumnRole.TARGET}
    | {ColumnRole.OWNER}
)
_MEMORY = (ColumnRole.MEMORY_USED, ColumnRole.MEMORY_FREE, ColumnRole.MEMORY_TOTAL)


class Column(NamedTuple):
    title: str  # as written
    meaning: Signal | ColumnRole | None
    unit: str = ""  # in lower case, from the title or a row of units
    throttle_bits: int = 0  # for a column that flags one reason; 0 for a mask of them all
    name: str = ""  # the title in lower case, without punctuation, a unit or a tool's prefix

    @property
    def is_figure(self) -> bool:
        return isinstance(self.meaning, Signal) or self.meaning in _MEMORY


# `nvidia-smi dmon` calls utilization.gpu "sm". Elsewhere these two could mean anything.
_DMON_MEANINGS = {"sm": GPU_BUSY, "mem": MEMORY_BUSY}
_DMON_MARKS = frozenset({"sm", "pwr", "gtemp", "mclk", "pclk", "gract", "mmaact"})
_THROTTLE_FLAGS = {
    "swpowercap": THROTTLE_REASONS["power_cap"],
    "pviol": THROTTLE_REASONS["power_cap"],
    "hwslowdown": THROTTLE_REASONS["hardware_slowdown"],
    "swthermalslowdown": THROTTLE_REASONS["thermal"],
    "hwthermalslowdown": THROTTLE_REASONS["thermal"],
    "tviol": THROTTLE_REASONS["thermal"],
    "hwpowerbrakeslowdown": THROTTLE_REASONS["power_brake"],
}

_PREFIX = re.compile(r"(?:nvidiasmi|dcgm(?:fi)?)?(?:dev(?!ice)|prof)?(?:pipe)?")
_REASON_PREFIX = re.compile(r"clocks(?:event|throttle)reasons")
_BRACKETED_UNIT = re.compile(r"[\[(]([^\[\]()]*)[\])]$")
_TRAILING_UNIT = re.compile(
    r"(?:[\s_.-]+(pct|percent(?:age)?|perc|ratio|frac|fraction|watts?|m?w|m?hz|hertz|c|celsius|"
    r"joules(?:_total)?|[mun]?s|secs?|seconds|"
    r"(?:bytes|[kmg]i?b)(?:[_/]s(?:ec)?|_per_s(?:ec(?:ond)?)?|ps)?)|\s*(%))$"
)
_LONGEST_TITLE = 200
PERCENT_UNITS = frozenset({"%", "pct", "percent", "percentage", "perc", "gpm:%", "0-100"})


def columns_of(titles: list[str]) -> list[Column]:
    split = [_name_and_unit(title[:_LONGEST_TITLE]) for title in titles]
    names = {name for name, _ in split}
    columns = []
    for title, (name, unit) in zip(titles, split, strict=True):
        meaning = _MEANINGS.get(name)
        if name in _DMON_MEANINGS and names & _DMON_MARKS:
            meaning = _DMON_MEANINGS[name]
        elif title.strip() == "_runtime":  # Weights & Biases' clock; other run times are durations
            meaning = ColumnRole.ELAPSED
        elif unit in PERCENT_UNITS and name == "gpu":
            meaning = GPU_BUSY
        elif unit in PERCENT_UNITS and isinstance(meaning, Signal) and meaning.unit is Unit.WATTS:
            meaning = None  # a share of the power limit, as MLflow logs beside the watts
        bits = _THROTTLE_FLAGS.get(_REASON_PREFIX.sub("", name), 0)
        columns.append(Column(title.strip(), THROTTLE if bits else meaning, unit, bits, name))
    return columns


def column_of(title: str) -> Column:
    return columns_of([title])[0]


def is_from_dmon(columns: list[Column]) -> bool:
    """Counters beside `nvidia-smi dmon`'s own columns come from GPM, and any others from DCGM."""
    return any(
        column.unit.startswith("gpm") or column.name in ("pwr", "sm", "mmaact")
        for column in columns
    )


@lru_cache(1024)
def _name_and_unit(title: str) -> tuple[str, str]:
    text = title.strip(" \t\r\n#'\"\ufeff\xa0").casefold()
    unit = ""
    if match := _BRACKETED_UNIT.search(text) or _TRAILING_UNIT.search(text):
        text, unit = text[: match.start()], (match[1] or match[match.lastindex or 1]).strip()
    name = re.sub(r"[^a-z0-9]", "", text).replace("utilisation", "utilization")
    return _PREFIX.sub("", name, count=1), unit


_MEANINGS: dict[str, Signal | ColumnRole] = {
    **{_name_and_unit(name)[0]: signal for name, signal in SIGNAL_OF_DCGM_NAME.items()},
    **{title: signal for signal in SIGNALS for title in signal.titles.split()},
    **{title: role for role in ColumnRole for title in role.value.split()},
}
