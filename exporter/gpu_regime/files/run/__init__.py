"""`gpu-regime run`: judges the GPUs of one command."""
