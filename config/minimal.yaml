# The regime label needs no config. Decode dram% needs to know which engine runs on which GPUs.
engines:
  - url: http://127.0.0.1:8000/metrics # the kind of engine is detected from its metrics
    gpus: [0] # indexes as nvidia-smi shows them, or UUIDs
