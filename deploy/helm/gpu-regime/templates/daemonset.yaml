{{- if include "gpu-regime.hasDaemonSet" . }}
{{- $split := ne (include "gpu-regime.clockTestMode" .) "off" }}
{{- range $component := ternary (list "exporter" "clock-test") (list "exporter") $split }}
{{- $this := dict "root" $ "component" $component }}
{{- $scheme := ternary "HTTPS" "HTTP" (ne $.Values.tls.secretName "") }}
---
{{ include "gpu-regime.configMap" $this }}
{{- include "gpu-regime.claimTemplate" $this }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpu-regime.metadata" (dict "root" $ "name" (include "gpu-regime.componentName" $this)) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpu-regime.selectorLabels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: {{ $.Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- $labels := include "gpu-regime.selectorLabels" $ | fromYaml }}
        {{- merge $labels (dict "app.kubernetes.io/component" $component) $.Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/config" (include "gpu-regime.configChecksum" $this)) $.Values.podAnnotations (include "gpu-regime.nriAnnotation" $ | fromYaml) | toYaml | nindent 8 }}
    spec:
      {{- include "gpu-regime.podSettings" $this | nindent 6 }}
      {{- with $.Values.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $.Values.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      affinity:
        {{- $terms := deepCopy $.Values.nodeSelectorTerms }}
        {{- if $split }}
          {{- /* Terms are alternatives, so each must carry the opt-in. NotIn matches an absent label too. */}}
          {{- $optIn := dict "key" $.Values.clockTest.nodeLabel "operator" (ternary "In" "NotIn" (eq $component "clock-test")) "values" (list "true") }}
          {{- $terms = $terms | default (list dict) }}
          {{- range $terms }}{{ $_ := set . "matchExpressions" (append (.matchExpressions | default list) $optIn) }}{{ end }}
        {{- end }}
        {{- with $terms }}
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- toYaml . | nindent 14 }}
        {{- end }}
        # When a node moves between the two DaemonSets, the new pod waits until the old one is gone.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: gpu-regime
      containers:
        - {{ include "gpu-regime.container" $this | indent 10 | trim }}
          args: [serve]
          ports:
            - name: metrics
              containerPort: {{ int $.Values.port }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics, scheme: {{ $scheme }}}
            initialDelaySeconds: 10
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 3
{{- end }}
{{- else if not (.Values.fleet).prometheusUrl }}
{{- fail "daemonSet.enabled is false and fleet.prometheusUrl is empty, so there is nothing to run" }}
{{- end }}
