apiVersion: v2
name: gpu-regime
description: Tells whether each NVIDIA GPU is compute-, memory- or latency-bound
type: application
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.25.0-0"
keywords: [gpu, nvidia, prometheus, exporter, llm]
