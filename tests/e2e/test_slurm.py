"""Jobs as owners, from a real Slurm and from dcgm-exporter's labels."""

from tests.standins.dcgm import FakeDcgm
from tests.standins.nvml import FakeDriver
from tests.support.daemon import Daemon
from tests.support.slurm import Slurm


def owners(metrics):
    """By GPU index."""
    return {
        int(each.labels["gpu"]): f"{each.labels['workload_namespace']}/{each.labels['workload']}"
        for each in metrics.series("workload_info")
        if each.labels.get("workload")
    }


def test_srun_puts_its_job_on_its_gpu_until_the_job_ends(tmp_path):
    with Slurm(tmp_path / "slurm") as slurm, FakeDriver(tmp_path, 2) as driver:
        # Slurm counts device files here, and their minor numbers run against the indexes.
        for index, gpu in enumerate(driver.gpus):
            gpu.set(minor=1 - index)
        config = {"interval": "200ms", "slurm": {"job_mapping_dir": str(slurm.mapping)}}
        with Daemon(tmp_path, config=config, env=driver.env) as daemon:
            first, first_id, (first_gpu,) = slurm.srun("--gres=gpu:1")
            # The second job's prolog can look the index up, as it does on a real node.
            for index, gpu in enumerate(driver.gpus):
                (slurm.proc / "gpus" / gpu.bus_id).mkdir(parents=True)
                information = f"Device Minor: \t {1 - index}\nGPU Excluded:\t No\n"
                (slurm.proc / "gpus" / gpu.bus_id / "information").write_text(information)
            _, second_id, (second_gpu,) = slurm.srun("--gres=gpu:1")
            second = {1 - second_gpu: f"slurm/{second_id}"}
            both = {1 - first_gpu: f"slurm/{first_id}"} | second
            written = {each.name for each in slurm.mapping.glob("[!.]*")}
            assert written == {f"nvidia{first_gpu}", str(1 - second_gpu)}
            metrics = daemon.wait_for(lambda m: owners(m) == both, "both jobs")
            named = {each.name for each in metrics.samples if "workload_namespace" in each.labels}
            assert named == {"gpu_regime_workload_info", "gpu_regime_pod_info"}

            first.stdin.close()
            daemon.wait_for(lambda m: owners(m) == second, "the first job to go")
            slurm.run("scancel", second_id)
            metrics = daemon.wait_for(lambda m: not owners(m), "the cancelled job to go")
            assert not metrics.series("pod_info")
            assert metrics.value("source_up", source="slurm") == 1


def test_with_no_scheduler_set_up_dcgm_exporters_labels_name_the_owners(tmp_path):
    with FakeDriver(tmp_path, 3) as driver, FakeDcgm() as dcgm:
        held = ['hpc_job="42"', 'namespace="ml",pod="chat-0"']
        held.append('namespace="slurm",pod="slurmd-0",hpc_job="43"')
        # No profiling counters, as on a GPU that has none.
        dcgm.page = "".join(
            f'DCGM_FI_DEV_FB_USED{{UUID="{gpu.uuid}",{labels}}} 1\n'
            for gpu, labels in zip(driver.gpus, held, strict=True)
        ).encode()
        config = {"interval": "200ms", "dcgm": {"url": dcgm.url, "refresh": "2s"}}
        with Daemon(tmp_path, config=config, env=driver.env) as daemon:
            metrics = daemon.wait_for(owners, "the jobs")
            assert owners(metrics) == {0: "slurm/42", 1: "ml/chat", 2: "slurm/43"}
            assert metrics.value("pod_info", gpu=1, workload_pod="chat-0") == 1
            dcgm.status = 500
            daemon.wait_for(lambda m: not m.series("pod_info"), "owners that may be stale to go")
