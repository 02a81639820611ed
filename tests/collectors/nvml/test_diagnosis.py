"""When a new container is asked for."""

import os

import pytest

from gpu_regime.collectors.nvml.diagnosis import Container
from gpu_regime.collectors.nvml.process import Failure
from tests.support.sampling import FakeKernel, Sampling

MODULE = "sys/module/nvidia/version"
NO_LIBRARY, MISMATCH, UNKNOWN = Failure("", 12), Failure("", 18), Failure("", 999)


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    kernel = FakeKernel(tmp_path)
    kernel.write(".dockerenv")
    return kernel


async def test_a_container_older_than_the_driver_asks_to_be_replaced_after_a_while(
    tmp_path, monkeypatch
):
    async with Sampling(tmp_path, monkeypatch) as node:
        node.kernel.write(".dockerenv")
        node.driver.uninstall()
        for _ in range(6):
            await node.tick()
        assert node.sampler.needs_new_container is None  # the node has no driver to offer

        node.kernel.write(MODULE, "570.133.20\n")
        await node.tick()
        assert node.sampler.needs_new_container is None  # the libraries may be on their way
        await node.until(lambda _: node.sampler.needs_new_container)
        assert "after this container started" in node.sampler.needs_new_container

        node.driver.install()
        await node.all_read()
        assert node.sampler.needs_new_container is None


def test_a_container_that_started_with_this_driver_would_not_be_helped_by_another(kernel):
    kernel.write(MODULE, "570")
    container = Container(str(kernel.root))
    assert [container.outdated_by(each) for each in (NO_LIBRARY, MISMATCH, UNKNOWN)] == [None] * 3

    kernel.write(MODULE, "580")
    assert container.outdated_by(MISMATCH)
    assert Container(str(kernel.root)).outdated_by(MISMATCH) is None


def test_outside_a_container_none_is_asked_for(kernel):
    (kernel.root / ".dockerenv").unlink()
    container = Container(str(kernel.root))
    kernel.write(MODULE, "580")
    assert container.outdated_by(NO_LIBRARY) is None


def test_an_unknown_error_counts_only_when_access_to_the_driver_was_taken_away(kernel, monkeypatch):
    kernel.write("dev/nvidiactl")
    container = Container(str(kernel.root))
    assert container.outdated_by(UNKNOWN) is None

    monkeypatch.setattr(os, "access", lambda *_: False)  # as a device cgroup answers, even to root
    assert "daemon-reload" in container.outdated_by(UNKNOWN)
    assert Container(str(kernel.root)).outdated_by(UNKNOWN) is None
