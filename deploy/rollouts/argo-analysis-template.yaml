# Needs the fleet service and the recording rules. See docs/how-to/rollout-gate.md.
apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata:
  name: gpu-regime-decode
spec:
  args:
    - name: namespace
    - name: workload
    - name: revision
    - name: prometheus
      value: http://prometheus-operated.monitoring:9090
    - name: slowest
      value: "1.15"
  metrics:
    - name: decode-slowdown
      # Time for the canary to warm up and be measured.
      initialDelay: 15m
      interval: 2m
      count: 4
      # It takes three of the four to pass. With no result, the rollout pauses for a person.
      failureLimit: 0
      inconclusiveLimit: 1
      successCondition: len(result) > 0 && result[0] < {{args.slowest}}
      failureCondition: len(result) > 0 && result[0] >= {{args.slowest}}
      provider:
        prometheus:
          address: "{{args.prometheus}}"
          # The second line refuses the last result of a ruler that has stopped.
          query: |-
            max(
              rollout:gpu_regime_decode_slowdown:conclusive{workload_namespace="{{args.namespace}}", workload="{{args.workload}}", revision="{{args.revision}}"}
              and last_over_time(rollout:gpu_regime_decode_slowdown:conclusive{workload="{{args.workload}}"}[2m])
            )
