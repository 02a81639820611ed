# EKS with the Amazon Linux NVIDIA AMI, where NVIDIA's runtime is the default one.
runtimeClassName: ""
nodeSelectorTerms:
  - matchExpressions:  # set by the AMI from Kubernetes 1.35, or by the GPU Operator
      - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
  - matchExpressions:  # set by Karpenter
      - {key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}
