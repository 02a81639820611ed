"""Finds a GPU's peaks, from the table, the device itself and the config."""

import re
from collections.abc import Sequence

from msgspec import structs

from gpu_regime.core.errors import InputError
from gpu_regime.core.gpus import Gpu
from gpu_regime.core.roofline.gpu_table import NICKNAMES, PEAKS
from gpu_regime.core.roofline.models import GpuPeaks, GpuPeakSettings

# Datasheets round by up to 3%. A device further than this from its row is another part that
# goes by the same name, and its own bus width and clock are believed.
SAME_PART_TOLERANCE = 0.05

_GIB = 1 << 30
_BRANDS = frozenset({"nvidia", "tesla", "geforce"})


def peaks_for(gpu: Gpu, extra: Sequence[GpuPeakSettings]) -> GpuPeaks | None:
    """The peaks of a whole GPU on this node, or None when not even its bandwidth is known."""
    name = gpu.name or ""
    figures = PEAKS[name].figures if name in PEAKS else {}
    if gpu.bus_width_bits and gpu.max_memory_clock_mhz:
        # NVML gives the clock of a bus that carries data on both edges.
        own = gpu.bus_width_bits / 8 * gpu.max_memory_clock_mhz * 2 / 1000
        listed = figures.get("bandwidth_gb_per_second")
        if listed is None or abs(own / listed - 1) > SAME_PART_TOLERANCE:
            figures["bandwidth_gb_per_second"] = own
    if gpu.memory_total_bytes:
        figures["memory_gib"] = gpu.memory_total_bytes / _GIB
    for row in extra:
        if _words(row.name) == _words(name):
            figures |= row.figures
    if "bandwidth_gb_per_second" not in figures:
        return None
    flops = {
        key.removesuffix("_tflops"): value * 1e12
        for key, value in figures.items()
        if key.endswith("_tflops")
    }
    if "fp16" in flops:
        flops["bf16"] = flops["fp16"]
    memory_bytes = figures["memory_gib"] * _GIB if "memory_gib" in figures else None
    return GpuPeaks(name, figures["bandwidth_gb_per_second"] * 1e9, flops, memory_bytes)


def peaks_named(name: str, extra: Sequence[GpuPeakSettings] = ()) -> GpuPeaks:
    """The peaks of a GPU as a person names it. Whole words only: an H20 is not an H200."""
    own = {_words(row.name): row.name for row in extra}
    known = own | {_words(each): each for each in PEAKS}
    nicknames = {_words(each): part for part, names in NICKNAMES.items() for each in names}
    words = _words(name)
    if words in known:
        names = [known[words]]
    elif words in nicknames:
        # A nickname stands for the usual part, and the config says which part this user has.
        names = _containing(words, own) or [nicknames[words]]
    else:
        names = _containing(words, known)
    if not names:
        raise InputError(
            f'unknown GPU "{name}". Add it under gpu_peaks in a config file, and pass that with '
            f"--config. These are known: {', '.join(known.values())}"
        )
    found = [peaks_for(Gpu("", 0, each), extra) for each in names]
    first = found[0]
    if first is None:
        raise InputError(f'gpu_peaks: "{names[0]}" has no bandwidth_gb_per_second')
    if any(each is None or structs.replace(each, name=first.name) != first for each in found):
        listed = ", ".join(f'"{each}"' for each in names)
        raise InputError(f'"{name}" names GPUs with different peaks: choose {listed}')
    return first


def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z0-9]+", name.lower())) - _BRANDS


def _containing(words: frozenset[str], known: dict[frozenset[str], str]) -> list[str]:
    return [name for key, name in known.items() if words and words <= key]
