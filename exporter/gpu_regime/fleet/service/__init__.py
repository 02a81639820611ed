"""`gpu-regime fleet`: reads Prometheus each minute, and exports the verdicts of the curve."""
