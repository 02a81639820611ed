"""From pods and devices to workloads and addresses. Nothing here opens a connection."""

import json
from urllib.parse import urlsplit

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.collectors.kubernetes.attribution import attribute, published, uuid_of
from gpu_regime.collectors.kubernetes.endpoints import MOST_PORTS_PROBED, engine_targets
from gpu_regime.collectors.kubernetes.gpu_operator import dcgm_url
from gpu_regime.collectors.kubernetes.known_pod import KnownPod, top_owner
from gpu_regime.collectors.kubernetes.kubelet import Claimed, parse_device_id
from gpu_regime.collectors.kubernetes.objects import Pod, ResourceSlice
from gpu_regime.core.gpus import Gpu, MigInstance
from tests.support.cluster import pod

INSTANCES = (
    MigInstance(1, "3g.40gb", ("MIG-1",)),
    MigInstance(7, "1g.10gb", ("MIG-7",)),
    MigInstance(8, "1g.10gb", ("MIG-8",)),
)
GPUS = (
    Gpu("GPU-b", 0, minor=1),
    Gpu("GPU-a", 1, minor=0),
    Gpu("GPU-m", 2, minor=2, mig_enabled=True, mig_instances=INSTANCES),
)
HERE = "http://127.0.0.1"


def read(**details):
    return msgspec.convert(pod("p", **details), Pod)


def ours(**annotations):
    return {f"gpu-regime/{key.replace('_', '-')}": value for key, value in annotations.items()}


def targets(gpus=None, **details):
    each = read(**details)
    return engine_targets(KnownPod(each), gpus or {"main": ("GPU-a",)}, {})


def urls(**details):
    return [url.removeprefix(HERE) for each in targets(**details) for url in each.urls]


@pytest.mark.parametrize(
    ("device_id", "uuid"),
    [
        ("GPU-a", "GPU-a"),
        ("GPU-a::12", "GPU-a"),
        ("MIG-7", "MIG-7"),
        ("MIG-7::0", "MIG-7"),
        ("MIG-GPU-m/1/0", "MIG-GPU-m/1/0"),
        ("nvidia0", "GPU-a"),
        ("nvidia1/vgpu3", "GPU-b"),
        ("nvidia2/gi7", "MIG-7"),
        ("nvidia2/gi1/vgpu0", "MIG-1"),
        ("nvidia2/gi0", None),
        ("nvidia9", None),
    ],
)
def test_every_form_of_device_id_names_its_gpu(device_id, uuid):
    assert uuid_of(parse_device_id(device_id), GPUS, {}) == uuid


@given(st.sampled_from(["", "GPU-", "nvidia", "nvidia2/gi"]), st.text())
def test_any_device_id_gives_a_uuid_or_nothing(prefix, rest):
    device = parse_device_id(prefix + rest)
    uuid = device and uuid_of(device, GPUS, {})
    assert uuid is None or uuid.startswith(("GPU-", "MIG-"))


def test_claims_follow_the_newest_slice_of_any_api_version():
    def device(name, **attributes):
        return {"name": name, "attributes": {k: {"string": v} for k, v in attributes.items()}}

    def resource_slice(generation, *devices):
        spec = {"pool": {"name": "n", "generation": generation}, "devices": devices}
        return msgspec.convert({"spec": spec}, ResourceSlice)

    newest = resource_slice(
        2,
        device("whole", uuid="GPU-a"),
        {"name": "v1beta1", "basic": device("", uuid="GPU-b")},
        device("on-demand", parentUUID="GPU-m", profile="3g.40gb"),
        device("one-of-two", parentUUID="GPU-m", profile="1g.10gb"),
    )
    claimable = published([newest, resource_slice(1, device("whole", uuid="GPU-old"))])
    names = ("whole", "v1beta1", "on-demand", "one-of-two", "unpublished")
    found = [uuid_of(Claimed("n", name), GPUS, claimable) for name in names]
    assert found == ["GPU-a", "GPU-b", "MIG-1", None, None]


LWS = "leaderworkerset.sigs.k8s.io"
SET = "disaggregatedset.x-k8s.io"
DYNAMO = {
    "nvidia.com/dynamo-graph-deployment-name": "qwen",
    "nvidia.com/dynamo-component": "VllmWorker",
    "nvidia.com/dynamo-worker-hash": "db6b6891",
}
KNATIVE = {"serving.knative.dev/service": "llm", "serving.knative.dev/revision": "llm-00002"}


@pytest.mark.parametrize(
    ("owner", "labels", "expected"),
    [
        (("ReplicaSet", "llm-8b-7d9f"), {"pod-template-hash": "7d9f"}, ("llm-8b", "7d9f")),
        (("ReplicaSet", "llm-7d9f"), {"rollouts-pod-template-hash": "7d9f"}, ("llm", "7d9f")),
        (("ReplicaSet", "made-by-hand"), {}, ("made-by-hand", None)),
        (("ReplicaSet", "llm-00002-deployment-7d9f"), KNATIVE, ("llm", "llm-00002")),
        (("StatefulSet", "llm"), {"controller-revision-hash": "llm-5c4"}, ("llm", "5c4")),
        (("DaemonSet", "agent"), {"controller-revision-hash": "5c4"}, ("agent", "5c4")),
        (
            ("StatefulSet", "llm-3"),
            {f"{LWS}/name": "llm", f"{LWS}/template-revision-hash": "66b"},
            ("llm", "66b"),
        ),
        (
            ("StatefulSet", "llm-0-66b-decode"),
            {f"{LWS}/name": "llm-0-66b-decode"}
            | {f"{SET}/name": "llm", f"{SET}/role": "decode", f"{SET}/revision": "66b"},
            ("llm-decode", "66b"),
        ),
        (("ReplicaSet", "qwen-vllmworker-db6b6891-7d9f"), DYNAMO, ("qwen-vllmworker", "db6b6891")),
        (("StatefulSet", "x"), DYNAMO | {f"{LWS}/name": "x"}, ("qwen-vllmworker", "db6b6891")),
        (("RayCluster", "llm-b7kq2"), {"ray.io/cluster": "llm-b7kq2"}, ("llm", "b7kq2")),
        (("RayCluster", "llm-raycluster-b7kq2"), {}, ("llm", "b7kq2")),
        (("RayCluster", "by-hand"), {"ray.io/cluster": "by-hand"}, ("by-hand", None)),
        (("Job", "train"), {}, ("train", None)),
        (("Job", "nightly-30000000"), {}, ("nightly", None)),
        (("Job", "train-20270115"), {}, ("train-20270115", None)),
        (("Job", "set-workers-0"), {"jobset.sigs.k8s.io/jobset-name": "set"}, ("set", None)),
        (("PyTorchJob", "tune"), {}, ("tune", None)),
        (("Node", "gpu-7"), {}, ("p", None)),
        (None, {}, ("p", None)),
    ],
)
def test_the_top_owner_is_told_from_the_pod_alone(owner, labels, expected):
    each = read(owner=owner, labels=labels, creationTimestamp="2027-01-15T08:00:04Z")
    assert top_owner(each) == expected


@pytest.mark.parametrize(
    ("owner", "given", "expected"),
    [
        (("ReplicaSet", "llm-blue-7d9f"), ours(workload="llm"), ("llm", "7d9f")),
        (("ReplicaSet", "llm-blue-7d9f"), ours(revision="v2"), ("llm-blue", "v2")),
        (("Server", "llm-x1"), ours(workload="llm"), ("llm", "llm-x1")),
        (None, ours(workload="llm"), ("llm", None)),
        (None, ours(workload='a"} or b', revision="(shared)"), ("p", None)),
    ],
)
def test_annotations_name_any_other_operators_workload(owner, given, expected):
    labels = {"pod-template-hash": "7d9f"}
    (workload,) = attributed(["GPU-a"], owner=owner, labels=labels, annotations=given).workloads
    assert (workload.name, workload.revision) == expected


def running(image, command="", ports=(8000,), variables=(), extra=(), spec=(), **details):
    declared = [each if isinstance(each, dict) else {"containerPort": each} for each in ports]
    container = {"name": "main", "image": image, "args": command.split(), "ports": declared}
    container["env"] = [{"name": each, "value": "1"} for each in variables]
    return {"spec": {"containers": [container | dict(extra)]} | dict(spec)} | details


def beside_a_proxy(details):
    """The proxy has a probe and runs its image's program, and only the other container has GPUs."""
    main = details["spec"]["containers"][0] | {"resources": {"limits": {"nvidia.com/gpu": "1"}}}
    return {"spec": {"containers": [main, {"name": "proxy", "image": "envoy"} | PROBED]}}


PROBED = {"readinessProbe": {"httpGet": {"port": 8000}}}
OWN_SCRIPT = {"command": ["/scripts/start"]}
RANKS = [{"name": f"rank{n}", "containerPort": 8000 + n} for n in range(2)]
GROUP = {"labels": {f"{LWS}/name": "t", f"{LWS}/worker-index": "0"}}


@pytest.mark.parametrize(
    "details",
    [
        running("nvcr.io/nvidia/pytorch:26.03", "python main.py", [12355]),
        running("jupyter/pytorch-notebook", ports=[{"name": "metrics", "containerPort": 8888}]),
        running("ml/anime-minimal:1"),
        running("pytorch:2", ports=RANKS, gpus={"main": ("GPU-a", "GPU-b")}),
        running("pytorch:2", **GROUP, annotations={f"{LWS}/size": "2"}),
        running("verl:vllm0.8", "torchrun grpo.py --use_vllm"),
        running("verl:vllm0.8", "python -m verl.trainer.main_ppo rollout.name=vllm"),
        running("verl:vllm0.8", owner=("PyTorchJob", "t")),
        running("verl:vllm0.8", "bash run.sh", owner=("Job", "t")),
        running("vllm/vllm-openai", "python finetune.py", [12355], ["MASTER_PORT"]),
        running("vllm/vllm-openai", "python finetune.py", owner=("StatefulSet", "t")),
        running("vllm/vllm-openai", "/usr/bin/python3.12 -u grpo.py --max-model-len 8192"),
        running("vllm/vllm-openai", "./run.sh"),
        running("vllm/vllm-openai", "sleep infinity"),
        running("vllm/vllm-openai", extra=OWN_SCRIPT),
        running("verl:vllm0.8", extra=OWN_SCRIPT | {"livenessProbe": {"tcpSocket": {"port": 22}}}),
        running("verl:vllm0.8", spec={"restartPolicy": "Never"}),
        beside_a_proxy(running("vllm/vllm-openai", "python finetune.py")),
        running("own:1", "mpirun -np 8 python grpo.py --vllm_mode colocate"),
        running("pytorch:2", "python train.py", annotations={"prometheus.io/port": "8000"}),
    ],
)
def test_a_pod_with_no_sign_of_an_engine_is_never_contacted(details):
    assert targets(**details) == []


@pytest.mark.parametrize(
    "details",
    [
        running("vllm/vllm-openai:v0.35.0"),
        running("vllm/vllm-openai:v0.35.0", "--model /ckpt/deepspeed/train.2026/trainer.out"),
        running("vllm/vllm-openai:v0.35.0", "Qwen/Qwen3-8B --port 8000"),
        running("vllm/vllm-openai:v0.35.0", extra=OWN_SCRIPT | PROBED),
        running("vllm/vllm-openai:v0.35.0", extra=PROBED, spec={"restartPolicy": "Never"}),
        running("lmcache/vllm-openai:latest"),
        running("lmsysorg/sglang:v1.0"),
        running("nvcr.io/nim/meta/llama-3.1-8b-instruct:1.8"),
        running("nvcr.io/nvidia/tritonserver:26.03-trtllm-python-py3"),
        running("ghcr.io/huggingface/text-generation-inference:3"),
        running("ghcr.io/huggingface/text-embeddings-inference:1"),
        running("ghcr.io/ggml-org/llama.cpp:server-cuda"),
        running("ghcr.io/llm-d/llm-d-cuda:v0.6"),
        running("own:1", "python3 -m sglang.launch_server --model-path /trainer.out"),
        running("own:1", "vllm serve /models/x", owner=("PyTorchJob", "t")),
        running("own:1", "vllm serve /models/x", variables=["MASTER_ADDR"], owner=("Job", "t")),
        running("vllm:1", ports=[{"name": "side-channel", "containerPort": 5600}, 8000]),
        running("own:1", "--model x --max-model-len 8192"),
        running("own:1", labels=DYNAMO),
        running("own:1", labels={"serving.kserve.io/inferenceservice": "x"}),
        running("own:1", labels={"ray.io/serve": "true"}),
        running("own:1", annotations=ours(scrape="true")),
        running("own:1", ports=[12355], annotations={"prometheus.io/port": "8000"}),
        running("sglang:1", "--dist-init-addr $LEADER:5000 --nccl-port=5001", [5000, 5001, 8000]),
    ],
)
def test_an_engine_is_found_by_any_sign_and_asked_only_where_it_may_serve(details):
    assert urls(**details) == [":8000"]


def test_trtllm_serve_is_never_asked_for_the_path_that_empties_its_queue():
    hint = {"prometheus.io/port": "8000", "prometheus.io/path": "/metrics"}
    details = running("own:1", "trtllm-serve /model", annotations=hint)
    assert urls(**details) == [":8000/prometheus/metrics"]


def test_annotations_reach_the_target():
    model = json.dumps({"parameters": "8B"})
    given = ours(port="api", path="/v1/metrics", role="Prefill", threshold="55%", model=model)
    (target,) = targets(ports=[9000, {"containerPort": 8000, "name": "api"}], annotations=given)
    assert (target.id, target.urls) == ("ml/p", (f"{HERE}:8000/v1/metrics",))
    assert (target.role, target.threshold_ratio, target.model.parameters) == ("prefill", 0.55, 8e9)
    assert not target.tentative


def test_declared_ports_are_tried_best_first_but_for_those_that_are_not_http():
    ports = [
        8000,
        29500,
        {"containerPort": 8001, "name": "grpc"},
        {"containerPort": 53, "protocol": "UDP"},
        {"containerPort": 8002, "name": "metrics"},
    ]
    assert urls(ports=ports) == [":8002", ":8000"]
    assert targets(ports=ports)[0].tentative
    assert len(urls(ports=range(8000, 8100))) == MOST_PORTS_PROBED


def test_prometheus_annotations_are_a_hint():
    hint = {"prometheus.io/port": "9000", "prometheus.io/path": "/stats"}
    assert urls(ports=[8000], annotations=hint) == [":9000/stats", ":8000"]
    assert urls(annotations=hint | {"prometheus.io/path": "/metrics"}) == [":9000"]


@pytest.mark.parametrize(
    "details",
    [
        {"ports": []},
        {"annotations": ours(scrape="false")},
        {"phase": "Pending"},
        {"ip": None},
        *({"ip": ip} for ip in ("localhost", "0.0.0.0", "fe80::1", "::ffff:0.0.0.0", "::1%lo")),
    ],
)
def test_some_pods_get_no_target(details):
    assert targets(**{"ports": [8000]} | details) == []


def test_an_ipv6_pod_gets_brackets():
    assert urls(ports=[8000], ip="::1") == ["http://[::1]:8000"]


def test_two_engines_in_one_pod_each_get_their_own_gpus():
    containers = [
        {"name": name, "image": "vllm:1", "ports": [{"containerPort": port}]}
        for name, port in (("x", 1), ("y", 2))
    ]
    details = {"gpus": {"x": ("GPU-a",), "y": ("GPU-b",)}, "spec": {"containers": containers}}
    assert [(each.id, each.urls, each.gpus) for each in targets(**details)] == [
        ("ml/p/x", (f"{HERE}:1",), ("GPU-a",)),
        ("ml/p/y", (f"{HERE}:2",), ("GPU-b",)),
    ]
    assert [each.gpus for each in targets(**details, annotations=ours(port="2"))] == [("GPU-b",)]


def test_a_host_network_pod_cannot_point_us_at_the_nodes_other_services():
    given = ours(port="9999", path="/admin") | {"prometheus.io/port": "9998"}
    assert urls(ports=[8000], annotations=given, spec={"hostNetwork": True}) == [":8000"]


BAD_PATHS = [
    "@other/",
    "//other/",
    "/a/../b",
    "/a/%2e%2e/b",
    "/a?b",
    "/a#b",
    "/a\nb",
    "metrics",
    "",
]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("path", each) for each in BAD_PATHS),
        *(("port", each) for each in ("0", "65536", "80@other", "²", "", "9" * 5000)),
        *(("threshold", each) for each in ("70", "nan", "-1%")),
        ("role", "both"),
        ("scrape", "maybe"),
        ("model", "config.json"),
        ("model", '{"config": "config.json"}'),
        pytest.param("model", "[" * 100_000, id="deep"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_annotation_is_reported_and_changes_nothing(name, value):
    given = ours(**{name: value})
    assert list(KnownPod(read(annotations=given)).faults) == list(given)
    assert targets(ports=[8000], annotations=given) == targets(ports=[8000])


KEYS = [
    *ours(role=0, model=0, threshold=0, port=0, path=0),
    "prometheus.io/port",
    "prometheus.io/path",
]
VALUES = st.text(max_size=20) | st.text("/.@:%?#\\a80", max_size=8) | st.just("81")


@given(st.dictionaries(st.sampled_from(KEYS), VALUES))
def test_no_annotation_leads_away_from_the_pod_or_to_a_credential(annotations):
    (target,) = targets(ports=[8000], annotations=annotations)
    assert (target.bearer_token_file, target.tls) == (None, None)
    for url in map(urlsplit, target.urls):
        assert (url.scheme, url.netloc) == ("http", f"127.0.0.1:{url.port}")
        assert (url.query, url.fragment, "/." in url.path) == ("", "", False)


@pytest.mark.parametrize(("value", "allowed"), [("true", True), ("False", False), ("flase", False)])
def test_only_true_leaves_a_pod_in_the_clock_test(value, allowed):
    assert KnownPod(read(annotations=ours(clock_test=value))).allows_clock_test == allowed


def test_a_pod_whose_group_spans_nodes_is_clock_tested_only_if_it_asks():
    labels = {"leaderworkerset.sigs.k8s.io/name": "llm"}
    assert not KnownPod(read(labels=labels)).allows_clock_test
    assert KnownPod(read(labels=labels, annotations=ours(clock_test="true"))).allows_clock_test


def test_a_pod_that_only_wears_dcgm_exporters_labels_is_not_believed():
    labels = {"app.kubernetes.io/name": "dcgm-exporter"}
    details = {"labels": labels, "owner": ("DaemonSet", "dcgm")}
    assert dcgm_url([read(**details)]) is None
    mounts = {"volumes": [{"hostPath": {"path": "/var/lib/kubelet/pod-resources"}}]}
    assert dcgm_url([read(**details, spec=mounts)]) == f"{HERE}:9400/metrics"
    assert dcgm_url([read(**details, spec=mounts, ports=[9500])]) == f"{HERE}:9500/metrics"


def attributed(devices, **details):
    each = read(**details)
    pods = {("ml", "p"): KnownPod(each)}
    return attribute({("ml", "p"): {"main": devices}}, pods, GPUS, {}, {}, pods_current=True)


def test_gpus_are_in_index_order_and_the_image_is_that_of_their_container():
    containers = [{"name": "proxy", "image": "envoy"}, {"name": "main", "image": "vllm:2"}]
    (workload,) = attributed(["GPU-a", "GPU-b"], spec={"containers": containers}).workloads
    assert (workload.gpus, workload.image) == (("GPU-b", "GPU-a"), "vllm:2")


def test_a_finished_pod_that_the_kubelet_still_lists_holds_nothing():
    assert attributed(["GPU-a"], phase="Succeeded", ports=[8000]) == ((), (), ())


@pytest.mark.parametrize("device", [Claimed("n", "unpublished"), "GPU-unknown"])
def test_an_opt_out_on_a_gpu_that_cannot_be_named_covers_the_node(device):
    assert attributed([device]).unplaced == ()
    assert attributed([device], annotations=ours(clock_test="false")).unplaced == (("ml", "p"),)
