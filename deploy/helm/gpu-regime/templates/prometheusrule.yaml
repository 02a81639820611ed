{{- if .Values.prometheusRule.enabled }}
{{- $values := .Values.prometheusRule }}
{{- $groups := (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $known := list }}
{{- $google := eq ($values.kind | default "") "Rules" }}
{{- if and $google (or ($values.selectors).cluster (not (has $values.namespace (list "" .Release.Namespace)))) }}
  {{- fail "prometheusRule.kind is Rules, which read only their own cluster and namespace: leave prometheusRule.namespace and selectors.cluster empty" }}
{{- end }}
{{- /* The same steps as narrow() in deploy/rules/narrowing.py. */}}
{{- $selectors := $values.selectors | default dict }}
{{- $cluster := list }}
{{- with $selectors.cluster }}{{ $cluster = list (printf "cluster=~%q" .) }}{{ end }}
{{- $both := $cluster }}
{{- with $selectors.job }}{{ $both = prepend $cluster (printf "job=~%q" .) }}{{ end }}
{{- range $group := $groups }}
  {{- $kept := list }}
  {{- range $rule := $group.rules }}
    {{- $expr := regexReplaceAll `\b((?:\w+:)?gpu_regime_[\w:]+|up|kube_node_info)\b` $rule.expr "${1}{@job}" }}
    {{- $expr = regexReplaceAll `(kube_node_info|gpu_regime_(?:node|fleet)_[\w:]+)\{@job\}` $expr "${1}{@cluster}" }}
    {{- range $mark, $matchers := dict "{@job}" (ternary $cluster $both (eq $group.name "gpu-regime.fleet")) "{@cluster}" $cluster }}
      {{- $text := join ", " $matchers }}
      {{- $expr = replace (print $mark "{") (ternary "{" (print "{" $text ", ") (empty $text)) $expr }}
      {{- $expr = replace $mark (ternary "" (print "{" $text "}") (empty $text)) $expr }}
    {{- end }}
    {{- $_ := set $rule "expr" $expr }}
    {{- $own := dict }}
    {{- if $rule.alert }}
      {{- $known = append $known $rule.alert }}
      {{- $own = get ($values.alerts | default dict) $rule.alert | default dict }}
      {{- /* Where an alert has an info form too, the setting is for its graver form. */}}
      {{- if and $own.severity (ne $rule.labels.severity "info") }}
        {{- $_ := set $rule.labels "severity" $own.severity }}
      {{- end }}
      {{- with $own.for }}{{ $_ := set $rule "for" . }}{{ end }}
      {{- if and $rule.annotations.dashboard_url ($.Values.fleet).externalUrl }}
        {{- $_ := set $rule.annotations "dashboard_url" (replace "http://localhost:10941" (trimSuffix "/" $.Values.fleet.externalUrl) $rule.annotations.dashboard_url) }}
      {{- else }}
        {{- $_ := unset $rule.annotations "dashboard_url" }}
      {{- end }}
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
    {{- fail (printf "prometheusRule.alerts.%s: no such alert (there are %s)" $name (join ", " (uniq $known | sortAlpha))) }}
  {{- end }}
{{- end }}
apiVersion: monitoring.{{ ternary "googleapis" "coreos" $google }}.com/v1
kind: {{ ternary "Rules" "PrometheusRule" $google }}
metadata:
  name: {{ include "gpu-regime.fullname" . }}
  namespace: {{ $values.namespace | default .Release.Namespace | quote }}
  labels:
    {{- merge (deepCopy $values.labels) (include "gpu-regime.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
