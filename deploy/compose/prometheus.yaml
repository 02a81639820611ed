global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - rules/*.rules.yaml

scrape_configs:
  - job_name: gpu-regime
    static_configs:
      - targets: ["gpu-regime:10940"]
        labels: {node: demo}
  - job_name: gpu-regime-fleet
    honor_labels: true
    static_configs:
      - targets: ["fleet:10941"]
