"""From the profiles of a fleet to its report."""
