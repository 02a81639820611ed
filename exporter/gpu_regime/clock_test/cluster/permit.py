"""The cluster's permission to run the clock test."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import structlog

from gpu_regime.clock_test.cluster.lock_record import LockRecord
from gpu_regime.clock_test.cluster.slots import Slots
from gpu_regime.clock_test.records import PermitError
from gpu_regime.collectors.kubernetes.api_server import Api, ApiError
from gpu_regime.collectors.kubernetes.objects import Object
from gpu_regime.system.clock import Clock

log = structlog.get_logger()

# While a ConfigMap of this name exists, no node tests. It is no part of the chart, so that one
# `kubectl create` makes it and no GitOps controller takes it away.
STOP_NAME = "gpu-regime-stop"
RENEW_SECONDS = 2.0
# A test ends this long after the last renewal, well before the slot can pass to another node.
TRUSTED_SECONDS = 15.0
CALL_SECONDS = 5.0
# If we freeze, the slot must stay ours until the guard unlocks by itself. It holds a lock for at
# most twice the baseline that came before, and is given 20 s to set it.
_LOCK_PER_BASELINE = 2
_LOCK_MARGIN_SECONDS = 25


class LeasePermit:
    def __init__(
        self,
        api: Api,
        clock: Clock,
        namespace: str,
        slots: Slots,
        record: LockRecord,
        objection: Callable[[], str | None],  # why this node must not test now
    ) -> None:
        self._api = api
        self._clock = clock
        self._stop_path = f"/api/v1/namespaces/{namespace}/configmaps/{STOP_NAME}"
        self._slots = slots
        self._record = record
        self._objection = objection
        self._acquired_at = 0.0
        self._renewed_at: float | None = None  # None once lost: a permit never comes back
        self._renewing: asyncio.Task[None] | None = None

    async def acquire(self) -> None:
        await self.close()
        if objection := self._objection():
            raise PermitError(objection)
        asked_at = self._clock.monotonic()
        async with _call():
            if await self._stopped():
                raise PermitError(f"the fleet is stopped: the ConfigMap {STOP_NAME} exists")
            if not await self._slots.take():
                raise PermitError("other nodes hold every test slot")
        self._acquired_at = self._renewed_at = asked_at
        self._renewing = asyncio.create_task(self._keep_renewing())

    def held(self) -> bool:
        if self._renewed_at is not None:
            if self._clock.monotonic() - self._renewed_at > TRUSTED_SECONDS:
                self._lose("the test slot could not be renewed")
            elif objection := self._objection():
                self._lose(objection)
        return self._renewed_at is not None

    async def release(self) -> None:
        await self.close()
        with suppress(PermitError):
            async with _call():
                await self._slots.give_back()

    async def record_lock(self, uuids: Sequence[str]) -> None:
        if not self.held():
            raise PermitError("this node holds no test slot")
        baseline_seconds = self._clock.monotonic() - self._acquired_at
        lock_seconds = round(_LOCK_PER_BASELINE * baseline_seconds) + _LOCK_MARGIN_SECONDS
        async with _call():
            if not await self._slots.renew(lock_seconds):
                raise PermitError("the test slot was taken away")
            await self._record.add(uuids)

    def record_unlock(self, uuids: Sequence[str]) -> None:
        self._record.remove(uuids)

    async def flush(self) -> None:
        try:
            async with _call():
                await self._record.settle()
        except PermitError as error:
            log.warning("the cluster's record of clock locks is not up to date", cause=str(error))

    async def close(self) -> None:
        self._renewed_at = None
        if self._renewing:
            self._renewing.cancel()
            await asyncio.wait([self._renewing])
            self._renewing = None

    async def _stopped(self) -> bool:
        return await self._api.find(self._stop_path, Object) is not None

    async def _keep_renewing(self) -> None:
        """Also after the permit is lost: the slot is ours until the GPUs are restored."""
        while True:
            await self._clock.sleep(RENEW_SECONDS)
            asked_at = self._clock.monotonic()
            with suppress(PermitError):
                async with _call():
                    if await self._stopped():
                        self._lose("the fleet was told to stop")
                    if not await self._slots.renew():
                        self._lose("the test slot was taken away")
                        return
                if self.held():
                    self._renewed_at = asked_at

    def _lose(self, cause: str) -> None:
        if self._renewed_at is not None:
            self._renewed_at = None
            log.warning("clock test permit lost", cause=cause)


@asynccontextmanager
async def _call() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(CALL_SECONDS):
            yield
    except TimeoutError:
        raise PermitError(f"the API server gave no answer within {CALL_SECONDS:g} s") from None
    except ApiError as error:
        raise PermitError(f"API server: {error}") from None
