import pytest

from gpu_regime.core.errors import InputError
from gpu_regime.core.gpus import Gpu
from gpu_regime.core.roofline.gpu_table import PEAKS
from gpu_regime.core.roofline.models import GpuPeakSettings
from gpu_regime.core.roofline.peaks import peaks_for, peaks_named
from gpu_regime.roofline.counting.families import FAMILIES
from tests.support.components import ROOT

H100 = "NVIDIA H100 80GB HBM3"


def gpu(name, mhz=None):
    return Gpu("GPU-0", 0, name, bus_width_bits=mhz and 5120, max_memory_clock_mhz=mhz)


def test_the_ridge_follows_the_precision():
    peaks = peaks_for(gpu(H100, 2619), ())
    assert peaks.bandwidth_bytes_per_second == 3350e9
    assert [round(peaks.ridge(dtype)) for dtype in ("bf16", "fp8", "fp32")] == [295, 591, 20]


def test_a_format_that_the_gpu_lacks_is_multiplied_in_16_bits():
    a100 = peaks_named("A100 80GB PCIe")
    assert a100.ridge("fp8") == a100.ridge("bf16")


def test_another_part_under_a_known_name_keeps_its_own_bandwidth():
    assert peaks_for(gpu(H100, 1593), ()).bandwidth_bytes_per_second == pytest.approx(2039.04e9)


def test_an_unlisted_gpu_has_a_bandwidth_from_its_bus_and_no_ridge():
    peaks = peaks_for(gpu("NVIDIA H100", 1593), ())
    assert peaks.bandwidth_bytes_per_second == pytest.approx(2039.04e9)
    assert peaks.ridge() is None
    assert peaks_for(gpu("NVIDIA H100"), ()) is None


def test_config_overrules_only_the_figures_that_it_gives():
    peaks = peaks_for(gpu(H100, 2619), [GpuPeakSettings(H100, bandwidth_gb_per_second=1000)])
    assert peaks.ridge() == 989


def test_memory_is_the_configs_then_the_devices_then_the_tables():
    device = Gpu("GPU-0", 0, H100, memory_total_bytes=64 << 30)
    assert peaks_for(gpu(H100), ()).memory_bytes == 80 << 30
    assert peaks_for(device, ()).memory_bytes == 64 << 30
    assert peaks_for(device, [GpuPeakSettings(H100, memory_gib=40)]).memory_bytes == 40 << 30


def test_a_peak_in_the_wrong_unit_is_refused():
    with pytest.raises(ValueError, match=r"bandwidth_gb_per_second is 3\.35"):
        GpuPeakSettings("x", bandwidth_gb_per_second=3.35)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        *((name, name) for name in PEAKS),
        ("h100-sxm", H100),
        ("H100 SXM 80GB", H100),
        ("H20", "NVIDIA H20"),
        ("h200", "NVIDIA H200"),
        ("a10", "NVIDIA A10"),
        ("L40", "NVIDIA L40"),
        ("A10G", "NVIDIA A10G"),
        ("B300", "NVIDIA B300 SXM6 AC"),
        ("V100 32GB", "Tesla V100-SXM2-32GB"),
        ("4090", "NVIDIA GeForce RTX 4090"),
        ("V100", "Tesla V100-SXM2-16GB"),
    ],
)
def test_names_match_by_whole_words(typed, name):
    assert peaks_named(typed).name == name


def test_a_short_name_means_the_configs_part_before_the_usual_one():
    own = GpuPeakSettings("NVIDIA A800 40GB Active", bandwidth_gb_per_second=1555)
    assert peaks_named("A800", [own]).name == own.name
    assert peaks_named("A800 SXM", [own]).name == "NVIDIA A800-SXM4-80GB"


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("H100", "different peaks.*H100 PCIe"),
        ("RTX", "different peaks.*3090"),
        ("SXM2", "different peaks"),
        ("32GB", "different peaks"),
        ("L40X", "unknown GPU.*known.*L40S"),
        ("", "unknown GPU"),
    ],
)
def test_a_name_is_never_guessed(typed, message):
    with pytest.raises(InputError, match=message):
        peaks_named(typed)


# The docs sum these up as the multimodal models that wrap a family.
OTHER_NAMES = """
deepseek_ref falcon_mamba gemma3 gemma4 glm4v_moe_text glm4v_text llama4 minimax_m3_vl
minimax_m3_vl_text qwen2_5_vl qwen2_5_vl_text qwen2_vl qwen2_vl_text qwen3_5 qwen3_5_moe qwen3_vl
qwen3_vl_moe qwen3_vl_moe_text qwen3_vl_text step3p7"""


def test_the_docs_list_every_model_type():
    page = (ROOT / "docs" / "how-it-works" / "roofline.md").read_text()
    assert {name for name in FAMILIES if f"`{name}`" not in page} == set(OTHER_NAMES.split())
