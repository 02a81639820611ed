"""Tells an NVML error that costs one figure from one that costs the whole GPU."""

from collections.abc import Callable
from typing import Any

import pynvml

# Not supported, no permission, function not found, argument version mismatch, deprecated.
LASTING_ERRORS = frozenset({3, 4, 13, 25, 26})
# Driver not loaded, timeout, GPU lost, reset required, driver and library mismatch, GPU not found.
_FATAL_ERRORS = frozenset({9, 10, 15, 16, 18, 28})


def raise_if_fatal(error: Any) -> None:
    if error.value in _FATAL_ERRORS:
        raise error


def optional(function: Callable[..., Any], *arguments: object) -> Any:
    """The call's result, or None when it fails in a way that leaves the GPU usable."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        raise_if_fatal(error)
    except UnicodeDecodeError:  # some drivers fill a name with bytes that are not text
        pass
    return None


def cause(error: Any) -> str:
    return f"{error} (NVML error {error.value})"
