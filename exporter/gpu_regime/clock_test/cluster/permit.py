"""The cluster's permission to test: one of the fleet's slots, each a Lease that one node holds.

Times on these Leases are the API server's, so a node with a wrong clock cannot take a live slot.
"""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from http import HTTPStatus

import structlog

from gpu_regime.clock_test.cluster.lock_record import LockRecord, answered
from gpu_regime.clock_test.records import PermitError
from gpu_regime.collectors.kubernetes.node_watch import Cluster
from gpu_regime.collectors.kubernetes.objects import Lease, Listing, Object
from gpu_regime.system.http import FetchError
from gpu_regime.system.supervision import cancel

log = structlog.get_logger()

# While a ConfigMap of this name exists, no node tests. It is no part of the chart, so that one
# `kubectl create` makes it and no GitOps controller takes it away.
STOP_NAME = "gpu-regime-stop"
RENEW_SECONDS = 2.0
# A test ends this long after the last renewal, well before the slot can pass to another node.
TRUSTED_SECONDS = 15.0
# How long a slot outlives its last renewal, unless the holder asks for longer.
_SLOT_SECONDS = 60
_LABEL = "gpu-regime/test-slot"


class LeasePermit(LockRecord):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._stop_path = f"/api/v1/namespaces/{cluster.namespace}/configmaps/{STOP_NAME}"
        self._slot: str | None = None  # set first: a write that times out may still take effect
        self._renewed_at: float | None = None  # None once lost: a permit never comes back
        self._renewing: asyncio.Task[None] | None = None
        self._extending = asyncio.Lock()

    async def acquire(self) -> None:
        await self.close()
        if objection := self._objection():
            raise PermitError(objection)
        asked_at = self._clock.monotonic()
        async with answered():
            if await self._api.find(self._stop_path, Object):
                raise PermitError(f"the fleet is stopped: the ConfigMap {STOP_NAME} exists")
            await self._take_slot()
        self._renewed_at = asked_at
        self._renewing = asyncio.create_task(self._keep_renewing())

    def held(self) -> bool:
        if self._renewed_at is not None:
            if self._clock.monotonic() - self._renewed_at > TRUSTED_SECONDS:
                self._lose("the test slot could not be renewed")
            elif objection := self._objection():
                self._lose(objection)
        return self._renewed_at is not None

    async def release(self, limit_seconds: float | None = None) -> None:
        await self.close()
        with suppress(PermitError):
            async with answered(limit_seconds):
                if lease := await self._our_slot():
                    await self._api.patch(self._path, lease, {"holderIdentity": None})
                self._slot = None

    async def record_lock(self, uuids: Sequence[str], longest_seconds: float) -> None:
        if not self.held():
            raise PermitError("this node holds no test slot")
        async with answered():
            # If we freeze, the slot must stay ours until the guard unlocks by itself.
            if not await self._renew(math.ceil(longest_seconds)):
                raise PermitError("the test slot was taken away")
            await super().record_lock(uuids, longest_seconds)

    async def close(self) -> None:
        self._renewed_at = None
        await cancel(self._renewing)

    def _objection(self) -> str | None:
        on_record = "an earlier lock on this node is still on record in the cluster"
        return self._cluster.objection() or (on_record if self.left_by_others() else None)

    async def _take_slot(self) -> None:
        listing = await self._api.get(self._path, Listing[Lease], {"labelSelector": _LABEL})
        leases = {each.metadata.name: each for each in listing.items or ()}
        taken = {name for name, lease in leases.items() if self._held_by_another(lease)}
        limit = self._cluster.settings.max_concurrent_tests
        # Slots above the limit count too: they are still in use just after it is lowered.
        for number in range(limit if len(taken) < limit else 0):
            if (name := f"gpu-regime-test-slot-{number}") not in taken:
                self._slot = name
                try:
                    return await self._claim(name, leases.get(name))
                except FetchError as error:
                    if error.status != HTTPStatus.CONFLICT:  # which means that another was faster
                        raise
        self._slot = None
        raise PermitError("other nodes hold every test slot")

    def _held_by_another(self, lease: Lease) -> bool:
        spec = lease.spec
        if spec.holder_identity in (None, "", self._identity) or not spec.renew_time:
            return False
        age = self._api.server_time() - datetime.fromisoformat(spec.renew_time)
        return age.total_seconds() <= (spec.lease_duration_seconds or _SLOT_SECONDS)

    async def _claim(self, name: str, lease: Lease | None) -> None:
        spec = self._held_for(_SLOT_SECONDS)
        spec["acquireTime"] = spec["renewTime"]
        if lease:
            await self._api.patch(self._path, lease, spec)
        else:
            metadata = {"name": name, "labels": {_LABEL: "true"}}
            await self._api.post(self._path, {"metadata": metadata, "spec": spec})

    async def _renew(self, at_least_seconds: int = 0) -> bool:
        """False when the slot is no longer ours."""
        async with self._extending:
            if lease := await self._our_slot():
                seconds = max(at_least_seconds, lease.spec.lease_duration_seconds or _SLOT_SECONDS)
                await self._api.patch(self._path, lease, self._held_for(seconds))
            return lease is not None

    def _held_for(self, seconds: int) -> dict[str, object]:
        holder, now = self._identity, f"{self._api.server_time():%Y-%m-%dT%H:%M:%S.%fZ}"
        return {"holderIdentity": holder, "leaseDurationSeconds": seconds, "renewTime": now}

    async def _our_slot(self) -> Lease | None:
        lease = await self._api.find(f"{self._path}/{self._slot}", Lease) if self._slot else None
        return lease if lease and lease.spec.holder_identity == self._identity else None

    async def _keep_renewing(self) -> None:
        """Also after the permit is lost: the slot is ours until the GPUs are restored."""
        while True:
            await self._clock.sleep(RENEW_SECONDS)
            asked_at = self._clock.monotonic()
            with suppress(PermitError):
                async with answered():
                    if await self._api.find(self._stop_path, Object):
                        self._lose("the fleet was told to stop")
                    if not await self._renew():
                        self._lose("the test slot was taken away")
                        return
                if self.held():
                    self._renewed_at = asked_at

    def _lose(self, cause: str) -> None:
        if self._renewed_at is not None:
            self._renewed_at = None
            log.warning("clock test permit lost", cause=cause)
