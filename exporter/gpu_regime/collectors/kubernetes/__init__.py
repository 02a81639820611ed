"""Which pods hold this node's GPUs, where their engines are, and leave to test clocks."""
