import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpu_regime.clock_test.judging import verdict
from gpu_regime.clock_test.past_results import HISTORY, MOST_GPUS, RESULTS_PER_GPU, ResultHistory
from gpu_regime.clock_test.records import ClockTestResult
from gpu_regime.clock_test.state_dir import StateDir
from gpu_regime.core.snapshot import Snapshot
from tests.support.clock_rig import SUNDAY_0300, Card

VERSION_1 = Path(__file__).parent / "fixtures/history-v1.json"
RESULT = ClockTestResult(1.0, "memory", None, "A sentence of the usual length. " * 4)
RESULT = replace(RESULT, sensitivity=1 / 7, base_clock_mhz=1e4 / 7, low_clock_mhz=1e4 / 9)
RESULT = verdict.with_energy(RESULT, rates=(53, 47, 53), watts=(1e3 / 3, 1e3 / 7, 1e3 / 3))


def opened(folder):
    history = ResultHistory(StateDir(folder))
    history.refresh()
    return history


def test_a_version_1_history_opens(tmp_path):
    shutil.copy(VERSION_1, tmp_path / HISTORY)
    history = opened(tmp_path)
    assert replace(history.latest["GPU-0"], reason="") == ClockTestResult(
        1798945263.0, "latency", "host", "", 0.03, 1980, 1485, "engine", "high", "latency", True
    )
    assert history.tried(["GPU-0"], (SUNDAY_0300, SUNDAY_0300 + 3600), dry_run=False)


def test_a_version_1_history_with_energy_and_a_stuck_clock_opens(tmp_path):
    shutil.copy(VERSION_1.with_name("history-v1-energy.json"), tmp_path / HISTORY)
    history = opened(tmp_path)
    result = history.latest["GPU-0"]
    assert (result.low_power_watts, result.low_step_joules) == (320, 6.4)
    assert {uuid: each.mhz for uuid, each in history.stuck.items()} == {"GPU-1": 1485}


def test_a_newly_stuck_clock_counts_though_an_older_entry_was_seen_at_another(tmp_path):
    history = opened(tmp_path)
    history.note_stuck(["GPU-0"], 1500, 0)
    capped = Card(0, natural_mhz=1400, throttle_mask=0x4)
    history.follow_stuck(Snapshot(0, 0, gpus=(capped.status(),)))
    assert history.slow_mhz() == {}
    history.note_stuck(["GPU-0"], 1050, 1)
    assert history.slow_mhz() == {"GPU-0": 1050}


def test_it_is_bounded_keeps_the_newest_and_can_be_read_when_full(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    history, uuids = opened(tmp_path), [f"GPU-{index}" for index in range(MOST_GPUS)]
    for second in range(RESULTS_PER_GPU + 2):
        history.add(dict.fromkeys(uuids, replace(RESULT, finished_at=second)))
    history.add({"GPU-new": RESULT})
    stored = json.loads((tmp_path / HISTORY).read_text())["gpus"]
    assert list(stored) == [*uuids[1:], "GPU-new"]
    assert len(stored["GPU-1"]["results"]) == RESULTS_PER_GPU
    assert opened(tmp_path).latest["GPU-1"].finished_at == RESULTS_PER_GPU + 1


def test_two_processes_lose_none_of_each_others_results(tmp_path):
    daemon, command = opened(tmp_path), opened(tmp_path)
    command.add({"GPU-0": RESULT})
    daemon.add({"GPU-1": RESULT})
    assert daemon.latest.keys() == {"GPU-0", "GPU-1"}


ABSURD = """{"version": 1, "gpus": {"GPU-1": {"results": [
    {"finished_at": 1, "verdict": "memory", "cause": null, "reason": "", "base_clock_mhz": 1e308}
]}}}"""


@pytest.mark.parametrize("text", ["{", '{"version": 2, "gpus": 7}', ABSURD])
def test_an_unreadable_history_is_set_aside_and_not_overwritten(tmp_path, text):
    (tmp_path / HISTORY).write_text(text)
    opened(tmp_path).add({"GPU-0": RESULT})
    assert (tmp_path / f"{HISTORY}.unreadable").read_text() == text
    assert opened(tmp_path).latest == {"GPU-0": RESULT}


def test_a_result_that_cannot_be_stored_is_still_shown(tmp_path):
    history = opened(tmp_path / "gone")
    history.add({"GPU-0": RESULT})
    history.refresh()
    assert history.latest == {"GPU-0": RESULT}


@given(st.integers(0, 600), st.binary(max_size=4))
def test_any_damage_gives_at_most_the_one_result(tmp_path, at, junk):
    data = VERSION_1.read_bytes()
    (tmp_path / HISTORY).write_bytes(data[:at] + junk + data[at + 2 :])
    assert len(opened(tmp_path).latest) <= 1
