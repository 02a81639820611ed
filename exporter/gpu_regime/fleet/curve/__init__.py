"""Each workload's step-time curve, and the questions that it answers. No I/O and no clock."""
