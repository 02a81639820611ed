"""The two kinds of source: one gives GPU readings, and one says who owns a GPU."""

from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from gpu_regime.collectors.dcgm.series import GpuOwners
from gpu_regime.core.cluster import ClusterView
from gpu_regime.core.gpus import Gpu
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation


class GpuSource(Protocol):
    """The real node, the demo's simulated one, or a file that is replayed."""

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


class OwnerSource(Protocol):
    """A scheduler. Its owners are pods or jobs, and it may know their engines too."""

    def view(self, gpus: Sequence[Gpu], from_dcgm: GpuOwners | None) -> ClusterView:
        """What it knows now, without waiting. `from_dcgm` is None unless dcgm-exporter answers."""

    def read_seconds(self) -> dict[str, float | None]:
        """How long the latest read of each source took."""
        return {}

    async def close(self) -> None:
        return
