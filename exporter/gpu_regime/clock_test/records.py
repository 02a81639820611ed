"""The clock test: what it needs from others, and what it reports."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Protocol

from msgspec import Meta, Struct

from gpu_regime.core.metric_specs import Report

# As wide as what the sampler lets through, so that no result of ours is ever refused.
_Mhz = Annotated[float, Meta(ge=0, le=50_000)]
_Amount = Annotated[float, Meta(ge=0)]


class Reason(StrEnum):
    """Why a test was skipped (before the lock) or aborted (after it). A metric label."""

    IDLE = "idle"
    UNSTEADY = "unsteady"
    MIG = "mig"
    NO_PERMISSION = "no_permission"
    UNSUPPORTED = "unsupported"
    THERMAL = "thermal"
    NO_RATE = "no_rate"
    PINNED = "pinned"
    PARTIAL_GROUP = "partial_group"
    OPTED_OUT = "opted_out"
    DRIVER_WORK = "driver_work"
    RESTORE_PENDING = "restore_pending"
    NO_PERMIT = "no_permit"
    OTHER_TEST = "other_test"
    STATE_DIR = "state_dir"
    WINDOW = "window"
    DISABLED = "disabled"
    SOURCE_LOST = "source_lost"
    LATENCY = "latency"
    QUEUE = "queue"
    LOCK_FAILED = "lock_failed"
    LOCK_LOST = "lock_lost"
    COMMAND_FAILED = "command_failed"
    SHUTDOWN = "shutdown"


class StopError(Exception):
    """The test must not start, or must not go on."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class ClockTestResult(Struct, frozen=True):
    """The history stores this, so a field is never renamed, and a new one has a default."""

    finished_at: float  # Unix time
    verdict: str  # compute, memory, latency, mixed or inconclusive
    cause: str | None  # a short label: where the latency is, or why it is inconclusive
    reason: str  # one sentence
    sensitivity: float | None = None
    base_clock_mhz: _Mhz | None = None
    low_clock_mhz: _Mhz | None = None
    rate_source: str | None = None
    confidence: str | None = None
    live_regime: str | None = None
    agrees: bool | None = None  # with the live label
    # Of this GPU alone. A step is the engine's, or one run of a timed command.
    base_power_watts: _Amount | None = None
    low_power_watts: _Amount | None = None
    base_step_joules: _Amount | None = None
    low_step_joules: _Amount | None = None
    # What the low clock does to the same work: 0.1 is a tenth less energy, or a tenth more time.
    energy_saving_ratio: float | None = None
    slowdown_ratio: float | None = None


class ClockTestStop(Struct, frozen=True):
    """A test that was skipped or aborted."""

    at: float  # Unix time
    aborted: bool
    reason: Reason
    detail: str


class Exclusion(Struct, frozen=True):
    """Why no scheduled test will run on a GPU, as things stand."""

    reason: str  # a Reason's value, or not_selected
    detail: str


class ClockTestStatus(Struct, frozen=True):
    """Everything per GPU is by UUID."""

    enabled: bool = False
    phases: dict[str, str] = {}  # of the GPUs in a test now: baseline, low or recovery
    restore_pending: frozenset[str] = frozenset()  # a lock has outlived its test
    journal_fault: str | None = None  # the journal is damaged, so any GPU may be slow
    locked_mhz: dict[str, int] = {}  # of a lock that is in force, or may be
    stops: dict[str, ClockTestStop] = {}  # of the latest try, if it gave no result
    exclusions: dict[str, Exclusion] = {}
    results: dict[str, ClockTestResult] = {}  # the latest
    skips: dict[str, int] = {}  # counters, by reason
    aborts: dict[str, int] = {}  # counters, by reason
    next_window: tuple[float, float] | None = None  # Unix start and end; may be open now
    dry_run: bool = False


class ClockTestReport(Report, Protocol):
    """The part of the daemon's report that the clock test's metrics and sentences come from."""

    @property
    def clock_test(self) -> ClockTestStatus: ...

    @property
    def restore_pending(self) -> frozenset[str]:
        """GPUs that may have been left slow, by the journal or by the cluster's record."""


class PermitError(StopError):
    """The cluster did not agree, or could not be asked."""

    def __init__(self, detail: str) -> None:
        super().__init__(Reason.NO_PERMIT, detail)


class Permit:
    """The cluster's permission to test, and its record of locks. Calls end within seconds.

    This base is for a node outside a cluster, which may always test and records nothing.
    """

    async def acquire(self) -> None:
        """Take one of the fleet's test slots and keep renewing it. Raises PermitError."""

    def held(self) -> bool:
        """False once the slot may have passed to another node, or the fleet was told to stop."""
        return True

    async def release(self, limit_seconds: float | None = None) -> None:
        """Give the slot back. Never raises: a slot that is not renewed expires."""

    async def record_lock(self, uuids: Sequence[str], longest_seconds: float) -> None:
        """Put the lock on record before it is set. Raises PermitError: then do not lock."""

    def record_unlock(self, uuids: Sequence[str]) -> None:
        """Clear the record of GPUs that are known to be restored; retried in the background."""

    async def flush(self, limit_seconds: float | None = None) -> None:
        """Try once to write what record_unlock left, before the process ends. Never raises."""
