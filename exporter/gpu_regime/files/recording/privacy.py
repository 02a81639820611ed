"""A recording is made to be passed around, so addresses and the paths of secrets stay out of it."""

import errno
import os

from msgspec.structs import replace

from gpu_regime.core.snapshot import Observation

_SYSTEM_ERRORS = frozenset(map(os.strerror, errno.errorcode))
# The driver is reached through no address and no secret.
_LOCAL_SOURCES = ("nvml", "gpm")


def without_private_details(observation: Observation) -> Observation:
    cluster = observation.cluster
    return replace(
        observation,
        engines=tuple(
            replace(each, urls=(), bearer_token_file=None, tls=None) for each in observation.engines
        ),
        engine_samples=tuple(
            replace(each, fault=_summary(each.fault)) for each in observation.engine_samples
        ),
        cluster=replace(
            cluster, engines=(), dcgm_url=None, source_faults=_summaries(cluster.source_faults)
        ),
        source_faults=_summaries(observation.source_faults),
    )


def _summaries(faults: dict[str, str | None]) -> dict[str, str | None]:
    return {
        source: fault if source in _LOCAL_SOURCES else _summary(fault)
        for source, fault in faults.items()
    }


def _summary(fault: str | None) -> str | None:
    """A fault reads "what failed: details", and details can name any host or file.

    Of the details, only the operating system's own wording of an error is kept.
    """
    if fault is None:
        return None
    what, *details = fault.split(": ")
    return ": ".join([what, *(each for each in details if each in _SYSTEM_ERRORS)])
