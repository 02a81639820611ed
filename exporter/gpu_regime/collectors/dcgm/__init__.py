"""dcgm-exporter's series, from its page, a saved file or Prometheus."""
