"""Reads logs and recordings as a history. Each keeps its own time."""

import math
import os
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from gpu_regime.core.errors import InputError
from gpu_regime.core.gpus import GpuKey
from gpu_regime.core.profile import totals as read
from gpu_regime.core.profile.profiler import Profiler
from gpu_regime.core.profile.records import Part, Profile, ProfileKey, Sums
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.roofline.models import Deployment
from gpu_regime.core.sums import scaled
from gpu_regime.files.logs.observations import MADE_UP_UUID_PREFIX
from gpu_regime.files.played import Played, play_all
from gpu_regime.fleet.curve.load import Replica, WorkloadKey
from gpu_regime.fleet.history.holders import over
from gpu_regime.fleet.history.known_models import deployments_in, mean_steps
from gpu_regime.fleet.history.ledger import Account, Holder, Sum, Timeline, WorkloadId
from gpu_regime.fleet.history.reader import Progress
from gpu_regime.fleet.history.records import (
    EARLIEST_DATE,
    DataGap,
    History,
    Host,
    Presence,
    period_for,
)
from gpu_regime.fleet.prometheus.target import TimeRange
from gpu_regime.fleet.serving.reader import WINDOW_SECONDS
from gpu_regime.fleet.serving.recorded import RecordedReplicas
from gpu_regime.system.textfiles import display_name

_MOST_PERIODS = 192
# A snapshot costs several ticks' time, and models change only with a revision.
_MODELS_EVERY_TICKS = 10

# By UUID, the times that earlier files have of each GPU.
_Counted = dict[str, list[TimeRange]]


def read_files(
    paths: Sequence[str],
    span: TimeRange | None,
    progress: Progress,
    sample_interval_seconds: float | None = None,
    columns: str | None = None,
) -> History:
    paths = list({_identity(path): path for path in reversed(paths)}.values())[::-1]
    names = Counter(Path(path).name for path in paths)
    opened = play_all(
        paths,
        sample_interval_seconds=sample_interval_seconds,
        progress=lambda position, size: progress(position / size) if size else None,
        columns=columns,
    )
    logs, notes = list[History](), list[DataGap]()
    counted: _Counted = {}
    for played in opened:
        # Where two files share a name, only their folders tell them apart.
        name = Path(played.name).name
        log, repeats = _read(played, played.name if names[name] > 1 else name, span, counted)
        if log and any(_is_copy(log, each) for each in logs):
            log, repeats = None, True
        logs += [log] if log else []
        repeated = ["what an earlier file has of the same GPUs and times is left out"] * repeats
        notes += (DataGap("file_note", f"{played.name}: {x}") for x in (*played.notes(), *repeated))
    if not logs:
        within = " within --since and --until" if span else ""
        raise InputError(f"{', '.join(map(display_name, paths))}: no samples of any GPU{within}")
    # One reading holds no duration, so beside longer logs it gives only its counts of GPUs.
    lasting = [each for each in logs if not each.is_snapshot] or logs
    timed = [each for each in lasting if each.start >= EARLIEST_DATE] or lasting
    start, end = min(each.start for each in timed), max(each.end for each in timed)
    replicas: dict[WorkloadKey, list[Replica]] = {}
    presence: dict[WorkloadId, Presence] = {}
    for log in logs:
        for key, some in log.replicas.items():
            replicas.setdefault(key, []).extend(some)
        for workload, seconds in log.presence.items():
            presence[workload] = max(presence.get(workload, seconds), seconds)
    return History(
        source=logs[0].source if len(paths) == 1 else f"{len(paths)} files",
        accounts=[account for each in lasting for account in each.accounts],
        start=start,
        end=end,
        period_seconds=period_for(end - start, max(each.period_seconds for each in timed)),
        covered_seconds=_covered_seconds(timed),
        gpus=len(counted) + sum(each.gpus - each.known_gpus for each in logs),
        presence=presence,
        replicas=replicas,
        mean_steps={key: step for each in logs for key, step in each.mean_steps.items()},
        gaps=tuple(notes),
        logs=tuple(logs),
    )


def _identity(path: str) -> object:
    """The same for every name of one file."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path would read "" as the current folder
    except OSError:
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else path


def _is_copy(log: History, other: History) -> bool:
    """Two hosts can have the same steady readings, but never the same ups and downs of power."""
    if (log.start, log.end, log.hosts) != (other.start, other.end, other.hosts) or log.known_gpus:
        return False
    own, others = (Timeline.joined(x.timeline for x in each.accounts) for each in (log, other))
    watts = over(own[Sum.JOULES], own.seconds)
    return np.array_equal(own.values, others.values) and not np.allclose(watts, watts[:1])


def _covered_seconds(logs: list[History]) -> float:
    seconds, reached = 0.0, -math.inf
    for log in sorted(logs, key=lambda each: each.start):
        seconds += min(max(log.end - max(log.start, reached), 0), log.covered_seconds)
        reached = max(reached, log.end)
    return seconds


def _read(
    played: Played, place: str, span: TimeRange | None, counted: _Counted
) -> tuple[History | None, bool]:
    """The file's history, and whether it repeats an earlier file."""
    profiler, windows = None, RecordedReplicas(WINDOW_SECONDS)
    start, end, ticks, covered, repeats = math.inf, -math.inf, 0, 0.0, False
    deployments: dict[ProfileKey, Deployment] = {}
    for observation, settings in played.ticks:
        at, nvml = observation.wall_time, observation.nvml
        if span and at < EARLIEST_DATE:
            deque(played.ticks, maxlen=0)  # the notes are complete once all is read
            causes = "".join(f"; {note}" for note in played.notes())
            raise InputError(f"{played.name} has no usable date for --since and --until{causes}")
        if span and not span.start <= at <= span.end:
            continue
        if counted and (
            known := {
                gpu.uuid
                for gpu in nvml.gpus
                if any(first <= at < last for first, last in counted.get(gpu.uuid, ()))
                and at >= EARLIEST_DATE
            }
        ):
            repeats = True
            if len(known) == len(nvml.gpus):
                continue
            gpus = tuple(each for each in nvml.gpus if each.uuid not in known)
            observation = replace(observation, nvml=replace(nvml, gpus=gpus))  # noqa: PLW2901
        if profiler is None:
            profiler = Profiler(
                by_gpu=True, period_seconds=float(settings.interval), most_periods=_MOST_PERIODS
            )
        profiler.add(observation, settings)
        windows.add(profiler.pipeline, observation)
        if ticks % _MODELS_EVERY_TICKS == 0 and any(each.model for each in observation.engines):
            deployments |= deployments_in(profiler.pipeline.snapshot())
        slots = profiler.pipeline.slots.values()
        covered += max((slot.judged_seconds or 0.0 for slot in slots), default=0.0)
        start, end, ticks = min(start, at), max(end, at + settings.interval), ticks + 1
    if profiler is None or not (profile := profiler.profile()).parts:
        return None, repeats

    idle = {
        gpu: read.main_regime(sums) is Regime.IDLE
        for gpu, sums in read.grouped(profile, lambda part: part.gpu).items()
        if gpu
    }
    hosts: dict[str | None, dict[str, bool]] = {}
    for gpu, is_idle in idle.items():
        # A GPU with MIG is idle only if all of its instances are.
        of_host = hosts.setdefault(profiler.gpus[gpu].node, {})
        of_host[gpu.uuid] = of_host.get(gpu.uuid, True) and is_idle
    real = {gpu.uuid for gpu in idle if not gpu.uuid.startswith(MADE_UP_UUID_PREFIX)}
    for uuid in real:
        counted.setdefault(uuid, []).append(TimeRange(start, end))
    times, fine = TimeRange(start, end), profiler.period_seconds or 1.0
    period = period_for(end - start, fine)
    accounts = _accounts(profiler, profile, idle, place, times, period)
    history = History(
        source=played.name,
        accounts=accounts,
        start=start,
        end=end,
        period_seconds=period,
        covered_seconds=min(covered, end - start),
        gpus=sum(map(len, hosts.values())),
        known_gpus=len(real),
        presence=_presence(profiler, profile, place),
        replicas=windows.replicas(WINDOW_SECONDS),
        mean_steps=mean_steps(profile, deployments),
        hosts=tuple(Host(name, len(gpus), sum(gpus.values())) for name, gpus in hosts.items()),
        is_snapshot=ticks == 1,
    )
    return history, repeats


def _presence(profiler: Profiler, profile: Profile, place: str) -> dict[WorkloadId, Presence]:
    """Work with no owner lasted as long as that of its node's busiest GPU."""
    seconds = {Holder(None, key).workload: each for key, each in profiler.owned_seconds.items()}
    for gpu, sums in read.grouped(profile, lambda x: None if x.key.workload else x.gpu).items():
        if gpu:
            key = Holder(None, ProfileKey()).at_work_on(profiler.gpus[gpu].node or place).workload
            seconds[key] = max(seconds.get(key, 0.0), read.work_seconds(sums))
    return {key: Presence(each) for key, each in seconds.items()}


def _accounts(
    profiler: Profiler,
    profile: Profile,
    idle: dict[GpuKey, bool],
    place: str,
    times: TimeRange,
    period_seconds: float,
) -> list[Account]:
    def whose(part: Part) -> tuple[Holder, Holder, float]:
        """While it rests, and while it works. A blip on an idle GPU is nobody's workload."""
        holder, node = Holder(None, part.key), part.gpu and profiler.gpus[part.gpu].node
        at_work = holder if part.gpu and idle[part.gpu] else holder.at_work_on(node or place)
        return holder, at_work, part.period or 0.0

    fine = profiler.period_seconds or 1.0
    found: dict[Holder, list[Account]] = {}
    for (at_rest, at_work, period), whole in read.grouped(profile, whose).items():
        start, end = max(period, times.start), min(period + fine, times.end)
        for holder, sums in _divided(at_rest, at_work, whole):
            timeline = Timeline.of(sums, start, end, period_seconds)
            account = Account(holder, sums.labels, timeline, start, end, times)
            found.setdefault(holder, []).append(account)
    return [Account.joined(each) for each in found.values()]


def _divided(at_rest: Holder, at_work: Holder, sums: Sums) -> Iterator[tuple[Holder, Sums]]:
    rest = {label: each for label, each in sums.labels.items() if label.regime is Regime.IDLE}
    work = {label: each for label, each in sums.labels.items() if label not in rest}
    if at_rest == at_work or not (rest and work):
        yield at_work if work else at_rest, sums
        return
    joules = {k: v.figures.get("power_watts", 0.0) for k, v in sums.labels.items()}
    weights = joules if any(joules.values()) else {k: v.seconds for k, v in sums.labels.items()}
    share = sum(weights[label] for label in rest) / sum(weights.values())
    yield at_rest, Sums(rest, scaled(sums.device, share))
    yield at_work, replace(sums, labels=work, device=scaled(sums.device, 1 - share))
