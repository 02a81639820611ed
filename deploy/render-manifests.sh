#!/usr/bin/env bash
# Writes the plain manifests from the chart, into deploy/manifests or the folder given.
set -euo pipefail
deploy=$(dirname "$0")
out=${1:-$deploy/manifests}

render() {
    echo "# Generated from the Helm chart by deploy/render-manifests.sh. Do not edit."
    # Without Helm's own labels, and without blank lines, which differ between its versions.
    helm template gpu-regime "$deploy/helm/gpu-regime" --namespace gpu-regime "$@" |
        grep --invert-match --extended-regexp \
            '^(# Source: .*| *helm\.sh/chart: .*| *app\.kubernetes\.io/managed-by: Helm| *)$'
}

render >"$out/gpu-regime.yaml"
render --set restore.node=node-to-restore --show-only templates/restore-job.yaml >"$out/restore-job.yaml"
