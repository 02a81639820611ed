"""`workloads:`, from the chart's values to the threshold that the rules read."""

import pytest
import yaml

from gpu_regime.core.errors import InputError
from gpu_regime.files.recording.format import TickEncoder, header_line, read_recording
from gpu_regime.server.config.config_file import load
from tests.support import chart
from tests.support.daemon import Daemon
from tests.support.demo import demo_observations
from tests.support.waiting import wait_until

ENTRIES = [{"namespace": "inference", "model": "*-70b", "threshold": "45%"}]


def config_file(folder, text):
    (folder / "config.yaml").write_text(text)
    return str(folder / "config.yaml")


def test_the_chart_passes_them_on_and_restarts_no_pod(tmp_path):
    plain, changed = chart.render(), chart.render(values={"workloads": ENTRIES})
    assert changed["DaemonSet", "gpu-regime"] == plain["DaemonSet", "gpu-regime"]
    text = changed["ConfigMap", "gpu-regime"]["data"]["config.yaml"]
    (entry,) = load(config_file(tmp_path, text)).settings.workloads
    assert (entry.model, entry.threshold) == ("*-70b", 0.45)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"threshold": "45%"}, "give a namespace, a workload or a model"),
        ({"workload": "chat"}, "give a threshold"),
        ({"workload": "chat", "threshold": 45}, "threshold"),
        ({"name": "chat", "threshold": 0.4}, "unknown key"),
    ],
)
def test_the_config_and_the_chart_refuse_a_bad_entry(entry, cause, tmp_path):
    values = {"workloads": [entry]}
    with pytest.raises(InputError, match=cause):
        load(config_file(tmp_path, yaml.safe_dump(values)))
    assert "workloads" in chart.helm("template", "x", chart.CHART, values=values).stderr


def test_a_recording_keeps_them(tmp_path):
    settings = load(config_file(tmp_path, yaml.safe_dump({"workloads": ENTRIES}))).settings
    lines = [header_line(settings), TickEncoder().line(demo_observations(1)[0])]
    ((_, kept),) = read_recording("file", [line.decode() for line in lines])
    assert kept.workloads == settings.workloads


def test_a_running_daemon_takes_up_a_new_threshold(tmp_path):
    def thresholds():
        return [daemon.metrics().value("decode_dram_threshold_ratio", gpu=n) for n in (0, 5)]

    with Daemon(tmp_path, "--demo", config={"interval": "200ms"}) as daemon:
        wait_until(lambda: thresholds() == [0.7, 0.7], "the default")
        daemon.write_config({"interval": "200ms", "workloads": ENTRIES})
        wait_until(lambda: thresholds() == [0.7, 0.45], "the new threshold")
