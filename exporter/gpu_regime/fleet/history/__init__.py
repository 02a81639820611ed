"""Reads a fleet's past: first who held each GPU in each step, and then the sums."""
