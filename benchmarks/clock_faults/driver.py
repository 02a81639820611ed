"""A simulated driver that knows whose each lock is, and judges every pin that gets erased."""

from dataclasses import dataclass
from types import SimpleNamespace

import pynvml
from greenlet import getcurrent

TOP_MHZ, CAPPED_MHZ, IDLE_MHZ = 1980, 1305, 345
CALL_SECONDS = 0.005
# How long a clock takes to follow a lock.
LAG_SECONDS = 0.03
_SPELLS = ("idle", "power cap", "hang", "hanging lock", "failing unlock")
BEYOND_THE_LIMIT = "BEYOND THE STATED LIMIT"


@dataclass
class Lock:
    mhz: int
    set_at: float
    ours: bool
    in_baseline: bool = False  # a baseline sampled it while the GPU worked freely


class Gpu:
    def __init__(self, scheduler, uuid, *, idles_at_its_lock):
        self._scheduler, self.uuid, self._idles_at_its_lock = scheduler, uuid, idles_at_its_lock
        self.lock = self._lock_before = None
        self._changed_at = -1.0
        self.spells = {spell: [] for spell in _SPELLS}
        self.baseline_began_at = 0.0

    def has(self, spell, since=None):
        now = self._scheduler.now
        return overlaps(self.spells[spell], now if since is None else since, now)

    def set_lock(self, lock):
        self._lock_before, self.lock, self._changed_at = self.lock, lock, self._scheduler.now

    def clock_mhz(self):
        settled = self._scheduler.now > self._changed_at + LAG_SECONDS
        lock = self.lock if settled else self._lock_before
        if self.has("idle"):
            return lock.mhz if lock and self._idles_at_its_lock else IDLE_MHZ
        return min(lock.mhz if lock else TOP_MHZ, CAPPED_MHZ if self.has("power cap") else TOP_MHZ)

    def throttle_mask(self):
        return 0x1 if self.has("idle") else 0x4 if self.has("power cap") else 0


def overlaps(spells, start, end):
    return any(first <= end and last > start for first, last in spells)


class Driver:
    """The part of pynvml that the guard uses. The calling process has the guard's `order`."""

    def __init__(self, scheduler, gpus):
        self._scheduler, self._gpus = scheduler, {gpu.uuid: gpu for gpu in gpus}
        self.locks_set = 0
        self.lost_pins = []  # the limit that each falls under
        self._seen_mhz = {}  # by journal and GPU: the lock that its guard saw take effect
        self._unlocked_at = {}  # by journal and GPU, once no lock could still land

    def library(self):
        def call(function):
            def timed(gpu, *arguments):
                self._scheduler.block(CALL_SECONDS)
                while gpu.has("hang"):
                    self._scheduler.block(0.25)
                return function(gpu, *arguments)

            return timed

        throttle_mask = call(Gpu.throttle_mask)
        return SimpleNamespace(
            NVMLError=pynvml.NVMLError,
            NVML_CLOCK_SM=pynvml.NVML_CLOCK_SM,
            nvmlInit=lambda: self._scheduler.block(0.1),
            nvmlShutdown=lambda: None,
            nvmlDeviceGetHandleByUUID=self._gpus.get,
            nvmlDeviceGetSupportedMemoryClocks=call(lambda _: []),
            nvmlDeviceGetClockInfo=call(self._read_clock),
            nvmlDeviceGetUtilizationRates=call(
                lambda gpu: SimpleNamespace(gpu=0 if gpu.has("idle") else 100)
            ),
            nvmlDeviceGetCurrentClocksEventReasons=throttle_mask,
            nvmlDeviceGetCurrentClocksThrottleReasons=throttle_mask,
            nvmlDeviceSetGpuLockedClocks=call(self._lock),
            nvmlDeviceResetGpuLockedClocks=call(self._unlock),
        )

    def _read_clock(self, gpu, _kind):
        mhz, order = gpu.clock_mhz(), getcurrent().process.order
        if gpu.lock and gpu.lock.ours and mhz == order.get("low_mhz"):
            self._seen_mhz[order["journal_id"], gpu.uuid] = mhz
        return mhz

    def _lock(self, gpu, mhz, _highest):
        while gpu.has("hanging lock"):
            self._scheduler.block(0.25)
        self._judge(
            gpu, self._why_a_lock_may_erase, gpu.spells["hang"] + gpu.spells["hanging lock"]
        )
        gpu.set_lock(Lock(mhz, self._scheduler.now, ours=True))
        self.locks_set += 1

    def _unlock(self, gpu):
        if gpu.has("failing unlock"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        self._judge(gpu, self._why_an_unlock_may_erase, gpu.spells["hang"])
        gpu.set_lock(None)
        order = getcurrent().process.order
        if order["final"]:
            self._unlocked_at.setdefault((order["journal_id"], gpu.uuid), self._scheduler.now)

    def _judge(self, gpu, why, hangs):
        """The limits are those of docs/how-it-works/clock-test.md, "Other people's locks"."""
        thread, now = getcurrent(), self._scheduler.now
        looked_at = vars(thread).pop("looked_at", None)
        if gpu.lock is None or gpu.lock.ours:
            return
        key = (thread.process.order["journal_id"], gpu.uuid)
        if looked_at is None or self._unlocked_at.get(key, now) < looked_at:
            limit = BEYOND_THE_LIMIT
        elif overlaps(hangs + thread.process.stalls, looked_at, now):
            limit = "the guard or the driver stalled between the reading and the call"
        elif gpu.lock.set_at + LAG_SECONDS >= looked_at > now - 0.5:
            limit = "set in the half second before the call"
        else:
            limit = why(gpu, key, looked_at) or BEYOND_THE_LIMIT
        self.lost_pins.append(limit)

    def _why_a_lock_may_erase(self, gpu, _key, looked_at):
        if gpu.lock.mhz == TOP_MHZ:
            return "set before the lock, at the clock that the GPU had anyway"
        if gpu.has("power cap", gpu.baseline_began_at):
            return "hidden by idleness or a power cap"
        if gpu.has("idle", looked_at) and not gpu.lock.in_baseline:
            return "hidden by idleness or a power cap"
        return None

    def _why_an_unlock_may_erase(self, gpu, key, looked_at):
        if key not in self._seen_mhz:
            return "the guard never saw its own lock take effect"
        if gpu.lock.mhz == self._seen_mhz[key]:
            return "set under the lock, at the test's own clock"
        if gpu.has("idle", looked_at) or gpu.has("power cap", looked_at):
            return "hidden by idleness or a power cap"
        return None
