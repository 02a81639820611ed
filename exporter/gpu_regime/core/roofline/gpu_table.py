"""What each GPU can do at most. None of it was measured here, and each row names its sources.

a  NVIDIA's ai-dynamo/aiconfigurator, systems/*.yaml at commit 095f58a.
b  Lightning 2.6.6, fabric/utilities/throughput.py, which cites NVIDIA's datasheets. Rates only.
c  astroC86/gpu-datasheet at commit 01ede5f, which links each datasheet.
d  Other public quotations of the datasheet or whitepaper, which are less sure.
e  Partly derived. A800 and H800 take the A100's and H100's figures, and GH200 the H100's rates.
   INT8 on A10G and FP8 on L20 are twice FP16. FP16 on RTX 3090 is a quarter of INT8, as on the
   other GeForce cards. INT8 on RTX 5090 is half its FP4, and GB10's rates halve from its FP4.

GeForce rates are with FP32 accumulation, as engines use them. GB10 shares its memory with the host.
"""

from gpu_regime.core.roofline.models import GpuPeakSettings

_PRO_6000 = "NVIDIA RTX PRO 6000 Blackwell"
_ROWS: dict[str, tuple[float | None, ...]] = {
    # NVML's name: GB/s, dense TFLOPS in FP32, FP16, FP8, INT8 and FP4, then GiB of memory.
    # Data-centre cards with GDDR come with ECC on, which takes a sixteenth of their memory.
    "Tesla V100-SXM2-16GB": (900, 15.7, 125, None, None, None, 16),  # b
    "Tesla V100-SXM2-32GB": (900, 15.7, 125, None, None, None, 32),  # b
    "Tesla V100-PCIE-16GB": (900, 14, 112, None, None, None, 16),  # b
    "Tesla V100-PCIE-32GB": (900, 14, 112, None, None, None, 32),  # b
    "Tesla T4": (320, 8.1, 65, None, 130, None, 15),  # b
    "NVIDIA A10": (600, 31.2, 125, None, 250, None, 22.5),  # bc
    "NVIDIA A10G": (600, None, 70, None, 140, None, 22.5),  # de
    "NVIDIA A30": (933, None, 165, None, 330, None, 24),  # a
    "NVIDIA A40": (696, 37.4, 149.7, None, 299.3, None, 45),  # bc
    "NVIDIA A100-SXM4-40GB": (1555, 19.5, 312, None, 624, None, 40),  # ab
    "NVIDIA A100-PCIE-40GB": (1555, 19.5, 312, None, 624, None, 40),  # ab
    "NVIDIA A100 80GB PCIe": (1935, 19.5, 312, None, 624, None, 80),  # ab
    "NVIDIA A100-SXM4-80GB": (2039, 19.5, 312, None, 624, None, 80),  # ab
    "NVIDIA A800 80GB PCIe": (1935, 19.5, 312, None, 624, None, 80),  # de
    "NVIDIA A800-SXM4-80GB": (2039, 19.5, 312, None, 624, None, 80),  # de
    "NVIDIA L4": (300, 30.3, 121, 242, 242, None, 22.5),  # ab
    "NVIDIA L20": (864, 59.4, 119.5, 239, 239, None, 45),  # de
    "NVIDIA L40": (864, 90.5, 181, 362, 362, None, 45),  # bd
    "NVIDIA L40S": (864, 91.6, 362, 733, 733, None, 45),  # a
    "NVIDIA H100 80GB HBM3": (3350, 67, 989, 1979, 1979, None, 80),  # ab
    "NVIDIA H100 PCIe": (2000, 51, 756, 1513, 1513, None, 80),  # ab
    "NVIDIA H100 NVL": (3900, 60, 835, 1670, 1670, None, 94),  # d
    "NVIDIA H800": (3350, 67, 989, 1979, 1979, None, 80),  # ce
    "NVIDIA H800 PCIe": (2000, 51, 756, 1513, 1513, None, 80),  # e
    "NVIDIA H200": (4800, 67, 989, 1979, 1979, None, 141),  # a
    "NVIDIA H200 NVL": (4800, 60, 835, 1670, 1670, None, 141),  # d
    "NVIDIA H20": (4000, 44, 148, 296, 296, None, 96),  # d
    "NVIDIA H20-3e": (4800, 44, 148, 296, 296, None, 141),  # d
    "NVIDIA GH200 480GB": (4000, 67, 989, 1979, 1979, None, 96),  # de
    "NVIDIA B200": (7672, 75, 2250, 4500, 4500, 9000, 180),  # a
    "NVIDIA GB200": (8000, None, 2500, 5000, 5000, 10000, 185),  # a
    "NVIDIA B300 SXM6 AC": (7750, None, 2250, 4500, 153.5, 14000, 268.6),  # a
    "NVIDIA GB300": (8000, None, 2500, 5000, 165, 15000, 277.5),  # a
    "NVIDIA GB10": (273, 31, 125, 250, None, 500, 119),  # de
    "NVIDIA GeForce RTX 3090": (936, 35.6, 71, None, 284, None, 24),  # bce
    "NVIDIA GeForce RTX 4090": (1008, 82.6, 165, 330, 661, None, 24),  # bcd
    "NVIDIA GeForce RTX 5090": (1792, None, 209.5, 419, 838, 1676, 32),  # cde
    "NVIDIA RTX A6000": (768, 38.7, 154.8, None, 309.7, None, 48),  # bd
    f"{_PRO_6000} Server Edition": (1597, None, 468, 936, 936, 1871, 95.6),  # ad
    f"{_PRO_6000} Workstation Edition": (1792, 126, 503.8, 1007.6, 1007.6, 2015.2, 95.6),  # d
    f"{_PRO_6000} Max-Q Workstation Edition": (1792, 109.7, 438.9, 877.9, 877.9, 1755.7, 95.6),  # d
}
PEAKS = {name: GpuPeakSettings(name, *row) for name, row in _ROWS.items()}

# What people call the parts whose NVML names they would not guess, and the usual part where a
# short name fits several.
NICKNAMES = {
    "NVIDIA H100 80GB HBM3": ("H100 SXM", "H100 SXM 80GB", "H100 SXM5", "H100 SXM5 80GB"),
    "NVIDIA H800": ("H800 SXM",),
    "NVIDIA H200": ("H200 SXM",),
    "NVIDIA A100-SXM4-40GB": ("A100 SXM 40GB",),
    "NVIDIA A100-SXM4-80GB": ("A100 SXM 80GB",),
    "NVIDIA A800-SXM4-80GB": ("A800", "A800 SXM"),
    "Tesla V100-SXM2-16GB": ("V100", "V100 16GB", "V100 SXM2"),
    "Tesla V100-SXM2-32GB": ("V100 32GB",),
    "Tesla V100-PCIE-16GB": ("V100 PCIe",),
    "NVIDIA GB10": ("DGX Spark",),
    f"{_PRO_6000} Server Edition": ("PRO 6000", "RTX PRO 6000"),
    f"{_PRO_6000} Workstation Edition": ("RTX PRO 6000 Workstation",),
}
