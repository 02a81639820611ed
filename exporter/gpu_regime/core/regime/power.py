"""Tells arithmetic from small kernels by power and clocks, where nothing measures the SMs."""

import re
from functools import lru_cache

from gpu_regime.core.regime.records import Evidence

# Under this much busy time, the gaps alone keep a typical GEMM loop (57% of its pipe) in the
# latency corner.
ARITHMETIC_BUSY_RATIO = 0.70
# Tiny kernels and collectives that spin draw 16-35% of the power limit, and arithmetic 43-99%.
# Memory traffic costs power too: H100 training draws 99% at 37% DRAM, and decode up to the limit
# at 60%.
ARITHMETIC_POWER_RATIO = 0.45
POWER_PER_DRAM_RATIO = 0.8
# What a GPU draws with a model loaded and nothing running. Only the rest falls with the clock.
RESTING_POWER_RATIO = 0.15
# At full clock, a GPU that draws no more than this has few SMs at work.
NEAR_REST_POWER_RATIO = 0.25
FULL_CLOCK_RATIO = 0.90
AT_POWER_LIMIT_RATIO = 0.90
# The share of its highest clock at which a throttled GPU is assumed to run, where that clock is not
# known. Hot V100s ran at 30-40%.
THROTTLED_CLOCK_RATIO = 0.5
# A T4 draws 32 W of its 70 W with nothing running, so a share of the limit is not enough.
LEAST_ARITHMETIC_WATTS = 45.0
# With neither the limit nor the model known, only a draw that would be high for a large GPU says
# anything. This limit asks for 270 W or more, and launch-bound work on an H100 stays near 210 W.
LARGE_LIMIT_WATTS = 600.0
# Decode on Blackwell draws as much as training on an H100, so a draw above an A100's limit is taken
# against the highest limit of all, unless the memory clock is not that of Blackwell's HBM.
A100_LIMIT_WATTS = 400.0
HIGHEST_LIMIT_WATTS = 1400.0
BLACKWELL_MEMORY_MHZ = (3900, 4100)
# A GPU that draws more than this share of its stock limit plus these watts is not at rest. With a
# model loaded, a T4 rests at 32 W of 70 W, an A40 at 80 W of 300 W and an H100 at 150 W of 700 W.
WORKING_POWER_RATIO = 0.35
WORKING_POWER_EXTRA_WATTS = 30.0
# Last of all, a GPU that is never without a kernel and streams operands is likelier in GEMMs (up
# to 37% DRAM) than in tiny kernels (up to 14%). That does not hold if a pipe is seen in light use.
ALWAYS_BUSY_RATIO = 0.95
OPERAND_DRAM_RATIOS = (0.15, 0.40)
UNUSED_PIPE_RATIO = 0.01
# DGEMM keeps a V100's memory as busy as a copy does. It drew 99% of the power limit, and five
# memory-bound kernels drew 40-88%. On later GPUs, memory-bound decode reaches the limit too.
DGEMM_POWER_RATIO = 0.95

# Watts, from NVIDIA's aiconfigurator, Wikipedia's list of NVIDIA's GPUs and published output of
# nvidia-smi. The first pattern that is found in the name as whole words wins. Where one name covers
# several boards, this is the highest of their usual limits.
_STOCK_WATTS = {
    "GB300": 1400, "GB200": 1200, "B300": 1100, "B200": 1000, "GH200": 900,
    "H200 NVL": 600, "H[18]00 NVL": 400, "H[18]00 PCIe": 350, "H[128]00": 700, "H20": 500,
    "L40S|L20": 350, "L40": 300, "L4": 72,
    "A100 PCIe 40GB": 250, "A[18]00 (?:80GB PCIe|PCIe 80GB)": 300, "A[18]00": 400,
    "A40|A10G": 300, "A30": 165, "A10": 150, "A16": 62.5, "A2": 60,
    "V100S? PCIe": 250, "V100 SXM3": 350, "V100": 300, "T4": 70,
    "P100 PCIe|P40": 250, "P100": 300, "P4": 75,
    "RTX PRO 6000 Blackwell Max Q": 300, "RTX PRO 6000": 600,
    "RTX A6000|RTX 6000 Ada": 300, "RTX A5[05]00": 230, "RTX A4000": 140,
    "RTX 5090": 575, "RTX 4090|RTX 3090 Ti": 450, "RTX 30[89]0": 350, "RTX 4080": 320,
}  # fmt: skip


def may_be_dgemm(gpu_name: str | None, watts: float | None, stock_limit: float | None) -> bool:
    is_v100 = "V100" in (gpu_name or "")
    return bool(is_v100 and watts and stock_limit and watts >= DGEMM_POWER_RATIO * stock_limit)


def may_be_blackwell(watts: float | None, memory_clock_mhz: float | None) -> bool:
    lowest, highest = BLACKWELL_MEMORY_MHZ
    if memory_clock_mhz:
        return lowest <= memory_clock_mhz <= highest
    return (watts or 0.0) > A100_LIMIT_WATTS


def is_working_power(watts: float | None, limit: float) -> bool:
    return (watts or 0.0) > WORKING_POWER_RATIO * limit + WORKING_POWER_EXTRA_WATTS


def looks_like_arithmetic(evidence: Evidence, dram: float, slack: float) -> bool:
    """`slack` moves each threshold in favour of yes."""
    busy, watts = evidence.busy_ratio, evidence.power_watts
    if busy is None or busy < ARITHMETIC_BUSY_RATIO - slack:
        return False
    needed = ARITHMETIC_POWER_RATIO + POWER_PER_DRAM_RATIO * dram - slack
    enough_watts = watts is None or watts >= LEAST_ARITHMETIC_WATTS
    if evidence.power_ratio is not None:
        # A limit that is not reached has no effect on the draw, so the default one counts.
        capped = evidence.power_ratio >= AT_POWER_LIMIT_RATIO - slack
        ratio = evidence.power_ratio if capped else _of_stock_limit(evidence)
        return enough_watts and _at_full_clock(evidence, ratio) >= needed
    if evidence.throttled and enough_watts:
        return True
    if evidence.stock_power_ratio is not None:
        return enough_watts and _at_full_clock(evidence, evidence.stock_power_ratio) >= needed
    if evidence.may_be_blackwell:
        return (watts or 0.0) >= needed * HIGHEST_LIMIT_WATTS
    if (watts or 0.0) >= needed * LARGE_LIMIT_WATTS:
        return True
    least, most = OPERAND_DRAM_RATIOS
    return (
        (evidence.compute_ratio or 0.0) < UNUSED_PIPE_RATIO
        and busy >= ALWAYS_BUSY_RATIO - slack
        and least - slack / 2 <= dram < most + slack
    )


def rules_out_arithmetic(evidence: Evidence, slack: float) -> bool:
    clock = evidence.clock_ratio
    if evidence.power_ratio is None or clock is None or evidence.throttled:
        return False
    near_rest = _of_stock_limit(evidence) <= NEAR_REST_POWER_RATIO + slack
    return near_rest and clock >= FULL_CLOCK_RATIO - slack


def _of_stock_limit(evidence: Evidence) -> float:
    return evidence.stock_power_ratio or evidence.power_ratio or 0.0


def _at_full_clock(evidence: Evidence, power_ratio: float) -> float:
    """The least that the same work would draw if its clock were not down."""
    clock = evidence.clock_ratio or (THROTTLED_CLOCK_RATIO if evidence.throttled else 1.0)
    if clock >= FULL_CLOCK_RATIO or power_ratio <= NEAR_REST_POWER_RATIO:
        return power_ratio
    return RESTING_POWER_RATIO + (power_ratio - RESTING_POWER_RATIO) / clock


@lru_cache(64)
def stock_limit_watts(gpu_name: str | None) -> float | None:
    """The limit as it leaves the factory, if that is listed. A laptop's is its maker's choice."""
    name = re.sub(r"[\W_]+", " ", gpu_name or "")
    if "laptop" in name.casefold():
        return None
    for pattern, watts in _STOCK_WATTS.items():
        if re.search(rf"\b(?:{pattern})\b", name, re.IGNORECASE):
            return watts
    return None
