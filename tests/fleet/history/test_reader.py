"""How the step is chosen, and what becomes of a history when some of its queries fail."""

import numpy as np
import pytest

from gpu_regime.core.errors import InputError
from gpu_regime.demo.fleet import DCGM_NAMES, Fleet
from gpu_regime.fleet.history.demo import DemoStore
from gpu_regime.fleet.history.reader import Reader
from gpu_regime.fleet.history.survey import Plan
from gpu_regime.fleet.history.time_steps import Steps, step_for, usable_step
from gpu_regime.fleet.prometheus.failures import UnansweredError
from gpu_regime.fleet.prometheus.target import TimeRange
from gpu_regime.fleet.report.build import build_report
from gpu_regime.fleet.report.prices import Prices

START = 1_800_000_000
STEPS = Steps(START, START + 40 * 600, 600)
MANY_GPUS = 1_000_000  # so that the range is read in five pieces of eight steps


class Failing(DemoStore):
    def __init__(self, pieces):
        super().__init__(Fleet(*STEPS[:2]))
        self.failing = {START + 8 * 600 * piece for piece in pieces}
        self.asked = set()

    async def over(self, function, name, steps, *matchers):
        self.asked.add(steps.start)
        if name == "DCGM_FI_PROF_DRAM_ACTIVE" and steps.start in self.failing:
            raise UnansweredError("the server is failing")
        return await super().over(function, name, steps, *matchers)


class FailingClient:
    async def held(self, *_):
        raise UnansweredError("the server is failing")


async def report_of(store, *, engines_fail=False):
    reader = Reader(store, Plan(set(DCGM_NAMES), STEPS, MANY_GPUS, (30,)))
    replicas = await reader.engines(FailingClient(), lambda _: None) if engines_fail else {}
    history = await reader.read("test", TimeRange(*STEPS[:2]), replicas, lambda _: None)
    return build_report(history, Prices())


def test_the_step_follows_the_range_and_the_fleet():
    week = 7 * 86400
    assert usable_step(step_for(3600, 8), 15) == 15
    assert 200 < usable_step(step_for(week, 8), 15) < 220
    assert 3000 < usable_step(step_for(week, 5000), 15) < 3300


@pytest.mark.parametrize("asked", [60, 120, 240, 300, 900, 1800, 3600, 7200])
@pytest.mark.parametrize("period", [120, 240, 300, 600, 3600])
def test_points_meet_a_periodic_job_about_as_often_as_it_runs(asked, period):
    step = usable_step(asked, 30)
    ends = Steps(START, START + 300 * step, step).edges[1:]
    assert np.mean(ends % period < period / 4) == pytest.approx(0.25, abs=0.98 / 300**0.5)


async def test_a_piece_with_a_field_missing_is_left_out_and_marked():
    report = await report_of(Failing([2]))
    assert report.gpu_hours == pytest.approx(48 * 32 / 6)
    assert report.partial
    assert report.data_gaps[0].text.startswith("The GPU series of 20% of the range are missing")


async def test_failed_engine_queries_cost_no_gpu_hours():
    report = await report_of(Failing([]), engines_fail=True)
    assert report.gpu_hours == pytest.approx(48 * 40 / 6)
    assert report.partial


async def test_a_server_that_keeps_failing_is_left_alone():
    store = Failing([1, 2, 3, 4])
    assert "80% of the range" in (await report_of(store)).data_gaps[0].text
    assert len(store.asked) == 3


async def test_with_nothing_read_there_is_no_report():
    with pytest.raises(InputError, match="the server is failing"):
        await report_of(Failing(range(5)))
