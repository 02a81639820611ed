{{- if .Values.networkPolicy.enabled }}
{{- range $each := include "gpu-regime.scraped" . | fromYamlArray }}
{{- $egress := ternary ($.Values.fleet).egress $.Values.networkPolicy.egress $each.isFleet }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gpu-regime.metadata" (dict "root" $ "name" $each.name) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- toYaml $each.labels | nindent 6 }}
  policyTypes: [Ingress{{ if $egress }}, Egress{{ end }}]
  ingress:
    - ports:
        - {port: metrics, protocol: TCP}
      from:
        {{- $.Values.networkPolicy.from | default (list (dict "namespaceSelector" dict)) | toYaml | nindent 8 }}
  {{- with $egress }}
  egress:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
