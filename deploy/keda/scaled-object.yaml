# Scales the Deployment prod/chat to the replicas that the fleet service says it needs.
# Give the workload a token_time_target first: see docs/how-to/capacity.md.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat
  namespace: prod
spec:
  scaleTargetRef:
    name: chat
  # With no replica there would be no traffic to measure, and nothing to bring one back.
  minReplicaCount: 1
  maxReplicaCount: 20
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A replica takes minutes to start, so give one up only after a quarter of an hour without need.
        scaleDown:
          stabilizationWindowSeconds: 900
  triggers:
    - type: prometheus
      # The query gives a number of replicas, so each replica takes 1 of it.
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        threshold: "1"
        # No result is an error, on which the replicas stay as they are. KEDA's default reads it as 0.
        ignoreNullValues: "false"
        # `max` counts two copies of the service once, and `sum` adds up the workload's GPU models.
        # There is no result while any of those lacks a figure, or the target is the default, which follows
        # the workload's own latency and so would creep up as replicas go. A stale figure does not count.
        query: |-
          sum(max by (model, gpu_model) (
            gpu_regime_workload_replicas_needed{workload_namespace="prod", workload="chat"} and gpu_regime_workload_stale == 0
          ))
          unless on () (
            gpu_regime_workload_replicas{workload_namespace="prod", workload="chat"} > 0
            unless on (workload_namespace, workload, model, gpu_model)
              (gpu_regime_workload_token_time_target_is_default == 0 and gpu_regime_workload_stale == 0)
          )
