"""`gpu-regime serve`: the loop on the node, and its config, metrics, API and page."""
