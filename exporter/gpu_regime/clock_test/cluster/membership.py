"""The old home of ClusterWithPermit."""

from gpu_regime.clock_test.cluster.permit import ClusterWithPermit

__all__ = ["ClusterWithPermit"]
