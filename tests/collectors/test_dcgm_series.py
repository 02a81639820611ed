import itertools

import pytest

from gpu_regime.collectors.dcgm.series import (
    DcgmGpu,
    DcgmOwner,
    DcgmScrape,
    gpu_of,
    owner_of,
    value_of,
)
from gpu_regime.core.gpus import Counters, GpuSample, Links
from gpu_regime.core.signals import SIGNALS, Group

GPU = {"UUID": "GPU-a", "gpu": "3", "Hostname": "n1"}


def test_every_signal_is_a_field_of_its_groups_record():
    records = {Group.DEVICE: GpuSample, Group.COUNTERS: Counters, Group.LINKS: Links}
    assert [s.name for s in SIGNALS if s.name not in records[s.group].__struct_fields__] == []


@pytest.mark.parametrize(
    ("name", "raw", "found"),
    [
        ("DCGM_FI_DEV_GPU_UTIL", 50, ("gpu_busy_ratio", 0.5)),
        ("DCGM_FI_DEV_GPU_UTIL_RATIO", 50, ("gpu_busy_ratio", 0.5)),
        ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", 5e9, ("energy_joules", 5e6)),
        ("DCGM_FI_PROF_NVLINK_RX_BYTES", 6e10, ("nvlink_receive", 6e10)),
        ("DCGM_FI_PROF_DRAM_ACTIVE", 1.02, ("dram", 1)),
        ("DCGM_FI_PROF_DRAM_ACTIVE", 1.24, None),
        ("DCGM_FI_DEV_POWER_USAGE", 2.0**47, None),
        ("DCGM_FI_DEV_XID_ERRORS", 0, None),
    ],
)
def test_values_are_put_in_our_units_and_impossible_ones_left_out(name, raw, found):
    assert value_of(name, raw) == found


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
        ({"pod": "", "hpc_job": "42"}, DcgmOwner(job="42")),
    ],
)
def test_the_owner_is_never_the_exporter_itself(labels, owner):
    assert owner_of(GPU | labels) == owner


def test_the_series_with_no_pod_is_the_whole_gpu_wherever_it_stands():
    series = [({}, 90), ({"pod": "a"}, 10), ({"pod": "b"}, 20)]
    for order in itertools.permutations(series):
        scrape = DcgmScrape()
        for labels, value in order:
            scrape.add("DCGM_FI_DEV_GPU_UTIL", GPU | labels, value)
        assert scrape.values == {gpu_of(GPU): {"gpu_busy_ratio": 0.9}}
        assert {owner.pod for owner in scrape.owners[gpu_of(GPU)]} == {"a", "b"}
