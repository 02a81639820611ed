"""Why NVML does not start, in words, and whether a new container would cure it."""

import os

from gpu_regime.collectors.nvml import kernel
from gpu_regime.collectors.nvml.process import Failure

DEMO_HINT = "To try gpu-regime without a GPU, run `gpu-regime serve --demo`"

_NO_PERMISSION = 4
_NOT_LOADED = 9
_NO_LIBRARY = 12
_MISMATCH = 18
_UNKNOWN = 999

_REMEDIES = {
    _NO_PERMISSION: "this user may not open /dev/nvidiactl",
    _NOT_LOADED: "NVIDIA's kernel driver is not loaded, or /dev/nvidiactl is missing",
    _NO_LIBRARY: (
        "libnvidia-ml.so.1 was not found: install NVIDIA's driver or, in a container, "
        "use NVIDIA's runtime with NVIDIA_VISIBLE_DEVICES=all"
    ),
    _MISMATCH: "libnvidia-ml.so.1 and the loaded kernel driver are of different versions",
}


def explain(failure: Failure) -> str:
    if failure.code is None:
        return failure.cause
    remedy = _REMEDIES.get(failure.code, failure.cause)
    return f"cannot start NVML: {remedy}. {DEMO_HINT}"


class Container:
    """Blames the container only for what has changed since it started.

    That cannot be true again in the next container, so a restart never leads to a loop of them.
    """

    def __init__(self, root: str) -> None:
        self._root = root
        self._inside = kernel.in_container(root, os.environ)
        self._first_module = kernel.module_version(root)
        self._had_access = not kernel.access_revoked(root)

    def outdated_by(self, failure: Failure) -> str | None:
        if not self._inside:
            return None
        if failure.code in (_NOT_LOADED, _NO_LIBRARY, _MISMATCH):
            if kernel.module_version(self._root) not in (None, self._first_module):
                return "the NVIDIA driver was installed or changed after this container started"
        elif failure.code in (_NO_PERMISSION, _UNKNOWN):
            revoked = self._had_access and kernel.access_revoked(self._root)
            if revoked:
                return (
                    "this container has lost its access to /dev/nvidiactl, "
                    "as happens after `systemctl daemon-reload`"
                )
        return None
