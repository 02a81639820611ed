"""Builds a GPU's records from values named after the table of signals."""

from collections.abc import Mapping
from typing import TypeAlias

import msgspec

from gpu_regime.core.gpus import Counters, GpuSample, Links

# By the signal's name, in the table's units. None is the same as absent.
Values: TypeAlias = Mapping[str, float | None]

_NO_COUNTERS = Counters()
_NO_LINKS = Links()
_COUNTER_NAMES = frozenset(Counters.__struct_fields__)
_LINK_NAMES = frozenset(Links.__struct_fields__)


def counters_of(values: Values) -> Counters | None:
    if _COUNTER_NAMES.isdisjoint(values):
        return None
    counters = msgspec.convert(values, Counters)
    return None if counters == _NO_COUNTERS else counters


def links_of(values: Values) -> Links | None:
    links = msgspec.convert(values, Links)
    return None if links == _NO_LINKS else links


def sample_of(uuid: str, values: Values, gpm: Counters | None = None) -> GpuSample:
    fields: dict[str, object] = {**values, "uuid": uuid}
    if gpm is not None:
        fields["gpm"] = gpm
    if not _LINK_NAMES.isdisjoint(values):
        fields["links"] = links_of(values)
    # Not strict, so that a throttle mask may come as a float.
    return msgspec.convert(fields, GpuSample, strict=False)
