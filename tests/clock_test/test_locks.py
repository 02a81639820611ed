"""Recovery, and the journal that it works from."""

import asyncio
import contextlib
import errno
import fcntl
import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from gpu_regime.clock_test import journal, tester
from gpu_regime.clock_test.journal import JOURNAL, RESTORED_JOURNAL
from gpu_regime.clock_test.state_dir import StateDir, StateFileError
from gpu_regime.core.settings import Settings
from tests.support.clock_rig import LOW_MHZ, Card, Rig

FIXTURES = Path(__file__).parent / "fixtures"
VERSION_1 = json.loads((FIXTURES / "journal-v1.json").read_text())
RESTORE = ("restore", ("GPU-0",), (1500, 1600))


def left_locked(tmp_path, name=JOURNAL, changes=(), **options):
    """GPU 0 has our lock, and GPU 1 an administrator's."""
    rig = Rig(tmp_path, Card(0, lock_mhz=1200), Card(1, lock_mhz=900), enabled=False, **options)
    rig.state.mkdir(parents=True)
    entry = VERSION_1 | {"boot_id": journal.boot_id()} | dict(changes)
    (rig.state / name).write_text(json.dumps(entry))
    return rig


async def test_a_version_1_journal_is_restored_at_start_with_the_test_off(tmp_path):
    async with left_locked(tmp_path, permit=True) as rig:
        await rig.tick(2)
        assert rig.control.calls == [RESTORE, ("record_unlock", ("GPU-0",))]
    assert [card.lock_mhz for card in rig.cards] == [None, 900]
    assert [path.name for path in rig.state.iterdir()] == [RESTORED_JOURNAL]


async def test_a_journal_of_another_boot_resets_nothing_and_clears_the_record(tmp_path):
    async with left_locked(tmp_path, changes={"boot_id": "earlier"}, permit=True) as rig:
        await rig.tick(2)
        assert rig.control.calls == [("record_unlock", ("GPU-0",))]
    assert not (rig.state / JOURNAL).exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "damaged"),
        (json.dumps(VERSION_1)[:-20], "damaged"),
        (json.dumps(VERSION_1 | {"uuids": "GPU-0"}), "damaged"),
        (json.dumps(VERSION_1 | {"restore_mhz": [1600, 5]}), "damaged"),
        ('{"version": 2}', "format version 2"),
    ],
)
async def test_a_damaged_journal_is_kept_reported_and_blocks_tests(tmp_path, text, cause):
    rig = Rig(tmp_path)
    rig.state.mkdir()
    (rig.state / JOURNAL).write_text(text)
    async with rig:
        assert await rig.stopped() == ({"restore_pending": 1}, {})
        assert cause in rig.status.journal_fault
        assert (rig.state / JOURNAL).read_text() == text
        assert not rig.control.calls
        (rig.state / JOURNAL).unlink()
        await rig.result()
        assert rig.status.journal_fault is None


async def test_a_failed_unlock_shows_blocks_tests_and_is_retried_for_ever(tmp_path):
    async with Rig(tmp_path, Card(0), Card(1), permit=True) as rig:
        await rig.until_locked()
        rig.control.unlock_fault = "NVML: Unknown Error"
        await rig.tick(1000)
        assert rig.status.restore_pending == {"GPU-0"}
        assert rig.status.aborts == {"restore_pending": 1}
        assert rig.status.skips.keys() == {"restore_pending"}
        assert rig.locks == [("GPU-0",)]
        assert "record_unlock" not in {call[0] for call in rig.control.calls}
        assert not rig.tester.under_test(), "a GPU that was left slow must not be hidden"
        rig.control.unlock_fault = None
        await rig.tick(2)
        assert rig.card.lock_mhz is None
        assert not rig.status.restore_pending
        await rig.until(lambda: len(rig.locks) == 2)


async def test_an_unlock_that_is_accepted_and_moves_no_clock_is_repeated_and_shows(tmp_path):
    async with Rig(tmp_path) as rig:
        rig.control.ignores_unlock = True
        assert (await rig.result()).cause == "clock_stayed_low"
        await rig.tick(5)
        assert [call[0] for call in rig.control.calls] == ["lock", "restore", "restore"]
        assert rig.status.restore_pending == {"GPU-0"}
        rig.card.lock_mhz = None
        await rig.tick()
        assert not rig.status.restore_pending


async def test_a_gpu_that_stayed_slow_is_remembered_over_restarts_until_its_clock_moves(tmp_path):
    rig = Rig(tmp_path)
    rig.control.ignores_unlock = True
    async with rig:
        await rig.result()
        await rig.tick(5)
    rig.settings = Settings(state_dir=str(rig.state))
    async with rig:
        await rig.tick(2)
        assert rig.status.restore_pending == {"GPU-0"}
        rig.card.busy, rig.card.lock_mhz = 0, 345  # an idle clock proves nothing
        await rig.tick(2)
        rig.card.busy, rig.card.lock_mhz = 1, LOW_MHZ
        await rig.tick()
        assert rig.status.restore_pending == {"GPU-0"}
        rig.card.lock_mhz = None
        await rig.tick()
    rig.card.lock_mhz = LOW_MHZ  # an administrator's, this time
    async with rig:
        await rig.tick(2)
        assert not rig.status.restore_pending


async def test_a_clock_that_has_moved_is_forgotten_even_if_that_cannot_be_stored(
    tmp_path, monkeypatch
):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    async with Rig(tmp_path) as rig:
        rig.control.ignores_unlock = True
        await rig.result()
        await rig.tick(5)
        monkeypatch.setattr(Path, "replace", refuse)
        for lock_mhz, pending in [(LOW_MHZ, {"GPU-0"}), (None, set()), (LOW_MHZ, set())]:
            rig.card.lock_mhz = lock_mhz
            await rig.tick(2)
            assert rig.status.restore_pending == pending


async def test_a_gpu_that_stayed_slow_is_forgotten_at_a_reboot(tmp_path, monkeypatch):
    rig = Rig(tmp_path)
    rig.control.ignores_unlock = True
    async with rig:
        await rig.result()
        await rig.tick(5)
    monkeypatch.setattr(journal, "boot_id", lambda: "the next")
    async with rig:
        await rig.tick(2)
        assert not rig.status.restore_pending


async def test_anyone_may_read_a_state_dir_made_under_a_strict_umask(tmp_path):
    umask = os.umask(0o077)
    try:
        async with Rig(tmp_path / "parent") as rig:
            await rig.result()
    finally:
        os.umask(umask)
    assert {each.stat().st_mode & 0o777 for each in (rig.state, rig.state.parent)} == {0o755}
    assert {each.stat().st_mode & 0o777 for each in rig.state.iterdir()} == {0o644}


@contextlib.contextmanager
def shut_out_of(folder):
    """Root ignores file modes, so it becomes another user for the while."""
    root = os.geteuid() == 0
    folder.chmod(0)
    if root:
        os.seteuid(65534)
    try:
        yield
    finally:
        if root:
            os.seteuid(0)
        folder.chmod(0o700)


async def test_a_state_dir_that_is_closed_to_this_user_is_logged_and_pages_nobody(tmp_path):
    async with Rig(tmp_path, enabled=False) as rig:
        rig.state.mkdir()
        with capture_logs() as logs, shut_out_of(rig.state):
            await rig.tick(5)
            assert (rig.status.journal_fault, rig.status.restore_pending) == (None, set())
    assert ["may not look into" in each["cause"] for each in logs] == [True]


async def test_a_version_1_receipt_spares_its_gpu_and_only_for_its_own_journal(tmp_path):
    receipts = (FIXTURES / "receipts-v1.jsonl").read_text()
    receipts = receipts.replace(VERSION_1["boot_id"], journal.boot_id())
    for name, changes, calls in [
        ("own", {}, []),
        ("later", {"deadline_monotonic": 9e4}, [RESTORE]),
    ]:
        rig = left_locked(tmp_path / name, changes=changes)
        (rig.state / "clock-receipts.jsonl").write_text(receipts)
        async with rig:
            await rig.tick(2)
        assert rig.control.calls == calls
        assert not (rig.state / JOURNAL).exists()


async def test_our_own_lock_is_restored_even_if_the_state_dir_is_wiped(tmp_path):
    async with Rig(tmp_path) as rig:
        await rig.until_locked()
        shutil.rmtree(rig.state)
        rig.control.unlock_fault = "NVML: Unknown Error"
        await rig.tick(40)
        assert rig.status.restore_pending == {"GPU-0"}
        rig.control.unlock_fault = None
        await rig.tick(2)
        assert rig.card.lock_mhz is None
        assert not rig.status.restore_pending


async def test_a_state_dir_that_has_gone_read_only_is_restored_from_once(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "replace", refuse)
    async with left_locked(tmp_path) as rig:
        await rig.tick(100)
        assert rig.control.calls == [RESTORE]
        assert not rig.status.restore_pending
        monkeypatch.undo()
        await rig.tick()
        assert not (rig.state / JOURNAL).exists()


async def test_a_journal_that_cannot_be_acted_on_is_reported(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    async with left_locked(tmp_path) as rig:
        await rig.tick()
        assert "No locks available" in rig.status.journal_fault


async def test_the_entry_stays_while_an_old_guards_lock_may_still_land(tmp_path):
    rig = left_locked(tmp_path)
    with (rig.state / JOURNAL).open() as old_guard:
        fcntl.flock(old_guard, fcntl.LOCK_EX)
        async with rig:
            await rig.tick(100)
            assert rig.card.lock_mhz is None
            assert rig.status.restore_pending == {"GPU-0"}
            rig.card.lock_mhz = 1200
            old_guard.close()
            await rig.tick(2)
            assert rig.card.lock_mhz is None
            assert not (rig.state / JOURNAL).exists()


async def test_another_processes_test_is_shown_and_left_alone_until_its_deadline(tmp_path):
    rig = left_locked(tmp_path, changes={"deadline_monotonic": 1030})
    with StateDir(rig.state).ownership():
        async with rig:
            await rig.tick(29)
            assert rig.tester.under_test() == {"GPU-0"}
            assert (rig.status.phases, rig.status.restore_pending) == ({"GPU-0": "low"}, set())
            assert not rig.control.calls
            await rig.tick(30)
            assert rig.control.calls == [RESTORE]
            assert (rig.state / JOURNAL).exists(), "it is its owner's to retire"


async def test_a_journal_that_appears_while_it_runs_is_restored(tmp_path):
    rig = left_locked(tmp_path, "draft")
    async with rig:
        await rig.tick(5)
        (rig.state / "draft").replace(rig.state / JOURNAL)
        await rig.tick(2)
        assert rig.control.calls == [RESTORE]


async def test_a_containers_first_process_does_not_end_before_the_unlock(tmp_path, monkeypatch):
    monkeypatch.setattr(tester, "_CLOSE_UNLOCK_SECONDS", 0)
    rig = Rig(tmp_path)
    rig.in_container = True
    async with rig:
        await rig.until_locked()
        rig.control.unlock_fault = "NVML: Timeout"
        waiting = asyncio.create_task(rig.clock.sleep(10))
        waiting.add_done_callback(lambda _: setattr(rig.control, "unlock_fault", None))
    assert rig.card.lock_mhz is None
    assert not (rig.state / JOURNAL).exists()


async def test_the_clusters_record_is_cleared_only_on_this_directorys_evidence(tmp_path):
    on_record = {"restore_pending": frozenset({"GPU-0", "GPU-1"})}
    async with Rig(tmp_path / "no host directory", enabled=False, permit=True) as rig:
        rig.node = on_record
        await rig.tick(5)
        assert not rig.control.calls
    async with left_locked(tmp_path, RESTORED_JOURNAL, permit=True) as rig:
        rig.node = on_record
        await rig.tick(5)
        assert set(rig.control.calls) == {("record_unlock", ("GPU-0",))}


_VALUES = st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=5), st.lists)
_CHANGED = st.dictionaries(st.sampled_from(list(VERSION_1)), _VALUES, max_size=2)


@given(st.binary() | _CHANGED.map(lambda changes: json.dumps(VERSION_1 | changes).encode()))
def test_any_journal_is_understood_or_reported(tmp_path, data):
    (tmp_path / JOURNAL).write_bytes(data)
    try:
        found = journal.read(StateDir(tmp_path))
    except StateFileError as error:
        found = str(error)
    assert JOURNAL in found if isinstance(found, str) else all(found.uuids)
