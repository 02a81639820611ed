import asyncio

import pytest

from gpu_regime.system.clock import ticks
from gpu_regime.system.supervision import cancel, supervise
from tests.support.clock import FakeClock, RacingClock


async def beats(costs):
    """When each tick began, if each takes that long."""
    clock, began = RacingClock(), []
    beat = ticks(clock, lambda: 1.0)
    for cost in costs:
        await anext(beat)
        began.append(clock.now - 1000)
        clock.now += cost
    return began


async def test_the_work_of_a_tick_causes_no_drift():
    assert await beats([0.3, 0.1, 0.9, 0]) == pytest.approx([0, 1, 2, 3])


async def test_missed_ticks_are_not_made_up_in_a_burst():
    assert await beats([0, 60, 0, 0, 0]) == pytest.approx([0, 1, 61, 62, 63])


async def test_a_failing_task_is_started_again_with_back_off():
    clock, starts = FakeClock(), []

    async def fail():
        starts.append(clock.now - 1000)
        raise RuntimeError

    task = supervise("failing", fail, clock)
    await asyncio.sleep(0)
    for _ in range(8):
        await clock.advance(1)
    await cancel(task)
    assert starts == [0, 1, 3, 7]
