"""Restoring clocks from a process that is about to end."""

import asyncio
import os
from contextlib import suppress

import yaml

from gpu_regime.clock_test.driver.control import NvmlClockControl
from gpu_regime.clock_test.journal import JOURNAL
from gpu_regime.clock_test.locks import ClockLocks
from gpu_regime.clock_test.state_dir import StateDir
from gpu_regime.core.errors import InputError
from gpu_regime.core.settings import LogSettings, Settings
from gpu_regime.server.config.reader import LARGEST_CONFIG_CHARACTERS, read_config
from gpu_regime.server.logs import command_logs
from gpu_regime.system.clock import Clock
from gpu_regime.system.textfiles import read_text

# Time for a guard to start on a busy node and try a few times. A Job or a daemon tries again.
_RESTORE_SECONDS = 15.0
_POLL_SECONDS = 0.02


def recover_after_failed_start(config_path: str | None) -> None:
    """A daemon that cannot start must not leave a GPU slow. Another process's test goes on."""
    state = StateDir(lenient_settings(config_path)[0].state_dir)
    if not os.access(state.path / JOURNAL, os.F_OK):
        return
    with command_logs(LogSettings()):
        clock = Clock()
        locks = ClockLocks(state, NvmlClockControl(), None, clock)
        try:
            asyncio.run(wait_for_restore(locks, clock, interrupt=False))
        finally:
            locks.abandon()


async def wait_for_restore(locks: ClockLocks, clock: Clock, *, interrupt: bool) -> None:
    give_up_at = clock.monotonic() + _RESTORE_SECONDS
    while clock.monotonic() < give_up_at:
        locks.step(interrupt=interrupt)
        if locks.held_elsewhere or not (locks.locked() or locks.pending()):
            return
        await clock.sleep(_POLL_SECONDS)


def describe_pending(locks: ClockLocks) -> list[str]:
    return [f"{uuid} is not restored: {locks.cause(uuid)}" for uuid in sorted(locks.pending())]


def lenient_settings(config_path: str | None) -> tuple[Settings, InputError | None]:
    """A mistake elsewhere in the config is reported after the restore, not instead of it."""
    try:
        return (read_config(config_path).settings if config_path else Settings()), None
    except InputError as error:
        with suppress(InputError, yaml.YAMLError, RecursionError):
            text = read_text(config_path or "", LARGEST_CONFIG_CHARACTERS)
            for line in text.splitlines():
                if line.startswith("state_dir:"):
                    value = yaml.load(line, yaml.BaseLoader)
                    if isinstance(value, dict) and isinstance(value.get("state_dir"), str):
                        return Settings(state_dir=value["state_dir"]), error
        return Settings(), error
