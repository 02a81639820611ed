apiVersion: v1
kind: Namespace
metadata:
  name: gpu-regime
  labels:
    # The only level that allows a hostPath, which the kubelet's pod-resources socket needs.
    pod-security.kubernetes.io/enforce: privileged
