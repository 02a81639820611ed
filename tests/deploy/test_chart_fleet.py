"""The fleet service in the chart."""

import pytest
import yaml

from tests.support.chart import CHART, helm, render

URL = {"prometheusUrl": "http://prometheus:9090"}
FLEET = "gpu-regime-fleet"


def pod(objects):
    return objects["Deployment", FLEET]["spec"]["template"]


def notes(values):
    done = helm("install", "gpu-regime", CHART, "--dry-run=client", values=values)
    return done.stdout.partition("NOTES:")[2]


def test_a_url_deploys_it_and_without_one_the_notes_say_what_needs_it():
    assert not [name for _, name in render() if name == FLEET]
    assert "GpuDecodeSlower, GpuReplicaSlow and the Argo Rollouts and Flagger gates" in notes({})
    assert f"port-forward service/{FLEET}" in notes({"fleet": URL})


def test_an_upgrade_that_reuses_older_values_needs_only_the_url():
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())["fleet"]
    objects = render(values={"fleet": dict.fromkeys(defaults) | URL, "daemonSet": None})
    assert objects["Deployment", FLEET]["spec"]["replicas"] == 1
    assert ("DaemonSet", "gpu-regime") in objects


def test_alone_it_has_no_pod_on_the_nodes_and_no_right():
    objects = render("kube-prometheus-stack", "fleet-only", values="networkPolicy: {enabled: true}")
    assert {kind for kind, name in objects if name == FLEET} == {
        *("ConfigMap", "ServiceAccount", "Service", "Deployment", "PodMonitor", "NetworkPolicy")
    }
    assert {kind for kind, name in objects if name != FLEET} == {"PrometheusRule", "ConfigMap"}
    assert objects["ServiceAccount", FLEET]["automountServiceAccountToken"] is False


@pytest.mark.parametrize("kind", ["PodMonitor", "ServiceMonitor", "PodMonitoring"])
def test_each_monitor_selects_only_its_own_pods_and_names_only_the_exporters_nodes(kind):
    objects = render(values={"fleet": URL, "monitor": {"enabled": True, "kind": kind}})
    daemon = objects["DaemonSet", "gpu-regime"]["spec"]["template"]
    targets = {"gpu-regime": daemon, FLEET: pod(objects)}
    if kind == "ServiceMonitor":
        targets = {name: objects["Service", name] for name in targets}
    for name in targets:
        spec = objects[kind, name]["spec"]
        wanted = spec["selector"]["matchLabels"].items()
        assert [k for k, v in targets.items() if wanted <= v["metadata"]["labels"].items()] == [
            name
        ]
        assert ("node" in str(spec)) == (name != FLEET)


def test_no_secret_is_in_its_spec_and_each_file_is_mounted():
    login = {"secretName": "reader", "username": "me", "passwordKey": "pw", "caKey": "ca.crt"}
    login["headerKeys"] = {"X-Scope-OrgID": "tenant"}
    spec = pod(render(values={"fleet": URL | {"login": login, "selector": 'a="b c"'}}))["spec"]
    (container,) = spec["containers"]
    assert container["args"][4:] == [
        '--selector=a="b c"',
        "--username=me",
        "--ca-file=/etc/gpu-regime-login/ca.crt",
        "--password-file=/etc/gpu-regime-login/pw",
        "--header=X-Scope-OrgID: $(HEADER_0)",
    ]
    assert container["env"][-1]["valueFrom"]["secretKeyRef"] == {"name": "reader", "key": "tenant"}
    assert [each["path"] for each in spec["volumes"][1]["secret"]["items"]] == ["ca.crt", "pw"]
    assert container["volumeMounts"][1]["mountPath"] == "/etc/gpu-regime-login"


def test_targets_reach_its_config_and_restart_no_pod():
    entry = {"workload": "chat", "token_time_target": "40ms", "baseline_since": "2026-03-14"}
    plain, changed = (render(values={"fleet": URL, "workloads": each}) for each in ([], [entry]))
    assert pod(plain) == pod(changed)
    config = yaml.safe_load(changed["ConfigMap", FLEET]["data"]["config.yaml"])
    assert config["workloads"] == [entry]


def test_with_tls_it_serves_nothing_in_the_clear():
    objects = render("tls", "kube-prometheus-stack")
    config = yaml.safe_load(objects["ConfigMap", FLEET]["data"]["config.yaml"])
    assert config["web"]["tls"].keys() == {"cert_file", "key_file", "client_ca_file"}
    assert objects["PodMonitor", FLEET]["spec"]["podMetricsEndpoints"][0]["scheme"] == "https"


def test_googles_objects_hold_the_same_rules():
    google, operator = render("google-managed-prometheus"), render("kube-prometheus-stack")
    assert google["Rules", "gpu-regime"]["spec"] == operator["PrometheusRule", "gpu-regime"]["spec"]
    assert not any("coreos" in each["apiVersion"] for each in google.values())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"daemonSet": {"enabled": False}}, "nothing to run"),
        ({"fleet": {"prometheusUrl": "prometheus:9090"}}, "prometheusUrl"),
        ({"fleet": {"prometheusUrl": "http://me:pw@prometheus"}}, "use fleet.login"),
        ({"fleet": URL | {"login": {"secretName": "a"}}}, "at least one of its keys"),
        ({"fleet": URL | {"login": {"caKey": "a"}}}, "needs secretName"),
        ({"fleet": URL | {"login": {"secretName": "a", "passwordKey": "b"}}}, "go together"),
        ({"prometheusRule": {"enabled": True, "kind": "Rules", "namespace": "a"}}, "their own"),
    ],
)
def test_values_that_cannot_work_are_refused(values, message):
    done = helm("template", CHART, values=values)
    assert done.returncode != 0
    assert message in done.stderr
