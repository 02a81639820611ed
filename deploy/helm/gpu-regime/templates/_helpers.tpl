{{/* Short enough to leave room for the longest suffix within 63 characters. */}}
{{- define "gpu-regime.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-gpu-regime" .Release.Name) (contains "gpu-regime" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 40 | trimSuffix "-" -}}
{{- end -}}

{{/* Not blank unless daemonSet.enabled is false. An upgrade with --reuse-values may leave it out. */}}
{{- define "gpu-regime.hasDaemonSet" -}}
{{- if ne (toString (.Values.daemonSet).enabled) "false" }}true{{ end -}}
{{- end -}}

{{- define "gpu-regime.image" -}}
{{- $image := .Values.image -}}
{{- $tag := $image.tag | default .Chart.AppVersion -}}
{{- /* Helm reads a bare number as a float, and would print 20270103 as 2.0270103e+07. */ -}}
{{- $tag = print ":" (ternary $tag (int64 $tag) (kindIs "string" $tag)) -}}
image: {{ print $image.repository (ternary (print "@" $image.digest) $tag (ne $image.digest "")) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end -}}

{{/* The config's `web.tls`, for the Secret that is mounted at /etc/gpu-regime-tls. */}}
{{- define "gpu-regime.tlsSettings" -}}
cert_file: /etc/gpu-regime-tls/tls.crt
key_file: /etc/gpu-regime-tls/tls.key
{{- if .Values.tls.clientAuth }}
client_ca_file: /etc/gpu-regime-tls/ca.crt
{{- end }}
{{- end -}}

{{/* The fleet service has a name of its own, so that the exporters' selectors pass over its pods. */}}
{{- define "gpu-regime.fleetSelectorLabels" -}}
app.kubernetes.io/name: gpu-regime-fleet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "gpu-regime.selectorLabels" -}}
app.kubernetes.io/name: gpu-regime
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* A list of the sets of pods that serve metrics. */}}
{{- define "gpu-regime.scraped" -}}
{{- if include "gpu-regime.hasDaemonSet" . }}
- name: {{ include "gpu-regime.fullname" . | quote }}
  isFleet: false
  labels: {{- include "gpu-regime.selectorLabels" . | nindent 4 }}
{{- end }}
{{- if (.Values.fleet).prometheusUrl }}
- name: {{ include "gpu-regime.fullname" . }}-fleet
  isFleet: true
  labels: {{- include "gpu-regime.fleetSelectorLabels" . | nindent 4 }}
{{- end }}
{{- end -}}

{{- define "gpu-regime.labels" -}}
{{ include "gpu-regime.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | trunc 63 }}
{{- end -}}

{{/* Takes root and name. */}}
{{- define "gpu-regime.metadata" -}}
name: {{ .name | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "gpu-regime.labels" .root | nindent 2 }}
{{- end -}}

{{/* YAML reads a bare on or off as a boolean. */}}
{{- define "gpu-regime.clockTestMode" -}}
{{- $mode := .Values.clockTest.mode -}}
{{- if kindIs "bool" $mode }}{{ ternary "on" "off" $mode }}{{ else }}{{ $mode }}{{ end -}}
{{- end -}}

{{/* Checks that the schema could make too, but with no message that gives the fix. */}}
{{- define "gpu-regime.checkValues" -}}
{{- $instead := dict "web" "port and tls" "workloads" "the top-level value workloads" "state_dir" "clockTest.stateDir" "perturbation.enabled" "clockTest.mode" "kubernetes.enabled" "podAttribution.enabled" "kubernetes.read_pods" "podAttribution.enabled" "kubernetes.pod_resources_socket" "podAttribution" "kubernetes.max_concurrent_tests" "clockTest.maxConcurrentNodes" -}}
{{- range $key, $value := $instead -}}
  {{- $path := splitList "." $key -}}
  {{- $section := ternary $.Values.config (get $.Values.config (first $path) | default dict) (eq (len $path) 1) -}}
  {{- if hasKey $section (last $path) }}{{ fail (printf "config.%s is set by the chart: use %s" $key $value) }}{{ end -}}
{{- end -}}
{{- if and .Values.podAttribution.enabled (eq (.Values.podAttribution.source | default "") "dcgm-exporter") -}}
  {{- $discovers := dig "kubernetes" "discover_dcgm" true .Values.config -}}
  {{- if not (or $discovers (.Values.config.dcgm).url) }}{{ fail "podAttribution.source is dcgm-exporter, which needs config.dcgm.url or config.kubernetes.discover_dcgm" }}{{ end -}}
{{- end -}}
{{- if and .Values.tls.clientAuth (not .Values.tls.secretName) }}{{ fail "tls.clientAuth needs tls.secretName" }}{{ end -}}
{{- end -}}

{{/*
The templates below take root and component:
  exporter    reads GPUs, and has no capability
  clock-test  the same on nodes that opt in, and can set clocks
  restore     the Job
*/}}
{{- define "gpu-regime.componentName" -}}
{{ include "gpu-regime.fullname" .root }}{{ if ne .component "exporter" }}-{{ .component }}{{ end }}
{{- end -}}

{{/* Without podAttribution, only to find dcgm-exporter, and only where the values ask for that. */}}
{{- define "gpu-regime.readsPods" -}}
{{- $values := .root.Values -}}
{{- $findsDcgm := and ($values.config.kubernetes).discover_dcgm (not ($values.config.dcgm).url) -}}
{{- if and (or $values.podAttribution.enabled $findsDcgm) (ne .component "restore") }}true{{ end -}}
{{- end -}}

{{/* A clock-test pod is root anyway, and only the kubelet names every pod on a shared GPU. */}}
{{- define "gpu-regime.readsKubelet" -}}
{{- $attribution := .root.Values.podAttribution -}}
{{- $wanted := or (eq .component "clock-test") (ne ($attribution.source | default "kubelet") "dcgm-exporter") -}}
{{- if and $attribution.enabled $wanted (ne .component "restore") }}true{{ end -}}
{{- end -}}

{{- define "gpu-regime.config" -}}
{{- $values := .root.Values -}}
{{- $config := deepCopy $values.config -}}
{{- include "gpu-regime.checkValues" .root -}}

{{- with $values.workloads }}{{ $_ := set $config "workloads" . }}{{ end -}}

{{- $web := dict "listen" (printf ":%d" (int $values.port)) -}}
{{- if and $values.tls.secretName (ne .component "restore") -}}
  {{- $_ := set $web "tls" (include "gpu-regime.tlsSettings" .root | fromYaml) -}}
{{- end -}}
{{- $_ := set $config "web" $web -}}

{{- $kubernetes := $config.kubernetes | default dict -}}
{{- $_ := set $kubernetes "enabled" true -}}
{{- $_ := set $kubernetes "max_concurrent_tests" (int $values.clockTest.maxConcurrentNodes) -}}
{{- if not (include "gpu-regime.readsKubelet" .) }}{{ $_ := set $kubernetes "pod_resources_socket" nil }}{{ end -}}
{{- if not (include "gpu-regime.readsPods" .) -}}
  {{- $_ := set $kubernetes "read_pods" false -}}
{{- else if not $values.podAttribution.enabled -}}
  {{- $_ := set $kubernetes "discover_engines" false -}}
{{- end -}}
{{- $_ := set $config "kubernetes" $kubernetes -}}

{{- if and (eq .component "clock-test") (eq (include "gpu-regime.clockTestMode" .root) "on") -}}
  {{- if not (dig "perturbation" "maintenance_windows" list $config) -}}
    {{- fail "clockTest.mode is on, so config.perturbation.maintenance_windows needs a window, such as {cron: \"0 3 * * 0\", duration: 1h}" -}}
  {{- end -}}
  {{- if not $values.podAttribution.enabled -}}
    {{- fail "clockTest.mode is on, which needs podAttribution.enabled: without it a test could slow part of an engine, and would not see its latency" -}}
  {{- end -}}
  {{- $_ := set $config.perturbation "enabled" true -}}
{{- end -}}

{{- if eq .component "restore" -}}
  {{- /* Without the rest, so that a file which only the daemon needs cannot stop a restore. */ -}}
  {{- $config = pick $config "kubernetes" "perturbation" "log" -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}

{{/* Without workloads, which the daemon reloads, so that a new threshold restarts no pod. */}}
{{- define "gpu-regime.configChecksum" -}}
{{- omit (include "gpu-regime.config" . | fromYaml) "workloads" | toYaml | sha256sum -}}
{{- end -}}

{{- define "gpu-regime.configMap" -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpu-regime.metadata" (dict "root" .root "name" (include "gpu-regime.componentName" .)) | nindent 2 }}
data:
  config.yaml: |
    {{- include "gpu-regime.config" . | nindent 4 }}
{{- end -}}
