"""The cluster's record of this node's clock locks: a Lease with an annotation for each GPU.

The journal on the node is what restores a GPU. This is how a pod that cannot read the journal
knows that one needs it.
"""

import asyncio
import hashlib
import secrets
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from http import HTTPStatus

import msgspec
import structlog

from gpu_regime.clock_test import journal as journals
from gpu_regime.clock_test.records import Permit, PermitError
from gpu_regime.collectors.kubernetes.node_watch import NODES_PATH, Cluster
from gpu_regime.collectors.kubernetes.objects import Lease, Object
from gpu_regime.system.backoff import Backoff
from gpu_regime.system.faults import FaultLog
from gpu_regime.system.http import FetchError

log = structlog.get_logger()

FORMAT_VERSION = 1
RETRY_SECONDS = 2.0
# A record that is not cleared pages someone, so it must not lag an API server's return for long.
_LONGEST_RETRY_SECONDS = 60.0
_CALL_SECONDS = 5.0
_PREFIX = "lock.gpu-regime/"
_LABEL = "gpu-regime/lock-record"
_LONGEST_NAME = 253
_EVENTS_KEPT = 32


class _Entry(msgspec.Struct, frozen=True):
    version: int
    boot_id: str = ""
    writer: str = ""
    monotonic: float = 0.0  # when it was made, on the clock that the node's processes share


def leases_path(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


def lease_name(node: str) -> str:
    name = f"gpu-regime-locks-{node}"
    if len(name) > _LONGEST_NAME:
        return f"gpu-regime-locks-{hashlib.sha256(node.encode()).hexdigest()}"
    return name


def live_locks(lease: Lease | None, boot_id: str) -> dict[str, _Entry]:
    """By UUID. A reboot clears locks, and an entry that cannot be read counts as one."""
    locks = {}
    for key, value in lease.metadata.annotations.items() if lease else ():
        if key.startswith(_PREFIX):
            entry = _Entry(FORMAT_VERSION)
            with suppress(msgspec.DecodeError, RecursionError):
                entry = msgspec.json.decode(value, type=_Entry)
            known = entry.version == FORMAT_VERSION and entry.boot_id and boot_id
            if not known or entry.boot_id == boot_id:
                locks[key.removeprefix(_PREFIX)] = entry
    return locks


@asynccontextmanager
async def answered(limit_seconds: float | None = None) -> AsyncIterator[None]:
    """Raises PermitError if the API server refuses or is too slow."""
    seconds = limit_seconds or _CALL_SECONDS
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise PermitError(f"the API server gave no answer within {seconds:g} s") from None
    except FetchError as error:
        raise PermitError(f"API server: {error}") from None


class LockRecord(Permit):
    """The half of a permit that `restore-clocks` needs. Make it before the cluster runs."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._api, self._clock = cluster, cluster.api, cluster.clock
        self._identity = f"{cluster.name}_{secrets.token_hex(4)}"  # differs after a restart
        self._name, self._path = lease_name(cluster.name), leases_path(cluster.namespace)
        self._boot_id = journals.known_boot_id()
        self._locked: set[str] = set()  # by this process, which reports on them itself
        self._restored_at: dict[str, float] = {}  # monotonic, for those perhaps still on record
        self._events: deque[object] = deque(maxlen=_EVENTS_KEPT)
        self._unsettled = asyncio.Event()
        self._writing, self._posting = asyncio.Lock(), asyncio.Lock()
        self._mirror = cluster.mirror_of(Lease, self._path, self._name, self._seen)
        cluster.needed.append(self._mirror)

    async def read(self) -> list[str]:
        """The GPUs on record, as the server has them now. Raises FetchError."""
        # Under a wrong name there is no record, which would pass for one that is clear.
        if not await self._api.named(NODES_PATH, self._cluster.name, Object):
            raise FetchError(f"no Node is named {self._cluster.name}")
        lease = await self._api.named(self._path, self._name, Lease)
        return sorted(live_locks(lease, self._boot_id))

    def left_by_others(self) -> frozenset[str]:
        locks = live_locks(self._mirror.only(), self._boot_id)
        return frozenset(locks.keys() - self._ended(locks) - self._locked)

    async def record_lock(self, uuids: Sequence[str], longest_seconds: float) -> None:
        async with answered(), self._writing:
            self._locked.update(uuids)
            try:
                await self._rewrite(added=uuids)
            except BaseException:
                self._locked.difference_update(uuids)
                raise
        self._queue_event("ClockLocked", "Locking the SM clock for a clock test", uuids)

    def record_unlock(self, uuids: Sequence[str]) -> None:
        now = self._clock.monotonic()
        # The end of our own lock, which we may learn of late, says nothing of anyone else's.
        self._restored_at |= {uuid: 0.0 if uuid in self._locked else now for uuid in uuids}
        self._locked.difference_update(uuids)
        self._unsettled.set()

    async def flush(self, limit_seconds: float | None = None) -> None:
        try:
            async with answered(limit_seconds):
                await self._settle()
        except PermitError as error:
            log.warning("the cluster's record of clock locks is not up to date", cause=str(error))

    async def run(self) -> None:
        """Writes what is waiting, for as many tries as that takes."""
        backoff, faults = Backoff(RETRY_SECONDS, _LONGEST_RETRY_SECONDS), FaultLog("lock record")
        self._unsettled.set()  # An earlier run may have been cancelled in the middle of a write.
        while await self._unsettled.wait():
            self._unsettled.clear()
            try:
                await self._settle()
                faults.report(self._name, None)
                backoff.reset()
            except FetchError as error:
                self._unsettled.set()
                faults.report(self._name, str(error))
                await self._clock.sleep(backoff.next_seconds())

    async def _settle(self) -> None:
        """One try. Raises FetchError."""
        async with self._writing:
            if self._restored_at or self._ended(live_locks(self._mirror.only(), self._boot_id)):
                await self._rewrite()
        # Without the write lock, so that a slow Event never holds up a change to the record.
        path = f"/api/v1/namespaces/{self._cluster.namespace}/events"
        async with self._posting:
            while self._events:
                event = self._events.popleft()
                try:
                    await self._api.post(path, event)
                except FetchError as error:
                    if error.status != HTTPStatus.FORBIDDEN:  # as by a quota, which no retry mends
                        self._events.appendleft(event)
                    raise

    def _seen(self) -> None:
        self._unsettled.set()
        self._cluster.changed()

    def _ended(self, locks: dict[str, _Entry]) -> set[str]:
        """An entry that is newer than its GPU's restore is of another lock, such as `perturb`'s.

        One of our own may be of a lock that was never set: the write timed out, and then landed.
        """
        return {
            uuid
            for uuid, entry in locks.items()
            if entry.monotonic < self._restored_at.get(uuid, 0.0)
            or (entry.writer == self._identity and uuid not in self._locked)
        }

    async def _rewrite(self, added: Sequence[str] = ()) -> None:
        restored_at = dict(self._restored_at)
        lease = await self._api.find(f"{self._path}/{self._name}", Lease)
        locks = live_locks(lease, self._boot_id)
        kept = locks.keys() - self._ended(locks)
        entry = _Entry(FORMAT_VERSION, self._boot_id, self._identity, self._clock.monotonic())
        changes: dict[str, str | None] = {
            key: None
            for key in (lease.metadata.annotations if lease else ())
            if key.startswith(_PREFIX) and key.removeprefix(_PREFIX) not in kept
        }
        changes |= {_PREFIX + uuid: msgspec.json.encode(entry).decode() for uuid in added}
        # The holder is only for people: it is the column that `kubectl get leases` shows.
        spec = {"holderIdentity": ",".join(sorted(kept.union(added))) or None}
        if changes and lease:
            await self._api.patch(self._path, lease, spec, annotations=changes)
        elif changes:
            # Owned by the Node, so that an autoscaled fleet leaves no Leases behind.
            owner = {"apiVersion": "v1", "kind": "Node", "name": self._cluster.name}
            owners = [owner | {"uid": x.metadata.uid} for x in self._cluster.node.objects.values()]
            metadata = {"name": self._name, "labels": {_LABEL: "true"}, "ownerReferences": owners}
            document = {"metadata": metadata | {"annotations": changes}, "spec": spec}
            await self._api.post(self._path, document)
        # The watch lags this write. Until it has caught up, its entry must still read as ended.
        shown = self._ended(live_locks(self._mirror.only(), self._boot_id))
        settled = {(uuid, at) for uuid, at in restored_at.items() if uuid not in shown}
        self._restored_at = dict(self._restored_at.items() - settled)
        if cleared := (locks.keys() - kept) & restored_at.keys():
            self._queue_event("ClockUnlocked", "Restored the SM clock", cleared)

    def _queue_event(self, reason: str, what: str, uuids: Iterable[str]) -> None:
        """On the Lease, since an Event on a Node needs rights outside our namespace."""
        cluster = self._cluster
        now = datetime.fromtimestamp(int(self._clock.wall()), UTC)
        lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "name": self._name}
        event = {
            "metadata": {"generateName": "gpu-regime-"},
            "involvedObject": lease | {"namespace": cluster.namespace},
            "type": "Normal",
            "reason": reason,
            "message": f"{what} on {cluster.name}: {', '.join(sorted(uuids))}",
            "source": {"component": "gpu-regime", "host": cluster.name},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        self._events.append(event)
        self._unsettled.set()
