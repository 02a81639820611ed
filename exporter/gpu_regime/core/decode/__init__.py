"""Decode dram%: the mean DRAM activity over the time in which an engine was decoding."""
