# For GPU Operator 26.7 and later, which takes pods with this selector off a node for a driver
# upgrade or a MIG change, and brings them back with the new driver's library.
# Leave this file out with older operators: they lack the label, and no pod would be scheduled.
nodeSelector:
  nvidia.com/gpu.deploy.client: "true"
