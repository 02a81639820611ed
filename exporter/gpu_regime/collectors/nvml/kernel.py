"""What the kernel shows of NVIDIA's driver, without NVML. `root` is "/" outside the tests."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

_BUS_ID = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_MINOR = re.compile(r"^Device Minor:\s*(\d+)", re.MULTILINE)
_EXCLUDED = re.compile(r"^(?:GPU Excluded|Blacklisted):\s*Yes", re.MULTILINE)


def cards_given(root: str, environment: Mapping[str, str]) -> list[str]:
    """The PCI addresses of the GPUs that this process is meant to see, working or not.

    Only for the worker: reading a card's `information` enters the driver, and can hang.
    """
    listed = Path(root, "proc/driver/nvidia/gpus")
    given, excluded = set(), set()
    for bus_id in _bus_ids(listed):
        information = _text(listed / bus_id / "information") or ""
        minor = _MINOR.search(information)
        if _EXCLUDED.search(information):
            excluded.add(bus_id)
        # A container or a cgroup may be given only some of the cards that are listed.
        elif minor and os.access(Path(root, f"dev/nvidia{minor[1]}"), os.R_OK):
            given.add(bus_id)
    # In a container that asked for all GPUs after one was lost, this is the only trace of it.
    if environment.get("NVIDIA_VISIBLE_DEVICES") == "all":
        bound = Path(root, "sys/bus/pci/drivers/nvidia")
        given |= {each for each in _bus_ids(bound) if not _exists(bound / each / "physfn")}
    return sorted(given - excluded)


def has_other_driver(root: str, bus_id: str) -> bool:
    """Whether the card was handed to vfio-pci or the like, which is no loss."""
    try:
        return Path(root, "sys/bus/pci/devices", bus_id, "driver").readlink().name != "nvidia"
    except OSError:
        return False


def module_version(root: str) -> str | None:
    return _text(Path(root, "sys/module/nvidia/version"))


def access_revoked(root: str) -> bool:
    """The driver's control device is there, and the device cgroup refuses it."""
    control = Path(root, "dev/nvidiactl")
    return _exists(control) and not os.access(control, os.R_OK | os.W_OK)


def in_container(root: str, environment: Mapping[str, str]) -> bool:
    marks = (".dockerenv", "run/.containerenv")
    return "KUBERNETES_SERVICE_HOST" in environment or any(
        _exists(Path(root, mark)) for mark in marks
    )


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - Path.exists raises where a sandbox refuses


def _bus_ids(directory: Path) -> list[str]:
    try:
        return [each.name for each in directory.iterdir() if _BUS_ID.fullmatch(each.name)]
    except OSError:
        return []


def _text(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None
