"""Kubernetes objects, cut down to the fields that we read. The decoder skips all others."""

import re
from typing import Generic, TypeAlias, TypeVar

from msgspec import Struct, field

PodKey: TypeAlias = tuple[str, str]  # namespace and name
OBJECT_NAME = re.compile(r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?")
LEADER_WORKER_SET = "leaderworkerset.sigs.k8s.io"
APP_NAME = "app.kubernetes.io/name"


class ApiStruct(Struct, frozen=True, kw_only=True, rename="camel"):
    pass


class OwnerReference(ApiStruct, frozen=True):
    kind: str = ""
    name: str = ""
    controller: bool = False


class Meta(ApiStruct, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}


class Object(ApiStruct, frozen=True):
    metadata: Meta = field(default_factory=Meta)


T = TypeVar("T", bound=Object)


class Listing(Object, Generic[T], frozen=True):
    items: list[T] | None = None


class Status(ApiStruct, frozen=True):
    code: int = 0
    message: str = ""


class PodAnnotations(ApiStruct, frozen=True):
    """Only these are kept, since others may be large or hold secrets."""

    role: str | None = field(name="gpu-regime/role", default=None)
    model: str | None = field(name="gpu-regime/model", default=None)
    threshold: str | None = field(name="gpu-regime/threshold", default=None)
    scrape: str | None = field(name="gpu-regime/scrape", default=None)
    port: str | None = field(name="gpu-regime/port", default=None)
    path: str | None = field(name="gpu-regime/path", default=None)
    workload: str | None = field(name="gpu-regime/workload", default=None)
    revision: str | None = field(name="gpu-regime/revision", default=None)
    clock_test: str | None = field(name="gpu-regime/clock-test", default=None)
    prometheus_port: str | None = field(name="prometheus.io/port", default=None)
    prometheus_path: str | None = field(name="prometheus.io/path", default=None)
    kserve_port: str | None = field(name="prometheus.kserve.io/port", default=None)
    kserve_path: str | None = field(name="prometheus.kserve.io/path", default=None)
    leader_name: str = field(name=f"{LEADER_WORKER_SET}/leader-name", default="")
    group_size: str = field(name=f"{LEADER_WORKER_SET}/size", default="")
    # The GPU Operator puts this on its device plugin only in NRI mode.
    nri_devices: str = field(name="nvidia.cdi.k8s.io/container.nvidia-device-plugin", default="")


class PodMeta(Meta, frozen=True):
    creation_timestamp: str | None = None
    annotations: PodAnnotations = PodAnnotations()
    owner_references: tuple[OwnerReference, ...] = ()


class Port(ApiStruct, frozen=True):
    container_port: int = 0
    name: str = ""
    protocol: str = "TCP"


class Resources(ApiStruct, frozen=True):
    limits: dict[str, str | int] = {}
    claims: tuple[ApiStruct, ...] = ()


class EnvVar(ApiStruct, frozen=True):
    """Its value may be a secret, and is not kept."""

    name: str = ""


class Probe(ApiStruct, frozen=True):
    http_get: ApiStruct | None = None


class Container(ApiStruct, frozen=True):
    name: str = ""
    image: str | None = None
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[EnvVar, ...] = ()
    resources: Resources = field(default_factory=Resources)
    ports: tuple[Port, ...] = ()
    readiness_probe: Probe | None = None
    liveness_probe: Probe | None = None
    startup_probe: Probe | None = None

    @property
    def command_line(self) -> str:
        return " ".join(self.command + self.args)


class Volume(ApiStruct, frozen=True):
    host_path: ApiStruct | None = None


class PodSpec(ApiStruct, frozen=True):
    host_network: bool = False
    restart_policy: str = "Always"
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    volumes: tuple[Volume, ...] = ()
    resource_claims: tuple[ApiStruct, ...] = ()


class PodStatus(ApiStruct, frozen=True):
    phase: str = ""
    pod_ip: str = field(name="podIP", default="")


class Pod(Object, frozen=True):
    metadata: PodMeta = field(default_factory=PodMeta)
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def controller(self) -> OwnerReference | None:
        """A static pod names its Node, which is no workload."""
        owners = self.metadata.owner_references
        return next((each for each in owners if each.controller and each.kind != "Node"), None)

    def label(self, key: str) -> str:
        return self.metadata.labels.get(key, "")

    def lws_label(self, name: str) -> str:
        return self.label(f"{LEADER_WORKER_SET}/{name}")

    def owned_by(self, *kinds: str) -> bool:
        return any(owner.kind in kinds for owner in self.metadata.owner_references)

    @property
    def containers(self) -> tuple[Container, ...]:
        """With sidecars, which are declared among the init containers."""
        return self.spec.containers + self.spec.init_containers

    @property
    def command_line(self) -> str:
        return " ".join(each.command_line for each in self.containers)


class LeaseMeta(Meta, frozen=True):
    annotations: dict[str, str] = {}


class LeaseSpec(ApiStruct, frozen=True):
    holder_identity: str | None = None
    lease_duration_seconds: int | None = None
    renew_time: str | None = None


class Lease(Object, frozen=True):
    metadata: LeaseMeta = field(default_factory=LeaseMeta)
    spec: LeaseSpec = LeaseSpec()


class Attribute(ApiStruct, frozen=True):
    string: str = ""


class Device(ApiStruct, frozen=True):
    name: str = ""
    attributes: dict[str, Attribute] = {}
    basic: "Device | None" = None  # where v1beta1 keeps the attributes


class Pool(ApiStruct, frozen=True):
    name: str = ""
    generation: int = 0


class SliceSpec(ApiStruct, frozen=True):
    pool: Pool = Pool()
    devices: tuple[Device, ...] | None = None


class ResourceSlice(Object, frozen=True):
    spec: SliceSpec = SliceSpec()
