"""`gpu-regime status`: a daemon's page, in a terminal."""
