{{- with .Values.restore.node }}
{{- $this := dict "root" $ "component" "restore" }}
{{- /* With its own account and config, so that it works after a rollback or an uninstall. */}}
{{ include "gpu-regime.rbac" $this }}
---
{{ include "gpu-regime.configMap" $this }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- $name := printf "%s-%s" (include "gpu-regime.componentName" $this) (sha256sum . | trunc 8) }}
  {{- include "gpu-regime.metadata" (dict "root" $ "name" $name) | nindent 2 }}
spec:
  backoffLimit: 6
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels:
        # Another name than the exporter's, whose anti-affinity, monitor and policy are not for it.
        app.kubernetes.io/name: gpu-regime-restore
    spec:
      # Past the scheduler and every taint: a node with a slow GPU has often been cordoned.
      nodeName: {{ . | quote }}
      tolerations:
        - operator: Exists
      restartPolicy: Never
      {{- include "gpu-regime.podSettings" $this | nindent 6 }}
      containers:
        - {{ include "gpu-regime.container" $this | indent 10 | trim }}
          args: [restore-clocks, --config, /etc/gpu-regime/config.yaml]
{{- end }}
