"""The simulated node through the real pipeline, in simulated time."""

from gpu_regime.core.pipeline import Pipeline
from gpu_regime.core.settings import Settings
from gpu_regime.demo.simulated_node import SimulatedNode
from gpu_regime.server.node_report import Mode, NodeReport
from gpu_regime.server.trend import Trends


def demo_observations(seconds, node=None):
    node = node or SimulatedNode()
    return [node.observe(1000.0 + second, 1.8e9 + second) for second in range(seconds)]


def last_report(observations, settings=None, mode=Mode.DEMO):
    """As the daemon would give it after these ticks."""
    pipeline, trends, settings = Pipeline(), Trends(), settings or Settings()
    for each in observations:
        pipeline.advance(each, settings)
        trends.add(pipeline, each.at, each.wall_time)
    return NodeReport(mode, pipeline.snapshot(), trends=trends.by_gpu)


def snapshots(observations, settings=None):
    pipeline = Pipeline()
    return [pipeline.step(each, settings or Settings()) for each in observations]
