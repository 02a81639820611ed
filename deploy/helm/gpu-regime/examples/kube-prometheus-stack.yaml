# kube-prometheus-stack ignores monitors and rules that lack its `release` label.
# Change both labels if you installed it under another release name, and the URL if it is not in the
# namespace `monitoring`.
fleet:
  prometheusUrl: http://prometheus-operated.monitoring:9090
monitor:
  enabled: true
  labels:
    release: kube-prometheus-stack
prometheusRule:
  enabled: true
  labels:
    release: kube-prometheus-stack
dashboards:
  enabled: true
