"""A GPU's power limit as it leaves the factory, for sources that do not report it."""

import re
from functools import lru_cache

# Watts, from NVIDIA's datasheets. The first pattern that is found in the name as whole words wins.
# Where one name covers several boards, this is the highest of their limits.
_STOCK_WATTS = {
    "GB300": 1400, "GB200": 1200, "B300": 1100, "B200": 1000, "GH200": 900,
    "H200 NVL": 600, "H100 NVL": 400, "H[18]00 PCIe": 350, "H[128]00": 700, "H20": 500,
    "L40S|L20": 350, "L40": 300, "L4": 72,
    "A100 PCIe 40GB": 250, "A[18]00 80GB PCIe": 300, "A[18]00": 400,
    "A40|A10G|RTX A6000": 300, "A30": 165, "A10": 150,
    "V100S? PCIe": 250, "V100": 300, "T4": 70,
    "RTX PRO 6000 Blackwell Max Q": 300, "RTX PRO 6000": 600,
    "RTX 5090": 575, "RTX 4090": 450, "RTX 3090": 350,
}  # fmt: skip


@lru_cache(64)
def stock_limit_watts(gpu_name: str | None) -> float | None:
    """None for a model that is not listed. A laptop's limit is its maker's choice."""
    name = re.sub(r"[\W_]+", " ", gpu_name or "")
    if "laptop" in name.casefold():
        return None
    for pattern, watts in _STOCK_WATTS.items():
        if re.search(rf"\b(?:{pattern})\b", name, re.IGNORECASE):
            return watts
    return None
