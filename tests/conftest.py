import os
import signal
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support", "tests.standins", "tests.vllm.truth")

# A background job starts with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Output is laid out for COLUMNS, which pytest-xdist's workers inherit from the terminal.
os.environ.pop("COLUMNS", None)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

_ON_RECORDINGS = ("real_recordings", True)
_fixtures_on_recordings = set()


def _times_asked():
    # Imported late, so that pytest has been told to rewrite its assertions.
    from tests.support.components import RECORDINGS_ASKED_FOR

    return len(RECORDINGS_ASKED_FOR)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    before = _times_asked()
    try:
        return (yield)
    finally:
        if _times_asked() > before:
            _fixtures_on_recordings.add(fixturedef)


def pytest_runtest_protocol(item):
    item.times_asked = _times_asked()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    fixtures = {each[-1] for each in item._fixtureinfo.name2fixturedefs.values()}
    if _times_asked() > item.times_asked or fixtures & _fixtures_on_recordings:
        report.user_properties.append(_ON_RECORDINGS)
    return report


def pytest_terminal_summary(terminalreporter):
    """A green run may have met no real recording, so every run says how many it did."""
    counts = Counter(
        outcome
        for outcome in ("passed", "failed", "skipped")
        for report in terminalreporter.stats.get(outcome, ())
        if _ON_RECORDINGS in map(tuple, getattr(report, "user_properties", ()))
    )
    terminalreporter.write_line(
        f"Tests on real recordings: {counts['passed'] + counts['failed']} ran, and "
        f"{counts['skipped']} were skipped for want of RECORDINGS_DIR."
    )
