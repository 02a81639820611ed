"""The old home of OthersLocks."""

from gpu_regime.clock_test.journal import OthersLocks

__all__ = ["OthersLocks"]
