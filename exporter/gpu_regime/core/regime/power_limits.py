"""A GPU's power limit as it leaves the factory, for sources that do not report it."""

import re
from functools import lru_cache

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
