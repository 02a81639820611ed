"""Energy from a GPU's own meter, and from its power readings while that meter does not run.

The meter comes first, because power readings miss what happens between them.
"""

from gpu_regime.core.regime.power import HIGHEST_LIMIT_WATTS

# DCGM repeats a meter's reading until its next refresh, 30 s by default, and then catches up. A
# meter that stands still for longer than this is stuck, and is not expected to catch up.
_LONGEST_PAUSE_SECONDS = 100.0
# A meter that counts less than this share of what the power readings add up to is not running.
_LEAST_METERED_SHARE = 0.01
# A meter that gains more than this has jumped. One reading may hold two of DCGM's refreshes.
_HIGHEST_METERED_WATTS = 2 * HIGHEST_LIMIT_WATTS


class EnergyMeter:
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
