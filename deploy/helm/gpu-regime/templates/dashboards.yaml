{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
{{- $name := base $path | trimSuffix ".json" | trimPrefix "gpu-regime-" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpu-regime.fullname" $ }}-dashboard-{{ $name | replace "_" "-" }}
  namespace: {{ $.Values.dashboards.namespace | default $.Release.Namespace | quote }}
  labels:
    {{- merge (deepCopy $.Values.dashboards.labels) (include "gpu-regime.labels" $ | fromYaml) | toYaml | nindent 4 }}
  {{- with $.Values.dashboards.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  # The sidecar puts every chart's files in one folder, so the name must be ours alone.
  gpu-regime-{{ $name }}.json: {{ $.Files.Get $path | quote }}
{{- end }}
{{- end }}
