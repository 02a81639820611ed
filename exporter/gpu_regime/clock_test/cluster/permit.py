"""The cluster's permission to test: one of the fleet's slots, each a Lease that one node holds.

Times on these Leases are the API server's, so a node with a wrong clock cannot take a live slot.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from http import HTTPStatus

import structlog
from msgspec import structs

from gpu_regime.clock_test.cluster.lock_record import LockRecord, leases_path
from gpu_regime.clock_test.records import Permit, PermitError
from gpu_regime.collectors.kubernetes.node_watch import Cluster
from gpu_regime.collectors.kubernetes.objects import Lease, Listing, Object
from gpu_regime.core.cluster import ClusterView, KubernetesSettings
from gpu_regime.system.clock import Clock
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
_CALL_SECONDS = 5.0
# If we freeze, the slot must stay ours until the guard unlocks by itself. It holds a lock for at
# most twice the baseline that came before, and is given 20 s to set it.
_LOCK_PER_BASELINE = 2
_LOCK_MARGIN_SECONDS = 25
_LABEL = "gpu-regime/test-slot"


class ClusterWithPermit(Cluster):
    """Also keeps this node's record of clock locks, and its permit to test."""

    def __init__(self, settings: KubernetesSettings, clock: Clock) -> None:
        super().__init__(settings, clock)
        self.record = LockRecord(self)
        self.permit = LeasePermit(self)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.record.run())
            await super().run()

    async def close(self) -> None:
        await self.permit.close()
        await super().close()

    def _new_view(self) -> ClusterView:
        return structs.replace(super()._new_view(), restore_pending=self.record.left_by_others())

    def objection(self) -> str | None:
        """Why no clock test may run now. With a source missing, an opt-out could go unseen."""
        if not self.settings.read_pods:
            return "kubernetes.read_pods is false, so a pod's opt-out would go unseen"
        view = self._current_view()
        for source in self.settings.sources:
            if fault := view.source_faults.get(source, "no answer yet"):
                return f"{source}: {fault}"
        if view.restore_pending:
            return "an earlier lock on this node is still on record in the cluster"
        if self._attribution.unplaced:
            pod = "/".join(self._attribution.unplaced[0])
            return f"pod {pod} has not allowed the test, and which GPUs it uses is not known"
        return view.driver_work


class LeasePermit(Permit):
    def __init__(self, cluster: ClusterWithPermit) -> None:
        self._api, self._clock, self._record = cluster.api, cluster.clock, cluster.record
        self._objection = cluster.objection
        self._slot_count = cluster.settings.max_concurrent_tests
        self._path = leases_path(cluster.namespace)
        self._stop_path = f"/api/v1/namespaces/{cluster.namespace}/configmaps/{STOP_NAME}"
        self._slot: str | None = None  # set first: a write that times out may still take effect
        self._acquired_at = 0.0
        self._renewed_at: float | None = None  # None once lost: a permit never comes back
        self._renewing: asyncio.Task[None] | None = None
        self._writing = asyncio.Lock()

    async def acquire(self) -> None:
        await self.close()
        if objection := self._objection():
            raise PermitError(objection)
        asked_at = self._clock.monotonic()
        async with _call():
            if await self._api.find(self._stop_path, Object):
                raise PermitError(f"the fleet is stopped: the ConfigMap {STOP_NAME} exists")
            if not await self._take_slot():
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

    async def release(self, limit_seconds: float | None = None) -> None:
        await self.close()
        with suppress(PermitError):
            async with _call(limit_seconds):
                if lease := await self._our_slot():
                    await self._api.patch(self._path, lease, {"holderIdentity": None})
                self._slot = None

    async def record_lock(self, uuids: Sequence[str]) -> None:
        if not self.held():
            raise PermitError("this node holds no test slot")
        baseline_seconds = self._clock.monotonic() - self._acquired_at
        lock_seconds = round(_LOCK_PER_BASELINE * baseline_seconds) + _LOCK_MARGIN_SECONDS
        async with _call():
            if not await self._renew(lock_seconds):
                raise PermitError("the test slot was taken away")
            await self._record.add(uuids)

    def record_unlock(self, uuids: Sequence[str]) -> None:
        self._record.remove(uuids)

    async def flush(self, limit_seconds: float | None = None) -> None:
        try:
            async with _call(limit_seconds):
                await self._record.settle()
        except PermitError as error:
            log.warning("the cluster's record of clock locks is not up to date", cause=str(error))

    async def close(self) -> None:
        self._renewed_at = None
        await cancel(self._renewing)

    async def _take_slot(self) -> bool:
        listing = await self._api.get(self._path, Listing[Lease], {"labelSelector": _LABEL})
        leases = {each.metadata.name: each for each in listing.items or ()}
        taken = {name for name, lease in leases.items() if self._held_by_another(lease)}
        # Slots above the limit count too: they are still in use just after it is lowered.
        if len(taken) >= self._slot_count:
            return False
        for number in range(self._slot_count):
            if (name := f"gpu-regime-test-slot-{number}") not in taken:
                self._slot = name
                if await self._claim(name, leases.get(name)):
                    return True
        self._slot = None
        return False

    def _held_by_another(self, lease: Lease) -> bool:
        spec = lease.spec
        if spec.holder_identity in (None, "", self._record.identity) or not spec.renew_time:
            return False
        age = self._api.server_time() - datetime.fromisoformat(spec.renew_time)
        return age.total_seconds() <= (spec.lease_duration_seconds or _SLOT_SECONDS)

    async def _claim(self, name: str, lease: Lease | None) -> bool:
        spec = self._held_for(_SLOT_SECONDS)
        spec["acquireTime"] = spec["renewTime"]
        try:
            if lease:
                await self._api.patch(self._path, lease, spec)
            else:
                metadata = {"name": name, "labels": {_LABEL: "true"}}
                await self._api.post(self._path, {"metadata": metadata, "spec": spec})
        except FetchError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            return False
        return True

    async def _renew(self, at_least_seconds: int = 0) -> bool:
        """False when the slot is no longer ours."""
        async with self._writing:
            if lease := await self._our_slot():
                seconds = max(at_least_seconds, lease.spec.lease_duration_seconds or _SLOT_SECONDS)
                await self._api.patch(self._path, lease, self._held_for(seconds))
            return lease is not None

    def _held_for(self, seconds: int) -> dict[str, object]:
        holder, now = self._record.identity, f"{self._api.server_time():%Y-%m-%dT%H:%M:%S.%fZ}"
        return {"holderIdentity": holder, "leaseDurationSeconds": seconds, "renewTime": now}

    async def _our_slot(self) -> Lease | None:
        lease = await self._api.find(f"{self._path}/{self._slot}", Lease) if self._slot else None
        return lease if lease and lease.spec.holder_identity == self._record.identity else None

    async def _keep_renewing(self) -> None:
        """Also after the permit is lost: the slot is ours until the GPUs are restored."""
        while True:
            await self._clock.sleep(RENEW_SECONDS)
            asked_at = self._clock.monotonic()
            with suppress(PermitError):
                async with _call():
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


@asynccontextmanager
async def _call(limit_seconds: float | None = None) -> AsyncIterator[None]:
    seconds = limit_seconds or _CALL_SECONDS
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise PermitError(f"the API server gave no answer within {seconds:g} s") from None
    except FetchError as error:
        raise PermitError(f"API server: {error}") from None
