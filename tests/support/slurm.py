"""A real slurmctld and slurmd with one node. They listen on every address, so they get a network
namespace that has only loopback.
"""

import contextlib
import os
import socket
import subprocess

import pytest

from tests.support.components import ROOT, program
from tests.support.waiting import LIMIT_SECONDS, wait_until

# Slurm counts a GPU for each device file, and a link to any device will do.
_DEVICES = ("/dev/null", "/dev/zero")
# With 127.0.0.1 alone, the resolver takes the host to have no IPv4 and finds no address.
_NETWORK = "ip link set lo up && ip address add 127.0.0.2/8 dev lo"


class Slurm:
    """Runs the project's prolog and epilog, which write to `mapping`."""

    def __init__(self, folder):
        self.mapping = folder / "jobs"
        self.proc = folder / "proc"  # stands in for /proc/driver/nvidia
        self._folder = folder
        self._env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
        self._stack = contextlib.ExitStack()
        self._inside = []

    def __enter__(self):
        with self._stack:
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, failure, *_):
        self._stack.close()
        if failure:
            print((self._folder / "log").read_text())  # noqa: T201 - pytest shows it

    def srun(self, *options):
        """Starts a job that runs until its input is closed. Gives its process, id and GPUs."""
        script = 'echo "$SLURM_JOB_ID $SLURM_STEP_GPUS"; cat'
        job = self._spawn("srun", *options, "sh", "-c", script, stdin=subprocess.PIPE)
        job_id, gpus = job.stdout.readline().split()
        return job, job_id, [int(each) for each in gpus.split(",")]

    def run(self, *command):
        return self._spawn(*command).communicate(timeout=LIMIT_SECONDS)[0]

    def _start(self):
        for name in ("slurmctld", "slurmd", "srun", "ip"):
            program(name)
        made = subprocess.run([program("unshare"), "--net", "sh", "-c", _NETWORK], check=False)
        if made.returncode:
            pytest.skip("Slurm needs a network namespace, which cannot be made here")
        self._write_config()
        holder = f"{_NETWORK} && echo ready && exec cat"
        namespace = self._spawn("unshare", "--net", "sh", "-c", holder, stdin=subprocess.PIPE)
        assert namespace.stdout.readline() == "ready\n"
        self._inside = [program("nsenter"), f"--target={namespace.pid}", "--net"]
        self._spawn("slurmctld", "-D")
        self._spawn("slurmd", "-D", "-N", "gpu-7")
        wait_until(lambda: self.run("sinfo", "--noheader", "--format=%T") == "idle\n", "the node")

    def _spawn(self, *command, stdin=subprocess.DEVNULL):
        with (self._folder / "log").open("a") as log:
            process = subprocess.Popen(
                [*self._inside, *command],
                env=self._env,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        return process

    def _write_config(self):
        folder = self._folder
        for name in ("jobs", "state", "spool"):
            (folder / name).mkdir(parents=True)
        for name in ("prolog", "epilog"):
            script = ROOT / "deploy" / "slurm" / f"{name}.sh"
            settings = f"JOB_MAPPING_DIR={self.mapping} NVIDIA_PROC_DIR={self.proc}"
            (folder / name).write_text(f"#!/bin/sh\n{settings} exec {script}\n")
            (folder / name).chmod(0o755)
        for minor, device in enumerate(_DEVICES):
            (folder / f"nvidia{minor}").symlink_to(device)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/nvidia[0-1]\n")
        (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={socket.gethostname().partition(".")[0]}(127.0.0.1)
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
GresTypes=gpu
Prolog={folder}/prolog
Epilog={folder}/epilog
NodeName=gpu-7 NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:{len(_DEVICES)}
PartitionName=all Nodes=ALL Default=YES
""")
