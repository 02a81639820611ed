"""The metrics that we use, under each name that Nsight Compute gives them."""

import re

_PEAK = "avg.pct_of_peak_sustained_elapsed"
# The names of raw metrics, then the labels of the details page, then its labels before 2021.
_NAMES = {
    "seconds": ("gpu__time_duration.sum", "gpu__time_duration.avg", "duration"),
    "sm_ratio": (
        f"sm__throughput.{_PEAK}",
        "compute (sm) throughput",
        "compute (sm) [%]",
        "sm [%]",
        "sol sm",
    ),
    "dram_ratio": (
        f"dram__throughput.{_PEAK}",
        f"gpu__dram_throughput.{_PEAK}",
        "dram throughput",
        "sol dram",
        "sol fb",
    ),
    "memory_ratio": (f"gpu__compute_memory_throughput.{_PEAK}", "memory throughput", "memory [%]"),
    "l1_ratio": (
        f"l1tex__throughput.{_PEAK}",
        "l1tex__throughput.avg.pct_of_peak_sustained_active",
        "l1/tex cache throughput",
        "sol l1/tex cache",
        "sol tex",
    ),
    "l2_ratio": (f"lts__throughput.{_PEAK}", "l2 cache throughput", "sol l2 cache", "sol l2"),
    "load_store_ratio": (f"sm__memory_throughput.{_PEAK}", "mem pipes busy"),
    "sm_active_ratio": (f"sm__cycles_active.{_PEAK}",),
    "active_cycles": ("sm__cycles_active.avg", "sm active cycles"),
    "elapsed_cycles": ("gpc__cycles_elapsed.max", "elapsed cycles"),
    "occupancy_ratio": ("sm__warps_active.avg.pct_of_peak_sustained_active", "achieved occupancy"),
    "theoretical_occupancy_ratio": (
        "sm__maximum_warps_per_active_cycle_pct",
        "theoretical occupancy",
    ),
    "blocks": ("launch__grid_size", "grid size"),
    "sm_count": ("launch__sm_count", "device__attribute_multiprocessor_count", "# sms"),
    "waves": ("launch__waves_per_multiprocessor", "waves per sm"),
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names}

# A stall's field is this prefix, then the kind of figure, a colon and the reason.
STALL_PREFIX = "stall:"
_STALL_METRIC = re.compile(
    r"smsp__(?:average_warps|warp)_issue_stalled_(\w{1,40})_per_(?:issue|warp)_active\.(ratio|pct)"
)
# The details page has no stall metrics. Its advice names the reason in words.
_STALL_SENTENCE = re.compile(r"spends (\d[\d.,]{0,12}) cycles being stalled ([^.]{1,200})")
_STALL_WORDS = {
    "dependency on a l1tex": "long_scoreboard",
    "dependency on a mio": "short_scoreboard",
    "memory barrier": "membar",
    "cta barrier": "barrier",
    "(lg)": "lg_throttle",
    "mio": "mio_throttle",
    "execution pipe": "math_pipe_throttle",
    "fixed latency": "wait",
    "(imc)": "imc_miss",
    "fetch an instruction": "no_instruction",
}


def field_of(metric: str, unit: str = "") -> str | None:
    """Our name for a metric, or None for one that we do not use."""
    name = metric.strip().lower()
    if field := _FIELDS.get(name):
        # "Memory Throughput" is a share of peak in one section and bytes a second in another.
        return None if field.endswith("_ratio") and "/" in unit else field
    stall = _STALL_METRIC.fullmatch(name)
    # A warp that was chosen to issue, or could have been, is not stalled.
    if stall and stall[1] not in ("selected", "not_selected"):
        return f"{STALL_PREFIX}{stall[2]}:{stall[1]}"
    return None


def stall_in(prose: str) -> tuple[str, str] | None:
    """The field and the cycles of a stall that a rule's description reports."""
    if match := _STALL_SENTENCE.search(" ".join(prose.lower().split())):
        reason = next((name for words, name in _STALL_WORDS.items() if words in match[2]), match[2])
        return f"{STALL_PREFIX}ratio:{reason}", match[1]
    return None
