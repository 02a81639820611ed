"""Logs a lasting fault when it begins, changes and ends, instead of on every tick."""

from collections.abc import Mapping

import structlog

log = structlog.get_logger()


class FaultLog:
    """Keep a fault's text free of times and counts: a new text is logged as a new fault."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._faults: dict[str, str] = {}

    def report(self, name: str, fault: str | None) -> None:
        if fault == self._faults.get(name):
            return
        if fault is None:
            del self._faults[name]
            log.info(f"{self._kind} recovered", name=name)
        else:
            self._faults[name] = fault
            log.warning(f"{self._kind} failing", name=name, cause=fault)

    def report_all(self, faults: Mapping[str, str | None]) -> None:
        """Report each of these, and forget whatever is no longer among them."""
        for name in self._faults.keys() - faults.keys():
            del self._faults[name]
        for name, fault in faults.items():
            self.report(name, fault)
