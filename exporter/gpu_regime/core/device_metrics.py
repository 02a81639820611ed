"""The metrics of what each GPU is, and of its signals. Under MIG they stand once, on the parent."""

from gpu_regime.core.metric_specs import Metric, Reading, Report, by_label, of_gpu
from gpu_regime.core.snapshot import GpuStatus

_HERTZ_PER_MHZ = 1e6


def _sampled(name: str, text: str, field: str = "", scale: float = 1) -> Metric[Report]:
    """A field of GpuSample, by default that of the metric's name."""
    return of_gpu(name, text, lambda gpu: _scaled(gpu.sample, field or name, scale))


def _fixed(name: str, text: str, field: str = "", scale: float = 1) -> Metric[Report]:
    """A field of Gpu, for as long as it answers."""
    return of_gpu(name, text, lambda gpu: _scaled(gpu.sample and gpu.gpu, field or name, scale))


def _scaled(record: object, field: str, scale: float) -> Reading:
    value: float | None = getattr(record, field) if record else None
    return value and value * scale


def _link_bytes(gpu: GpuStatus) -> Reading:
    """A link whose rate is not known now has no series, since a flat one would read as 0 B/s."""
    return {
        tuple(link.split("_")): total
        for link, total in gpu.totals.link_bytes.items()
        if getattr(gpu.links, link, None) is not None
    }


METRICS = (
    of_gpu(
        "gpu_up",
        "Whether the physical GPU answered within the last three intervals (at least 3 s).",
        lambda gpu: None if gpu.instance else gpu.up,
    ),
    of_gpu(
        "gpu_info",
        "The physical GPU's model and driver.",
        lambda gpu: None if gpu.instance else {(gpu.gpu.name, gpu.gpu.driver): 1},
        ("name", "driver"),
    ),
    of_gpu(
        "mig_info",
        "The MIG instance's profile.",
        lambda gpu: {(gpu.instance.profile,): 1} if gpu.instance else None,
        ("profile",),
    ),
    _sampled(
        "nvml_gpu_busy_ratio",
        "Share of time with any kernel running: nvidia-smi's GPU utilisation.",
        "gpu_busy_ratio",
    ),
    _sampled(
        "nvml_memory_busy_ratio",
        "Share of time with any memory traffic: nvidia-smi's memory utilisation.",
        "memory_busy_ratio",
    ),
    _sampled("sm_clock_hertz", "SM clock.", "sm_clock_mhz", _HERTZ_PER_MHZ),
    _fixed("sm_clock_max_hertz", "Highest SM clock.", "max_sm_clock_mhz", _HERTZ_PER_MHZ),
    _sampled("memory_clock_hertz", "Memory clock.", "memory_clock_mhz", _HERTZ_PER_MHZ),
    _fixed(
        "memory_clock_max_hertz", "Highest memory clock.", "max_memory_clock_mhz", _HERTZ_PER_MHZ
    ),
    of_gpu(
        "throttled_seconds_total",
        "Time held below full clocks by power_cap, thermal, hardware_slowdown, power_brake, "
        "board_limit or reliability.",
        lambda gpu: by_label(gpu.totals.throttled_seconds),
        ("reason",),
    ),
    _sampled("power_watts", "Power draw."),
    of_gpu("energy_joules_total", "Energy used.", lambda gpu: gpu.totals.joules),
    of_gpu(
        "link_bytes_total",
        "Traffic on pcie, nvlink or c2c (to the CPU of a GH200 or GB200): transmit or receive.",
        _link_bytes,
        ("link", "direction"),
    ),
    _sampled("power_limit_watts", "Power limit."),
    _sampled("temperature_celsius", "GPU temperature."),
    _sampled("memory_used_bytes", "Memory in use."),
    _fixed("memory_total_bytes", "Memory fitted."),
)
