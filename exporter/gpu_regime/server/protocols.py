"""What gives GPU readings: the real node, the demo's simulated one, or a file that is replayed."""

from collections.abc import AsyncIterator
from typing import Protocol

from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation


class GpuSource(Protocol):
    def observations(self) -> AsyncIterator[tuple[Observation, Settings]]:
        """One for each tick, for ever, with the settings to judge it by."""

    def needs_new_container(self) -> str | None:
        """Why only a new container would help, if that is so."""
        return None

    def notes(self) -> tuple[str, ...]:
        """Whole sentences on what a replayed file does not hold."""
        return ()

    def read_seconds(self) -> dict[str, float | None]:
        """How long the latest read of each source took."""
        return {}

    async def close(self) -> None:
        return
