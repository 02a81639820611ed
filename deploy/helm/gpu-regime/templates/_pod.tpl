{{/* What the DaemonSets' pods and the restore Job's have in common. Each takes root and component. */}}

{{- define "gpu-regime.podSettings" -}}
{{- $values := .root.Values -}}
serviceAccountName: {{ include "gpu-regime.componentName" . }}
enableServiceLinks: false
{{- $access := include "gpu-regime.gpuAccess" .root }}
{{- if and $values.runtimeClassName (eq $access "runtime") }}
runtimeClassName: {{ $values.runtimeClassName | quote }}
{{- end }}
{{- if eq $access "dra" }}
resourceClaims:
  - name: gpus
    resourceClaimTemplateName: {{ include "gpu-regime.componentName" . }}
{{- end }}
{{- with $values.priorityClassName }}
priorityClassName: {{ . | quote }}
{{- end }}
{{- with $values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
securityContext:
  {{- if or (ne .component "exporter") (include "gpu-regime.readsKubelet" .) }}
  runAsUser: 0
  runAsGroup: 0
  {{- else }}
  runAsNonRoot: true
  {{- end }}
  seccompProfile:
    type: RuntimeDefault
volumes:
  - name: config
    configMap:
      name: {{ include "gpu-regime.componentName" . }}
  {{- if include "gpu-regime.readsKubelet" . }}
  # The directory, because the kubelet makes a new socket each time it starts.
  - name: pod-resources
    hostPath:
      path: {{ printf "%s/pod-resources" (trimSuffix "/" $values.podAttribution.kubeletDir) | quote }}
  {{- end }}
  {{- if ne .component "exporter" }}
  - name: state
    hostPath:
      path: {{ $values.clockTest.stateDir | quote }}
      type: DirectoryOrCreate
  {{- end }}
  {{- if and $values.tls.secretName (ne .component "restore") }}
  - name: tls
    secret:
      secretName: {{ $values.tls.secretName | quote }}
  {{- end }}
  {{- with $values.extraVolumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{- define "gpu-regime.container" -}}
{{- $values := .root.Values -}}
name: gpu-regime
{{ include "gpu-regime.image" .root }}
terminationMessagePolicy: FallbackToLogsOnError
env:
  - name: NODE_NAME
    valueFrom:
      fieldRef:
        fieldPath: spec.nodeName
  - name: POD_NAMESPACE
    valueFrom:
      fieldRef:
        fieldPath: metadata.namespace
  {{- $env := dict "GPU_REGIME_CONFIG" "/etc/gpu-regime/config.yaml" "NVIDIA_VISIBLE_DEVICES" "all" "NVIDIA_DRIVER_CAPABILITIES" "utility" }}
  {{- /* Lets NVML list MIG instances. NVIDIA's runtime refuses to start an unprivileged container that has it. */}}
  {{- if and $values.privileged (ne .component "restore") }}{{ $_ := set $env "NVIDIA_MIG_MONITOR_DEVICES" "all" }}{{ end }}
  {{- range $values.extraEnv }}{{ $_ := unset $env .name }}{{ end }}
  {{- range $name, $value := $env }}
  - name: {{ $name }}
    value: {{ $value }}
  {{- end }}
  {{- with $values.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
securityContext:
  readOnlyRootFilesystem: true
  {{- if $values.privileged }}
  privileged: true
  {{- else }}
  {{- if eq .component "exporter" }}
  allowPrivilegeEscalation: false
  {{- end }}
  capabilities:
    drop: [ALL]
    {{- if ne .component "exporter" }}
    add: [SYS_ADMIN]
    {{- end }}
  {{- end }}
resources:
  {{- $resources := $values.resources | default dict | deepCopy }}
  {{- /* The Job requests nothing, so that it also fits on a full node. */}}
  {{- if eq .component "restore" }}{{ $_ := set $resources "requests" (dict "cpu" "0" "memory" "0") }}{{ end }}
  {{- if eq (include "gpu-regime.gpuAccess" .root) "dra" }}{{ $_ := set $resources "claims" (list (dict "name" "gpus")) }}{{ end }}
  {{- toYaml $resources | nindent 2 }}
volumeMounts:
  - name: config
    mountPath: /etc/gpu-regime
    readOnly: true
  {{- if include "gpu-regime.readsKubelet" . }}
  - name: pod-resources
    mountPath: /var/lib/kubelet/pod-resources
    readOnly: true
  {{- end }}
  {{- if ne .component "exporter" }}
  - name: state
    mountPath: /var/lib/gpu-regime
  {{- end }}
  {{- if and $values.tls.secretName (ne .component "restore") }}
  - name: tls
    mountPath: /etc/gpu-regime-tls
    readOnly: true
  {{- end }}
  {{- with $values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}
