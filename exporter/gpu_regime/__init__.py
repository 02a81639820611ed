"""gpu-regime. The command is the interface: this package offers no Python API."""

__version__ = "0.3.0"
