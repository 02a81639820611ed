"""A local copy of a few objects, kept current by list and watch."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

import msgspec

from gpu_regime.collectors.kubernetes.api_server import ANSWER_SECONDS, Api, decode
from gpu_regime.collectors.kubernetes.objects import Listing, Object, Status, T
from gpu_regime.system.backoff import Backoff
from gpu_regime.system.clock import Clock
from gpu_regime.system.http import FetchError

# A dead connection looks like a watch with no events. So the server is asked to end each watch
# after this long, and one that lasts longer has failed. The next needs no new list or handshake.
WATCH_SECONDS = 60
FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 30.0
# The least time between two watches, in case the server ends each one at once.
_SHORTEST_WATCH_SECONDS = 1.0
_ANY_VERSION = "0"
_WATCH = {"watch": "true", "allowWatchBookmarks": "true"}
_GONE = 410
_VERSION_TOO_NEW = 504  # as after etcd is restored from a backup


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


@dataclass(eq=False)
class Mirror(Generic[T]):
    """Keeps the last known objects through a fault."""

    api: Api
    clock: Clock
    kind: type[T]
    paths: Sequence[str]  # the collection in each API version that may serve it
    field_selector: str
    changed: Callable[[], None]  # called for faults too

    def __post_init__(self) -> None:
        self.objects: dict[tuple[str, str], T] = {}  # by namespace and name
        self.current = False
        self.fault: str | None = None
        self._version = _ANY_VERSION

    def only(self) -> T | None:
        """The object, where the selector names one."""
        return next(iter(self.objects.values()), None)

    async def run(self) -> None:
        backoff = Backoff(FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
        while True:
            began = self.clock.monotonic()
            try:
                await self._watch(await self._list())
            except FetchError as error:
                if error.status == _VERSION_TOO_NEW:
                    self._version = _ANY_VERSION
                self.current, self.fault = False, str(error)
                self.changed()
            if self.clock.monotonic() - began > LONGEST_RETRY_SECONDS:
                backoff.reset()
            # Jitter, because every node of a fleet loses the server at the same moment.
            await self.clock.sleep(backoff.next_seconds() * random.uniform(0.5, 1))

    def _query(self) -> dict[str, str]:
        # With a version, the server's cache answers. Without, old servers scan every pod in etcd.
        return {"fieldSelector": self.field_selector, "resourceVersion": self._version}

    async def _list(self) -> str:
        """Returns the path that served it."""
        for path in self.paths:
            try:
                listing = await self.api.get(path, Listing[self.kind], self._query())  # type: ignore[name-defined]
                break
            except FetchError as error:
                if error.status != 404 or path == self.paths[-1]:
                    raise
        if not listing.metadata.resource_version:
            raise FetchError("the answer is not the JSON of a Kubernetes list")
        self.objects = {_key(each): each for each in listing.items or ()}
        self._version = listing.metadata.resource_version
        self.changed()
        return path

    async def _watch(self, path: str) -> None:
        """Ends when the server no longer has the history since our version, which is no fault."""
        try:
            while True:
                began = self.clock.monotonic()
                query = self._query() | _WATCH | {"timeoutSeconds": str(WATCH_SECONDS)}
                await self.api.watch(path, query, WATCH_SECONDS + ANSWER_SECONDS, self._hear)
                if self.clock.monotonic() - began < _SHORTEST_WATCH_SECONDS:
                    await self.clock.sleep(_SHORTEST_WATCH_SECONDS)
        except FetchError as error:
            if error.status != _GONE:
                raise

    def _hear(self, lines: list[bytes]) -> None:
        """A fault ends here and not at the list, or it would flap while only watches fail."""
        if not self.current:
            self.current, self.fault = True, None
            self.changed()
        for line in lines:
            self._apply(decode(line, _Event))

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":
            code = decode(event.object, Status).code
            raise FetchError(f"the watch failed with status {code}", code)
        if event.type == "BOOKMARK":
            self._version = decode(event.object, Object).metadata.resource_version
            return
        each = decode(event.object, self.kind)
        self._version = each.metadata.resource_version
        if event.type == "DELETED":
            self.objects.pop(_key(each), None)
        else:
            self.objects[_key(each)] = each
        self.changed()


def _key(each: Object) -> tuple[str, str]:
    return each.metadata.namespace, each.metadata.name
