# Google Cloud Managed Service for Prometheus, with managed collection. On GKE, add gke.yaml.
# Its rules read only this namespace, so they do not see kube-state-metrics: retire a deleted node by
# hand (docs/reference/alerts.md).
monitor:
  enabled: true
  kind: PodMonitoring
  interval: 30s
prometheusRule:
  enabled: true
  kind: Rules
fleet:
  # Google's `frontend` proxy, which logs in to Cloud Monitoring. You deploy that yourself.
  prometheusUrl: http://frontend.gmp-public:9090
  # It answers for the whole project, so name this cluster.
  selector: cluster="CLUSTER"
