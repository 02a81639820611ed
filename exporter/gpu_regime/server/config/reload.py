"""Keeps the configuration in step with its file. A bad file leaves the old one in force."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable

import structlog
from msgspec import structs

from gpu_regime.core.errors import InputError
from gpu_regime.server.config.config_file import Configuration, load
from gpu_regime.system.blocking import in_thread
from gpu_regime.system.textfiles import file_version

log = structlog.get_logger()

# A config names models' files, which are often on a network mount.
_LOAD_SECONDS = 30.0
_BLOCKED = "reading the file, or one that it names, does not return"
_LONGEST_REST_SECONDS = 1.0

KEYS_NEEDING_RESTART = ("state_dir", "web", "kubernetes", "slurm")


class Reloader:
    def __init__(
        self, path: str | None, load: Callable[[str | None], Configuration] = load
    ) -> None:
        self._path = path
        self._load = load
        self._seen = self._loaded = file_version(path)
        self.configuration = load(path)
        self.successful = True
        self.loaded_at = time.time()
        self._wanted = asyncio.Event()

    def request(self) -> None:
        """Have `follow` reload now, as on SIGHUP."""
        self._wanted.set()

    async def follow(self, apply: Callable[[], None]) -> None:
        """Reload on request and when the file changes, and then call `apply`. Never returns."""
        ended = threading.Event()
        if self._path:
            # On a dead mount, even `stat` does not return.
            arguments = (asyncio.get_running_loop(), ended)
            threading.Thread(target=self._watch, args=arguments, name="config", daemon=True).start()
        try:
            while True:
                await self._wanted.wait()
                self._wanted.clear()
                if await self.reload():
                    apply()
        finally:
            ended.set()

    def _watch(self, loop: asyncio.AbstractEventLoop, ended: threading.Event) -> None:
        while not ended.is_set():
            # A plain sleep takes half the CPU time of waiting on the event.
            time.sleep(min(self.configuration.settings.interval, _LONGEST_REST_SECONDS))
            if self.has_changed():
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(self.request)

    def has_changed(self) -> bool:
        """Whether the file has changed and then stood still, as a half-written one does not."""
        before, self._seen = self._seen, file_version(self._path)
        return self._seen == before and self._seen != self._loaded

    async def reload(self) -> bool:
        """Whether new settings are in force."""
        if self._path in (None, "-"):
            log.info("there is no config file to reload")
            return False
        try:
            self._loaded = await in_thread(_LOAD_SECONDS, file_version, self._path)
            new = await in_thread(_LOAD_SECONDS, self._load, self._path)
        except (InputError, TimeoutError) as error:
            self.successful = False
            log.error("config not reloaded; the old settings stay", cause=str(error) or _BLOCKED)
            return False
        old = self.configuration.settings
        kept = {key: getattr(old, key) for key in KEYS_NEEDING_RESTART}
        if waiting := [key for key, value in kept.items() if getattr(new.settings, key) != value]:
            log.warning("these keys take effect only after a restart", keys=waiting)
        self.configuration = Configuration(structs.replace(new.settings, **kept), new.engines)
        self.successful, self.loaded_at = True, time.time()
        log.info("config reloaded", file=self._path)
        return True
