"""Kept until `report` imports this from `assessing`."""

from gpu_regime.fleet.serving.assessing import assess_among as assess_among
