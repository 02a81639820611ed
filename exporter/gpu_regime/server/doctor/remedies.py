"""What `doctor` tells people to change in how the exporter is installed."""

from gpu_regime.core.cluster import OperatorMode

_NRI = (
    "install the chart with examples/gpu-operator-nri.yaml, in the operator's namespace or in one "
    "that its toolkit's NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES lists"
)
_DRA = (
    "install the chart with examples/gpu-operator-dra.yaml, in a namespace that has the label "
    "resource.kubernetes.io/admin-access=true"
)
NO_DRIVER_IN_POD = {
    OperatorMode.NRI: f"The GPU Operator is in NRI mode on this node: {_NRI}.",
    OperatorMode.DRA: f"The GPU Operator is in DRA mode on this node: {_DRA}.",
    None: (
        "Set the chart's runtimeClassName to NVIDIA's runtime. Where the GPU Operator has "
        f"cdi.nriPluginEnabled, {_NRI}. In its DRA mode, {_DRA}."
    ),
}
HIDDEN_MIG_IN_POD = (
    "If `nvidia-smi -L` on the node lists instances, this pod may not see them. Install the chart "
    "with privileged: true, or run dcgm-exporter, which names the instances and their pods."
)
HIDDEN_MIG_ON_HOST = (
    "If `nvidia-smi -L` as root lists instances, this process may not see them. Let it read "
    "/dev/nvidia-caps (in a container: NVIDIA_MIG_MONITOR_DEVICES=all and SYS_ADMIN), or set "
    "dcgm.url, since dcgm-exporter names the instances."
)
NO_POD_OWNERS = (
    "Run dcgm-exporter on this node with DCGM_EXPORTER_KUBERNETES=true, or set the chart's "
    "podAttribution.source to kubelet."
)
