"""GPU logs and recordings, and the commands that judge one job or file."""
