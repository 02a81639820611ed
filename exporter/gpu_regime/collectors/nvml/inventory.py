"""The GPUs that this node is known to have, kept when a worker is replaced."""

from msgspec.structs import replace

from gpu_regime.collectors.nvml import kernel
from gpu_regime.collectors.nvml.process import Description, WorkerProcess
from gpu_regime.core.gpus import Gpu
from gpu_regime.system.faults import FaultLog

_HUNG = "a call to the driver has not returned"
_UNLISTED = "the driver no longer lists this GPU"


class GpuInventory:
    def __init__(self, root: str) -> None:
        self.gpus: tuple[Gpu, ...] = ()
        self.expected: int | None = None
        self._root = root
        self._known: dict[str, Description] = {}
        self._indexes: dict[str, int] = {}  # by UUID, as the current worker numbers them
        self._updated_from: object = None
        self._unidentified = FaultLog("gpu")

    def update(self, worker: WorkerProcess) -> None:
        answered = len(worker.answered_at)
        state = (
            worker.spawned_at,
            worker.described,
            worker.count,
            worker.cards,
            worker.denied,
            answered,
        )
        if state == self._updated_from or worker.count is None:
            return
        self._updated_from = state
        self._indexes = {each.gpu.uuid: index for index, each in worker.described.items()}
        self._forget_departed(worker)
        # With a GPU missing the driver numbers the rest afresh. Labels and `gpus: [2]` in the
        # config must go on meaning the same card, so the old numbers stay until it is back.
        renumbered = worker.count < len(self._known)
        for each in worker.described.values():
            old = self._known.get(each.gpu.uuid)
            if old and each.gpu.index not in worker.answered_at:
                continue  # until its first sample, the new description may lack fields
            index = old.gpu.index if old and renumbered else each.gpu.index
            self._known[each.gpu.uuid] = replace(each, gpu=replace(each.gpu, index=index))
        self.gpus = tuple(sorted((each.gpu for each in self._known.values()), key=_index))
        counted = worker.count - len(worker.denied)
        self.expected = max(counted, len(self._known), len(self._cards(worker))) or None

    def faults(self, worker: WorkerProcess, hung_before: float) -> dict[str, str]:
        """By UUID. A GPU that never gave its UUID goes by its index or its PCI address."""
        count = worker.count or 0
        by_index = {
            index: _HUNG for index in range(count) if worker.silent_since(index) < hung_before
        }
        by_index |= dict.fromkeys(worker.skipped, _HUNG)
        by_index |= worker.faults
        faults = {}
        for gpu in self.gpus:
            index = self._indexes.get(gpu.uuid)
            if index is None and count >= len(self.gpus) and gpu.index not in worker.described:
                index = gpu.index
            if index in by_index:
                faults[gpu.uuid] = by_index.pop(index)
            elif index is None and self._all_reported(worker):
                faults[gpu.uuid] = _UNLISTED
        for index in by_index.keys() - worker.denied:
            faults[f"index {index}"] = by_index[index]
        if len(worker.cards) > count and self._all_reported(worker):
            seen = {each.bus_id for each in self._known.values()}
            for bus_id in set(self._cards(worker)) - seen:
                faults[f"PCI {bus_id}"] = "the kernel lists this GPU and NVML does not"
        return faults

    def log_unidentified(self, faults: dict[str, str]) -> None:
        """A GPU with no UUID has no series, so the log is the only place that can point at it."""
        self._unidentified.report_all(
            {key: faults[key] for key in faults.keys() - self._known.keys()}
        )

    def _all_reported(self, worker: WorkerProcess) -> bool:
        reported = worker.described.keys() | worker.faults.keys() | worker.skipped
        return worker.count is not None and len(reported) >= worker.count

    def _cards(self, worker: WorkerProcess) -> list[str]:
        """The kernel's list, unless it is of other GPUs than NVML's, as under an emulator."""
        bus_ids = {each.bus_id for each in worker.described.values() if each.bus_id}
        return worker.cards if bus_ids and bus_ids <= set(worker.cards) else []

    def _forget_departed(self, worker: WorkerProcess) -> None:
        """A card that another has replaced, or that went to a virtual machine, is not lost."""
        taken = {each.bus_id for each in worker.described.values()}
        for uuid in self._known.keys() - self._indexes.keys():
            bus_id = self._known[uuid].bus_id
            if bus_id and (bus_id in taken or kernel.has_other_driver(self._root, bus_id)):
                del self._known[uuid]


def _index(gpu: Gpu) -> int:
    return gpu.index
