import asyncio
import contextlib
import time
from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.clock_test import windows
from gpu_regime.clock_test.schedule import Schedule
from gpu_regime.core.clock_test_settings import ClockTestSettings, MaintenanceWindow
from gpu_regime.core.errors import InputError, SettingError
from gpu_regime.core.scalars import Duration
from gpu_regime.server.config.config_file import parse_config
from gpu_regime.system.clock import Clock
from tests.support.clock import FakeClock
from tests.support.waiting import eventually


def window(cron, duration="1h", zone="UTC"):
    return MaintenanceWindow(cron, Duration.parse(duration), zone)


def at(text):
    return datetime.fromisoformat(text).timestamp()


def shown(one, now, count):
    spans = windows.upcoming([one], at(now), count)
    return [" ".join(edge.strftime("%d %H:%M%z") for edge in span) for span in spans]


def check(*given_windows, interval_seconds=1):
    settings = ClockTestSettings(enabled=True, maintenance_windows=given_windows)
    windows.check(settings, interval_seconds)


@pytest.mark.parametrize("cron", ["0 3 * * 0", "0 3 * * 7", "0 3 * * sun"])
def test_sunday_is_0_and_7(cron):
    spans = windows.upcoming([window(cron)], at("2027-01-01T00:00Z"), 2)
    assert [start.strftime("%a %d %H:%M") for start, _ in spans] == ["Sun 03 03:00", "Sun 10 03:00"]


def test_a_day_and_a_weekday_are_alternatives_as_in_cron():
    spans = windows.upcoming([window("0 3 5 * 0")], at("2027-01-01T00:00Z"), 3)
    assert [start.day for start, _ in spans] == [3, 5, 10]


def test_a_window_in_the_hour_that_spring_skips_opens_when_that_hour_ends():
    assert shown(window("30 2 * * *", zone="Europe/Berlin"), "2027-03-27T12:00Z", 2) == [
        "28 03:00+0200 28 04:00+0200",
        "29 02:30+0200 29 03:30+0200",
    ]


def test_a_window_in_the_hour_that_autumn_repeats_opens_once():
    nightly = window("30 1 * * *", "20m", "America/New_York")
    monday = "08 01:30-0500 08 01:50-0500"
    assert shown(nightly, "2027-11-06T12:00Z", 2) == ["07 01:30-0400 07 01:50-0400", monday]
    assert shown(nightly, "2027-11-07T01:35-05:00", 1) == [monday]


@pytest.mark.parametrize(
    ("cron", "now", "starts"),
    [
        ("*/30 2 * * *", "2027-10-30T12:00Z", ["31 02:00+0200", "31 02:30+0200", "01 02:00+0100"]),
        ("*/30 2 * * *", "2027-10-31T02:10+01:00", ["01 02:00+0100", "01 02:30+0100"]),
        ("*/30 2 * * *", "2027-03-27T12:00Z", ["28 03:00+0200", "29 02:00+0200"]),
        ("0,30 2-3 * * *", "2027-03-27T12:00Z", ["28 03:00+0200", "28 03:30+0200"]),
        ("0 */2 * * *", "2027-10-30T23:00Z", ["31 02:00+0200", "31 04:00+0100"]),
        ("0 */2 * * *", "2027-03-28T00:00Z", ["28 03:00+0200", "28 04:00+0200"]),
        ("0 * * * *", "2027-10-30T23:30Z", ["31 02:00+0200", "31 02:00+0100", "31 03:00+0100"]),
        ("0 0-23 * * *", "2027-10-30T23:30Z", ["31 02:00+0200", "31 02:00+0100"]),
    ],
)
def test_each_local_time_opens_once_however_the_cron_spells_it(cron, now, starts):
    spans = shown(window(cron, "10m", "Europe/Berlin"), now, len(starts))
    assert [span[: len(starts[0])] for span in spans] == starts


@pytest.mark.parametrize(
    ("now", "span"),
    [
        ("2027-03-27T12:00Z", "28 01:00+0100 28 05:00+0200"),
        ("2027-10-30T12:00Z", "31 01:00+0200 31 03:00+0100"),
    ],
)
def test_a_window_over_a_dst_change_keeps_its_length(now, span):
    assert shown(window("0 1 * * *", "3h", "Europe/Berlin"), now, 1) == [span]


def test_a_midnight_window_skips_no_day_in_spring():
    berlin = windows.upcoming([window("@daily", zone="Europe/Berlin")], at("2027-03-26T12:00Z"), 4)
    assert [(start.day, start.hour) for start, _ in berlin] == [(27, 0), (28, 0), (29, 0), (30, 0)]
    # Chile has no midnight on that day.
    assert shown(window("0 0 * * *", zone="America/Santiago"), "2026-09-05T12:00Z", 1) == [
        "06 01:00-0300 06 02:00-0300"
    ]


@pytest.mark.parametrize(
    ("now", "start"),
    [
        ("2027-01-02T23:30:00Z", "2027-01-02T23:30Z"),
        ("2027-01-03T00:29:59.9Z", "2027-01-02T23:30Z"),
        ("2027-01-03T00:30:00Z", "2027-01-09T23:30Z"),
    ],
)
def test_a_window_runs_over_midnight_into_a_day_that_its_cron_does_not_name(now, start):
    assert windows.open_or_next([window("30 23 * * 6")], at(now)) == (at(start), at(start) + 3600)


def test_windows_that_are_open_together_count_as_one():
    both = [window("0 3 * * *"), window("30 3 * * *")]
    span = windows.open_or_next(both, at("2027-01-03T03:45Z"))
    assert span == (at("2027-01-03T03:00Z"), at("2027-01-03T04:30Z"))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (window("0 3 * * 0", zone="Europe/Berlim"), r'timezone: .*did you mean "Europe/Berlin"'),
        (window("0 3 * * 0", zone="../etc/passwd"), "timezone: unknown zone"),
        (window("0 3 * * 0", zone="Europe"), "timezone: unknown zone"),
        (window("0 0 3 * * 0"), "cron: .*five fields"),
        (window("0 24 * * 0"), "cron: .*bad hour"),
        (window("0 3 30 2 *"), "cron: .*bad day-of-month"),
        (window("0 3 * * 0", "1m"), "duration: is 60s and must be over the 70s"),
    ],
)
def test_a_window_that_cannot_work_is_refused_with_its_key(bad, message):
    with pytest.raises(SettingError, match=r"maintenance_windows\[1\]\." + message):
        check(window("@weekly"), bad)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("phase: 20m", "from 1s to 5m"),
        ("gpus: []", "gpus is empty"),
        ('gpus: ["0"]', "neither an index"),
        ("max_slowdown: 0.5", "a factor above 1"),
        ("max_queue: -1", "must not be negative"),
        ("pinned_clocks: {min_mhz: 1410, max_mhz: 1200}", "not a range"),
        ("assume_unpinned: true, pinned_clocks: {min_mhz: 0, max_mhz: 900}", "contradict"),
    ],
)
def test_a_setting_that_is_unsafe_or_would_never_match_is_refused(section, message):
    with pytest.raises(InputError, match=message):
        parse_config("config.yaml", f"perturbation: {{{section}}}")


def test_a_phase_with_too_few_samples_is_refused():
    check(window("@weekly"), interval_seconds=4)
    with pytest.raises(SettingError, match="phase: is 20s, and needs 5 intervals of 5s"):
        check(window("@weekly"), interval_seconds=5)


def test_enabling_the_test_with_no_window_is_refused():
    with pytest.raises(SettingError, match="would never run"):
        check()


_FIELDS = st.sampled_from(["*", "0", "7", "*/5", "1-3", "L", "5#2"]) | st.text(
    "0123*/,-#L²", max_size=4
)


@given(
    st.lists(_FIELDS, min_size=4, max_size=6).map(" ".join), st.just("UTC") | st.text(max_size=4)
)
def test_any_window_is_refused_or_has_a_next_time(cron, zone):
    with contextlib.suppress(SettingError):
        check(window(cron, zone=zone))
        assert windows.open_or_next([window(cron, zone=zone)], 1.8e9)[1] > 1.8e9


@contextlib.asynccontextmanager
async def scheduled(clock, *windows):
    """The schedule, and whether a window was open each time that it told of a change."""
    told = []
    schedule = Schedule(windows, clock, lambda: told.append(bool(schedule.open_now())))
    try:
        yield schedule, told
    finally:
        schedule.close()
        await asyncio.sleep(0)


@pytest.mark.parametrize(("edge", "opens"), [("03:00", True), ("04:00", False)])
async def test_the_scheduler_opens_and_closes_a_window_with_no_tick(edge, opens):
    clock, began = Clock(), time.time()
    clock.wall = lambda: at(f"2027-01-03T{edge}Z") - 0.1 + time.time() - began
    async with scheduled(clock, window("0 3 * * 0")) as (schedule, told):
        await eventually(lambda: opens in told, "the edge")
        assert schedule.open_or_next[0] == at("2027-01-03T03:00Z" if opens else "2027-01-10T03:00Z")


async def test_a_job_that_is_seconds_late_still_closes_the_window(monkeypatch):
    clock = FakeClock(wall=at("2027-01-03T03:59:59.99Z"))
    async with scheduled(clock, window("0 3 * * 0")) as (_, told):
        clock.wall_offset += 5

        class Later(datetime):
            @classmethod
            def now(cls, tz=None):
                return datetime.now(tz) + timedelta(seconds=5)

        for module in ("schedulers", "executors"):
            monkeypatch.setattr(f"apscheduler.{module}.base.datetime", Later)
        await eventually(lambda: told == [False], "the end")


@pytest.mark.parametrize(
    ("start", "hours", "opens"),
    [("03:30", 24, True), ("03:30", 1, False), ("03:30", -1, False), ("04:30", -1, True)],
)
async def test_a_step_of_the_wall_clock_is_followed_at_the_next_tick(start, hours, opens):
    clock = FakeClock(wall=at(f"2027-01-03T{start}Z"))
    async with scheduled(clock, window("0 3 * * *")) as (schedule, told):
        clock.wall_offset += hours * 3600
        assert schedule.open_now() is None
        schedule.catch_up()
        assert told == [opens]
