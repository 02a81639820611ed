"""A simulated node, for trying the exporter without a GPU."""
