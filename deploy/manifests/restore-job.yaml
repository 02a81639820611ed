# Generated from the Helm chart by deploy/render-manifests.sh. Do not edit.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "gpu-regime-restore"
  namespace: "gpu-regime"
  labels:
    app.kubernetes.io/name: gpu-regime
    app.kubernetes.io/instance: "gpu-regime"
    app.kubernetes.io/version: "0.3.0"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: "gpu-regime-restore"
  namespace: "gpu-regime"
  labels:
    app.kubernetes.io/name: gpu-regime
    app.kubernetes.io/instance: "gpu-regime"
    app.kubernetes.io/version: "0.3.0"
data:
  config.yaml: |
    kubernetes:
      enabled: true
      max_concurrent_tests: 1
      pod_resources_socket: null
      read_pods: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: gpu-regime
    app.kubernetes.io/name: gpu-regime
    app.kubernetes.io/version: 0.3.0
  name: gpu-regime-restore
# RBAC cannot narrow these to one node. A pod asks only for its node's objects, and their leaders.
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: gpu-regime
    app.kubernetes.io/name: gpu-regime
    app.kubernetes.io/version: 0.3.0
  name: gpu-regime-restore
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpu-regime-restore
subjects:
  - kind: ServiceAccount
    name: gpu-regime-restore
    namespace: "gpu-regime"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "gpu-regime-restore"
  namespace: "gpu-regime"
  labels:
    app.kubernetes.io/name: gpu-regime
    app.kubernetes.io/instance: "gpu-regime"
    app.kubernetes.io/version: "0.3.0"
rules:
  # Test slots, and the record of each node's locks.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "gpu-regime-restore"
  namespace: "gpu-regime"
  labels:
    app.kubernetes.io/name: gpu-regime
    app.kubernetes.io/instance: "gpu-regime"
    app.kubernetes.io/version: "0.3.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpu-regime-restore
subjects:
  - kind: ServiceAccount
    name: gpu-regime-restore
    namespace: "gpu-regime"
---
apiVersion: batch/v1
kind: Job
metadata:
  name: "gpu-regime-restore-44a9a5b3"
  namespace: "gpu-regime"
  labels:
    app.kubernetes.io/name: gpu-regime
    app.kubernetes.io/instance: "gpu-regime"
    app.kubernetes.io/version: "0.3.0"
spec:
  backoffLimit: 6
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels:
        # Another name than the exporter's, whose anti-affinity, monitor and policy are not for it.
        app.kubernetes.io/name: gpu-regime-restore
    spec:
      nodeName: "node-to-restore"
      # A node with a slow GPU has often been cordoned.
      tolerations:
        - operator: Exists
      restartPolicy: Never
      serviceAccountName: gpu-regime-restore
      enableServiceLinks: false
      runtimeClassName: "nvidia"
      securityContext:
        runAsUser: 0
        runAsGroup: 0
        seccompProfile:
          type: RuntimeDefault
      volumes:
        - name: config
          configMap:
            name: gpu-regime-restore
        - name: state
          hostPath:
            path: "/var/lib/gpu-regime"
            type: DirectoryOrCreate
      containers:
        - name: gpu-regime
          image: "localhost/gpu-regime:0.3.0"
          imagePullPolicy: IfNotPresent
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
            - name: GPU_REGIME_CONFIG
              value: /etc/gpu-regime/config.yaml
            - name: NVIDIA_DRIVER_CAPABILITIES
              value: utility
            - name: NVIDIA_VISIBLE_DEVICES
              value: all
          securityContext:
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN]
          resources:
            limits:
              memory: 192Mi
            requests:
              cpu: "0"
              memory: "0"
          volumeMounts:
            - name: config
              mountPath: /etc/gpu-regime
              readOnly: true
            - name: state
              mountPath: /var/lib/gpu-regime
          args: [restore-clocks, --config, /etc/gpu-regime/config.yaml]
