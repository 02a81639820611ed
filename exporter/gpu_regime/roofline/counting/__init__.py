"""Counts a model's weights, arithmetic and KV cache from its config.json."""
