"""Reads what each replica served from Prometheus, for `fleet`, `compare` and `report`."""
