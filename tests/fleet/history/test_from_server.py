"""How the step is chosen, and what becomes of a history when some of its queries fail."""

import numpy as np
import pytest

from gpu_regime.core.errors import InputError
from gpu_regime.fleet.history import from_server
from gpu_regime.fleet.history.piece import window
from gpu_regime.fleet.history.time_steps import Steps, step_for, usable_step
from gpu_regime.fleet.prometheus.client import Client
from gpu_regime.fleet.prometheus.failures import UnansweredError
from tests.support.history import START, holding, report_on
from tests.support.history_lab import CHAT, TIMES, Lab, held

pytestmark = pytest.mark.xdist_group("history_reader")

PIECE_SECONDS = 8 * 30
HOURS = 5 * PIECE_SECONDS / 3600


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    lab = Lab()
    lab.gpu(CHAT, 0, [START, *TIMES[:40]], **held("ml", "chat-0"))
    lab.vllm([START, *TIMES[:40]], namespace="ml", pod="chat-0")
    with holding("prometheus", tmp_path_factory.mktemp("reader"), lab.series()) as address:
        yield address


@pytest.fixture
def failing(url, monkeypatch):
    """The report, and the pieces that were asked for, when some queries fail in some of five."""
    table = Client.table

    def report(words, pieces=range(5)):
        asked = set()

        async def fail(client, query, times):
            if words in query:
                asked.add(piece := (times[-1] - START - 1) // PIECE_SECONDS)
                if piece in pieces:
                    raise UnansweredError("the server is failing")
            return await table(client, query, times)

        monkeypatch.setattr(Client, "table", fail)
        monkeypatch.setattr(from_server, "_GPU_POINTS_IN_A_PIECE", 8)
        return report_on(url, START, START + 5 * PIECE_SECONDS), asked

    return report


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


def test_a_window_of_any_length_leaves_out_the_sample_that_ends_the_step_before():
    assert [x for x in range(1, 7200) if window(x) != f"{1000 * x - 1}ms"] == []


def test_a_piece_with_a_field_missing_is_left_out_and_marked(failing):
    report, _ = failing("TENSOR", [2])
    assert report["gpu_hours"] == pytest.approx(0.8 * HOURS, abs=1e-6)
    assert report["partial"]
    assert report["data_gaps"][0]["text"].startswith(
        "The GPU series of 20% of the range are missing"
    )


def test_failed_engine_queries_cost_no_gpu_hours(failing):
    report, _ = failing("vllm:")
    assert report["gpu_hours"] == pytest.approx(HOURS)
    assert report["partial"]


def test_a_server_that_keeps_failing_is_left_alone(failing):
    report, asked = failing("TENSOR", [1, 2, 3, 4])
    assert "80% of the range" in report["data_gaps"][0]["text"]
    assert len(asked) == 3


def test_with_nothing_read_there_is_no_report(failing):
    with pytest.raises(InputError, match="the server is failing"):
        failing("TENSOR")
