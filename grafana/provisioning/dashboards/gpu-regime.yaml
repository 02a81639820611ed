apiVersion: 1
providers:
  - name: gpu-regime
    folder: gpu-regime
    type: file
    options:
      path: /var/lib/grafana/dashboards
