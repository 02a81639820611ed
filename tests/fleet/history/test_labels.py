"""The shapes that real scrape configs give series, each on a GPU of its own in one real server."""

import json
import subprocess

import pytest

from gpu_regime.core.signals import SIGNAL_NAMED
from tests.support.components import GPU_REGIME
from tests.support.history import SERVERS, START, holding, new_series, report_on, rows_of

pytestmark = pytest.mark.xdist_group("report_labels")

END = START + 3600
DECODE = {"graphics": 0.97, "dram": 0.8, "tensor": 0.1}
GEMM = {"graphics": 0.99, "dram": 0.2, "tensor": 0.9}
IDLE = {"graphics": 0, "dram": 0, "tensor": 0}
TOKENS_PER_SECOND = 800


def build():
    series = new_series()

    def gpu(uuid, work, *, minutes=(0, 60), spelling=-1, late=0, **labels):
        labels = {"UUID": uuid, "gpu": "0", "Hostname": f"node-{uuid}", "cluster": "eu"} | labels
        times = range(START + 60 * minutes[0] + 30 + late, START + 60 * minutes[1] + 1, 30)
        for signal, value in work.items():
            name = f"DCGM_FI_{SIGNAL_NAMED[signal].dcgm[spelling]}"
            series[name, tuple(labels.items())] += [(at, value) for at in times]

    def engine(restart=END + 1, late=0, **labels):
        labels = tuple(({"cluster": "eu", "engine": "0", "model_name": "m"} | labels).items())
        rates = {
            "generation_tokens_total": TOKENS_PER_SECOND,
            "iteration_tokens_total_count": TOKENS_PER_SECOND / 8,
            "inter_token_latency_seconds_count": TOKENS_PER_SECOND,
            "inter_token_latency_seconds_sum": 8,
            "prompt_tokens_total": 0,
        }
        for at in range(START + late, END + 1, 15):
            series["vllm:num_requests_running", labels].append((at, 8))
            for name, rate in rates.items():
                age = at - (restart - 15 if at >= restart else START)
                series[f"vllm:{name}", labels].append((at, rate * age))

    def known(metric, **labels):
        labels |= {"cluster": "eu", "namespace": "ml", "owner_is_controller": "true"}
        series[metric, tuple(labels.items())] += [(at, 1) for at in range(START, END, 60)]

    gpu("a", DECODE, spelling=0, namespace="ml", pod="new-names-0")
    for late, replica in enumerate("AB"):
        gpu("b", DECODE, late=7 * late, namespace="ml", pod="doubled-0", ha_copy=replica)
        engine(late=7 * late, namespace="ml", pod="doubled-0", ha_copy=replica)
    gpu("c", DECODE, namespace="ml", pod="restarted-0")
    engine(restart=START + 1800, namespace="ml", pod="restarted-0")
    for rank in "01":
        gpu(f"d{rank}", DECODE, namespace="ml", pod="wide-0", Hostname="node-d", gpu=rank)
        engine(namespace="ml", pod="wide-0", engine=rank, instance=f"wide:800{rank}")
    gpu("e", GEMM, minutes=(0, 20), hpc_job="4711")
    gpu("e", IDLE, minutes=(20, 30))
    gpu("e", DECODE, minutes=(30, 60), hpc_job="4712")
    gpu("f", GEMM, minutes=(0, 30), namespace="ml", pod="gone-0")
    gpu("g", GEMM, namespace="ml", pod="twin-0")
    gpu("g", IDLE, namespace="ml", pod="twin-0", cluster="us")
    gpu("h", GEMM)
    gpu("i", GEMM, namespace="ml", pod="misleading-7d9f8b6c5d-x2k4p")
    known(
        "kube_pod_owner",
        pod="misleading-7d9f8b6c5d-x2k4p",
        owner_kind="ReplicaSet",
        owner_name="real-r2",
    )
    known("kube_replicaset_owner", replicaset="real-r2", owner_kind="Deployment", owner_name="real")
    for pod, owner in (("group-0", "group"), ("group-0-1", "group-0")):
        gpu(f"j-{pod}", GEMM, namespace="ml", pod=pod)
        known("kube_pod_owner", pod=pod, owner_kind="StatefulSet", owner_name=owner)
    gpu("k", GEMM | {"dram": 9.223372036854775e18}, namespace="ml", pod="blank-0")
    exporter = {"job": "gpus", "namespace": "monitoring", "container": "metrics"}
    gpu("l", GEMM, pod="gpu-stats-x2k4p", exported_namespace="ml", exported_pod="x-0", **exporter)
    gpu("m", GEMM, pod="gpu-stats-b7kq2", **exporter)
    return series


@pytest.fixture(scope="module", params=SERVERS)
def url(request, tmp_path_factory):
    with holding(request.param, tmp_path_factory.mktemp("labels"), build()) as address:
        yield address


@pytest.fixture(scope="module")
def rows(url):
    report = report_on(url, START, END, "--selector", "cluster=eu")
    return {workload: row for (_, workload), row in rows_of(report).items()} | {None: report}


def near(value):
    return pytest.approx(value, rel=0.03)


def test_dcgms_new_names_are_read(rows):
    assert (rows["new-names"]["regime"], rows["new-names"]["gpu_hours"]) == ("memory", near(1))


@pytest.mark.parametrize(("name", "gpus"), [("doubled", 1), ("restarted", 1), ("wide", 2)])
def test_replicas_restarts_and_ranks_count_once(rows, name, gpus):
    assert rows[name]["gpu_hours"] == near(gpus)
    assert rows[name]["tokens_per_gpu_hour"] == near(3600 * TOKENS_PER_SECOND)
    assert rows[name]["token_seconds"] == near(0.01)
    assert rows[name]["decode_dram_active_ratio"] == near(0.8)


def test_a_gpu_that_changes_owner_is_divided_between_its_jobs(rows):
    found = [(rows[job]["namespace"], rows[job]["regime"]) for job in ("4711", "4712")]
    assert found == [("slurm", "compute"), ("slurm", "memory")]
    minutes = [60 * rows[job]["gpu_hours"] for job in ("4711", "4712")]
    minutes.append(60 * rows[None]["unallocated_gpu_hours"])
    assert minutes == pytest.approx([20, 30, 10], abs=0.6)


def test_a_gpu_that_has_gone_is_not_counted(rows):
    assert rows["gone"]["gpu_hours"] == near(0.5)


def test_work_with_no_owner_is_not_unallocated(rows):
    assert (rows["node-h"]["namespace"], rows["node-h"]["gpu_hours"]) == ("(no owner)", near(1))


def test_the_exporters_own_pod_is_no_owner_whatever_it_is_called(rows):
    assert {"x", "node-m"} <= rows.keys()
    assert "gpu-stats" not in rows


def test_kube_state_metrics_outranks_the_pods_name(rows):
    assert [each["revision"] for each in rows["real"]["revisions"]] == ["r2"]
    assert rows["group"]["gpu_hours"] == near(2)


def test_dcgms_mark_for_no_value_is_not_a_value(rows):
    assert (rows["blank"]["regime"], rows["blank"]["confidence"]) == ("compute", "low")


def test_clusters_stay_apart(url):
    twins = [row for row in report_on(url, START, END)["workloads"] if row["workload"] == "twin"]
    assert [(row["cluster"], row["regime"]) for row in twins] == [("us", "idle"), ("eu", "compute")]


@pytest.mark.parametrize(
    ("path", "arguments", "says"),
    [
        ("", ["--since", "1h"], "give a longer --since"),
        ("", ["--until", str(END), "--selector", "cluster=mars"], "Check --selector"),
        ("/wrong", [], "path prefix"),
    ],
)
def test_bad_input_exits_2_with_the_next_step(url, path, arguments, says):
    command = [GPU_REGIME, "report", "--prometheus", url + path, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert says in done.stderr


def test_queries_are_split_to_fit_a_real_limit(tmp_path):
    with holding("prometheus", tmp_path, build(), "--query.max-samples=700") as address:
        report = report_on(address, START, END)
    assert not report["partial"], json.dumps(report["data_gaps"])
    assert rows_of(report)["ml", "doubled"]["gpu_hours"] == near(1)
