# The demo's simulated GPUs under Prometheus, the fleet service and Grafana:
#   docker compose -f deploy/compose/compose.yaml up --build
name: gpu-regime-demo

services:
  gpu-regime: &gpu-regime
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command: [serve, --demo]
    environment:
      NVIDIA_VISIBLE_DEVICES: void  # the demo needs no GPU, even where NVIDIA's runtime is the default
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ports: ["127.0.0.1:10940:10940"]

  # Reads the demo node's history, so it judges its workloads after an hour.
  fleet:
    <<: *gpu-regime
    command: [fleet, --prometheus, "http://prometheus:9090", --listen, ":10941"]
    ports: ["127.0.0.1:10941:10941"]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../rules:/etc/prometheus/rules:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
    volumes:
      - ../../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../../grafana/dashboards:/var/lib/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
