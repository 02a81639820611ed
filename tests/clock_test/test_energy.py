"""What the low clock saves and costs, on scripted GPUs whose true figures are known."""

import pytest

from gpu_regime.clock_test.judging import verdict
from tests.support.clock_rig import Card, Engine, Rig


def watts(mhz):
    return {2000: 400, 1500: 320}[mhz]


@pytest.mark.parametrize(
    ("sensitivity", "low_joules", "summary"),
    [
        (0, 6.4, "At 1500 MHz the same work took 20% less energy and the same time."),
        (1, 320 / 37.5, "At 1500 MHz the same work took 7% more energy and 33% more time."),
    ],
)
async def test_energy_for_a_step_at_both_clocks(tmp_path, sensitivity, low_joules, summary):
    rig = Rig(tmp_path, Card(0, sensitivity=sensitivity, engines=(Engine(),), watts=watts))
    async with rig:
        result = await rig.result()
    assert (result.base_power_watts, result.low_power_watts) == (400, 320)
    assert result.base_step_joules == pytest.approx(8, rel=0.005)
    assert result.low_step_joules == pytest.approx(low_joules, rel=0.005)
    assert verdict.describe_energy(result) == summary
    async with rig:
        assert await rig.result() == result, "the history keeps all of it"


async def test_each_gpu_of_a_group_has_its_own_power(tmp_path):
    shared = (Engine(),)
    cards = [Card(0, engines=shared, watts=watts), Card(1, engines=shared, watts=lambda _: 100)]
    async with Rig(tmp_path, *cards, Card(2, engines=shared)) as rig:
        await rig.result()
    results = list(rig.status.results.values())
    assert [each.low_step_joules for each in results] == [6.4, 2, None]
    assert [each.slowdown_ratio for each in results] == [0, 0, 0]


async def test_pipes_give_a_saving_and_no_energy_for_a_step(tmp_path):
    async with Rig(tmp_path, Card(0, watts=watts)) as rig:
        result = await rig.result()
    assert (result.energy_saving_ratio, result.base_step_joules) == (pytest.approx(0.2), None)


async def test_a_reading_far_over_the_power_limit_is_left_out(tmp_path):
    async with Rig(tmp_path, Card(0, watts=watts)) as rig:
        await rig.tick(10)
        rig.card.watts = lambda _: 5000
        await rig.tick()
        rig.card.watts = watts
        assert (await rig.result()).base_power_watts == 400


@pytest.mark.parametrize("moves", ["the load", "the power"])
async def test_no_saving_is_claimed_when_the_baselines_differ(tmp_path, moves):
    async with Rig(tmp_path, Card(0, engines=(Engine(),), watts=watts)) as rig:
        await rig.until_locked()
        if moves == "the load":
            rig.engine.running = 24
        else:
            rig.card.watts = lambda _: 320
        result = await rig.result()
    assert (result.energy_saving_ratio, result.low_step_joules) == (None, None)
    assert verdict.describe_energy(result) is None
