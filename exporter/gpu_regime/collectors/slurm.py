"""Slurm jobs as the owners of GPUs, from the job mapping folder that dcgm-exporter also reads.

The folder has a file for each GPU, with one job id on each line. It is named by the GPU's index
(`2`, or `2.1` for a MIG instance), or by its device file (`nvidia2`).
"""

import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import structlog

from gpu_regime.core.cluster import MOST_OWNERS_OF_A_GPU, ClusterView, job_workload
from gpu_regime.core.gpus import Gpu, GpuSelector
from gpu_regime.core.selectors import selector_of
from gpu_regime.system.blocking import in_thread
from gpu_regime.system.clock import Clock, Stopwatch

log = structlog.get_logger()

POLL_SECONDS = 1.0
_READ_SECONDS = 5.0
_LARGEST_FILE_BYTES = 16 << 10
_FILE_NAME = re.compile(r"(?:nvidia)?\d{1,4}(?:\.\d{1,4})?", re.ASCII)
# Slurm's 1234, 1234_7 and 1234+1, and the 1234[7].server of other schedulers.
_JOB_ID = re.compile(r"\d[\w.+\[\]-]{0,63}", re.ASCII)
_IGNORED = "a job mapping file is ignored"


class _File(NamedTuple):
    job_ids: list[str]
    ends_in_newline: bool


class JobMapping:
    def __init__(self, folder: str, clock: Clock) -> None:
        self._folder = folder
        self._clock = clock
        self._stopwatch = Stopwatch()
        self._files: dict[str, _File] = {}  # by name
        self._jobs: dict[str, list[str]] = {}  # by file name
        self._faults: list[str] | None = None  # None before the first read

    async def run(self) -> None:
        while True:
            await self.read()
            await self._clock.sleep(POLL_SECONDS)

    async def read(self) -> None:
        try:
            with self._stopwatch:
                files, self._faults = await in_thread(_READ_SECONDS, _read_folder, self._folder)
        except OSError as error:
            cause = error.strerror or f"no answer within {_READ_SECONDS:g} s"
            files = {}
            self._faults = [f"cannot read the job mapping folder: {self._folder}: {cause}"]
        self._jobs = {name: file.job_ids for name, file in files.items()}
        for name, file in files.items():
            path, is_new = f"{self._folder}/{name}", file != self._files.get(name)
            if is_new and not file.job_ids:
                log.info("job mapping file is empty, so its GPU has no job", file=path)
            elif is_new and not file.ends_in_newline:
                # Some prologs write no newline, so the id counts once the file stays as it is.
                log.info("job mapping file may be half written, and is read again", file=path)
                self._jobs[name] = file.job_ids[:-1]
        self._files = files

    def read_seconds(self) -> dict[str, float | None]:
        return {"slurm": self._stopwatch.seconds}

    def view(self, gpus: Sequence[Gpu]) -> ClusterView:
        if self._faults is None:
            return ClusterView()
        faults = list(self._faults)
        named = {f"nvidia{gpu.minor}": gpu for gpu in gpus} | {str(gpu.index): gpu for gpu in gpus}
        held: dict[str, list[GpuSelector]] = {}  # by job
        for name, ids in self._jobs.items():
            number, _, instance = name.partition(".")
            # The driver may have lost that GPU, or not have answered yet. Other checks report it.
            gpu = named.get(str(int(number)) if number.isdecimal() else number)
            if not ids or gpu is None:
                continue
            if gpu.mig_enabled == bool(instance):
                selector = selector_of(gpu.index, int(instance) if instance else None)
                for job in ids:
                    held.setdefault(job, []).append(selector)
            else:
                cause = "is not under MIG" if instance else "is under MIG: name the instance too"
                faults.append(f"{_IGNORED}: {self._folder}/{name}: GPU {number} {cause}")
        more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
        jobs = tuple(job_workload(job, tuple(dict.fromkeys(held[job]))) for job in sorted(held))
        return ClusterView(jobs, source_faults={"slurm": faults[0] + more if faults else None})


def _read_folder(folder: str) -> tuple[dict[str, _File], list[str]]:
    """The good files by name, and what is wrong with the others."""
    files, faults = {}, []
    for path in sorted(x for x in Path(folder).iterdir() if _FILE_NAME.fullmatch(x.name)):
        try:
            files[path.name] = _read_file(path)
        except FileNotFoundError:
            continue  # its job has just ended
        except (OSError, ValueError) as error:
            faults.append(f"{_IGNORED}: {path}: {getattr(error, 'strerror', error)}")
    return files, faults


def _read_file(path: Path) -> _File:
    """One bad line spoils the file, since it may have been a job's."""
    # Without O_NONBLOCK, opening a named pipe would wait for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise ValueError("it is not a regular file")
        content = os.read(descriptor, _LARGEST_FILE_BYTES + 1)
    finally:
        os.close(descriptor)
    if len(content) > _LARGEST_FILE_BYTES:
        raise ValueError(f"it is over the limit of {_LARGEST_FILE_BYTES} bytes")
    lines = [line.strip() for line in content.decode("utf-8-sig", "replace").splitlines()]
    for number, line in enumerate(lines, 1):
        if line and not _JOB_ID.fullmatch(line):
            raise ValueError(f"line {number} is not a job id")
    ids = list(dict.fromkeys(filter(None, lines)))
    if len(ids) > MOST_OWNERS_OF_A_GPU:
        raise ValueError(f"it lists over {MOST_OWNERS_OF_A_GPU} jobs: does the epilog run?")
    return _File(ids, content.endswith(b"\n"))
