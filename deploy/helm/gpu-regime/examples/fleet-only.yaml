# Nothing on the GPU nodes. Two copies of the fleet service judge workloads from the engines' own series,
# which Prometheus must already scrape. The pods meet Pod Security's `restricted` level.
daemonSet:
  enabled: false
fleet:
  prometheusUrl: http://prometheus-operated.monitoring:9090
  replicas: 2
