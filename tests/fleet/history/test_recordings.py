"""`report` on what real GPUs and a real vLLM gave, loaded into a real Prometheus."""

import json
import math

import pytest
from msgspec.structs import asdict

from gpu_regime.collectors.engines.readers import READERS
from gpu_regime.collectors.metrics_parser import Picker
from gpu_regime.core.gpus import GpuKey
from gpu_regime.core.signals import SIGNAL_NAMED
from gpu_regime.files.summary import analyze
from tests.support.components import recordings
from tests.support.history import START, holding, new_series, report_on, rows_of, run_report
from tests.support.logs import play
from tests.vllm import captures, truth

pytestmark = pytest.mark.xdist_group("telemetry")

TRAFFIC = ("chat", "chat-4x-slower", "long-decodes", "two-ranks-chat", "four-api-servers")


def add_log(series, path, interval):
    """As dcgm-exporter would have exported it, with a pod on each GPU."""
    zero = None
    for observation, _ in play(str(path), sample_interval_seconds=interval).ticks:
        zero = observation.at if zero is None else zero
        gpus = {gpu.uuid: gpu for gpu in observation.nvml.gpus}
        found = [(each.key, each.counters) for each in observation.dcgm]
        for each in observation.nvml.samples:
            found += [(GpuKey(each.uuid), record) for record in (each, each.gpm, each.links)]
            found += [(GpuKey(each.uuid, number), mig) for number, mig in each.mig_gpm.items()]
        for key, record in found:
            gpu, instance = gpus[key.uuid], key.gpu_instance_id
            labels = {"UUID": f"{path.name}-{gpu.index}", "namespace": path.name}
            labels |= {"pod": f"gpu{gpu.index}.{instance}", "modelName": gpu.name or ""}
            labels |= {} if instance is None else {"GPU_I_ID": str(instance)}
            for name, value in asdict(record).items() if record else ():
                if (signal := SIGNAL_NAMED.get(name)) and value is not None:
                    point = (round(START + 1 + observation.at - zero, 3), value / signal.dcgm_scale)
                    series[f"DCGM_FI_{signal.dcgm[-1]}", tuple(labels.items())].append(point)


def test_real_gpus_get_the_labels_that_analyze_gives_them(tmp_path):
    folder, series, expected = recordings("telemetry"), new_series(), {}
    for entry in json.loads((folder / "manifest.json").read_text()):
        if not entry["file"].endswith(".engine.csv"):
            path, interval = folder / entry["file"], entry.get("interval_s")
            add_log(series, path, interval)
            for each in analyze([str(path)], interval)[0].gpus:
                if each.verdict.source:
                    pod = f"gpu{each.gpu.index}.{each.gpu_instance_id}"
                    expected[path.name, pod] = each.verdict.regime
    end = math.ceil(max(points[-1][0] for points in series.values()))
    with holding("prometheus", tmp_path, series) as url:
        rows = rows_of(report_on(url, START, end))
    assert len(expected) > 50
    # Its DRAM activity wavers around 40%, where only the hysteresis of a live label decides.
    wavering = "h200_vllm_qwen35b-a3b_c64.dcgmi.txt", "gpu0.None"
    assert rows[wavering]["regime"] in (expected.pop(wavering), "memory")
    assert {key: rows[key]["regime"] for key in expected} == expected


def test_247_real_gpus_fit_one_screen(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    paths = sorted(recordings("fleet").glob("fleet-247-*.csv"))
    lines = run_report(*paths).splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 120
    assert "247 GPUs, 128 idle" in lines[1]
    assert not any("GPU-hours" in line or "GPU-seconds" in line for line in lines[:5])
    report = json.loads(run_report(*paths, "--json"))
    assert report["gpu_hours"] * 3600 / (report["end"] - report["start"]) == pytest.approx(
        247, rel=0.01
    )


def test_a_real_vllms_pages_give_its_own_step_logs_figures(tmp_path):
    """Scraped every 5 s, since the captures are short. The GPU's readings are assumed."""
    series, actual = new_series(), {}
    picker = Picker(name for each in READERS[0].figures().values() for name in each.names)
    for name in TRAFFIC:
        pages, ranks = captures.load(name)
        pod, before = (("namespace", "ml"), ("pod", f"{name}-0")), -1
        for at, page in pages[::5]:
            for metric, found in picker.pick(page.encode()).items():
                for labels, value in found:
                    series[metric, (*labels.items(), *pod)].append((round(START + at), value))
            for number, rank in enumerate(ranks if at else ()):
                gpu = (("UUID", f"{name}-{number}"), *pod)
                dram = truth.between([rank], before, at).gpu_dram
                series["DCGM_FI_PROF_DRAM_ACTIVE", gpu].append((round(START + at), dram))
            before = at
        actual[name] = truth.between(ranks, 0, before)
    with holding("prometheus", tmp_path, series) as url:
        rows = rows_of(report_on(url, START, START + 30))
    for name, each in actual.items():
        row = rows["ml", name]
        assert row["tokens_per_gpu_hour"] == pytest.approx(120 * each.tokens, rel=0.05), name
        assert row["token_seconds"] == pytest.approx(each.step_seconds, rel=0.1), name
        assert row["decode_dram_active_ratio"] == pytest.approx(each.decode_dram, abs=0.05), name
