"""Readers of GPUs: the driver's NVML and the node's dcgm-exporter."""
