"""Kernel launches, as Nsight Compute profiles them."""

from msgspec import Struct


class KernelFigures(Struct, frozen=True):
    """Of one launch, or means over several. A figure that the export lacks is None."""

    sm_ratio: float | None = None  # the SM's busiest unit, which may be its load/store pipe
    dram_ratio: float | None = None
    memory_ratio: float | None = None  # the busiest of DRAM, the caches and shared memory
    l1_ratio: float | None = None
    l2_ratio: float | None = None
    load_store_ratio: float | None = None  # the SM's memory pipes
    sm_active_ratio: float | None = None
    occupancy_ratio: float | None = None
    theoretical_occupancy_ratio: float | None = None
    blocks: float | None = None
    sm_count: float | None = None
    waves: float | None = None  # the grid, over the blocks that the GPU can hold at once


class Launch(Struct, frozen=True):
    name: str
    figures: KernelFigures = KernelFigures()
    seconds: float | None = None
    count: int = 1  # above 1 in a summary, whose figures are means
    stall: str | None = None  # the commonest reason, by Nsight Compute's name for it
    failed: bool = False  # a figure that a verdict needs is NaN or impossible
