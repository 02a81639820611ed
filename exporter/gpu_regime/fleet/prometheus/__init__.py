"""History from any server that has Prometheus's HTTP API."""
