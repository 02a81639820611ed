"""What several adapters need from the machine: time, files, HTTP and a log of faults."""
