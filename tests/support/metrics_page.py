"""A report as /metrics serves it, without the process's own metrics."""

from gpu_regime.server.metrics.collector import families
from gpu_regime.server.metrics.exposition import content_type_for, write


def render(report, accept=""):
    """The page and its content type."""
    form = content_type_for(accept)
    return write(families(report), form), form
