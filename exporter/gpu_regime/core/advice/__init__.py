"""What helps in each regime, and what will not."""
