"""Which GPUs the node is expected to have."""

from functools import partial

import pytest

from gpu_regime.collectors.nvml.kernel import cards_given
from tests.standins import nvml
from tests.support.sampling import FakeKernel, Sampling


@pytest.fixture
def sampling(tmp_path, monkeypatch):
    return partial(Sampling, tmp_path, monkeypatch)


async def test_a_gpu_lost_before_our_start_is_counted_and_gets_no_invented_uuid(sampling):
    async with sampling(2) as node:
        node.gpus[0].fail(nvml.GPU_IS_LOST)
        report = await node.until(lambda report: report.samples and report.gpu_faults)
        assert [(gpu.index, gpu.uuid) for gpu in report.gpus] == [(1, node.gpus[1].uuid)]
        assert report.gpus_expected == 2
        assert report.gpu_faults == {"index 0": "GPU is lost (NVML error 15)"}

        node.gpus[0].heal()
        assert [gpu.index for gpu in (await node.all_read()).gpus] == [0, 1]


async def test_a_gpu_that_nvml_no_longer_counts_is_still_expected_after_a_restart(sampling):
    async with sampling(2) as node:
        for minor, gpu in enumerate(node.gpus):
            node.kernel.add_card(gpu.bus_id, minor)
        node.gpus[0].set(present=False)
        report = await node.until(lambda report: report.gpu_faults)
        assert (len(report.gpus), report.gpus_expected) == (1, 2)
        assert report.gpu_faults.keys() == {f"PCI {node.gpus[0].bus_id}"}


async def test_the_kernels_list_is_ignored_when_it_is_of_other_gpus(sampling):
    async with sampling(1) as node:
        for minor in range(4):
            node.kernel.add_card(f"0000:1{minor}:00.0", minor)
        report = await node.rounds(3)
        assert (report.gpus_expected, report.gpu_faults) == (1, {})


async def test_a_gpu_that_we_are_denied_is_not_expected(sampling):
    async with sampling(2) as node:
        node.gpus[1].fail(nvml.NO_PERMISSION)
        report = await node.until(lambda report: report.samples)
        assert (report.gpus_expected, report.gpu_faults) == (1, {})


async def test_gpus_keep_their_numbers_when_the_driver_drops_one_before_them(sampling):
    async with sampling(3) as node:
        before = await node.all_read()
        node.gpus[0].set(present=False)
        await node.sampler.release()
        report = await node.until(lambda report: len(report.samples) == 2)
        assert (report.gpus, report.gpus_expected) == (before.gpus, 3)
        assert report.gpu_faults == {node.gpus[0].uuid: "the driver no longer lists this GPU"}

        node.gpus[0].set(present=True)
        assert (await node.all_read()).gpus == before.gpus


async def test_a_card_that_went_to_vfio_or_was_replaced_is_not_lost(sampling):
    async with sampling(3) as node:
        await node.all_read()
        await node.sampler.release()
        node.gpus[2].set(present=False)
        node.kernel.bind(node.gpus[2].bus_id, "vfio-pci")
        node.gpus[0].set(uuid="GPU-replacement")
        report = await node.until(lambda report: len(report.samples) == 2)
        assert [gpu.uuid for gpu in report.gpus] == ["GPU-replacement", node.gpus[1].uuid]
        assert (report.gpus_expected, report.gpu_faults) == (2, {})


def test_only_the_cards_given_to_this_container_count(tmp_path):
    kernel = FakeKernel(tmp_path)
    kernel.add_card("0000:01:00.0", 0)
    kernel.add_card("0000:02:00.0", 1, node=False)
    kernel.add_card("0000:03:00.0", 2, excluded="Yes")
    kernel.write("sys/bus/pci/drivers/nvidia/0000:01:00.4/physfn")
    kernel.write("sys/bus/pci/drivers/nvidia/bind")

    assert cards_given(str(tmp_path), {}) == ["0000:01:00.0"]
    assert cards_given(str(tmp_path), {"NVIDIA_VISIBLE_DEVICES": "0"}) == ["0000:01:00.0"]
    everything = cards_given(str(tmp_path), {"NVIDIA_VISIBLE_DEVICES": "all"})
    assert everything == ["0000:01:00.0", "0000:02:00.0"]
    assert cards_given(str(tmp_path / "no driver"), {"NVIDIA_VISIBLE_DEVICES": "all"}) == []
