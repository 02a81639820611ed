# Needs the fleet service and the recording rules. See docs/how-to/rollout-gate.md.
# Give the Canary's metric a thresholdRange with max: 1.149.
apiVersion: flagger.app/v1beta1
kind: MetricTemplate
metadata:
  name: gpu-regime-decode
spec:
  provider:
    type: prometheus
    address: http://prometheus-operated.monitoring:9090
  # The second line refuses the last result of a ruler that has stopped.
  query: |-
    max(
      rollout:gpu_regime_decode_slowdown:conclusive{workload_namespace="{{ namespace }}", workload="{{ target }}"}
      and last_over_time(rollout:gpu_regime_decode_slowdown:conclusive{workload="{{ target }}"}[2m])
    )
