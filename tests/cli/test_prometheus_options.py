import pytest

from gpu_regime.cli.prometheus_options import time_range
from gpu_regime.core.errors import InputError

NOW = 1_800_000_000
DAY = 86400


@pytest.mark.parametrize(
    ("since", "until", "expected"),
    [
        (None, None, (NOW - 7 * DAY, NOW)),
        ("2w", "now-1d", (NOW - 15 * DAY, NOW - DAY)),
        ("6h", "2026-03-14T10:00Z", (1773460800, 1773482400)),
        ("2026-03-14T05:00+01:00", "1773482400000", (1773460800, 1773482400)),
        ("1773460800", "1773482400.0", (1773460800, 1773482400)),
    ],
)
def test_a_range_is_given_in_durations_or_times(since, until, expected):
    assert time_range(since, until, NOW) == expected


@pytest.mark.parametrize(("since", "says"), [("14", "such as 14d"), ("0d", "not before")])
def test_a_bad_range_names_the_way_out(since, says):
    with pytest.raises(InputError, match=says):
        time_range(since, None, NOW)
