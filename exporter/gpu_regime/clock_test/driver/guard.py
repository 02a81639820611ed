"""The guard: a short-lived process, and the only code that sets a clock.

Its one argument is an order in JSON. It writes a JSON line for each change in a GPU's state. It
restores at its deadline, when its standard input closes (on purpose, or because its parent died)
and on a signal. An NVML call can hang, so each GPU has its own thread, and the threads that
watch for those events never enter NVML.

It reads the clock before it sets one, and leaves alone a lock that is clearly someone else's. When
in doubt it unlocks. It leaves a receipt for each GPU, so that nobody resets that GPU a second time.
"""

import fcntl
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import pynvml

from gpu_regime.clock_test.driver import receipts as clock_receipts
from gpu_regime.clock_test.driver.receipts import Receipt
from gpu_regime.clock_test.judging import readback
from gpu_regime.clock_test.judging.readback import ClockReading
from gpu_regime.system.backoff import Backoff

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 5.0
# The answers that say that a lock was not set. After any other it may have been.
_REFUSALS = {
    pynvml.NVML_ERROR_NO_PERMISSION: "no_permission",
    pynvml.NVML_ERROR_NOT_SUPPORTED: "unsupported",
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: "unsupported",
    pynvml.NVML_ERROR_INVALID_ARGUMENT: "unsupported",
}
_MAY_ERASE = "so it was unlocked, which also removes any lock that someone else set meanwhile"
# A clock that is changing, or that a power cap holds down, does not read the same for this long.
_READINGS = 5
_READING_PAUSE_SECONDS = 0.1
# No reading may hold up an unlock for longer.
_GIVE_UP_SECONDS = 1.0

_Answer = TypeVar("_Answer")


class _Guard:
    def __init__(self, order: dict[str, Any]) -> None:
        self._order = order
        self._locks = "low_mhz" in order
        self._stop = threading.Event()
        self._past_lock = {uuid: threading.Event() for uuid in order["uuids"]}
        self._seen_at_mhz: dict[str, int] = {}

    def run(self) -> None:
        threads = [threading.Thread(target=self._guard, args=(uuid,)) for uuid in self._past_lock]
        # The watchers come first: if a thread cannot be started, no GPU is left unwatched.
        for wait in (lambda: signal.sigwait(_STOP_SIGNALS), lambda: os.read(0, 1)):
            threading.Thread(target=self._stop_after, args=(wait,), daemon=True).start()
        for thread in threads:
            thread.start()
        if self._locks:
            for past_lock in self._past_lock.values():
                past_lock.wait()
            # From here on no lock can land, so whoever resets these GPUs may trust the reset.
            fcntl.flock(self._order["journal_fd"], fcntl.LOCK_UN)
        for thread in threads:
            thread.join()

    def _stop_after(self, wait: Any) -> None:
        try:
            wait()
        finally:
            self._stop.set()

    def _guard(self, uuid: str) -> None:
        if self._locks and self._hold(uuid):
            return
        backoff = Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
        while True:
            try:
                with _device(uuid) as device:
                    self._restore(uuid, device)
                return
            except Exception as error:  # noqa: BLE001 - whatever it was, the GPU is still slow
                _report(uuid, "unknown", _describe(error))
            time.sleep(backoff.next_seconds())
            if not self._still_wanted():
                return

    def _hold(self, uuid: str) -> bool:
        """Lock, wait and restore with one handle. False if the GPU may still be locked."""
        touched = False
        try:
            with _device(uuid) as device:
                mhz = _nearest_clock(device, self._order["low_mhz"])
                pin = _in_time(lambda: self._new_pin(uuid, device))
                if pin or self._stop.is_set():
                    self._finish(uuid, "untouched", pin, "pinned" if pin else None)
                    return True
                touched = True
                try:
                    pynvml.nvmlDeviceSetGpuLockedClocks(device, mhz, mhz)
                except pynvml.NVMLError as error:
                    touched = error.value not in _REFUSALS
                    raise
                self._past_lock[uuid].set()
                _report(uuid, "locked")
                watch = (uuid, device, mhz)
                threading.Thread(target=self._see_lock, args=watch, daemon=True).start()
                self._stop.wait(self._order["hold_seconds"])
                self._stop.set()
                self._restore(uuid, device)
                return True
        except Exception as error:  # noqa: BLE001 - whatever it was, the GPU may be slow
            if touched:
                _report(uuid, "unknown", _describe(error))
            else:
                refusal = _REFUSALS.get(getattr(error, "value", None))
                cause = ("the driver refused the lock: " if refusal else "") + _describe(error)
                self._finish(uuid, "untouched", cause, refusal)
            return not touched
        finally:
            self._stop.set()  # a group is locked as a whole or not at all
            self._past_lock[uuid].set()

    def _new_pin(self, uuid: str, device: object) -> str | None:
        """Describes a lock that someone has set since the daemon's last sample."""
        base_mhz = self._order["base_mhz"][uuid]
        readings = _read_unless_at(device, base_mhz)
        if not readback.held_below(readings, base_mhz):
            return None
        return f"the clock fell from {base_mhz:.0f} to {readings[-1].mhz} MHz, so it looks pinned"

    def _see_lock(self, uuid: str, device: object, mhz: int) -> None:
        """Only after the clock was seen at our lock does another clock prove that lock gone."""
        with suppress(pynvml.NVMLError):
            while not readback.is_at(_clock_mhz(device), mhz):
                if self._stop.wait(_READING_PAUSE_SECONDS):
                    return
            self._seen_at_mhz[uuid] = mhz
            self._write_receipt(uuid, Receipt("locked", mhz))

    def _restore(self, uuid: str, device: object) -> None:
        found = _in_time(lambda: self._inspect(uuid, device))
        state, note = found or ("locked", f"its clock could not be read, {_MAY_ERASE}")
        if state == "locked":
            state, note = "restored", self._unlock(device) or note
        self._finish(uuid, state, note)

    def _inspect(self, uuid: str, device: object) -> tuple[str, str | None]:
        """The GPU's state, which is "locked" when in doubt, and a note for the log."""
        receipts = clock_receipts.read(self._order["receipts_path"], self._order["journal_id"])
        receipt = receipts.get(uuid, Receipt("locked"))
        if receipt.state != "locked":
            return receipt.state, receipt.note
        ours = self._seen_at_mhz.get(uuid, receipt.mhz)
        if not ours:
            return "locked", f"the test's lock was never seen to take effect, {_MAY_ERASE}"
        readings = _read_unless_at(device, ours)
        seen = f"it runs at {readings[-1].mhz} MHz and the test locked {ours} MHz"
        if readback.lock_is_gone(readings, ours):
            return "replaced", f"{seen}: someone else has set or reset its clock"
        if self._locks and readback.is_at(readings[-1].mhz, ours):
            return "locked", None
        return "locked", f"{seen}, {_MAY_ERASE}"

    def _unlock(self, device: object) -> str | None:
        """A note for the log, if the pinned range could not be put back."""
        note = None
        if pinned := self._order["pinned"]:
            try:
                pynvml.nvmlDeviceSetGpuLockedClocks(device, *pinned)
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_INVALID_ARGUMENT:
                    raise
                # Retrying could never help, and unpinned is better than slow.
                note = "the driver refused the pinned range, so the clock was reset instead"
        if note or not pinned:
            pynvml.nvmlDeviceResetGpuLockedClocks(device)
        return note

    def _finish(self, uuid: str, state: str, note: str | None, refusal: str | None = None) -> None:
        if self._locks or self._order["final"]:
            self._write_receipt(uuid, Receipt(state, None, note))
        _report(uuid, state, note, refusal)

    def _write_receipt(self, uuid: str, receipt: Receipt) -> None:
        path, journal_id = self._order["receipts_path"], self._order["journal_id"]
        clock_receipts.append(path, journal_id, uuid, receipt)

    def _still_wanted(self) -> bool:
        """The guard that locked outlives its parent, until someone else has done its work."""
        if not self._locks:
            return not self._stop.is_set()
        try:
            Path(self._order["journal_path"]).stat()
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True


@contextmanager
def _device(uuid: str) -> Iterator[object]:
    """Lets go of the driver between tries, so that it can be reloaded, which also clears a lock."""
    pynvml.nvmlInit()
    try:
        yield pynvml.nvmlDeviceGetHandleByUUID(uuid)
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _nearest_clock(device: object, mhz: int) -> int:
    """Some GPUs list no clocks, and are asked for the figure as it is."""
    with suppress(pynvml.NVMLError, ValueError):
        memory_mhz = max(pynvml.nvmlDeviceGetSupportedMemoryClocks(device))
        listed: list[int] = pynvml.nvmlDeviceGetSupportedGraphicsClocks(device, memory_mhz)
        nearest = min(listed, key=lambda each: abs(each - mhz))
        if readback.is_at(nearest, mhz):
            return nearest
    return mhz


def _in_time(ask: Callable[[], _Answer]) -> _Answer | None:
    """The answer, or None if asking fails or hangs."""
    answers: list[_Answer] = []

    def run() -> None:
        with suppress(Exception):
            answers.append(ask())

    thread = threading.Thread(target=run, daemon=True)
    with suppress(RuntimeError):  # the process may start no more threads
        thread.start()
        thread.join(_GIVE_UP_SECONDS)
    return answers[0] if answers else None


def _clock_mhz(device: object) -> int:
    mhz: int = pynvml.nvmlDeviceGetClockInfo(device, pynvml.NVML_CLOCK_SM)
    return mhz


def _read_unless_at(device: object, expected_mhz: float) -> list[ClockReading]:
    """Several readings, which end as soon as one has the expected clock."""
    readings: list[ClockReading] = []
    for _ in range(_READINGS):
        if readings:
            time.sleep(_READING_PAUSE_SECONDS)
        mhz = _clock_mhz(device)
        if readback.is_at(mhz, expected_mhz):
            return [*readings, ClockReading(mhz, None, None)]
        readings.append(ClockReading(mhz, _busy_ratio(device), _throttle_mask(device)))
    return readings


def _busy_ratio(device: object) -> float | None:
    with suppress(pynvml.NVMLError):
        return float(pynvml.nvmlDeviceGetUtilizationRates(device).gpu) / 100
    return None


def _throttle_mask(device: object) -> int | None:
    # Old drivers have only the second name.
    for read in (
        pynvml.nvmlDeviceGetCurrentClocksEventReasons,
        pynvml.nvmlDeviceGetCurrentClocksThrottleReasons,
    ):
        with suppress(pynvml.NVMLError):
            return int(read(device))
    return None


def _describe(error: Exception) -> str:
    try:
        return f"NVML: {error}" if isinstance(error, pynvml.NVMLError) else repr(error)
    except pynvml.NVMLError:  # pynvml asks the library for the text of a code that it lacks
        return f"NVML: error {getattr(error, 'value', None)}"


def _report(uuid: str, state: str, fault: str | None = None, refusal: str | None = None) -> None:
    line = json.dumps([uuid, {"state": state, "fault": fault, "refusal": refusal}])
    with suppress(OSError):  # a parent that is dead or frozen must not hold up an unlock
        os.write(1, line.encode() + b"\n")


def main() -> None:
    # Blocked before any thread starts, so that all inherit it and only sigwait sees these.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    os.set_blocking(1, False)
    os.umask(0o022)  # an unprivileged daemon must be able to read the receipts
    _Guard(json.loads(sys.argv[1])).run()


if __name__ == "__main__":
    main()
