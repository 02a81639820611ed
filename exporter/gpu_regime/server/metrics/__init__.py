"""The metric catalogue: each name, its help text and how it is read, in one place."""
