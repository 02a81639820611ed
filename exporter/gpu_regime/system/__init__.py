"""What every feature needs from the machine: time, files, HTTP and a log of faults."""
