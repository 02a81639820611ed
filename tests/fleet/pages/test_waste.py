"""The sentences on when a workload was wasteful, and what is drawn as work."""

import pytest
from msgspec.structs import replace

from gpu_regime.core.quantities import DAY, HOUR
from gpu_regime.core.regime.records import Regime
from gpu_regime.fleet.history.records import Period
from gpu_regime.fleet.pages import charts
from gpu_regime.fleet.pages.waste import Waste
from gpu_regime.fleet.report.workload_view import Workload
from tests.support.fleet_reports import demo_report

MIDNIGHT = 1_799_971_200  # Jan 15


def waste(is_idle, hours=7 * 24, start=MIDNIGHT):
    """`is_idle` takes the number of an hour, and gives None where no GPU was held."""
    periods = tuple(
        Period(start + hour * HOUR, {Regime.IDLE if idle else Regime.COMPUTE: 1.0})
        for hour in range(hours)
        if (idle := is_idle(hour)) is not None
    )
    row = replace(
        demo_report().workloads[0],
        periods=periods,
        period_seconds=HOUR,
        start=start,
        end=start + hours * HOUR,
    )
    return Waste(Workload((), row))


def at_night(hour):
    return not 7 <= hour % 24 < 21


@pytest.mark.parametrize(
    ("is_idle", "said"),
    [
        (at_night, "Idle from 21:00 to 07:00 UTC each day."),
        (lambda hour: at_night(hour) and hour > 12, "Idle from 21:00 to 07:00 UTC on most days."),
        (lambda hour: at_night(hour) or hour % 24 == 12, "Idle from 12:00 to 13:00 and from 21:00"),
        (lambda hour: 30 <= hour < 80, "Idle from Jan 16 06:00 to Jan 18 08:00 (2.1 d)."),
        (
            lambda hour: hour in (3, 50, 51),
            "Idle 2 times, the longest from Jan 17 02:00 to Jan 17 04",
        ),
        (lambda hour: True, "Idle all the time."),
        (lambda hour: None if at_night(hour) else False, ""),
    ],
)
def test_it_says_when_a_workload_was_idle(is_idle, said):
    found = " ".join(waste(is_idle).sentences)
    assert found.startswith(said)
    assert bool(found) is bool(said)


def test_one_night_or_a_log_with_no_dates_is_no_daily_pattern():
    assert "day" not in waste(at_night, hours=24).sentences[0]
    assert "from +21:00:00 to +31:00:00" in waste(at_night, start=0).sentences[0]


def test_gaps_come_off_the_work_and_the_total_stays():
    hours = {Regime.LATENCY: 2.0, Regime.COMPUTE: 5.0, Regime.IDLE: 1.0}
    assert charts.hours_by_kind(hours, 3.0) == {"compute": 4.0, "gaps": 3.0, "idle": 1.0}


@pytest.mark.parametrize("seconds", [3, 156, 4000, DAY, 7 * DAY, 90 * DAY, 900 * DAY])
def test_any_span_has_a_few_distinct_ticks_within_it(seconds):
    found = charts.time_axis(MIDNIGHT + 17.5, MIDNIGHT + 17.5 + seconds).ticks
    assert 3 <= len({label for _, label in found}) == len(found) <= 9
    assert all(0 <= at - MIDNIGHT - 17.5 <= seconds for at, _ in found)
