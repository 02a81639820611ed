# No image is published: build and push one (docs/how-to/kubernetes.md), and name it here.
image:
  repository: localhost/gpu-regime
  tag: ""  # default: the chart's appVersion
  digest: ""  # sha256:..., which wins over the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

fullnameOverride: ""

# The daemon's own config file (docs/reference/configuration.md). The chart sets `web`, `state_dir`,
# `perturbation.enabled` and what `kubernetes` needs. A change restarts the pods.
config: {}

# Thresholds, roles and latency targets by namespace, workload or model
# (docs/reference/configuration.md). A change restarts nothing: it is reloaded within about a minute.
#   - {namespace: prod, workload: chat, threshold: 45%, token_time_target: 40ms}
workloads: []

# The exporter on each GPU node. Without it, the fleet service works from the engines' own series.
daemonSet:
  enabled: true

# `gpu-regime fleet`, which GpuDecodeSlower, GpuReplicaSlow, GpuWorkloadSaturated, the rollout gates
# and the KEDA example need. `tls`, `monitor` and `networkPolicy.from` apply to it too.
fleet:
  # The Prometheus that it reads, such as http://prometheus-operated.monitoring:9090. This deploys it.
  prometheusUrl: ""
  # The address at which people reach its pages. With it, alerts link to their workload's view.
  externalUrl: ""
  # A second copy keeps the verdicts through a restart. It doubles the queries, and no alert.
  replicas: 1
  # Labels that every series must have, as in cluster="prod".
  selector: ""
  # A Secret, and which of its keys hold the login to Prometheus.
  login:
    secretName: ""
    bearerTokenKey: ""
    username: ""
    passwordKey: ""
    caKey: ""
    certKey: ""
    keyKey: ""
    # By header name, as in {X-Scope-OrgID: tenant}.
    headerKeys: {}
  extraArgs: []
  resources:
    requests:
      cpu: 50m
      memory: 200Mi
    limits:
      memory: 1Gi
  nodeSelector: {}
  tolerations: []
  # With networkPolicy.enabled. Empty leaves egress open. Rules must let through DNS and Prometheus.
  egress: []

port: 10940

# Which pod holds which GPU, and so workloads and engine discovery. docs/reference/security.md has
# each mode's privileges.
podAttribution:
  # false also takes away the right to list pods, by which dcgm-exporter is found. To keep its
  # counters, see examples/no-pods.yaml.
  enabled: true
  # kubelet: its socket, which needs a hostPath and uid 0.
  # dcgm-exporter: the labels on its metrics. The pod then meets the "restricted" level.
  source: kubelet
  kubeletDir: /var/lib/kubelet

rbac:
  # false leaves out the roles and bindings, for you to make. The ServiceAccounts stay.
  create: true

clockTest:
  # off: no pod can set clocks.
  # recover: pods on nodes that opt in can restore clocks, and start no test.
  # on: they also test, in config.perturbation.maintenance_windows.
  mode: "off"
  # A node opts in with this label set to "true". Other nodes keep the unprivileged pod.
  nodeLabel: gpu-regime/clock-test
  maxConcurrentNodes: 1
  # The journal of locks, on the host so that it outlives the pod.
  stateDir: /var/lib/gpu-regime

# Name a node to get a Job that restores its clocks, whatever clockTest.mode is.
restore:
  node: ""

tls:
  # A Secret with tls.crt and tls.key. A renewed certificate is picked up with no restart.
  secretName: ""
  # Ask for client certificates signed by the Secret's ca.crt. Probes need none.
  clientAuth: false

# Each of the exporter's series gets the label `node`.
monitor:
  enabled: false
  # PodMonitor or ServiceMonitor for the Prometheus Operator; PodMonitoring for Google's collection.
  kind: PodMonitor
  labels: {}
  interval: 15s
  scrapeTimeout: 10s
  tlsConfig: {}  # needed with tls.secretName
  relabelings: []  # for the exporter alone
  metricRelabelings: []

prometheusRule:
  enabled: false
  kind: PrometheusRule  # or Rules, for Google's managed collection
  labels: {}
  namespace: ""  # default: the release's
  runbookUrl: ""
  # Regular expressions. The rules then read only series with such a job or cluster label.
  selectors:
    job: ""
    cluster: ""
  # By alert name: {enabled, severity, for}. See docs/reference/alerts.md.
  alerts: {}

# A ConfigMap for each dashboard, for Grafana's sidecar.
dashboards:
  enabled: false
  namespace: ""  # default: the release's
  labels:
    grafana_dashboard: "1"
  annotations: {}

networkPolicy:
  enabled: false
  # The peers that may reach the port. Empty means any pod in the cluster.
  from: []
  # Empty leaves egress open. Rules must let through the API server, engines and dcgm-exporter.
  egress: []

# How the pod gets the driver's library and devices. The last two are modes of the GPU Operator,
# and each has an example that says what else it needs.
#   runtime: from NVIDIA's container runtime.
#   nri: from the NRI plugin, through an annotation.
#   dra: through a ResourceClaim with admin access.
gpuAccess: runtime
# For gpuAccess: runtime. "" where NVIDIA's is the nodes' default runtime.
runtimeClassName: nvidia
priorityClassName: ""

# A node gets a pod when it matches any of these terms, and all of nodeSelector.
nodeSelectorTerms:
  - matchExpressions:
      - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
nodeSelector: {}
# GPU nodes carry all kinds of taints, and a tainted GPU needs watching like any other.
tolerations:
  - {operator: Exists, effect: NoSchedule}

# No CPU limit: a throttled pod samples late.
resources:
  requests:
    cpu: 20m
    memory: 96Mi
  limits:
    memory: 192Mi

maxUnavailable: 10%

# Only where a pod has no other way to open /dev/nvidia*, as on GKE, or to list MIG instances.
privileged: false

podLabels: {}
podAnnotations: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
