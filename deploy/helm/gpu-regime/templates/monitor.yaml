{{- if .Values.monitor.enabled }}
{{- $monitor := .Values.monitor }}
{{- $service := eq $monitor.kind "ServiceMonitor" }}
{{- $google := eq $monitor.kind "PodMonitoring" }}
{{- if and .Values.tls.secretName (not $monitor.tlsConfig) }}
{{- fail "tls.secretName is set, so monitor.tlsConfig must tell Prometheus how to trust the certificate: see examples/tls.yaml" }}
{{- end }}
{{- if and $google $monitor.relabelings }}
{{- fail "monitor.kind is PodMonitoring, which cannot relabel targets: leave monitor.relabelings empty" }}
{{- end }}
{{- if and $service (include "gpu-regime.hasDaemonSet" .) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "gpu-regime.metadata" (dict "root" . "name" (include "gpu-regime.fullname" .)) | nindent 2 }}
spec:
  clusterIP: None
  # A pod that is not ready is the one whose metrics are needed most.
  publishNotReadyAddresses: true
  selector:
    {{- include "gpu-regime.selectorLabels" . | nindent 4 }}
  ports:
    - name: metrics
      port: {{ int .Values.port }}
      targetPort: metrics
{{- end }}
{{- range $each := include "gpu-regime.scraped" . | fromYamlArray }}
---
apiVersion: monitoring.{{ ternary "googleapis" "coreos" $google }}.com/v1
kind: {{ $monitor.kind }}
metadata:
  name: {{ $each.name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- merge (deepCopy $monitor.labels) (include "gpu-regime.labels" $ | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- toYaml $each.labels | nindent 6 }}
  {{- if $google }}
  targetLabels:
    metadata: [pod, container{{ if not $each.isFleet }}, node{{ end }}]
  {{- else }}
  jobLabel: app.kubernetes.io/name
  {{- end }}
  {{ ternary "endpoints" "podMetricsEndpoints" (or $service $google) }}:
    - port: metrics
      interval: {{ $monitor.interval }}
      {{ ternary "timeout" "scrapeTimeout" $google }}: {{ $monitor.scrapeTimeout }}
      {{- if $.Values.tls.secretName }}
      scheme: https
      {{ ternary "tls" "tlsConfig" $google }}:
        {{- toYaml $monitor.tlsConfig | nindent 8 }}
      {{- end }}
      {{- if and $each.isFleet (not $google) }}
      # Its `cluster` and `node` labels are those of the workloads that it judges.
      honorLabels: true
      {{- else if not $google }}
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        {{- with $monitor.relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
      {{- with $monitor.metricRelabelings }}
      {{ ternary "metricRelabeling" "metricRelabelings" $google }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}
