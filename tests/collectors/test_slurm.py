"""The job mapping folder: as our prolog and epilog write it, and as it can go wrong."""

import os
import subprocess

import pytest
from structlog.testing import capture_logs

from gpu_regime.collectors.slurm import JobMapping
from gpu_regime.core.cluster import MOST_OWNERS_OF_A_GPU
from gpu_regime.core.gpus import Gpu, MigInstance
from gpu_regime.core.selectors import select
from gpu_regime.system.clock import Clock
from tests.support.components import ROOT

GPUS = (
    Gpu("GPU-0", 0),
    Gpu("GPU-1", 1),
    Gpu("GPU-2", 2, mig_enabled=True, mig_instances=(MigInstance(1), MigInstance(2))),
)


@pytest.fixture
def read(tmp_path):
    mapping = JobMapping(str(tmp_path), Clock())

    async def read():
        """Each job's GPUs as (UUID, instance), and the fault."""
        await mapping.read()
        view = mapping.view(GPUS)
        jobs = {each.name: select(each.gpus, GPUS) for each in view.workloads}
        return jobs, view.source_faults["slurm"]

    return read


def start(script, folder, job, gpus=""):
    env = {"JOB_MAPPING_DIR": str(folder), "SLURM_JOB_ID": str(job), "SLURM_JOB_GPUS": gpus}
    return subprocess.Popen([ROOT / "deploy" / "slurm" / f"{script}.sh"], env=env)


async def test_jobs_that_start_and_end_at_once_lose_no_other_job(tmp_path, read):
    assert not any(each.wait() for each in [start("prolog", tmp_path, n, "0,1") for n in range(20)])
    changes = [start("epilog", tmp_path, n) for n in range(20) if n != 11]
    changes += [start("prolog", tmp_path, 111, "1"), start("prolog", tmp_path, 11, "0")]
    assert not any(each.wait() for each in changes)
    both = [("GPU-0", None), ("GPU-1", None)]
    assert await read() == ({"11": both, "111": both[1:]}, None)
    assert (tmp_path / "0").read_text() == "11\n"
    assert not any(start("epilog", tmp_path, job).wait() for job in (11, 111))
    assert [each.name for each in tmp_path.iterdir()] == [".lock"]


def test_a_folder_that_cannot_be_written_does_not_drain_the_node(tmp_path):
    (tmp_path / "file").touch()
    for script in ("prolog", "epilog"):
        assert start(script, tmp_path / "file" / "jobs", 1, "0").wait() == 0


async def test_a_mig_instance_is_named_by_its_gpu_and_its_id(tmp_path, read):
    (tmp_path / "2.2").write_bytes(b"\xef\xbb\xbf 7_1 \r\n\r\n")
    (tmp_path / "README").write_text("not a mapping file")
    assert await read() == ({"7_1": [("GPU-2", 2)]}, None)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("1", lambda path: path.write_bytes(b"8\n\xff\x00\n"), "line 2 is not a job id"),
        ("1", lambda path: path.write_text('8"} 1\n'), "line 1 is not a job id"),
        ("1", lambda path: path.write_text("8\n" * 10_000), "over the limit"),
        (
            "1",
            lambda path: path.write_text("\n".join(map(str, range(MOST_OWNERS_OF_A_GPU + 1)))),
            "does the epilog run?",
        ),
        ("1", os.mkfifo, "not a regular file"),
        ("1", os.mkdir, "not a regular file"),
        ("2", lambda path: path.write_text("8\n"), "GPU 2 is under MIG"),
        ("1.1", lambda path: path.write_text("8\n"), "GPU 1 is not under MIG"),
    ],
)
async def test_a_bad_file_costs_only_its_gpus_job_and_is_named(tmp_path, read, name, write, cause):
    (tmp_path / "0").write_text("7\n")
    write(tmp_path / name)
    jobs, fault = await read()
    assert jobs == {"7": [("GPU-0", None)]}
    assert f"{tmp_path / name}: " in fault
    assert cause in fault


async def test_an_empty_file_means_no_job_and_is_logged_once(tmp_path, read):
    (tmp_path / "0").touch()
    with capture_logs() as logs:
        assert await read() == await read() == ({}, None)
    assert [each["file"] for each in logs] == [str(tmp_path / "0")]


async def test_half_an_id_is_never_shown_and_one_with_no_newline_counts_once_it_stays(
    tmp_path, read
):
    with capture_logs() as logs:
        for text in ("7\n12", "7\n1234"):
            (tmp_path / "0").write_text(text)
            assert list((await read())[0]) == ["7"]
    assert "half written" in logs[0]["event"]
    assert list((await read())[0]) == ["1234", "7"]


async def test_a_folder_that_goes_takes_its_jobs_and_is_named(tmp_path, read):
    (tmp_path / "0").write_text("7\n")
    await read()
    (tmp_path / "0").unlink()
    tmp_path.rmdir()
    jobs, fault = await read()
    assert not jobs
    assert fault.endswith(f"{tmp_path}: No such file or directory")
