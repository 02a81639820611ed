"""Readers of files: config, GPU logs, recordings, Nsight exports and model configs."""
