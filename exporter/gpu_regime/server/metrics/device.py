"""What each GPU is, and NVML's own figures. Device-wide figures stand once under MIG."""

from gpu_regime.core.gpus import Gpu, GpuSample, MigInstance
from gpu_regime.core.metric_specs import Reading, by_label, of_gpu, physical
from gpu_regime.core.snapshot import GpuStatus


def _sample(gpu: GpuStatus) -> GpuSample | None:
    return gpu.sample


def _answering(gpu: GpuStatus) -> Gpu | None:
    return gpu.gpu if gpu.sample else None


def _instance(gpu: GpuStatus) -> MigInstance | None:
    return gpu.instance


def _link_bytes(gpu: GpuStatus) -> Reading:
    """A link whose rate is not known now has no series, since a flat one would read as 0 B/s."""
    return {
        tuple(link.split("_")): total
        for link, total in gpu.totals.link_bytes.items()
        if getattr(gpu.links, link, None) is not None
    }


def _hertz(mhz: float | None) -> float | None:
    return None if mhz is None else mhz * 1e6


METRICS = (
    of_gpu(
        "gpu_up",
        "Whether the physical GPU answered within the last three intervals (at least 3 s).",
        physical,
        lambda gpu: gpu.up,
    ),
    of_gpu(
        "gpu_info",
        "The physical GPU's model and driver.",
        physical,
        lambda gpu: {(gpu.gpu.name, gpu.gpu.driver): 1},
        ("name", "driver"),
    ),
    of_gpu(
        "mig_info",
        "The MIG instance's profile.",
        _instance,
        lambda instance: {(instance.profile,): 1},
        ("profile",),
    ),
    of_gpu(
        "nvml_gpu_busy_ratio",
        "Share of time with any kernel running: nvidia-smi's GPU utilisation.",
        _sample,
        lambda sample: sample.gpu_busy_ratio,
    ),
    of_gpu(
        "nvml_memory_busy_ratio",
        "Share of time with any memory traffic: nvidia-smi's memory utilisation.",
        _sample,
        lambda sample: sample.memory_busy_ratio,
    ),
    of_gpu("sm_clock_hertz", "SM clock.", _sample, lambda sample: _hertz(sample.sm_clock_mhz)),
    of_gpu(
        "sm_clock_max_hertz",
        "Highest SM clock.",
        _answering,
        lambda gpu: _hertz(gpu.max_sm_clock_mhz),
    ),
    of_gpu(
        "memory_clock_hertz",
        "Memory clock.",
        _sample,
        lambda sample: _hertz(sample.memory_clock_mhz),
    ),
    of_gpu(
        "memory_clock_max_hertz",
        "Highest memory clock.",
        _answering,
        lambda gpu: _hertz(gpu.max_memory_clock_mhz),
    ),
    of_gpu(
        "throttled_seconds_total",
        "Time held below full clocks by power_cap, thermal, hardware_slowdown, power_brake, "
        "board_limit or reliability.",
        physical,
        lambda gpu: by_label(gpu.totals.throttled_seconds),
        ("reason",),
    ),
    of_gpu("power_watts", "Power draw.", _sample, lambda sample: sample.power_watts),
    of_gpu("energy_joules_total", "Energy used.", physical, lambda gpu: gpu.totals.joules),
    of_gpu(
        "link_bytes_total",
        "Traffic on pcie, nvlink or c2c (to the CPU of a GH200 or GB200): transmit or receive.",
        physical,
        _link_bytes,
        ("link", "direction"),
    ),
    of_gpu("power_limit_watts", "Power limit.", _sample, lambda sample: sample.power_limit_watts),
    of_gpu(
        "temperature_celsius",
        "GPU temperature.",
        _sample,
        lambda sample: sample.temperature_celsius,
    ),
    of_gpu("memory_used_bytes", "Memory in use.", _sample, lambda sample: sample.memory_used_bytes),
    of_gpu("memory_total_bytes", "Memory fitted.", _answering, lambda gpu: gpu.memory_total_bytes),
)
