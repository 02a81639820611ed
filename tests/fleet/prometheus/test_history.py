"""How the step is chosen, and what becomes of a history when some of its queries fail."""

import pytest

from gpu_regime.core.errors import InputError
from gpu_regime.demo.fleet import Fleet
from gpu_regime.demo.fleet_series import FleetHistory
from gpu_regime.fleet.prometheus.failures import UnansweredError
from gpu_regime.fleet.prometheus.history import HistoryReader
from gpu_regime.fleet.prometheus.survey import QueryPlan, step_seconds, times_within
from gpu_regime.fleet.report.build import build_report
from gpu_regime.fleet.report.prices import Prices
from gpu_regime.fleet.report.sources import ENGINE_READERS

START = 1_800_000_000
STEP = 600
TIMES = times_within(START, START + 40 * STEP, STEP)
MANY_GPUS = 10_000  # so that the range is read in five pieces of eight points


class Failing(FleetHistory):
    def __init__(self, name, pieces):
        super().__init__(Fleet(START, TIMES[-1]))
        self.failing = {(name, TIMES[8 * piece]) for piece in pieces}
        self.asked = set()

    async def gpu_points(self, name, times):
        self.asked.add(times[0])
        if (name, times[0]) in self.failing:
            raise UnansweredError("the server is failing")
        return await super().gpu_points(name, times)

    engine_points = gpu_points


async def report_of(store):
    plan = QueryPlan(frozenset(store.names), TIMES, MANY_GPUS, (30,))
    history = await HistoryReader(store, plan, ENGINE_READERS).read("test", 40 * STEP, None)
    return build_report(history, Prices())


def test_the_step_follows_the_range_and_the_fleet():
    week = 7 * 86400
    assert step_seconds(3600, 8, 0, 15) == 15
    assert 200 < step_seconds(week, 8, 0, 15) < 215
    assert 900 < step_seconds(week, 500, 0, 15) < 1000
    assert 3000 < step_seconds(week, 500, 500, 15) == step_seconds(week, 5000, 0, 15) < 3250


@pytest.mark.parametrize("round_step", [300, 900, 1800, 3600, 7200])
def test_points_meet_an_hourly_job_about_as_often_as_it_runs(round_step):
    step = step_seconds(200 * round_step, 5000, 0, 30)
    met = sum(at % 3600 < 360 for at in times_within(START, START + 300 * step, step))
    assert met == pytest.approx(30, abs=3)


async def test_a_piece_with_a_field_missing_is_left_out_and_marked():
    report = await report_of(Failing("DCGM_FI_PROF_DRAM_ACTIVE", [2]))
    assert report.gpu_hours == pytest.approx(48 * 32 * STEP / 3600)
    assert report.partial
    assert report.data_gaps[0].text.startswith("The GPU series of 20% of the range are missing")


async def test_failed_engine_queries_cost_no_gpu_hours():
    report = await report_of(Failing("vllm:generation_tokens_total", [2]))
    assert report.gpu_hours == pytest.approx(48 * 40 * STEP / 3600)
    assert report.partial


async def test_a_server_that_keeps_failing_is_left_alone():
    store = Failing("DCGM_FI_PROF_DRAM_ACTIVE", [1, 2, 3, 4])
    assert "80% of the range" in (await report_of(store)).data_gaps[0].text
    assert len(store.asked) == 3


async def test_with_nothing_read_there_is_no_report():
    with pytest.raises(InputError, match="the server is failing"):
        await report_of(Failing("DCGM_FI_PROF_DRAM_ACTIVE", range(5)))
