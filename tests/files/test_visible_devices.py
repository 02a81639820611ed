"""CUDA_VISIBLE_DEVICES, as NVIDIA's programming guide describes it."""

import pytest

from gpu_regime.core.gpus import Gpu, GpuSample, MigInstance, NvmlReport
from gpu_regime.core.selectors import keys_of
from gpu_regime.core.snapshot import Observation
from gpu_regime.files.run.visible_devices import visible_part

ALIKE = [Gpu(uuid, n, "H100") for n, uuid in enumerate(("GPU-aa11", "GPU-aa22", "GPU-bb33"))]
MIXED = [Gpu("GPU-aa11", 0, "T4"), Gpu("GPU-aa22", 1, "H100")]
SLICES = (MigInstance(1, "3g.40gb", ("MIG-c1",)), MigInstance(2, "3g.40gb", ("MIG-d2",)))
MIG = [Gpu("GPU-aa11", 0, "H100", mig_enabled=True, mig_instances=SLICES), ALIKE[1]]


def seen(gpus, devices, expected=None, **environment):
    samples = tuple(GpuSample(gpu.uuid) for gpu in gpus)
    whole = Observation(0, 0, NvmlReport(tuple(gpus), samples, gpus_expected=expected))
    if devices is not None:
        environment["CUDA_VISIBLE_DEVICES"] = devices
    part, note = visible_part(whole, environment)
    assert [each.uuid for each in part.nvml.samples] == [gpu.uuid for gpu in part.nvml.gpus]
    names = [
        str(gpu.index) + (f"/{key.gpu_instance_id}" if key.gpu_instance_id else "")
        for gpu in part.nvml.gpus
        for key in keys_of(gpu)
    ]
    return " ".join(names), note


@pytest.mark.parametrize(
    ("devices", "shown"),
    [
        (None, "0 1 2"),
        ("", ""),
        ("-1", ""),
        ("NoDevFiles", ""),
        ("2, 1", "1 2"),
        ("0,2,-1,1", "0 2"),
        ("0,7,1", "0"),
        ("GPU-aa22", "1"),
        ("GPU-BB,GPU-aa1", "0 2"),
        ("GPU-aa", ""),
        ("9" * 5000, ""),
    ],
    ids=lambda each: str(each)[:20],
)
def test_indexes_and_uuids(devices, shown):
    assert seen(ALIKE, devices) == (shown, None)


@pytest.mark.parametrize(
    ("devices", "shown"),
    [("MIG-d2", "0/2"), ("MIG-c", "0/1"), ("MIG-GPU-aa11/2/0", "0/2"), ("MIG-ee", ""), ("1", "1")],
)
def test_mig_devices(devices, shown):
    assert seen(MIG, devices) == (shown, None)


def test_a_mig_device_that_the_driver_hides_shows_every_gpu():
    shown, note = seen([Gpu("GPU-aa11", 0, mig_enabled=True)], "MIG-c1")
    assert shown == "0"
    assert "does not list the MIG device" in note


def test_an_index_among_different_models_is_not_guessed():
    shown, note = seen(MIXED, "0")
    assert shown == "0 1"
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in note
    assert seen(MIXED, "0", CUDA_DEVICE_ORDER="PCI_BUS_ID") == ("0", None)
    assert seen(MIXED, "GPU-aa22") == ("1", None)
    assert seen(MIXED, "1,0") == ("0 1", None)


def test_cuda_counts_only_the_gpus_that_a_job_may_open():
    assert seen(ALIKE[1:], "0", expected=2) == ("1", None)


def test_a_gpu_that_is_slow_to_answer_does_not_give_its_number_to_the_next():
    assert seen(ALIKE[1:], "0,2", expected=3) == ("2", None)
