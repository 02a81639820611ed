"""Verdicts on the kernels of a profile."""
