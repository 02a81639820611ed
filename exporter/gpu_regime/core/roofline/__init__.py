"""The arithmetic of one forward pass, against what a GPU can do."""
