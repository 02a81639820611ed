"""The first seeds of `python -m benchmarks.clock_faults`."""

from collections import Counter

from benchmarks.clock_faults import runs
from gpu_regime.clock_test.driver import receipts as clock_receipts


def test_no_lock_of_ours_is_left_and_no_pin_is_lost_beyond_the_stated_limit():
    totals = sum(map(runs.run, range(200)), Counter())
    assert not totals.keys() & set(runs.FAILURES)
    assert min(totals["locks set"], totals["pins in force at the end"]) > 100


def test_the_runs_would_notice_guards_that_leave_no_receipts(monkeypatch):
    monkeypatch.setattr(clock_receipts, "append", lambda *_: None)
    assert any(runs.run(seed)[runs.BEYOND_THE_LIMIT] for seed in range(200))
