import json
import re
import urllib.error
import urllib.request

import pytest

from gpu_regime.server.web import api
from gpu_regime.server.web.routes import node_routes
from tests.support import reports
from tests.support.components import ROOT
from tests.support.public_names import documented_api_keys, json_keys

# Objects whose keys are data, which the docs describe as a whole.
MAPS = (
    "gpus[].seconds",
    "gpus[].decode.phase_seconds",
    "gpus[].totals.throttled_seconds",
    "gpus[].totals.link_bytes",
    "gpus[].words",
)


def document(report):
    return json.loads(api.render(report))


def test_the_docs_list_every_key_and_no_other():
    assert json_keys(document(reports.after_clock_test()), maps=MAPS) == documented_api_keys()


def test_the_docs_list_every_notice():
    source = (ROOT / "exporter/gpu_regime/server/notices.py").read_text()
    table = (ROOT / "docs/reference/api.md").read_text().partition("\n## Notices")[2]
    raised = set(re.findall(r'Notice\(\s*"(\w+)"', source))
    ids = " ".join(re.findall(r"^\| (`.+?) \|", table, re.MULTILINE))
    assert set(re.findall(r"\w+", ids)) == raised


def test_every_gpu_has_the_same_keys_whatever_its_state():
    gpus = document(reports.troubled())["gpus"] + document(reports.demo())["gpus"]
    assert len({tuple(gpu) for gpu in gpus}) == 1


def test_the_regression_comes_with_its_figures_notice_and_advice():
    gpu = document(reports.demo())["gpus"][1]
    assert (gpu["regime"], gpu["cause"], gpu["advice"]["id"]) == ("latency", "gaps", "latency_gaps")
    assert gpu["decode"]["dram_active_ratio"] == pytest.approx(0.18, abs=0.01)
    assert gpu["decode"]["below_threshold"] is True
    assert [each["id"] for each in gpu["notices"]] == ["decode_low"]
    assert [each["between"] for each in gpu["disagreements"]] == [["counters", "arithmetic"]]


def test_every_low_confidence_has_a_reason_and_no_high_one_has():
    nodes = [document(each) for each in (reports.troubled(), reports.demo(), reports.demo(110))]
    found = {
        (gpu["confidence"], bool(gpu["confidence_reason"])) for n in nodes for gpu in n["gpus"]
    }
    assert found == {("high", False), ("low", True), (None, False)}


def test_the_timeline_is_in_unix_time_and_ends_now():
    node = document(reports.demo())
    first, last = node["gpus"][1]["timeline"]
    assert (first["regime"], last["regime"]) == ("memory", "latency")
    assert (first["end"], last["end"]) == (last["start"], node["time"])


def test_what_is_not_known_is_null_and_never_zero():
    parent, _, blind, lost, _ = document(reports.troubled())["gpus"]
    assert (parent["regime"], blind["regime"], lost["regime"]) == (None, "unknown", None)
    for gpu in (parent, blind, lost):
        assert gpu["dram_active_ratio"] is gpu["compute_active_ratio"] is gpu["advice"] is None
    assert blind["decode"]["below_threshold"] is None
    assert (lost["up"], lost["fault"], lost["nvml"]) == (False, "GPU is lost", None)


def test_only_the_pages_own_files_are_served_and_only_for_reading():
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with reports.Served(reports.demo()) as served:
        for path in ["/", *(each for each in node_routes(None) if each.startswith("/page/"))]:
            with opener.open(served.url + path) as reply:
                assert reply.read()
                assert reply.headers["X-Content-Type-Options"] == "nosniff"
                assert "script-src 'self';" in reply.headers["Content-Security-Policy"]
        refused = (
            ("/page/__init__.py", None, 404),
            ("/page/../api.py", None, 404),
            ("/", b"", 405),
        )
        for path, body, status in refused:
            with pytest.raises(urllib.error.HTTPError) as refusal:
                opener.open(served.url + path, body)
            with refusal.value as reply:
                assert reply.code == status
