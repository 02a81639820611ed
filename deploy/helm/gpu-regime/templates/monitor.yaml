{{- if .Values.monitor.enabled }}
{{- $monitor := .Values.monitor }}
{{- $service := eq $monitor.kind "ServiceMonitor" }}
{{- if and .Values.tls.secretName (not $monitor.tlsConfig) }}
{{- fail "tls.secretName is set, so monitor.tlsConfig must tell Prometheus how to trust the certificate: see examples/tls.yaml" }}
{{- end }}
{{- if $service }}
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
---
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: {{ $monitor.kind }}
metadata:
  name: {{ include "gpu-regime.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (deepCopy $monitor.labels) (include "gpu-regime.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "gpu-regime.selectorLabels" . | nindent 6 }}
  {{ ternary "endpoints" "podMetricsEndpoints" $service }}:
    - port: metrics
      interval: {{ $monitor.interval }}
      scrapeTimeout: {{ $monitor.scrapeTimeout }}
      {{- if .Values.tls.secretName }}
      scheme: https
      tlsConfig:
        {{- toYaml $monitor.tlsConfig | nindent 8 }}
      {{- end }}
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
        {{- with $monitor.relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $monitor.metricRelabelings }}
      metricRelabelings:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
