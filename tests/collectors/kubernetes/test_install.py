"""The chart and the plain manifests on a real API server."""

import itertools
import json

import pytest
from click.testing import CliRunner

from gpu_regime.cli import main
from tests.support.chart import render
from tests.support.components import ROOT

pytestmark = pytest.mark.xdist_group("kubernetes")

VARIANTS = {
    "default": ((), {}),
    "operator": (("gpu-operator", "kube-prometheus-stack"), {"networkPolicy": {"enabled": True}}),
    "gke": (("gke",), {"clockTest": {"mode": "recover"}, "restore": {"node": "gpu-7"}}),
    "eks": (("eks", "clock-test", "tls"), {"monitor": {"enabled": True, "kind": "ServiceMonitor"}}),
    "fleet": (("fleet-only", "tls"), {"workloads": [{"model": "*", "token_time_target": "40ms"}]}),
    "no-pods": (("no-pods",), {"config": {"interval": "2s"}}),
    "restricted": (("restricted",), {}),
    "nri": (("gpu-operator-nri", "restricted"), {"rbac": {"create": False}}),
    "dra": (("gpu-operator-dra", "clock-test"), {"restore": {"node": "gpu-7"}}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_installs_and_its_config_passes_check_config(control_plane, variant, tmp_path):
    examples, values = VARIANTS[variant]
    if variant == "dra":
        control_plane.add_namespace(variant, {"resource.kubernetes.io/admin-access": "true"})
    done = control_plane.install(variant, *examples, values=values)
    assert "Warning" not in done.stderr, "the server warns of each field that it does not know"
    found = control_plane.must("GET", f"/api/v1/namespaces/{variant}/configmaps")["items"]
    configs = [each["data"]["config.yaml"] for each in found if "config.yaml" in each["data"]]
    assert len(configs) == {"gke": 3, "dra": 3, "eks": 2, "operator": 2}.get(variant, 1)
    for text in configs:
        (tmp_path / "config.yaml").write_text(text)
        checked = CliRunner().invoke(main, ["check-config", str(tmp_path / "config.yaml")])
        assert checked.exit_code == 0, checked.output


def test_the_plain_manifests_are_accepted(control_plane):
    manifests = ROOT / "deploy" / "manifests"
    strict = ("apply", "--dry-run=server", "--validate=strict")
    assert "daemonset.apps/gpu-regime " in control_plane.kubectl(*strict, "-k", manifests)
    assert "job.batch/" in control_plane.kubectl(*strict, "-f", manifests / "restore-job.yaml")


@pytest.mark.parametrize(
    ("attribution", "level", "admitted"),
    [
        ({"enabled": False}, "restricted", True),
        ({"source": "dcgm-exporter"}, "restricted", True),
        ({}, "baseline", False),
        ({}, "privileged", True),
    ],
)
def test_the_pod_needs_the_security_level_that_the_docs_say(
    control_plane, attribution, level, admitted
):
    name = "-".join(["level", level, *attribution])
    control_plane.add_namespace(name, {"pod-security.kubernetes.io/enforce": level})
    objects = render(values={"podAttribution": attribution})
    template = objects["DaemonSet", "gpu-regime"]["spec"]["template"]
    template["metadata"]["name"] = "exporter"
    status, body = control_plane.call("POST", f"/api/v1/namespaces/{name}/pods", template)
    assert status == (201 if admitted else 403), body
    assert admitted or "hostPath volumes" in json.dumps(body)


def test_the_fleet_services_pod_meets_the_restricted_level(control_plane):
    control_plane.add_namespace("strict", {"pod-security.kubernetes.io/enforce": "restricted"})
    login = {"secretName": "reader", "bearerTokenKey": "token", "headerKeys": {"X-A": "a"}}
    objects = render("fleet-only", "tls", values={"fleet": {"login": login}})
    template = objects["Deployment", "gpu-regime-fleet"]["spec"]["template"]
    template["metadata"]["name"] = "fleet"
    control_plane.must("POST", "/api/v1/namespaces/strict/pods", template)


def test_no_account_may_do_more_than_it_needs(control_plane):
    def allowed(account, namespace, release="gpu-regime"):
        token = (control_plane.account(release, account) / "token").read_text()
        path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
        _, review = control_plane.call("POST", path, {"spec": {"namespace": namespace}}, token)
        return {
            right
            for rule in review["status"]["resourceRules"]
            for right in itertools.product(rule["verbs"], rule["resources"])
            if not right[1].startswith(("selfsubject", "clustertrustbundles"))  # everyone's
        }

    def reading(*resources):
        return set(itertools.product(["list", "watch"], resources))

    anywhere = reading("pods", "nodes", "resourceslices")
    assert allowed("gpu-regime", "gpu-regime") == anywhere | reading("leases")
    assert allowed("gpu-regime-clock-test", "ml") == anywhere
    for attribution, rights in (
        ({"source": "dcgm-exporter"}, reading("pods", "nodes")),
        ({"enabled": False}, reading("nodes")),
    ):
        release = "-".join(["rights", *attribution])
        control_plane.install(release, values={"podAttribution": attribution})
        assert allowed(f"{release}-gpu-regime", "ml", release) == rights
