"""Readers of inference engines' metrics, one module per engine."""
