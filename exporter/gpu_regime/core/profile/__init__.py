"""What GPUs did over a stretch of time, as sums that add up."""
