"""Reads the config file into settings."""
