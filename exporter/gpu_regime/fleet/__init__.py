"""What needs a workload's past: the fleet service, `report` and `compare`."""
