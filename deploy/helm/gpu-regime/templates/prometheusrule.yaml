{{- if .Values.prometheusRule.enabled }}
{{- $values := .Values.prometheusRule }}
{{- $groups := (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $known := list }}
{{- range $group := $groups }}
  {{- $kept := list }}
  {{- range $rule := $group.rules }}
    {{- $own := dict }}
    {{- if $rule.alert }}
      {{- $known = append $known $rule.alert }}
      {{- $own = get ($values.alerts | default dict) $rule.alert | default dict }}
      {{- with $own.severity }}{{ $_ := set $rule.labels "severity" . }}{{ end }}
      {{- with $own.for }}{{ $_ := set $rule "for" . }}{{ end }}
      {{- with $values.runbookUrl }}
        {{- $_ := set $rule.annotations "runbook_url" (printf "%s#%s" . (lower $rule.alert)) }}
      {{- end }}
    {{- end }}
    {{- if dig "enabled" true $own }}{{ $kept = append $kept $rule }}{{ end }}
  {{- end }}
  {{- $_ := set $group "rules" $kept }}
{{- end }}
{{- range $name, $_ := $values.alerts }}
  {{- if not (has $name $known) }}
    {{- fail (printf "prometheusRule.alerts.%s: no such alert (there are %s)" $name (join ", " $known)) }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gpu-regime.fullname" . }}
  namespace: {{ $values.namespace | default .Release.Namespace | quote }}
  labels:
    {{- merge (deepCopy $values.labels) (include "gpu-regime.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
