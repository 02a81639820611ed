"""The names under which tools and people log each figure."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from gpu_regime.core.gpus import THROTTLE_REASONS
from gpu_regime.core.signals import SIGNAL_OF_DCGM_NAME, SIGNALS, Signal, Unit
from gpu_regime.files.logs.rows import GPU_BUSY, MEMORY_BUSY, THROTTLE


class ColumnRole(Enum):
    """A column that holds none of the signals, but helps to read them."""

    TIME = auto()
    DATE = auto()
    ELAPSED = auto()
    INDEX = auto()
    UUID = auto()
    BUS = auto()
    HOST = auto()
    NAME = auto()
    INSTANCE = auto()
    MIG_PROFILE = auto()
    ENTITY = auto()  # dcgmi's "GPU 0" or "GPU-I 3"
    TARGET = auto()  # Prometheus's `instance`
    OWNER = auto()
    LABELS = auto()  # a series' labels, all in one cell
    METRIC = auto()  # with VALUE and UNIT, in a table of one metric a row
    VALUE = auto()
    UNIT = auto()
    MEMORY_USED = auto()
    MEMORY_FREE = auto()
    MEMORY_TOTAL = auto()


class Column(NamedTuple):
    title: str  # as written
    meaning: Signal | ColumnRole | None
    unit: str = ""  # in lower case, from the title or a row of units
    throttle_bits: int = 0  # for a column that flags one reason; 0 for a mask of them all


# Written as the titles in the table of signals are.
_ROLE_TITLES = {
    ColumnRole.TIME: """timestamp time ts datetime timeutc timestamputc unixtime unixts epochtime
        walltime timeiso timestampiso timeunix timestampunix timestampepoch isotime utctime utc
        currenttime sampletime samplets unixtimestamp""",
    ColumnRole.DATE: "date",
    ColumnRole.ELAPSED: "elapsed elapsedtime timeelapsed reltime trel t seconds relativetime",
    ColumnRole.INDEX: """index gpu gpuindex gpuid gpuidx idx device deviceid deviceindex entityid id
        gpunum gpuno gpunumber cudadevice minornumber""",
    ColumnRole.UUID: "uuid gpuuuid 54",
    ColumnRole.BUS: "pcibusid gpubusid busid serial",
    ColumnRole.HOST: """hostname host node nodename kubernetesnode nodeid hostip nodeip
        server servername machine computer""",
    ColumnRole.NAME: "name gpuname gpumodel modelname devicename dvnam 50",
    ColumnRole.INSTANCE: "gpuiid gpuinstanceid",
    ColumnRole.MIG_PROFILE: "gpuiprofile migprofile",
    ColumnRole.ENTITY: "entity",
    ColumnRole.TARGET: "instance",
    ColumnRole.LABELS: "labels labelsraw",
    ColumnRole.METRIC: "metric metricname field fieldname fieldid variable key tag series",
    ColumnRole.VALUE: "value val metricvalue fieldvalue valuea",
    ColumnRole.UNIT: "unit units",
    ColumnRole.MEMORY_USED: """memused memoryused usedmem usedmemory fbused vramused gpumemused
        gpumemoryused memusage memoryusage memallocated memoryallocated""",
    ColumnRole.MEMORY_FREE: "memfree memoryfree freemem freememory fbfree vramfree gpumemfree",
    ColumnRole.MEMORY_TOTAL: """memtotal memorytotal totalmem totalmemory fbtotal vramtotal
        gpumemtotal gpumemorytotal memcapacity memorycapacity gpumemorycapacity fbcapacity""",
}
# dcgm-exporter's label for each title that names a GPU's owner.
_OWNER_LABELS = {
    "pod": "pod",
    "podname": "pod_name",
    "namespace": "namespace",
    "podnamespace": "pod_namespace",
    "exportedpod": "exported_pod",
    "exportednamespace": "exported_namespace",
    "hpcjob": "hpc_job",
    "slurmjobid": "hpc_job",
    "jobid": "hpc_job",
}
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
        columns.append(Column(title.strip(), THROTTLE if bits else meaning, unit, bits))
    return columns


def column_of(title: str) -> Column:
    return columns_of([title])[0]


def plain_name(column: Column) -> str:
    """The title in lower case, without punctuation, a unit or a tool's prefix."""
    return _name_and_unit(column.title[:_LONGEST_TITLE])[0]


def owner_label(column: Column) -> str:
    return _OWNER_LABELS[plain_name(column)]


def is_from_dmon(columns: list[Column]) -> bool:
    """Counters beside `nvidia-smi dmon`'s own columns come from GPM, and any others from DCGM."""
    return any(
        column.unit.startswith("gpm") or plain_name(column) in ("pwr", "sm", "mmaact")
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
    **{title: role for role, titles in _ROLE_TITLES.items() for title in titles.split()},
    **dict.fromkeys(_OWNER_LABELS, ColumnRole.OWNER),
}
