import asyncio
import tempfile

import pytest
from msgspec.structs import replace

from gpu_regime.clock_test.simulated import DemoTester
from gpu_regime.core.pipeline import Pipeline
from gpu_regime.core.scalars import Duration
from gpu_regime.core.settings import Settings
from gpu_regime.demo.simulated_node import SimulatedNode
from gpu_regime.system.supervision import cancel
from tests.support.clock import FakeClock


async def demo(settings, seconds):
    """The verdicts by GPU index, the skips, and the GPUs that were ever locked."""
    clock, node, pipeline, locked = FakeClock(), SimulatedNode(), Pipeline(), set()
    tester = DemoTester(settings, clock, node.clock_limits_mhz)
    task = asyncio.create_task(tester.run())
    for second in range(seconds):
        if second % settings.interval == 0:
            seen = node.observe(clock.monotonic(), clock.wall())
            tester.observe(pipeline.step(replace(seen, under_test=tester.under_test()), settings))
        await clock.advance(1)
        locked |= node.clock_limits_mhz.keys()
    status = tester.status()
    await cancel(task)
    await tester.close()
    assert not node.clock_limits_mhz
    indexes = {gpu.uuid: gpu.index for gpu in node.gpus}
    verdicts = {indexes[uuid]: result.verdict for uuid, result in status.results.items()}
    return verdicts, status.skips, {indexes[uuid] for uuid in locked}


@pytest.mark.parametrize(("interval", "within"), [(1, 60), (30, 510)])
async def test_the_demo_shows_a_test_at_any_interval_and_leaves_no_state(
    tmp_path, monkeypatch, interval, within
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    seconds = Duration(interval)
    verdicts, _, _ = await demo(Settings(seconds, seconds, str(tmp_path / "state")), within)
    assert verdicts == {0: "memory"}
    assert not list(tmp_path.iterdir())


async def test_the_demo_reaches_its_busy_gpus_and_leaves_gpu_1_alone():
    verdicts, skips, locked = await demo(Settings(), 260)
    assert locked == verdicts.keys() == {0, 2, 5, 6}
    assert verdicts[2] == "compute"
    # By their turn, the job on GPUs 3 and 4 has overheated, and GPU 7 mostly waits for data.
    assert {reason for reason, count in skips.items() if count} == {"thermal", "no_rate"}
