"""One tick: from what the sources said to a snapshot."""
