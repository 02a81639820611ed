"""What would stand in the way of a clock test on this host, for `doctor`."""

import os
from contextlib import suppress
from pathlib import Path

from gpu_regime.clock_test import journal as journals
from gpu_regime.clock_test.state_dir import StateDir, StateFileError
from gpu_regime.core.settings import Settings

_CAP_SYS_ADMIN = 21


def obstacles(settings: Settings) -> list[str]:
    """Why a test could not run here, whether or not it is enabled. Changes nothing."""
    found = []
    with suppress(OSError):
        own = Path("/proc/self")
        found.append(missing_privilege((own / "status").read_text(), (own / "uid_map").read_text()))
    state = StateDir(settings.state_dir)
    found += [_state_dir_obstacle(state.path), _journal_obstacle(state)]
    if not settings.perturbation.maintenance_windows:
        found.append("perturbation.maintenance_windows is empty, so only `perturb` can test")
    if fault := settings.perturbation.phase_fault(settings.interval):
        found.append(f"perturbation.phase {fault}")
    return [each for each in found if each]


def missing_privilege(status: str, uid_map: str) -> str | None:
    """Why the driver would refuse a lock, from the text of /proc/self/status and uid_map."""
    fields = dict(line.partition(":")[::2] for line in status.splitlines())
    if not int(fields.get("CapEff", "0"), 16) >> _CAP_SYS_ADMIN & 1:
        return "locking a clock needs CAP_SYS_ADMIN, which this process lacks"
    if uid_map.split() != ["0", "0", str(2**32 - 1)]:
        return "locking a clock needs CAP_SYS_ADMIN on the host, and this is a user namespace"
    return None


def _state_dir_obstacle(path: Path) -> str | None:
    nearest = next(each for each in (path, *path.parents) if os.access(each, os.F_OK))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        return f"state_dir {path} cannot be written, so no journal can be kept"
    space = os.statvfs(nearest)
    return f"state_dir {path} is on a full disk" if space.f_blocks and not space.f_bfree else None


def _journal_obstacle(state: StateDir) -> str | None:
    try:
        journals.boot_id()  # No journal can be written without it.
        locked = ", ".join(sorted(journals.still_locked(state)))
    except StateFileError as error:
        return str(error)
    way_out = "unless a test is running, run gpu-regime restore-clocks"
    return f"the journal names {locked} as locked: {way_out}" if locked else None
