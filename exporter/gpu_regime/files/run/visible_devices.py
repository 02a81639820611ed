"""Which GPUs a CUDA program can see, from CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER.

Where that cannot be told, every GPU is taken and a note says so: one verdict too many is better
than the verdict of somebody else's GPU in place of one's own.
"""

import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpu_regime.core.gpus import Gpu, GpuKey
from gpu_regime.core.selectors import keys_of, select, with_instances_from_dcgm
from gpu_regime.core.snapshot import Observation

VARIABLE = "CUDA_VISIBLE_DEVICES"

# CUDA reads an index as far as its digits go.
_INDEX = re.compile(r"\+?(\d{1,9})", re.ASCII)
# Before driver R470, a MIG device was named by its GPU, GPU instance and compute instance.
_OLD_MIG_NAME = re.compile(r"mig-(gpu-[^/]+)/(\d{1,9})/\d+", re.ASCII)
_UNKNOWN_ORDER = (
    f"all GPUs are shown: they are of different models, which CUDA numbers in an order of its own. "
    f"Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or put UUIDs in {VARIABLE}"
)
_UNKNOWN_MIG = f"all GPUs are shown: the driver does not list the MIG device in {VARIABLE}"


def visible_part(
    observation: Observation, environment: Mapping[str, str]
) -> tuple[Observation, str | None]:
    """The observation with only what the program can see, and a note if that cannot be told."""
    if VARIABLE not in environment:
        return observation, None
    nvml = observation.nvml
    gpus = [with_instances_from_dcgm(gpu, observation.dcgm) for gpu in nvml.gpus]
    # NVML numbers GPUs in PCI order, as CUDA does among GPUs of one model. But CUDA counts only
    # those that the process may open, which we know only once all of them have answered.
    complete = len(gpus) >= (nvml.gpus_expected or 0)
    numbered = dict(enumerate(gpus)) if complete else {gpu.index: gpu for gpu in gpus}
    ordered = (
        environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({g.name for g in gpus}) == 1
    )
    keys: set[GpuKey] = set()
    by_index = False
    for entry in environment[VARIABLE].lower().replace(" ", "").split(","):
        if index := _INDEX.match(entry):
            gpu, by_index = numbered.get(int(index[1])), True
            found = keys_of(gpu) if gpu else []
        else:
            found = _named(entry, gpus)
        if not found and entry.startswith("mig-") and any(map(_hides_instances, gpus)):
            return observation, _UNKNOWN_MIG
        # CUDA ignores everything from the first entry that names no device.
        if not found and complete:
            break
        keys.update(found)
    if by_index and not ordered and 0 < len({key.uuid for key in keys}) < len(gpus):
        return observation, _UNKNOWN_ORDER
    return _only(observation, gpus, keys), None


def _hides_instances(gpu: Gpu) -> bool:
    return gpu.mig_enabled and not any(each.uuids for each in gpu.mig_instances)


def _named(entry: str, gpus: Sequence[Gpu]) -> list[GpuKey]:
    """A UUID may be cut short, as long as only one begins that way."""
    if old := _OLD_MIG_NAME.fullmatch(entry):
        return [key for key in _named(old[1], gpus) if key.gpu_instance_id == int(old[2])]
    uuids = [gpu.uuid for gpu in gpus]
    uuids += (uuid for gpu in gpus for each in gpu.mig_instances for uuid in each.uuids)
    found = [each for each in uuids if each.lower().startswith(entry)]
    return select(found, gpus) if len(found) == 1 and entry.startswith(("gpu-", "mig-")) else []


def _only(observation: Observation, gpus: Sequence[Gpu], keys: set[GpuKey]) -> Observation:
    nvml, uuids = observation.nvml, {key.uuid for key in keys}

    def narrowed(gpu: Gpu) -> Gpu:
        kept = (each for each in gpu.mig_instances if (gpu.uuid, each.gpu_instance_id) in keys)
        return replace(gpu, mig_instances=tuple(kept))

    return replace(
        observation,
        nvml=replace(
            nvml,
            gpus=tuple(narrowed(gpu) for gpu in gpus if gpu.uuid in uuids),
            samples=tuple(each for each in nvml.samples if each.uuid in uuids),
            gpu_faults={uuid: fault for uuid, fault in nvml.gpu_faults.items() if uuid in uuids},
            gpus_expected=None,
        ),
        dcgm=tuple(each for each in observation.dcgm if each.key in keys),
    )
