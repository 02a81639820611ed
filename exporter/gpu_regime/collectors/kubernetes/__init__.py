"""Which pods hold this node's GPUs, and where their engines are."""
