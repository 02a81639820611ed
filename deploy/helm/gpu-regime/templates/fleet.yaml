{{- if (.Values.fleet).prometheusUrl }}
{{- $fleet := .Values.fleet }}
{{- $login := $fleet.login | default dict }}
{{- $name := printf "%s-fleet" (include "gpu-regime.fullname" .) }}
{{- $selector := include "gpu-regime.fleetSelectorLabels" . | fromYaml }}
{{- $labels := merge (deepCopy $selector) (include "gpu-regime.labels" . | fromYaml) }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" $labels | toYaml }}
{{- $scheme := ternary "HTTPS" "HTTP" (ne .Values.tls.secretName "") }}

{{- $files := dict "bearer-token-file" $login.bearerTokenKey "password-file" $login.passwordKey "ca-file" $login.caKey "cert-file" $login.certKey "key-file" $login.keyKey }}
{{- $keys := values $files | compact | uniq | sortAlpha }}
{{- if regexMatch "^https?://[^/]*@" $fleet.prometheusUrl }}
  {{- fail "fleet.prometheusUrl holds a login, which anyone who may list pods could read: use fleet.login" }}
{{- end }}
{{- if ne (empty $login.secretName) (and (empty $keys) (empty $login.headerKeys)) }}
  {{- fail "fleet.login needs secretName and at least one of its keys, such as bearerTokenKey" }}
{{- end }}
{{- if ne (empty $login.username) (empty $login.passwordKey) }}
  {{- fail "fleet.login.username and fleet.login.passwordKey go together" }}
{{- end }}

{{- $config := pick .Values.config "log" }}
{{- if .Values.tls.secretName }}
  {{- $_ := set $config "web" (dict "tls" (include "gpu-regime.tlsSettings" . | fromYaml)) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $metadata | nindent 2 }}
data:
  config.yaml: |
    {{- merge (dict "workloads" (.Values.workloads | default list)) $config | toYaml | nindent 4 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata | nindent 2 }}
# It reads only Prometheus, and needs no right in the cluster.
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata:
  {{- $metadata | nindent 2 }}
spec:
  selector:
    {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: metrics, port: 10941, targetPort: metrics}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- $metadata | nindent 2 }}
spec:
  replicas: {{ $fleet.replicas | default 1 }}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (deepCopy $selector) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- /* Without workloads, which the service reloads. */}}
        {{- merge (dict "checksum/config" (toYaml $config | sha256sum)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- with $fleet.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $fleet.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- toYaml $selector | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumes:
        - name: config
          configMap:
            name: {{ $name }}
        {{- with $keys }}
        - name: login
          secret:
            secretName: {{ $login.secretName | quote }}
            items:
              {{- range . }}
              - {key: {{ quote . }}, path: {{ quote . }}}
              {{- end }}
        {{- end }}
        {{- with .Values.tls.secretName }}
        - name: tls
          secret:
            secretName: {{ . | quote }}
        {{- end }}
      containers:
        - name: gpu-regime
          {{- include "gpu-regime.image" . | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - fleet
            - --listen=:10941
            - --config=/etc/gpu-regime/config.yaml
            - {{ print "--prometheus=" $fleet.prometheusUrl | quote }}
            {{- with $fleet.selector }}
            - {{ print "--selector=" . | quote }}
            {{- end }}
            {{- with $login.username }}
            - {{ print "--username=" . | quote }}
            {{- end }}
            {{- range $flag, $key := $files }}
            {{- with $key }}
            - {{ printf "--%s=/etc/gpu-regime-login/%s" $flag . | quote }}
            {{- end }}
            {{- end }}
            {{- $headers := $login.headerKeys | default dict }}
            {{- range $number, $header := keys $headers | sortAlpha }}
            - {{ printf "--header=%s: $(HEADER_%d)" $header $number | quote }}
            {{- end }}
            {{- range $fleet.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            # The image asks for every GPU, which a node whose default runtime is NVIDIA's would grant.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- range $number, $header := keys $headers | sortAlpha }}
            - name: HEADER_{{ $number }}
              valueFrom:
                secretKeyRef: {name: {{ quote $login.secretName }}, key: {{ get $headers $header | quote }}}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 10941}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics, scheme: {{ $scheme }}}
            initialDelaySeconds: 10
            periodSeconds: 20
            timeoutSeconds: 10
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          {{- with $fleet.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/gpu-regime, readOnly: true}
            {{- if $keys }}
            - {name: login, mountPath: /etc/gpu-regime-login, readOnly: true}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/gpu-regime-tls, readOnly: true}
            {{- end }}
{{- end }}
