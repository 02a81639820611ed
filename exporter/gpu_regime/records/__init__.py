"""Frozen values that the layers hand to each other. Ratios are 0-1 and absent is None."""
