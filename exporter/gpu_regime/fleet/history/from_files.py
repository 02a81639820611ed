"""Reads logs and recordings as a history. Each keeps its own time."""

import math
import os
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from pathlib import Path

from msgspec.structs import replace

from gpu_regime.core.errors import InputError
from gpu_regime.core.gpus import Gpu, GpuKey
from gpu_regime.core.ownership import Owner, owner_of
from gpu_regime.core.profile import totals as read
from gpu_regime.core.profile.profiler import Profiler
from gpu_regime.core.profile.records import Part, Sums
from gpu_regime.core.regime.records import Regime
from gpu_regime.core.roofline.models import Deployment
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation
from gpu_regime.core.sums import scaled
from gpu_regime.files.logs.observations import MADE_UP_UUID_PREFIX
from gpu_regime.files.played import Played, play_all
from gpu_regime.fleet.arrays import grouped
from gpu_regime.fleet.curve.load import Workloads
from gpu_regime.fleet.history.records import (
    EARLIEST_DATE,
    Account,
    DataGap,
    History,
    Holder,
    Host,
    Log,
    MeanStep,
    Periods,
    Presence,
    Progress,
    Timeline,
    WorkloadId,
    period_for,
)
from gpu_regime.fleet.prometheus.target import TimeRange
from gpu_regime.fleet.serving.reader import WINDOW_SECONDS
from gpu_regime.fleet.serving.recorded import RecordedReplicas
from gpu_regime.system.textfiles import display_name

_MOST_PERIODS = 192
# A snapshot costs several ticks' time, and models change only with a revision.
_MODELS_EVERY_TICKS = 10
_REPEATED = "what an earlier file has of the same GPUs and times is left out"
# Two hosts can have the same steady readings, but never the same ups and downs of power. Equal
# readings are a copy once their number, times that of their changes in power, reaches this. Fewer
# are a copy if they change at all and are the whole of either file.
_TELLING_PRODUCT = 200
_MOST_TICKS_HELD = 3600

_Tick = tuple[Observation, Settings]


def read_files(
    paths: Sequence[str],
    span: TimeRange | None,
    progress: Progress,
    sample_interval_seconds: float | None = None,
    columns: str | None = None,
) -> History:
    paths = [first for first, *_ in grouped(paths, _identity).values()]
    names, files, notes = Counter(Path(path).name for path in paths), _Files(), list[DataGap]()
    for played in play_all(
        paths,
        sample_interval_seconds=sample_interval_seconds,
        progress=lambda position, size: progress(position / size) if size else None,
        columns=columns,
    ):
        # Where two files share a name, only their folders tell them apart.
        place = played.name if names[name := Path(played.name).name] > 1 else name
        ticks = _within(played, span) if span else played.ticks
        files.add(played.name, place, files.repeats.left_out_of(ticks) if paths[1:] else ticks)
        said = played.notes() + [_REPEATED] * files.repeats.found
        notes += (DataGap("file_note", f"{played.name}: {each}") for each in said)
    if not (logs := files.logs):
        within = " within --since and --until" if span else ""
        raise InputError(f"{', '.join(map(display_name, paths))}: no samples of any GPU{within}")
    # One reading holds no duration, so beside longer logs it gives only its counts of GPUs.
    lasting = [each for each in logs if not each.snapshot] or logs
    timed = [each for each in lasting if each.dated] or lasting
    start, end = min(each.start for each in timed), max(each.end for each in timed)
    covered, reached = 0.0, -math.inf
    for log in sorted(timed, key=lambda each: each.start):
        covered += min(max(log.end - max(log.start, reached), 0), log.covered_seconds)
        reached = max(reached, log.end)
    return History(
        source=logs[0].name if len(paths) == 1 else f"{len(paths)} files",
        accounts=files.accounts or files.accounts_of_snapshots,
        start=start,
        end=end,
        period_seconds=period_for(end - start, max(each.period_seconds for each in timed)),
        covered_seconds=covered,
        gpus=len(files.repeats.times) + files.unnamed_gpus,
        presence=files.presence,
        replicas=files.replicas,
        mean_steps=files.mean_steps,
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


def _within(played: Played, span: TimeRange) -> Iterator[_Tick]:
    for observation, settings in played.ticks:
        if observation.wall_time < EARLIEST_DATE:
            deque(played.ticks, maxlen=0)  # The notes are complete once all is read.
            causes = "".join(f"; {note}" for note in played.notes())
            raise InputError(f"{played.name} has no usable date for --since and --until{causes}")
        if span.start <= observation.wall_time <= span.end:
            yield observation, settings


class _Files:
    """What the files that were read so far add up to."""

    def __init__(self) -> None:
        self.logs: list[Log] = []
        self.accounts, self.accounts_of_snapshots = list[Account](), list[Account]()
        self.repeats, self.unnamed_gpus = _Repeats(), 0
        self.presence: dict[WorkloadId, Presence] = {}
        self.replicas: Workloads = defaultdict(list)
        self.mean_steps: dict[Owner, MeanStep] = {}

    def add(self, name: str, place: str, ticks: Iterable[_Tick]) -> None:
        """Work with no owner and no node goes under `place`."""
        profiler = Profiler(_MOST_PERIODS)
        windows, deployments = RecordedReplicas(WINDOW_SECONDS), dict[Owner, Deployment]()
        start, end, covered, number = math.inf, -math.inf, 0.0, 0
        for number, (observation, settings) in enumerate(ticks):
            profiler.add(observation, settings)
            windows.add(profiler.pipeline, observation)
            if number % _MODELS_EVERY_TICKS == 0 and any(x.model for x in observation.engines):
                deployments |= _deployments(profiler)
            slots = profiler.pipeline.slots.values()
            covered += max((each.judged_seconds or 0 for each in slots), default=0)
            start = min(start, observation.wall_time)
            end = max(end, observation.wall_time + settings.interval)
        if not (profile := profiler.profile()):
            return
        for key, replicas in windows.replicas(WINDOW_SECONDS).items():
            self.replicas[key] += replicas
        self.mean_steps |= _mean_steps(profiler, deployments)

        on_gpu = read.grouped(profile, lambda part: part.gpu)
        # A blip on an idle GPU is nobody's workload.
        working = [key for key, x in on_gpu.items() if read.main_regime(x) is not Regime.IDLE]
        places = {key: profiler.gpus[key].node or place for key in working}
        gpus = {key.uuid: profiler.gpus[key] for key in on_gpu}.values()
        for gpu in filter(_is_named, gpus):
            self.repeats.times[gpu.uuid].append(TimeRange(start, end))
        self.unnamed_gpus += sum(not (_is_named(each) or self.repeats.found) for each in gpus)
        busy = {key.uuid for key in working}
        hosts = (
            Host(node, len(some), sum(each.uuid not in busy for each in some))
            for node, some in grouped(gpus, lambda each: each.node).items()
        )
        self._add_presence(profiler, places)
        period = period_for(end - start, profiler.period_seconds)
        accounts = _accounts(profiler, places, TimeRange(start, end), period)
        (self.accounts if number else self.accounts_of_snapshots).extend(accounts)
        log = Log(
            name=name,
            start=start,
            end=end,
            dated=start >= EARLIEST_DATE,
            covered_seconds=covered,
            snapshot=number == 0,
            gpus=len(gpus),
            idle_gpus=len(gpus) - len(busy),
            hosts=tuple(sorted(hosts, key=lambda each: (-each.idle_gpus, each.host or ""))),
            period_seconds=period,
            periods=Periods.of_all(accounts, period),
        )
        self.logs.append(log)

    def _add_presence(self, profiler: Profiler, places: dict[GpuKey, str]) -> None:
        """Work with no owner lasted as long as that of its node's busiest GPU."""
        held = [(Holder(None, key), each) for key, each in profiler.owned_seconds.items()]
        unowned = read.grouped(profiler.profile(), lambda x: None if x.key.workload else x.gpu)
        for gpu, place in places.items():
            seconds = read.work_seconds(unowned.get(gpu, Sums()))
            held.append((Holder(None, Owner()).at_work_on(place), seconds))
        for holder, seconds in held:
            before = self.presence.get(holder.workload, Presence())
            self.presence[holder.workload] = max(before, Presence(seconds))


def _accounts(
    profiler: Profiler, places: dict[GpuKey, str], times: TimeRange, period_seconds: float
) -> list[Account]:
    def whose(part: Part) -> tuple[Holder, Holder, int]:
        """While it rests, and while it works."""
        holder, place = Holder(None, part.key), places.get(part.gpu)
        return holder, holder.at_work_on(place) if place else holder, part.period

    found, fine = [], profiler.period_seconds
    for (at_rest, at_work, period), whole in read.grouped(profiler.profile(), whose).items():
        start, end = max(period * fine, times.start), min((period + 1) * fine, times.end)
        for holder, sums in _divided(at_rest, at_work, whole):
            timeline = Timeline.of(sums, start, end, period_seconds)
            found.append(Account(holder, sums.labels, timeline, start, end, times))
    return [Account.joined(some) for some in grouped(found, lambda each: each.holder).values()]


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


def _deployments(profiler: Profiler) -> Iterator[tuple[Owner, Deployment]]:
    """Of the GPUs that are decoding a known model. Only recordings describe models."""
    for gpu in profiler.pipeline.snapshot().gpus:
        if gpu.roofline and gpu.roofline.deployment and gpu.roofline.regime:
            yield owner_of(gpu), gpu.roofline.deployment


def _mean_steps(
    profiler: Profiler, deployments: dict[Owner, Deployment]
) -> Iterator[tuple[Owner, MeanStep]]:
    for key, sums in read.grouped(profiler.profile(), lambda part: part.key).items():
        totals = read.token_totals(sums)
        waited, seconds = totals.request_seconds, read.step_seconds(totals)
        if key in deployments and seconds and waited and totals.seconds:
            context = totals.cached_token_seconds and totals.cached_token_seconds / waited
            batch = max(waited / totals.seconds, 1)
            yield key, MeanStep(replace(deployments[key], batch=batch, context=context), seconds)


def _is_named(gpu: Gpu) -> bool:
    """By its UUID, or by its host and its index."""
    return not gpu.uuid.startswith(MADE_UP_UUID_PREFIX) or gpu.node not in (None, "localhost")


class _Repeats:
    def __init__(self) -> None:
        self.found = False  # in the latest file
        self.times: dict[str, list[TimeRange]] = defaultdict(list)  # of each GPU that is named
        self._readings: set[int] = set()  # a hash of each tick with other GPUs
        self._files: list[int] = []  # the sum of each file's hashes

    def left_out_of(self, ticks: Iterable[_Tick]) -> Iterator[_Tick]:
        self.found = False
        self._files.append(0)
        for observation, settings in self._without_copies(ticks):
            at, nvml = observation.wall_time, observation.nvml
            gpus = tuple(
                gpu
                for gpu in nvml.gpus
                if not any(EARLIEST_DATE <= x <= at < y for x, y in self.times.get(gpu.uuid, ()))
            )
            if len(gpus) == len(nvml.gpus):
                yield observation, settings
                continue
            self.found = True
            if gpus:
                yield replace(observation, nvml=replace(nvml, gpus=gpus)), settings

    def _without_copies(self, ticks: Iterable[_Tick]) -> Iterator[_Tick]:
        for were_seen, run in groupby(ticks, self._was_seen):
            held, changes = list[_Tick](), 0
            for tick in islice(run, _MOST_TICKS_HELD * were_seen):
                changes += bool(held) and _watts(tick[0]) != _watts(held[-1][0])
                held.append(tick)
                if changes * len(held) >= _TELLING_PRODUCT:
                    self.found = True
                    break
            else:
                moves = len({_levels(each) for each, _ in held}) > 1
                if moves and sum(_digest(each) for each, _ in held) in self._files:
                    self.found = True
                else:
                    yield from chain(held, run)

    def _was_seen(self, tick: _Tick) -> bool:
        observation, before = tick[0], len(self._readings)
        if all(map(_is_named, observation.nvml.gpus)):
            return False
        self._readings.add(digest := _digest(observation))
        self._files[-1] += digest
        return len(self._readings) == before


def _digest(observation: Observation) -> int:
    return hash((observation.wall_time, _levels(observation)))


def _levels(observation: Observation) -> tuple[float | None, ...]:
    return *_watts(observation), *(each.gpu_busy_ratio for each in observation.nvml.samples)


def _watts(observation: Observation) -> list[float | None]:
    return [each.power_watts for each in observation.nvml.samples]
