"""The exporter and its sources."""

from gpu_regime import __version__
from gpu_regime.core.metric_specs import Metric, by_label, of_node
from gpu_regime.server.node_report import NodeReport

METRICS: tuple[Metric[NodeReport], ...] = (
    of_node(
        "build_info",
        "The exporter's version, and whether its figures are live, demo (simulated) or replay.",
        lambda report: {(__version__, report.mode): 1},
        ("version", "mode"),
    ),
    of_node(
        "config_last_reload_successful",
        "0 while the config file is refused and older settings are in force.",
        lambda report: report.reload_successful,
    ),
    of_node(
        "config_last_reload_success_timestamp_seconds",
        "When the settings in force were loaded, at start or by a reload.",
        lambda report: report.reloaded_at,
    ),
    of_node(
        "tick_duration_seconds",
        "How long the latest tick took to read the sources and judge. Keep it under the interval.",
        lambda report: report.tick_seconds,
    ),
    of_node(
        "source_read_duration_seconds",
        "How long the latest read of each source took, failed or not. For engines, the slowest.",
        lambda report: by_label(report.read_seconds),
        ("source",),
    ),
    of_node(
        "source_up",
        "Whether each source in use (nvml, gpm, dcgm, kubelet, apiserver, slurm) answers. "
        "gpm is 0 while any GPU that has GPM fails to give it.",
        lambda report: {
            (source,): fault is None for source, fault in report.snapshot.source_faults.items()
        },
        ("source",),
    ),
    of_node(
        "engine_up",
        "Whether the engine's metrics can be read.",
        lambda report: {(engine.id,): engine.up for engine in report.snapshot.engines},
        ("engine_id",),
    ),
    of_node(
        "gpus_expected",
        "Physical GPUs that this node should have, to compare with gpu_up.",
        lambda report: report.snapshot.gpus_expected,
    ),
    of_node(
        "last_sample_timestamp_seconds",
        "When a GPU last answered.",
        lambda report: report.snapshot.last_sample_time,
    ),
    of_node(
        "nvml_released",
        "1 while the exporter has let go of the driver for a planned upgrade or MIG change.",
        lambda report: report.snapshot.driver_work is not None,
    ),
)
