"""What limits a GPU: the evidence, the rule, and the label over time."""
