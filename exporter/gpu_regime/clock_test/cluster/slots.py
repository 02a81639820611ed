"""The fleet's clock-test slots: one Lease each, held by one node at a time.

Times on these Leases are the API server's, so a node with a wrong clock cannot take a live slot.
"""

import asyncio
from datetime import UTC, datetime

from gpu_regime.collectors.kubernetes.api_server import Api, ApiError
from gpu_regime.collectors.kubernetes.objects import Lease, Listing

# How long a slot outlives its last renewal, unless the holder asks for longer.
SLOT_SECONDS = 60
_LABEL = "gpu-regime/test-slot"
_CONFLICT = 409


def leases_path(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


class Slots:
    def __init__(self, api: Api, namespace: str, count: int, holder: str) -> None:
        self._api = api
        self._path = leases_path(namespace)
        self._names = [f"gpu-regime-test-slot-{number}" for number in range(count)]
        self._holder = holder
        self._name: str | None = None  # set first: a write that times out may still take effect
        self._writing = asyncio.Lock()

    async def take(self) -> bool:
        listing = await self._api.get(self._path, Listing[Lease], {"labelSelector": _LABEL})
        leases = {each.metadata.name: each for each in listing.items or ()}
        now = self._api.server_time()
        taken = {name for name, lease in leases.items() if self._held_by_another(lease, now)}
        # Slots above the limit count too: they are still in use just after it is lowered.
        if len(taken) >= len(self._names):
            return False
        for name in self._names:
            if name not in taken:
                self._name = name
                if await self._claim(name, leases.get(name)):
                    return True
        self._name = None
        return False

    async def renew(self, at_least_seconds: int = 0) -> bool:
        """False when the slot is no longer ours."""
        async with self._writing:
            lease = await self._ours()
            if lease is None:
                return False
            seconds = max(at_least_seconds, lease.spec.lease_duration_seconds or SLOT_SECONDS)
            await self._update(lease, {"renewTime": self._now(), "leaseDurationSeconds": seconds})
            return True

    async def give_back(self) -> None:
        if lease := await self._ours():
            await self._update(lease, {"holderIdentity": None})
        self._name = None

    async def _claim(self, name: str, lease: Lease | None) -> bool:
        spec = {
            "holderIdentity": self._holder,
            "leaseDurationSeconds": SLOT_SECONDS,
            "acquireTime": self._now(),
            "renewTime": self._now(),
        }
        try:
            if lease:
                await self._update(lease, spec)
            else:
                metadata = {"name": name, "labels": {_LABEL: "true"}}
                await self._api.write("POST", self._path, {"metadata": metadata, "spec": spec})
        except ApiError as error:
            if error.status == _CONFLICT:
                return False
            raise
        return True

    async def _ours(self) -> Lease | None:
        lease = await self._api.find(f"{self._path}/{self._name}", Lease) if self._name else None
        return lease if lease and lease.spec.holder_identity == self._holder else None

    async def _update(self, lease: Lease, spec: object) -> None:
        change = {"metadata": {"resourceVersion": lease.metadata.resource_version}, "spec": spec}
        await self._api.write("PATCH", f"{self._path}/{lease.metadata.name}", change)

    def _held_by_another(self, lease: Lease, now: float) -> bool:
        spec = lease.spec
        if not spec.holder_identity or spec.holder_identity == self._holder or not spec.renew_time:
            return False
        renewed = datetime.fromisoformat(spec.renew_time).timestamp()
        return now <= renewed + (spec.lease_duration_seconds or SLOT_SECONDS)

    def _now(self) -> str:
        moment = datetime.fromtimestamp(self._api.server_time(), UTC)
        return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
