# GKE Standard with Google's own driver and device plugin. It has no NVIDIA runtime, so the pod
# mounts the driver's libraries, and must be privileged to open GPUs that it did not request.
runtimeClassName: ""
privileged: true
nodeSelectorTerms:
  - matchExpressions:
      - {key: cloud.google.com/gke-accelerator, operator: Exists}
extraEnv:
  - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
extraVolumes:
  - name: driver
    hostPath: {path: /home/kubernetes/bin/nvidia}
extraVolumeMounts:
  - {name: driver, mountPath: /usr/local/nvidia, readOnly: true}
