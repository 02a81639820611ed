"""NVML, kept in child processes because its calls can hang and cannot be interrupted."""
