{{- $components := list "exporter" }}
{{- if ne (include "gpu-regime.clockTestMode" .) "off" }}{{ $components = append $components "clock-test" }}{{ end }}
{{- range $components }}
{{ include "gpu-regime.rbac" (dict "root" $ "component" .) }}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "gpu-regime.fullname" . }}
  labels:
    {{- include "gpu-regime.labels" . | nindent 4 }}
# RBAC cannot narrow these to one node. Each pod asks only for its own node's objects.
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  {{- if .Values.podAttribution.enabled }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "gpu-regime.fullname" . }}
  labels:
    {{- include "gpu-regime.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "gpu-regime.fullname" . }}
subjects:
  {{- range $components }}
  - kind: ServiceAccount
    name: {{ include "gpu-regime.componentName" (dict "root" $ "component" .) }}
    namespace: {{ $.Release.Namespace | quote }}
  {{- end }}
