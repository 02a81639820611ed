"""The NVML worker of accelerated.py. It takes a GPM sample in every tick, however short."""

import sys

from gpu_regime.collectors.nvml import gpm, worker

gpm._SHORTEST_SPAN_SECONDS = 0
worker.main(*sys.argv[1:])
