"""The clock test: its settings, what it needs from others, and what it reports."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from gpu_regime.records.scalars import Duration, Section


class MaintenanceWindow(Section, frozen=True):
    cron: str
    duration: Duration
    timezone: str = "UTC"


class PerturbationSettings(Section, frozen=True):
    enabled: bool = False
    dry_run: bool = False
    phase: Duration = Duration(20)
    maintenance_windows: tuple[MaintenanceWindow, ...] = ()


class ClockTestResult(Struct, frozen=True):
    finished_at: float  # Unix time
    verdict: str  # compute, memory, latency, mixed or inconclusive
    cause: str | None  # a short label: where the latency is, or why it is inconclusive
    reason: str  # one sentence
    sensitivity: float | None = None
    base_clock_mhz: float | None = None
    low_clock_mhz: float | None = None
    rate_source: str | None = None
    confidence: str | None = None
    live_regime: str | None = None
    agrees: bool | None = None  # with the live label


class ClockTestStatus(Struct, frozen=True):
    """Everything per GPU is by UUID."""

    enabled: bool = False
    phases: dict[str, str] = {}  # of the GPUs in a test now: baseline, low or recovery
    restore_pending: frozenset[str] = frozenset()  # a lock has outlived its test
    journal_fault: str | None = (
        None  # a damaged journal: some GPU may be slow, and which is unknown
    )
    results: dict[str, ClockTestResult] = {}  # the latest
    skips: dict[str, int] = {}  # counters, by reason
    aborts: dict[str, int] = {}  # counters, by reason
    next_window: tuple[float, float] | None = None  # Unix start and end; may be open now


class PermitError(Exception):
    """The cluster did not agree, or could not be asked."""


class Permit(Protocol):
    """The cluster's leave to test, and its record of locks. Calls end within seconds."""

    async def acquire(self) -> None:
        """Take one of the fleet's test slots and keep renewing it. Raises PermitError."""

    def held(self) -> bool:
        """False once the slot may have passed to another node, or the fleet was told to stop."""

    async def release(self) -> None:
        """Give the slot back. Never raises: a slot that is not renewed expires."""

    async def record_lock(self, uuids: Sequence[str]) -> None:
        """Put the lock on record before it is set. Raises PermitError: then do not lock."""

    def record_unlock(self, uuids: Sequence[str]) -> None:
        """Clear the record of GPUs that are known to be restored; retried in the background."""

    async def flush(self) -> None:
        """Try once to write what record_unlock left, before the process ends. Never raises."""
