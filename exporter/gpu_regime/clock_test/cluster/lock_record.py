"""The cluster's record of this node's clock locks: a Lease with an annotation for each GPU.

The journal on the node is what restores a GPU. This is how a pod that cannot read the journal
knows that one needs it.
"""

import asyncio
import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from gpu_regime.clock_test.cluster.slots import leases_path
from gpu_regime.collectors.kubernetes.api_server import Api, ApiError
from gpu_regime.collectors.kubernetes.mirror import Mirror
from gpu_regime.collectors.kubernetes.objects import Lease, Node
from gpu_regime.system.backoff import Backoff
from gpu_regime.system.clock import Clock
from gpu_regime.system.faults import FaultLog

FORMAT_VERSION = 1
RETRY_SECONDS = 2.0
# A record that is not cleared pages someone, so it must not lag an API server's return for long.
LONGEST_RETRY_SECONDS = 60.0
ANNOTATION_PREFIX = "lock.gpu-regime/"
_LABEL = "gpu-regime/lock-record"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_LONGEST_NAME = 253
_EVENTS_KEPT = 32
_FORBIDDEN = 403


class Entry(msgspec.Struct, frozen=True):
    version: int
    boot_id: str = ""
    writer: str = ""


def lease_name(node: str) -> str:
    name = f"gpu-regime-locks-{node}"
    if len(name) > _LONGEST_NAME:
        return f"gpu-regime-locks-{hashlib.sha256(node.encode()).hexdigest()}"
    return name


def live_locks(lease: Lease | None, boot_id: str) -> dict[str, str]:
    """Who recorded each lock, by UUID. A reboot clears locks; an unreadable entry is a lock."""
    locks = {}
    for key, value in lease.metadata.annotations.items() if lease else ():
        if key.startswith(ANNOTATION_PREFIX):
            entry = Entry(FORMAT_VERSION)
            with suppress(msgspec.DecodeError, RecursionError):
                entry = msgspec.json.decode(value, type=Entry)
            known = entry.version == FORMAT_VERSION and entry.boot_id and boot_id
            if not known or entry.boot_id == boot_id:
                locks[key.removeprefix(ANNOTATION_PREFIX)] = entry.writer
    return locks


class LockRecord:
    def __init__(
        self,
        api: Api,
        clock: Clock,
        namespace: str,
        node: str,
        nodes: Mirror[Node],
        writer: str,
        changed: Callable[[], None],
    ) -> None:
        self._api = api
        self._clock = clock
        self._namespace = namespace
        self._node = node
        self._nodes = nodes
        self._name = lease_name(node)
        self._path = f"{leases_path(namespace)}/{self._name}"
        self._writer = writer
        self._changed = changed
        self._boot_id = _boot_id()
        self._locked: set[str] = set()  # by this process, which reports on them itself
        self._restored: set[str] = set()  # and perhaps still on record
        self._events: deque[object] = deque(maxlen=_EVENTS_KEPT)
        self._unsettled = False
        self._writing = asyncio.Lock()
        self._posting = asyncio.Lock()
        self._retrying: asyncio.Task[None] | None = None
        self._faults = FaultLog("lock record")
        selector = f"metadata.name={self._name}"
        self.mirror = Mirror(api, clock, Lease, [leases_path(namespace)], selector, self._seen)

    def left_by_others(self) -> frozenset[str]:
        locks = live_locks(self.mirror.only(), self._boot_id)
        return frozenset(
            uuid for uuid, by in locks.items() if by != self._writer and uuid not in self._restored
        )

    async def add(self, uuids: Sequence[str]) -> None:
        async with self._writing:
            self._locked.update(uuids)
            try:
                await self._rewrite(added=uuids)
            except BaseException:
                self._locked.difference_update(uuids)
                raise
        self._queue_event("ClockLocked", "Locking the SM clock for a clock test", uuids)
        self._settle_soon()

    def remove(self, uuids: Sequence[str]) -> None:
        self._locked.difference_update(uuids)
        self._restored.update(uuids)
        self._settle_soon()
        self._changed()

    async def settle(self) -> None:
        """Write what is waiting. Raises ApiError."""
        async with self._writing:
            if self._restored or self._stale_entries():
                await self._rewrite()
        await self._post_events()

    async def close(self) -> None:
        if self._retrying:
            self._retrying.cancel()
            await asyncio.wait([self._retrying])

    async def _post_events(self) -> None:
        """Without the write lock, so that a slow Event never holds up a change to the record."""
        path = f"/api/v1/namespaces/{self._namespace}/events"
        async with self._posting:
            while self._events:
                event = self._events.popleft()
                try:
                    await self._api.write("POST", path, event)
                except ApiError as error:
                    if error.status != _FORBIDDEN:  # as by a quota, so a retry cannot help
                        self._events.appendleft(event)
                    raise

    def _seen(self) -> None:
        if self._stale_entries():
            self._settle_soon()
        self._changed()

    def _stale_entries(self) -> set[str]:
        """Our own entries for locks that were never set: the write timed out, and then landed."""
        locks = live_locks(self.mirror.only(), self._boot_id)
        return {uuid for uuid, by in locks.items() if by == self._writer} - self._locked

    def _settle_soon(self) -> None:
        self._unsettled = True
        if self._retrying is None or self._retrying.done():
            self._retrying = asyncio.create_task(self._settle_with_retries())

    async def _settle_with_retries(self) -> None:
        backoff = Backoff(RETRY_SECONDS, LONGEST_RETRY_SECONDS)
        while self._unsettled:
            self._unsettled = False
            try:
                await self.settle()
                self._faults.report(self._name, None)
                backoff.reset()
            except ApiError as error:
                self._unsettled = True
                self._faults.report(self._name, str(error))
                await self._clock.sleep(backoff.next_seconds())

    async def _rewrite(self, added: Sequence[str] = ()) -> None:
        restored = set(self._restored)
        lease = await self._api.find(self._path, Lease)
        locks = live_locks(lease, self._boot_id)
        kept = {
            uuid
            for uuid, by in locks.items()
            if uuid not in restored and (by != self._writer or uuid in self._locked)
        }
        entry = msgspec.json.encode(Entry(FORMAT_VERSION, self._boot_id, self._writer)).decode()
        changes: dict[str, str | None] = {
            key: None
            for key in (lease.metadata.annotations if lease else ())
            if key.startswith(ANNOTATION_PREFIX) and key.removeprefix(ANNOTATION_PREFIX) not in kept
        }
        changes |= {ANNOTATION_PREFIX + uuid: entry for uuid in added}
        if changes:
            await self._write(lease, changes, kept.union(added))
        self._restored -= restored
        if cleared := restored & locks.keys():
            self._queue_event("ClockUnlocked", "Restored the SM clock", cleared)

    async def _write(
        self, lease: Lease | None, annotations: Mapping[str, str | None], locked: set[str]
    ) -> None:
        # The holder is only for people: it is the column that `kubectl get leases` shows.
        spec = {"holderIdentity": ",".join(sorted(locked)) or None}
        metadata: dict[str, object] = {"annotations": annotations}
        if lease:
            metadata["resourceVersion"] = lease.metadata.resource_version
            await self._api.write("PATCH", self._path, {"metadata": metadata, "spec": spec})
            return
        # Owned by the Node, so that an autoscaled fleet leaves no Leases behind.
        owners = [
            {"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": each.metadata.uid}
            for each in self._nodes.objects.values()
        ]
        metadata |= {"name": self._name, "labels": {_LABEL: "true"}, "ownerReferences": owners}
        document = {"metadata": metadata, "spec": spec}
        await self._api.write("POST", leases_path(self._namespace), document)

    def _queue_event(self, reason: str, what: str, uuids: Iterable[str]) -> None:
        """On the Lease, since an Event on a Node needs rights outside our namespace."""
        now = datetime.fromtimestamp(self._clock.wall(), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        self._events.append(
            {
                "metadata": {"generateName": "gpu-regime-"},
                "involvedObject": {
                    "apiVersion": "coordination.k8s.io/v1",
                    "kind": "Lease",
                    "namespace": self._namespace,
                    "name": self._name,
                },
                "type": "Normal",
                "reason": reason,
                "message": f"{what} on {self._node}: {', '.join(sorted(uuids))}",
                "source": {"component": "gpu-regime", "host": self._node},
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
        )


def _boot_id() -> str:
    try:
        return _BOOT_ID.read_text().strip()
    except OSError:
        return ""
