"""The guard process, which is the only code that sets a clock."""
