import json
import subprocess

import pytest
import yaml

from gpu_regime import __version__
from tests.support.chart import CHART, helm, render
from tests.support.components import ROOT, program


def pods(objects):
    return {
        name: each["spec"]["template"]["spec"]
        for (kind, name), each in objects.items()
        if kind == "DaemonSet"
    }


def config(objects, name):
    return yaml.safe_load(objects["ConfigMap", name]["data"]["config.yaml"])


def runs_on(pod, labels):
    def matches(rule):
        present = labels.get(rule["key"]) in rule.get("values", ())
        return {"In": present, "NotIn": not present, "Exists": rule["key"] in labels}[
            rule["operator"]
        ]

    required = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return any(
        all(map(matches, term["matchExpressions"])) for term in required["nodeSelectorTerms"]
    )


def test_by_default_the_pod_sees_every_gpu_and_has_no_privilege():
    (pod,) = pods(render()).values()
    (container,) = pod["containers"]
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in container["env"]
    assert "nvidia.com/gpu" not in container["resources"]["limits"]
    assert container["securityContext"] == {
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }
    assert not pod.keys() & {"hostPID", "hostNetwork", "hostIPC"}
    assert all(mount["readOnly"] for mount in container["volumeMounts"])
    assert container["image"] == f"localhost/gpu-regime:{__version__}"


@pytest.mark.parametrize(
    ("mode", "capable", "tests"),
    [("off", False, False), ('"off"', False, False), ("recover", True, False), ("on", True, True)],
)
def test_only_the_clock_test_pod_can_set_clocks_and_only_on_tests(mode, capable, tests):
    objects = render("clock-test", values=f"clockTest: {{mode: {mode}}}")
    found = pods(objects)
    assert "SYS_ADMIN" not in str(found["gpu-regime"])
    assert "enabled" not in config(objects, "gpu-regime")["perturbation"]
    assert ("gpu-regime-clock-test" in found) == capable
    if capable:
        pod = found["gpu-regime-clock-test"]
        assert pod["containers"][0]["securityContext"]["capabilities"]["add"] == ["SYS_ADMIN"]
        assert "/var/lib/gpu-regime" in [v.get("hostPath", {}).get("path") for v in pod["volumes"]]
        assert (
            config(objects, "gpu-regime-clock-test")["perturbation"].get("enabled", False) == tests
        )


@pytest.mark.parametrize("privileged", [False, True])
def test_only_a_privileged_pod_asks_the_runtime_for_mig_instances(privileged):
    asks = {"name": "NVIDIA_MIG_MONITOR_DEVICES", "value": "all"}
    found = pods(render("clock-test", values={"privileged": privileged})).values()
    assert [asks in pod["containers"][0]["env"] for pod in found] == [privileged] * 2


def test_each_gpu_node_gets_exactly_one_pod_whatever_its_opt_in_label():
    found = pods(render("clock-test", "eks"))
    for gpu in (
        {"nvidia.com/gpu.present": "true"},
        {"karpenter.k8s.aws/instance-gpu-manufacturer": "nvidia"},
    ):
        for value, expected in (
            ("true", "gpu-regime-clock-test"),
            ("no", "gpu-regime"),
            (None, "gpu-regime"),
        ):
            labels = gpu | ({"gpu-regime/clock-test": value} if value else {})
            assert [name for name, pod in found.items() if runs_on(pod, labels)] == [expected]
    assert not any(runs_on(pod, {"gpu-regime/clock-test": "true"}) for pod in found.values())


def test_two_pods_never_share_a_node_and_the_restore_job_may():
    objects = render("clock-test", values={"restore": {"node": "gpu-7"}})
    sets = [each["spec"] for (kind, _), each in objects.items() if kind == "DaemonSet"]
    (job,) = (each["spec"]["template"] for (kind, _), each in objects.items() if kind == "Job")
    for each in sets:
        assert each["updateStrategy"]["rollingUpdate"]["maxSurge"] == 0
        apart = each["template"]["spec"]["affinity"]["podAntiAffinity"]
        (rule,) = apart["requiredDuringSchedulingIgnoredDuringExecution"]
        shunned = rule["labelSelector"]["matchLabels"].items()
        assert rule["topologyKey"] == "kubernetes.io/hostname"
        assert all(shunned <= other["template"]["metadata"]["labels"].items() for other in sets)
        assert not shunned <= job["metadata"]["labels"].items()
    assert sets[0]["selector"] != sets[1]["selector"]


def test_with_tls_the_probes_and_the_monitor_use_https():
    objects = render("tls", "kube-prometheus-stack")
    (container,) = pods(objects)["gpu-regime"]["containers"]
    assert {container[f"{p}Probe"]["httpGet"]["scheme"] for p in ("liveness", "readiness")} == {
        "HTTPS"
    }
    folders = {
        path.rpartition("/")[0] for path in config(objects, "gpu-regime")["web"]["tls"].values()
    }
    assert folders <= {mount["mountPath"] for mount in container["volumeMounts"]}
    monitor = objects["PodMonitor", "gpu-regime"]
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert (endpoint["scheme"], endpoint["relabelings"][0]["targetLabel"]) == ("https", "node")
    assert monitor["metadata"]["labels"]["release"] == "kube-prometheus-stack"


def test_each_dashboard_reaches_grafana_byte_for_byte():
    objects = render("kube-prometheus-stack").values()
    maps = [each for each in objects if "grafana_dashboard" in each["metadata"]["labels"]]
    shipped = sorted(text for each in maps for text in each["data"].values())
    assert shipped
    assert shipped == sorted(each.read_text() for each in CHART.glob("files/dashboards/*.json"))


def test_rendering_is_deterministic():
    examples = ("kube-prometheus-stack", "clock-test", "tls", "gke")
    assert render(*examples) == render(*examples)
    assert not any("lookup " in each.read_text() for each in (CHART / "templates").iterdir())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("clockTest: {mode: yes-please}", "mode"),
        ("clockTest: {mode: }", "mode"),
        ("tls: {secretName: }", "secretName"),
        ("clocktest: {mode: on}", "clocktest"),
        ("clockTest: {mode: on}", "maintenance_windows needs a window"),
        ("config: {perturbation: {enabled: true}}", "use clockTest.mode"),
        ("config: {web: {listen: ':1'}}", "use port and tls"),
        ("gpuAccess: cdi", "gpuAccess"),
        (
            "{podAttribution: {source: dcgm-exporter}, config: {kubernetes: {discover_dcgm: no}}}",
            "needs config.dcgm.url",
        ),
        ("tls: {clientAuth: true}", "needs tls.secretName"),
        ("{tls: {secretName: a}, monitor: {enabled: true}}", "monitor.tlsConfig"),
    ],
)
def test_values_that_cannot_work_are_refused(values, message):
    done = helm("template", CHART, values=values)
    assert done.returncode != 0
    assert message in done.stderr


def test_the_clock_test_is_refused_where_it_would_not_know_whose_gpus_it_slows():
    blind = {"podAttribution": {"enabled": False}}
    done = helm("template", CHART, examples=["clock-test"], values=blind)
    assert done.returncode != 0
    assert "needs podAttribution.enabled" in done.stderr
    assert len(pods(render(values=blind | {"clockTest": {"mode": "recover"}}))) == 2


@pytest.mark.parametrize(
    ("examples", "given", "lists_pods"),
    [
        ((), {}, False),
        ((), {"kubernetes": {"discover_dcgm": True}}, True),
        (("no-pods",), {"kubernetes": {"discover_dcgm": True}}, False),
    ],
)
def test_without_attribution_pods_are_listed_only_when_asked_to_find_dcgm_exporter(
    examples, given, lists_pods
):
    values = {"podAttribution": {"enabled": False}, "clockTest": {"mode": "recover"}}
    objects = render(*examples, values=values | {"config": given})
    for name, pod in pods(objects).items():
        settings = config(objects, name)["kubernetes"]
        assert ("pods" in objects["ClusterRole", name]["rules"][0]["resources"]) == lists_pods
        assert settings.get("read_pods", True) == lists_pods
        assert not (lists_pods and settings.get("discover_engines", True))
        assert "pod-resources" not in str(pod)


def test_no_value_can_be_left_blank_but_those_for_which_that_means_none():
    def optional(values, schema, prefix=""):
        for key, value in values.items():
            if key not in schema.get("required", ()):
                yield prefix + key
            elif "properties" in (inner := schema["properties"][key]):
                yield from optional(value, inner, f"{prefix}{key}.")

    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    found = set(optional(defaults, json.loads((CHART / "values.schema.json").read_text())))
    plain = {"runtimeClassName", "priorityClassName", "nodeSelector", "tolerations"}
    # Added since the first release, so `--reuse-values` omits them. Blank means their default.
    added = {"daemonSet", "fleet"}
    nested = {"podAttribution.source", "prometheusRule.selectors", "prometheusRule.kind"}
    assert found == plain | nested | {"resources", "gpuAccess", "rbac", "workloads"} | added
    found -= nested
    (pod,) = pods(render(values=dict.fromkeys(found) | {"restore": {"node": "gpu-7"}})).values()
    assert not pod.keys() & plain


def templates(objects):
    kinds = ("DaemonSet", "Job")
    return [each["spec"]["template"] for (kind, _), each in objects.items() if kind in kinds]


def test_in_nri_mode_every_pod_asks_for_the_driver_by_annotation():
    found = templates(render("gpu-operator-nri", "clock-test", values={"restore": {"node": "n"}}))
    assert len(found) == 3
    for each in found:
        key = f"nvidia.cdi.k8s.io/container.{each['spec']['containers'][0]['name']}"
        assert each["metadata"]["annotations"][key] == "management.nvidia.com/gpu=all"
        assert "runtimeClassName" not in each["spec"]


def test_in_dra_mode_every_pod_is_scheduled_with_an_admin_claim_on_every_gpu():
    objects = render("gpu-operator-dra", "clock-test", values={"restore": {"node": "n"}})
    assert len(templates(objects)) == 3
    for pod in (each["spec"] for each in templates(objects)):
        (claim,) = pod["resourceClaims"]
        assert pod["containers"][0]["resources"]["claims"] == [{"name": claim["name"]}]
        assert not pod.keys() & {"runtimeClassName", "nodeName"}
        template = objects["ResourceClaimTemplate", claim["resourceClaimTemplateName"]]
        (request,) = template["spec"]["spec"]["devices"]["requests"]
        assert request["exactly"].items() >= {("adminAccess", True), ("allocationMode", "All")}


def test_an_older_cluster_gets_the_claim_in_its_own_version():
    served = "--api-versions=resource.k8s.io/v1beta1/ResourceClaimTemplate"
    text = helm("template", CHART, served, examples=["gpu-operator-dra"]).stdout
    assert "apiVersion: resource.k8s.io/v1beta1" in text
    assert "exactly" not in text


def test_without_rbac_only_the_roles_and_their_bindings_go():
    values = {"restore": {"node": "n"}}
    whole = render("clock-test", values=values)
    rest = render("clock-test", values=values | {"rbac": {"create": False}})
    assert rest == {key: each for key, each in whole.items() if "Role" not in key[0]}


def test_a_tag_that_is_a_number_stays_whole():
    (pod,) = pods(render(values="image: {tag: 20270103}")).values()
    assert pod["containers"][0]["image"] == "localhost/gpu-regime:20270103"


def test_the_plain_manifests_are_what_the_chart_renders(tmp_path):
    program("helm")
    subprocess.run([ROOT / "deploy" / "render-manifests.sh", tmp_path], check=True)
    for name in ("gpu-regime.yaml", "restore-job.yaml"):
        committed = (ROOT / "deploy" / "manifests" / name).read_text()
        assert (tmp_path / name).read_text() == committed, "run deploy/render-manifests.sh"
