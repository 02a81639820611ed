"""What `gpu-regime doctor` finds on a node."""
