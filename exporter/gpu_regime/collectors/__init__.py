"""Where observations come from: the driver, dcgm-exporter, engines and schedulers."""
