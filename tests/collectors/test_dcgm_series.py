import pytest

from gpu_regime.collectors.dcgm.scraper import _values_of
from gpu_regime.collectors.dcgm.series import TWO_UNITS, DcgmGpu, DcgmOwner, gpu_of, owner_of
from gpu_regime.core.gpus import Counters, GpuSample, Links
from gpu_regime.core.signals import SIGNALS, Group
from tests.support.logs import open_log

GPU = {"UUID": "GPU-a", "gpu": "3", "Hostname": "n1"}


def test_every_signal_is_a_field_of_its_groups_record():
    records = {Group.DEVICE: GpuSample, Group.COUNTERS: Counters, Group.LINKS: Links}
    assert [s.name for s in SIGNALS if s.name not in records[s.group].__struct_fields__] == []


@pytest.mark.parametrize(
    ("name", "raw", "found"),
    [
        ("DCGM_FI_DEV_GPU_UTIL", 50, ("gpu_busy_ratio", 0.5)),
        ("DCGM_FI_DEV_MEMORY_UTIL_RATIO", 1, ("memory_busy_ratio", 1)),
        ("DCGM_FI_DEV_ENC_UTIL_RATIO", 0.4, ("encoder_busy_ratio", 0.4)),
        ("DCGM_FI_DEV_DEC_UTIL_RATIO", 0.4, ("decoder_busy_ratio", 0.4)),
        ("DCGM_FI_DEV_SM_CLOCK_HERTZ", 1.41e9, ("sm_clock_mhz", 1410)),
        ("DCGM_FI_DEV_SM_MAX_CLOCK_HERTZ", 1.41e9, ("max_sm_clock_mhz", 1410)),
        ("DCGM_FI_DEV_MEMORY_CLOCK_HERTZ", 1.593e9, ("memory_clock_mhz", 1593)),
        ("DCGM_FI_DEV_GPU_ENERGY_JOULES_TOTAL", 5e6, ("energy_joules", 5e6)),
        ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", 5e9, ("energy_joules", 5e6)),
        ("DCGM_FI_PROF_NVLINK_RX_BYTES", 6e10, ("nvlink_receive", 6e10)),
        ("DCGM_FI_PROF_DRAM_ACTIVE", 1.02, ("dram", 1)),
        ("DCGM_FI_PROF_DRAM_ACTIVE", 1.24, None),
        ("DCGM_FI_DEV_POWER_USAGE", 2.0**47, None),
        ("DCGM_FI_DEV_XID_ERRORS", 0, None),
    ],
)
def test_values_are_put_in_our_units_and_impossible_ones_left_out(name, raw, found):
    assert _values_of({name: raw}) == pytest.approx(dict([found] if found else []))


def busy_on_a_saved_page(figures):
    figures = {"DCGM_FI_PROF_TENSOR_UTIL_RATIO": 0} | figures  # so that there is always a sample
    lines = [f'{name}{{gpu="0",UUID="GPU-a"}} {value}\n' for name, value in figures.items()]
    (sample,) = next(open_log("page", lines).observations).nvml.samples
    return sample.gpu_busy_ratio


@pytest.mark.parametrize(("raw", "busy"), [(50, 0.5), (0.5, 0.5), (0, 0), (0x7FFFFFF0, None)])
def test_the_name_with_two_units_is_read_in_either(raw, busy):
    assert busy_on_a_saved_page({TWO_UNITS: raw}) == busy


@pytest.mark.parametrize(
    ("beside", "busy"),
    [
        ({}, None),
        ({"DEV_MEMORY_UTIL_RATIO": 0}, 1),
        ({"DEV_FB_USED_BYTES": 1e9, "PROF_GR_ENGINE_UTIL_RATIO": 0.01}, 1),
        ({"DEV_SM_CLOCK_HERTZ": 1.41e9}, None),  # DCGM 4.6.1 has this name too
        ({"DEV_GPU_UTIL": 1}, 0.01),
        ({"DEV_MEM_COPY_UTIL": 85}, 1),
        ({"DEV_MEM_COPY_UTIL": 23}, None),
        ({"PROF_GR_ENGINE_UTIL_RATIO": 0.99}, 1),
        ({"PROF_GR_ENGINE_UTIL_RATIO": 0.15}, None),
        ({"PROF_GR_ENGINE_UTIL_RATIO": 0.008}, 0.01),
    ],
)
def test_a_utilisation_of_1_is_settled_by_the_rest_of_the_page_or_left_out(beside, busy):
    raw = {f"DCGM_FI_{name}": value for name, value in beside.items()}
    assert busy_on_a_saved_page({TWO_UNITS: 1} | raw) == busy


def test_a_gpu_is_named_by_either_spelling_of_its_labels():
    lower = {name.lower(): value for name, value in GPU.items()}
    assert gpu_of(GPU) == gpu_of(lower) == DcgmGpu("GPU-a", None, 3, "n1")
    assert gpu_of({"nvswitch": "0"}) is gpu_of(GPU | {"GPU_I_ID": "x"}) is None


@pytest.mark.parametrize(
    ("labels", "owner"),
    [
        ({"pod": "chat-0", "namespace": "llm"}, DcgmOwner("llm", "chat-0")),
        ({"pod": "nvidia-dcgm-exporter-x", "namespace": "gpu-operator"}, None),
        (
            {"pod": "d", "namespace": "ops", "exported_pod": "chat-0", "exported_namespace": "llm"},
            DcgmOwner("llm", "chat-0"),
        ),
        ({"pod": "a", "namespace": "ops", "exported_namespace": "ml"}, DcgmOwner("ml", "a")),
        ({"exported_pod": "a", "pod": "d", "namespace": "ml"}, DcgmOwner("ml", "a")),
        (
            {"pod_name": "a", "pod_namespace": "ml", "container_name": "main"}
            | {"pod": "gpu-metrics-x", "namespace": "ops", "container": "exporter"},
            DcgmOwner("ml", "a", "main"),
        ),
        ({"pod_name": "dcgm-exporter-x", "pod": "a", "namespace": "ml"}, DcgmOwner("ml", "a")),
        ({"pod_name": "", "pod": "dcgm-exporter-x", "namespace": "ops"}, None),
        ({"pod": "", "hpc_job": "42"}, DcgmOwner(job="42")),
    ],
)
def test_the_owner_is_never_the_exporter_itself(labels, owner):
    assert owner_of(GPU | labels) == owner
