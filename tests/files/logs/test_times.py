import time
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.logs import open_log

SPELLINGS = [
    "%Y/%m/%d %H:%M:%S.%f",
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y-%m-%d %H:%M:%S,%f+05:30",
    "%d.%m.%Y %H:%M:%S",
    "%d/%m/%Y %H:%M:%S",
    "%m/%d/%y %I:%M:%S %p",
    "%d-%b-%Y %H:%M:%S",
    "%a %b %d %H:%M:%S UTC %Y",
    "%B %d, %Y %H:%M:%S",
    "%Y%m%d_%H%M%S",
    "%H:%M:%S.%f",
    "%M:%S.0",
]


def log_of(times, title="time", **options):
    return open_log(
        "log", [f"{title};gpu;gpu_util\n", *(f"{at};0;99\n" for at in times)], **options
    )


def offsets(times, **options):
    return [round(each.at, 2) for each in log_of(times, **options).observations]


@pytest.mark.parametrize("spelling", SPELLINGS)
@given(
    day=st.dates(datetime(2015, 1, 1, tzinfo=UTC).date(), datetime(2030, 1, 1, tzinfo=UTC).date())
)
def test_every_spelling_of_a_date_runs_through_midnight(spelling, day):
    midnight = datetime(day.year, day.month, day.day, tzinfo=UTC)
    times = [(midnight + timedelta(seconds=step)).strftime(spelling) for step in (-4, -2, 0, 2)]
    assert offsets(times) == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("title", "start", "step"),
    [
        ("ts", 1.8e9, 2),
        ("ts", 1.8e12, 2e3),
        ("ts", 1.8e18, 2e9),
        ("time [s]", 0.14, 2),
        ("elapsed_ms", 0, 2000),
        ("timestamp", 46000.5, 2 / 86400),
    ],
)
def test_numbers_are_seconds_unless_their_title_or_size_says_otherwise(title, start, step):
    assert offsets([f"{start + n * step:.9f}" for n in range(3)], title=title) == [0, 2, 4]


@pytest.mark.parametrize("start", ["09:58:50", "23:59:20"])
@pytest.mark.parametrize("step", [1, 5, 30])
@pytest.mark.parametrize("spell", [str, int, "{}.25".format])
def test_a_time_of_day_with_no_colons_is_no_count_of_seconds(start, step, spell):
    first = datetime.fromisoformat(f"2026-03-14T{start}Z")
    times = [spell(f"{first + timedelta(seconds=n * step):%H%M%S}") for n in range(200)]
    assert offsets(times) == [n * step for n in range(200)]


@pytest.mark.parametrize("start", [0, 20, 101500])
@pytest.mark.parametrize("step", [1, 50, 100])
@pytest.mark.parametrize("rows", [35, 60, 160])
def test_a_count_of_seconds_is_no_time_of_day(start, step, rows):
    assert offsets([start + n * step for n in range(rows)]) == [n * step for n in range(rows)]


@pytest.mark.parametrize(
    "days", ["Feb 28,Mar  1", "Feb 28,Feb 29,Mar  1", "Dec 31,Jan  1", "Sun Feb 28,Mon Mar 1"]
)
def test_a_date_with_no_year_moves_on_by_one_day(days):
    times = [f"{day} 12:00:00" for day in days.split(",")]
    assert offsets(times) == [86400 * n for n in range(len(times))]
    assert next(log_of(times).observations).wall_time < 1e9


@pytest.fixture
def in_new_york(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("title", "cell", "hour"),
    [
        ("time", "2026/03/04 10:00:00", 15),
        ("time", "Wed Mar  4 10:00:00 EST 2026", 15),
        ("time", "4 mars 2026 10:00:00 +0100", 9),
        ("time", "04.03.2026 10:00:00", 15),
        ("time", "20260304_100000", 15),
        ("time", "20260304T100000Z", 10),
        ("time", "2026-03-04T10:00:00Z", 10),
        ("time_utc", "2026-03-04 10:00:00", 10),
    ],
)
def test_a_time_with_no_zone_is_local_like_that_of_since(in_new_york, title, cell, hour):
    log = log_of([cell], title)
    assert next(log.observations).wall_time == datetime(2026, 3, 4, hour, tzinfo=UTC).timestamp()
    assert ("local time" in " ".join(log.notes())) == (hour == 15)


def test_the_hour_that_comes_twice_when_summer_time_ends_is_read_twice(in_new_york):
    change = datetime(2026, 11, 1, 6, tzinfo=UTC).timestamp()
    times = [change + step for step in range(-4200, 4200, 30)]
    log = log_of([time.strftime("%Y/%m/%d %H:%M:%S.000", time.localtime(each)) for each in times])
    assert [each.wall_time for each in log.observations] == times


@pytest.mark.parametrize(("zone", "noted"), [("PST", True), ("EST", False)])
def test_the_name_of_another_zone_is_not_passed_over(in_new_york, zone, noted):
    log = log_of([f"SAT Mar  7 10:00:00 {zone} 2026"])
    assert any("times in " in each for each in log.notes()) is noted


def test_the_start_of_summer_time_is_no_gap(in_new_york):
    assert offsets(["2026/03/08 01:59:59", "2026/03/08 03:00:00"]) == [0, 1]


@pytest.mark.parametrize(
    ("later", "month"),
    [
        ("04/03/2026", None),
        ("06/05/2026", None),
        ("05/03/2026", 3),
        ("04/04/2026", 4),
        ("14/03/2026", 3),
    ],
)
def test_day_and_month_are_never_guessed(later, month):
    log = log_of(["04/03/2026 12:00:00", "04/03/2026 12:00:01", f"{later} 12:00:02"])
    start = datetime.fromtimestamp(next(log.observations).wall_time, UTC)
    assert (start.month if start.year == 2026 else None) == month
    assert ("may be 2026-03-04 or 2026-04-03" in " ".join(log.notes())) == (month is None)


def test_a_change_of_zone_is_no_jump():
    assert offsets(["2026-10-25T02:59:59+02:00", "2026-10-25T02:00:00+01:00"]) == [0, 1]


def test_a_gap_stays_a_gap_and_does_not_set_the_interval():
    log = log_of([0, 1, 2, 3600, 3601])
    assert log.interval_seconds == 1
    assert [each.at for each in log.observations] == [0, 1, 2, 3600, 3601]


def test_a_clock_set_back_carries_on_with_a_note():
    log = log_of([3600, 3601, 3602, 0, 1])
    assert [each.at for each in log.observations] == [0, 1, 2, 3, 4]
    assert "line 5 goes back in time" in log.notes()[0]


def test_a_fast_log_is_averaged_to_one_observation_a_second():
    rows = [f"{n / 10},{'N/A' if n % 5 == 0 else 100 * (n % 2)}\n" for n in range(30)]
    log = open_log("log", ["time,gpu_util\n", *rows])
    seen = [(each.at, each.nvml.samples[0].gpu_busy_ratio) for each in log.observations]
    assert seen == [(0, 0.5), (1, 0.5), (2, 0.5)]


@pytest.mark.parametrize(("interval", "times"), [(None, [0, 1, 2]), (5, [0, 5, 10]), (0.5, [0, 1])])
def test_a_log_without_times_takes_the_given_interval(interval, times):
    lines = ["gpu,gpu_util\n", *["0,99\n", "1,0\n"] * 3]
    log = open_log("log", lines, sample_interval_seconds=interval)
    assert [each.at for each in log.observations] == times
    assert bool(log.notes()) == (interval is None)


def test_a_logs_own_times_win_over_the_given_interval():
    log = log_of([0, 2, 4], sample_interval_seconds=1)
    assert log.interval_seconds == 2
    assert "--sample-interval was not used" in log.notes()[0]


def test_gpus_that_no_column_names_are_not_averaged_together():
    rows = [f"{n}.00{gpu},{99 * gpu}\n" for n in range(1, 6) for gpu in (0, 1)]
    log = open_log("log", ["timestamp,utilization.gpu\n", *rows])
    busy = {tuple(s.gpu_busy_ratio for s in each.nvml.samples) for each in log.observations}
    assert busy == {(0, 0.99)}


@pytest.mark.parametrize(("rows_a_minute", "noted"), [(30, True), (1, False)])
def test_times_that_lost_their_seconds_are_noted(rows_a_minute, noted):
    rows = [f"1/31/2026 14:0{minute},0,99\n" for minute in range(3) for _ in range(rows_a_minute)]
    log = open_log("a.csv", ["time,gpu,gpu_util\n", *rows])
    assert [each.at for each in log.observations] == [0, 60, 120]
    assert any("no seconds" in note for note in log.notes()) == noted
