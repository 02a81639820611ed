"""From the ways in which people and the kubelet name GPUs to join keys."""

from collections.abc import Iterable, Sequence

from msgspec import structs

from gpu_regime.core.gpus import DcgmSample, Gpu, GpuKey, GpuSelector, MigInstance


def with_instances_from_dcgm(gpu: Gpu, dcgm: Sequence[DcgmSample]) -> Gpu:
    """NVML may hide MIG instances from an unprivileged container, while DCGM still names them."""
    if gpu.mig_instances or not gpu.mig_enabled:
        return gpu
    profiles = {x.key.gpu_instance_id: x.mig_profile for x in dcgm if x.key.uuid == gpu.uuid}
    known = sorted(each for each in profiles if each is not None)
    return structs.replace(gpu, mig_instances=tuple(MigInstance(x, profiles[x]) for x in known))


def keys_of(gpu: Gpu) -> list[GpuKey]:
    """What gets a verdict on this GPU: each of its MIG instances, or else the GPU itself."""
    instances = [GpuKey(gpu.uuid, each.gpu_instance_id) for each in gpu.mig_instances]
    return instances or [GpuKey(gpu.uuid)]


def selector_of(gpu: GpuSelector, gpu_instance_id: int | None) -> GpuSelector:
    """Names a MIG instance by its GPU's index or UUID, for when its own UUID is not known."""
    return gpu if gpu_instance_id is None else f"{gpu}/gi{gpu_instance_id}"


def select(selectors: Iterable[GpuSelector], gpus: Sequence[Gpu]) -> list[GpuKey]:
    """The keys that the selectors name, once each and in their order. Absent GPUs give none."""
    found: list[GpuKey] = []
    for selector in selectors:
        for gpu in gpus:
            if selector in (gpu.index, gpu.uuid):
                found += keys_of(gpu)
            found += (
                GpuKey(gpu.uuid, each.gpu_instance_id)
                for each in gpu.mig_instances
                if selector in each.uuids
                or selector == selector_of(gpu.uuid, each.gpu_instance_id)
                or selector == selector_of(gpu.index, each.gpu_instance_id)
            )
    return list(dict.fromkeys(found))
