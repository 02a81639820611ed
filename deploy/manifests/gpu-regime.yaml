# Generated from the Helm chart by deploy/render-manifests.sh. Do not edit.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "gpu-regime"
  namespace: "gpu-regime"
  labels:
    app.kubernetes.io/name: gpu-regime
    app.kubernetes.io/instance: "gpu-regime"
    app.kubernetes.io/version: "0.3.0"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: "gpu-regime"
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
    web:
      listen: :10940
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: gpu-regime
    app.kubernetes.io/name: gpu-regime
    app.kubernetes.io/version: 0.3.0
  name: gpu-regime
# RBAC cannot narrow these to one node. A pod asks only for its node's objects, and their leaders.
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: gpu-regime
    app.kubernetes.io/name: gpu-regime
    app.kubernetes.io/version: 0.3.0
  name: gpu-regime
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpu-regime
subjects:
  - kind: ServiceAccount
    name: gpu-regime
    namespace: "gpu-regime"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "gpu-regime"
  namespace: "gpu-regime"
  labels:
    app.kubernetes.io/name: gpu-regime
    app.kubernetes.io/instance: "gpu-regime"
    app.kubernetes.io/version: "0.3.0"
rules:
  # To report a lock that another pod left on this node.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "gpu-regime"
  namespace: "gpu-regime"
  labels:
    app.kubernetes.io/name: gpu-regime
    app.kubernetes.io/instance: "gpu-regime"
    app.kubernetes.io/version: "0.3.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpu-regime
subjects:
  - kind: ServiceAccount
    name: gpu-regime
    namespace: "gpu-regime"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "gpu-regime"
  namespace: "gpu-regime"
  labels:
    app.kubernetes.io/name: gpu-regime
    app.kubernetes.io/instance: "gpu-regime"
    app.kubernetes.io/version: "0.3.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpu-regime
      app.kubernetes.io/instance: "gpu-regime"
      app.kubernetes.io/component: exporter
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/component: exporter
        app.kubernetes.io/instance: gpu-regime
        app.kubernetes.io/name: gpu-regime
      annotations:
        checksum/config: 70a055919022e84849edee5e65db98dfdd2e8112b0b8c0938904085298a90013
    spec:
      serviceAccountName: gpu-regime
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
            name: gpu-regime
        # The directory, because the kubelet makes a new socket each time it starts.
        - name: pod-resources
          hostPath:
            path: "/var/lib/kubelet/pod-resources"
      tolerations:
        - effect: NoSchedule
          operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                - key: nvidia.com/gpu.present
                  operator: In
                  values:
                  - "true"
        # When a node moves between the two DaemonSets, the new pod waits until the old one is gone.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: gpu-regime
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
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            limits:
              memory: 192Mi
            requests:
              cpu: 20m
              memory: 96Mi
          volumeMounts:
            - name: config
              mountPath: /etc/gpu-regime
              readOnly: true
            - name: pod-resources
              mountPath: /var/lib/kubelet/pod-resources
              readOnly: true
          args: [serve]
          ports:
            - name: metrics
              containerPort: 10940
          readinessProbe:
            httpGet: {path: /readyz, port: metrics, scheme: HTTP}
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics, scheme: HTTP}
            initialDelaySeconds: 10
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 3
