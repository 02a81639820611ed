apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - gpu-regime.yaml
# Name the image that you pushed:
#   kustomize edit set image localhost/gpu-regime=REGISTRY/gpu-regime:TAG
