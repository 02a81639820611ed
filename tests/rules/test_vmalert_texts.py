"""vmalert drops an alert whose text fails, and its replay mode never tries the text."""

import time

from tests.support.prometheus import Alertmanager, VictoriaMetrics, Vmalert, shipped_rules
from tests.support.waiting import LIMIT_SECONDS

LABELS = {"job": "gpus", "node": "a", "workload": "chat", "gpu_model": "H100", "threshold": "0.7"}
RECORDED = {
    'gpu_regime_workload_slower_info{%s,reason="more bytes",first_step="Check the dtype."}': 1,
    "gpu_regime_fleet_stale{%s}": 1,
    'gpu:gpu_regime_owner:info{%s,uuid="GPU-0"}': 1,
}


def test_every_alert_is_delivered_with_its_text_though_optional_labels_are_missing(tmp_path):
    matchers = ",".join(f'{name}="{value}"' for name, value in LABELS.items())
    alerts = [
        rule | {"expr": "fault", "for": "0s"}
        for group in shipped_rules()["groups"]
        for rule in group["rules"]
        if "alert" in rule
    ]
    rules = {"groups": [{"name": "all", "interval": "1s", "rules": alerts}]}
    at = int(time.time() - 60) * 1000
    samples = RECORDED | {"fault{%s}": 0.5}
    page = "".join(f"{series % matchers} {value} {at}\n" for series, value in samples.items())
    with VictoriaMetrics(tmp_path / "data") as data, Alertmanager(tmp_path / "hook") as hook:
        data.post("api/v1/import/prometheus", page.encode())
        data.flush()
        with Vmalert(tmp_path / "ruler", rules, data, hook):
            heard = [hook.received.get(timeout=LIMIT_SECONDS) for _ in alerts]
    texts = {each["labels"]["alertname"]: each["annotations"]["description"] for each in heard}
    assert texts.keys() == {rule["alert"] for rule in alerts}
    assert "Cause: more bytes. Check the dtype." in texts["GpuDecodeSlower"]
    assert "It cannot read Prometheus" in texts["GpuRegimeFleetDown"]
    assert "Recent workloads there: chat." in texts["GpuLost"]
    links = {each["annotations"].get("dashboard_url") for each in heard}
    assert links == {None, "http://localhost:10941/?cluster=&namespace=&workload=chat"}
