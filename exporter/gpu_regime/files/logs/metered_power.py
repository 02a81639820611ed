"""Takes a GPU's power from its energy meter, in a log that has only the meter."""

from collections.abc import Iterator

from gpu_regime.core.signals import SIGNAL_NAMED
from gpu_regime.files.logs.rows import Entity, Row, peeked

_POWER = SIGNAL_NAMED["power_watts"]


def with_metered_power(rows: Iterator[Row]) -> Iterator[Row]:
    first, rows = peeked(rows)
    names = {name for row in first for name in row[3]}
    return _metered(rows) if "energy_joules" in names and _POWER.name not in names else rows


def _metered(rows: Iterator[Row]) -> Iterator[Row]:
    """DCGM repeats a reading until its next refresh, so this goes from one change to the next."""
    changes: dict[Entity, list[tuple[float, float]]] = {}  # the latest times and readings
    for row in rows:
        _, time, entity, values, _ = row
        if time is not None and (joules := values.get("energy_joules")):
            own = changes.setdefault(entity, [(time, joules)])
            if joules != own[-1][1]:
                own[:] = *own[-2:], (time, joules)
            if len(own) == 3:  # The first reading may be of any age.
                (start, before), (end, after) = own[1:]
                # A meter that has stood still for longer than before may be stuck.
                if after > before and 0 <= time - end < 2 * (end - start):
                    values.setdefault(_POWER.name, _POWER.valid((after - before) / (end - start)))
        yield row
