{{- if include "gpu-regime.hasDaemonSet" . }}
{{ include "gpu-regime.rbac" (dict "root" . "component" "exporter") }}
{{- if ne (include "gpu-regime.clockTestMode" .) "off" }}
---
{{ include "gpu-regime.rbac" (dict "root" . "component" "clock-test") }}
{{- end }}
{{- end }}
