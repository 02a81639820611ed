"""Whether one physical GPU is answering, and its totals: energy, throttling and link traffic."""

from msgspec.structs import astuple, replace

from gpu_regime.core.gpus import THROTTLE_FAULTS, THROTTLE_REASONS, DeviceTotals, GpuSample, Links
from gpu_regime.core.regime.evidence import is_gpm_silent, plausible_watts
from gpu_regime.core.regime.power import HIGHEST_LIMIT_WATTS
from gpu_regime.core.regime.rule import WORKING_BUSY_RATIO

# One hung GPU costs the others a new worker, which takes a second or two on a busy node.
_GRACE_INTERVALS = 3
_SHORTEST_GRACE_SECONDS = 3.0
# NVML's busy time can be a second older than GPM's, so one disagreement is no fault.
_GPM_SILENT_SECONDS = 2.5
GPM_SILENT = "it reads 0 while kernels run"

_POWER_CAP = THROTTLE_REASONS["power_cap"]

# DCGM repeats a meter's reading until its next refresh, 30 s by default, and then catches up. A
# meter that stands still for longer than this is stuck, and is not expected to catch up.
_LONGEST_PAUSE_SECONDS = 100.0
# A meter that counts less than this share of what the power readings add up to is not running.
_LEAST_METERED_SHARE = 0.01
# A meter that gains more than this has jumped. One reading may hold two of DCGM's refreshes.
_HIGHEST_METERED_WATTS = 2 * HIGHEST_LIMIT_WATTS


class EnergyMeter:
    """The GPU's own meter comes first, because power readings miss what happens between them."""

    def __init__(self) -> None:
        self._still_seconds = 0.0  # since the meter last moved
        self._patience_seconds = 0.0  # for which it may stand still before power is counted
        self._uncounted_joules = 0.0  # by the power readings, since the meter last moved
        self._advanced_joules = 0.0  # counted from power, and still to come from the meter

    def joules(
        self, before: float | None, after: float | None, watts: float | None, seconds: float
    ) -> float | None:
        """The energy to count for an interval, given the meter's readings at its two ends."""
        estimate = None if watts is None else watts * seconds
        if not (before and after):
            return estimate
        metered = after - before
        still_seconds, span = self._still_seconds, self._still_seconds + seconds
        if 0 <= metered <= _LEAST_METERED_SHARE * (estimate or 0.0):
            self._still_seconds = span
            self._uncounted_joules += estimate or 0.0
            if estimate is None or span <= self._patience_seconds:
                return None
            joules, self._uncounted_joules = self._uncounted_joules, 0.0
            self._advanced_joules += joules
            return joules
        advanced = self._advanced_joules
        self._still_seconds = self._uncounted_joules = self._advanced_joules = 0.0
        self._patience_seconds = min(max(2 * span, self._patience_seconds), _LONGEST_PAUSE_SECONDS)
        # The meter starts again with the driver, and one that wraps may jump.
        if not 0 < metered <= _HIGHEST_METERED_WATTS * span:
            return estimate
        if metered < advanced and still_seconds > _LONGEST_PAUSE_SECONDS:
            return estimate
        self._advanced_joules = max(advanced - metered, 0.0)
        return max(metered - advanced, 0.0)


def is_held_back(sample: GpuSample) -> bool:
    """Whether the clocks are down for a reason that someone can fix.

    A busy GPU sits at its stock power limit by design, and an idle GeForce can show that bit too.
    """
    mask = sample.throttle_mask or 0
    if mask & THROTTLE_FAULTS:
        return True
    limit, default = sample.power_limit_watts, sample.default_power_limit_watts
    return bool(mask & _POWER_CAP and limit and default and limit < default) and _may_work(sample)


def _may_work(sample: GpuSample) -> bool:
    """Under MIG there is no busy time, and an idle data-centre GPU does not reach its cap."""
    return sample.gpu_busy_ratio is None or sample.gpu_busy_ratio >= WORKING_BUSY_RATIO


class DeviceTracker:
    def __init__(self) -> None:
        self.gpu_name: str | None = None
        self.sample: GpuSample | None = None  # None while the GPU is down
        self.seconds: float | None = None  # that this tick's sample stands for, if it has one
        self.after_gap = False  # what came before this tick's sample no longer describes the GPU
        self.links: Links | None = None
        self.totals = DeviceTotals()
        self._answered_at = float("-inf")
        self._gpm_silent_seconds = 0.0
        self._meter = EnergyMeter()

    @property
    def has_gpm(self) -> bool:
        sample = self.sample
        return sample is not None and bool(sample.gpm or sample.mig_gpm or sample.gpm_fault)

    @property
    def gpm_fault(self) -> str | None:
        if self.sample and self._gpm_silent_seconds >= _GPM_SILENT_SECONDS:
            return GPM_SILENT
        return self.sample.gpm_fault if self.sample else None

    def add(
        self, sample: GpuSample | None, dcgm_links: Links | None, now: float, interval: float
    ) -> None:
        elapsed = now - self._answered_at
        # Half an interval less, so that jitter does not decide a tick that is just in time.
        late = elapsed - interval / 2
        self.after_gap = late > _SHORTEST_GRACE_SECONDS and late > _GRACE_INTERVALS * interval
        before = None if self.after_gap else self.sample
        if sample is None:
            self.sample, self.seconds = before, None
            return
        # Time that nobody watched, as in an outage or a suspended process, is not counted.
        seconds = self.seconds = (
            float(interval) if self.after_gap else elapsed if elapsed > 0 else 0.0
        )
        self.sample, self._answered_at = sample, now
        if sample.gpm is not None:
            self._gpm_silent_seconds = (self._gpm_silent_seconds + seconds) * is_gpm_silent(sample)
        links = self.links = _best_links(sample, dcgm_links)
        totals, mask = self.totals, sample.throttle_mask
        meter = (before.energy_joules if before else None, sample.energy_joules)
        joules = self._meter.joules(*meter, plausible_watts(sample, self.gpu_name), seconds)
        held_back = mask and is_held_back(sample) and _may_work(sample)
        throttled = totals.throttled_seconds
        if mask is not None and (mask or not throttled):
            throttled = {
                reason: throttled.get(reason, 0.0) + seconds * bool(mask & bits)
                for reason, bits in THROTTLE_REASONS.items()
            }
        self.totals = DeviceTotals(
            totals.joules if joules is None else (totals.joules or 0.0) + joules,
            throttled,
            totals.held_back_seconds + (seconds if held_back else 0.0),
            *_traffic(totals, links, seconds),
        )


def _best_links(sample: GpuSample, dcgm: Links | None) -> Links | None:
    """Without GPM the sample's rates are from NVML's byte counters, which seldom cover PCIe."""
    own = sample.links
    if own is None or dcgm is None:
        return own or dcgm
    if sample.gpm is not None or dcgm.pcie_transmit is None or dcgm.pcie_receive is None:
        return own
    return replace(own, pcie_transmit=dcgm.pcie_transmit, pcie_receive=dcgm.pcie_receive)


def _traffic(
    totals: DeviceTotals, links: Links | None, seconds: float
) -> tuple[dict[str, float], dict[str, float]]:
    """Each link's bytes so far, and the seconds in which they were measured."""
    if links is None:
        return totals.link_bytes, totals.link_seconds
    moved, measured = totals.link_bytes.copy(), totals.link_seconds.copy()
    for name, rate in zip(Links.__struct_fields__, astuple(links), strict=True):
        if rate is not None:
            moved[name] = moved.get(name, 0.0) + rate * seconds
            measured[name] = measured.get(name, 0.0) + seconds
    return moved, measured
