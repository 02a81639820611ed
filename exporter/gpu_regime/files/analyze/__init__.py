"""What `gpu-regime analyze` prints."""
