"""A local copy of a few objects, kept current by list and watch."""

import random
from collections.abc import Callable, Sequence
from contextlib import aclosing
from typing import Generic, TypeVar

import msgspec

from gpu_regime.collectors.kubernetes.api_server import ANSWER_SECONDS, Api, ApiError, decode
from gpu_regime.collectors.kubernetes.objects import Listing, Object
from gpu_regime.system.backoff import Backoff
from gpu_regime.system.clock import Clock

# A dead connection looks like a watch with no events. So the server is asked to end each watch
# after this long, and one that lasts longer has failed. The next needs no new list or handshake.
WATCH_SECONDS = 60
FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 30.0
# The least time between two watches, in case the server ends each one at once.
_SHORTEST_WATCH_SECONDS = 1.0
_ANY_VERSION = "0"
_GONE = 410
_VERSION_TOO_NEW = 504  # as after etcd is restored from a backup

T = TypeVar("T", bound=Object)


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Failure(msgspec.Struct):
    code: int = 0


class Mirror(Generic[T]):
    """Keeps the last known objects through a fault. `changed` is called for faults too."""

    def __init__(
        self,
        api: Api,
        clock: Clock,
        kind: type[T],
        paths: Sequence[str],  # the collection in each API version that may serve it
        field_selector: str,
        changed: Callable[[], None],
    ) -> None:
        self.objects: dict[tuple[str, str], T] = {}  # by namespace and name
        self.current = False
        self.fault: str | None = None
        self._api = api
        self._clock = clock
        self._kind = kind
        self._paths = paths
        self._path = paths[0]
        self._selector = field_selector
        self._changed = changed
        self._version = _ANY_VERSION

    def only(self) -> T | None:
        """The object, where the selector names one."""
        return next(iter(self.objects.values()), None)

    async def run(self) -> None:
        backoff = Backoff(FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
        while True:
            began = self._clock.monotonic()
            try:
                await self._list()
                await self._watch_until_gone()
            except ApiError as error:
                self._fail(error)
            if self._clock.monotonic() - began > LONGEST_RETRY_SECONDS:
                backoff.reset()
            # Jitter, because every node of a fleet loses the server at the same moment.
            await self._clock.sleep(backoff.next_seconds() * random.uniform(0.5, 1))

    def _fail(self, error: ApiError) -> None:
        if error.status == _VERSION_TOO_NEW:
            self._version = _ANY_VERSION
        self.current, self.fault = False, str(error)
        self._changed()

    async def _list(self) -> None:
        # With a version, the server's cache answers. Without, old servers scan every pod in etcd.
        query = {"fieldSelector": self._selector, "resourceVersion": self._version}
        for path in self._paths:
            try:
                listing = await self._api.get(path, Listing[self._kind], query)  # type: ignore[name-defined]
                break
            except ApiError as error:
                if error.status != 404 or path == self._paths[-1]:
                    raise
        if not listing.metadata.resource_version:
            raise ApiError("the answer is not the JSON of a Kubernetes list")
        self._path = path
        self.objects = {_key(each): each for each in listing.items or ()}
        self._version = listing.metadata.resource_version
        self._changed()

    async def _watch_until_gone(self) -> None:
        """Return when the server no longer has the history since our version, which is no fault."""
        try:
            while True:
                await self._watch()
        except ApiError as error:
            if error.status != _GONE:
                raise

    async def _watch(self) -> None:
        began = self._clock.monotonic()
        query = {
            "fieldSelector": self._selector,
            "resourceVersion": self._version,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(WATCH_SECONDS),
        }
        lines = self._api.lines(self._path, query, WATCH_SECONDS + ANSWER_SECONDS, self._opened)
        async with aclosing(lines):
            async for line in lines:
                self._apply(decode(line, _Event))
        if self._clock.monotonic() - began < _SHORTEST_WATCH_SECONDS:
            await self._clock.sleep(_SHORTEST_WATCH_SECONDS)

    def _opened(self) -> None:
        """A fault ends here and not at the list, or it would flap while only watches fail."""
        if not self.current:
            self.current, self.fault = True, None
            self._changed()

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":
            code = decode(event.object, _Failure).code
            raise ApiError(f"the watch failed with status {code}", code)
        if event.type == "BOOKMARK":
            self._version = decode(event.object, Object).metadata.resource_version
            return
        each = decode(event.object, self._kind)
        self._version = each.metadata.resource_version
        if event.type == "DELETED":
            self.objects.pop(_key(each), None)
        else:
            self.objects[_key(each)] = each
        self._changed()


def _key(each: Object) -> tuple[str, str]:
    return each.metadata.namespace, each.metadata.name
