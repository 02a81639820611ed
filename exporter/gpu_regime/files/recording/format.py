"""Our own recordings: a header line, then one line of JSON for each tick.

Samples are spelt with the records' own field names. Tests hold those to a committed schema and a
version 1 file, so a field that is renamed must keep its name on disk with `msgspec.field(name=)`.
"""

import re
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct, structs

from gpu_regime import __version__
from gpu_regime.core.cluster import ClusterView
from gpu_regime.core.engines import EngineSample, EngineTarget, Role
from gpu_regime.core.errors import InputError
from gpu_regime.core.gpus import DcgmSample, Gpu, GpuSample, GpuSelector, NvmlReport
from gpu_regime.core.roofline.models import GpuPeakSettings
from gpu_regime.core.scalars import Duration, Ratio
from gpu_regime.core.settings import DecodeSettings, GpuSettings, Settings, WorkloadSettings
from gpu_regime.core.snapshot import Observation
from gpu_regime.files.recording.privacy import without_private_details
from gpu_regime.files.recording.values import check_values

FORMAT = "gpu-regime-recording"
VERSION = 1
# One line holds a whole tick: about 0.3 MB for each engine with 512 ranks.
LONGEST_JSON_LINE_CHARACTERS = 16 << 20

# Anywhere in the object, since tools such as `jq -S` reorder keys.
_HEADER = re.compile(rf'\s*+{{.*"format"\s*+:\s*+"{FORMAT}"')
_TOO_LARGE = "its figures were too large to record"
_NO_RECORDING = "not a recording, as `record` and `run --record` make; for a log there is `analyze`"
_JOINED = "another recording starts here; give each a file of its own"


class _Versioned(Struct):
    format: str
    version: int


class GpuRule(Struct):
    match: tuple[GpuSelector, ...]
    role: Role | None
    threshold_ratio: float | None


class WorkloadRule(Struct):
    namespace: str | None
    workload: str | None
    model: str | None
    role: Role | None
    threshold_ratio: float | None


class GpuPeak(GpuPeakSettings, frozen=True, forbid_unknown_fields=False):
    """Unlike a config, a recording may have keys that a later release added."""


class RecordingHeader(_Versioned):
    """With the settings that verdicts depend on, and no others."""

    exporter_version: str
    interval_seconds: float
    window_seconds: float
    threshold_ratio: float
    stall_after_seconds: float
    gpus_expected: int | None = None
    gpu_rules: tuple[GpuRule, ...] = ()
    gpu_peaks: tuple[GpuPeak, ...] = ()
    workload_rules: tuple[WorkloadRule, ...] = ()


class Node(Struct):
    gpus: tuple[Gpu, ...] = ()
    gpus_expected: int | None = None
    engines: tuple[EngineTarget, ...] = ()
    cluster: ClusterView = ClusterView()


class RecordedTick(Struct, omit_defaults=True):
    at: float
    time: float
    node: Node | None = None  # only when it has changed
    samples: tuple[GpuSample, ...] = ()
    dcgm: tuple[DcgmSample, ...] = ()
    engine_samples: tuple[EngineSample, ...] = ()
    gpu_faults: dict[str, str] = {}
    source_faults: dict[str, str | None] = {}
    under_test: frozenset[str] = frozenset()


def header_line(settings: Settings) -> bytes:
    rules = tuple(GpuRule(each.match, each.role, each.threshold) for each in settings.gpus)
    return _line(
        RecordingHeader(
            FORMAT,
            VERSION,
            __version__,
            settings.interval,
            settings.window,
            settings.decode.threshold,
            settings.decode.stall_after,
            settings.gpus_expected,
            rules,
            tuple(GpuPeak(*structs.astuple(each)) for each in settings.gpu_peaks),
            tuple(
                WorkloadRule(each.namespace, each.workload, each.model, each.role, each.threshold)
                for each in settings.workloads
                if each.role or each.threshold is not None
            ),
        )
    )


class TickEncoder:
    def __init__(self) -> None:
        self._node: Node | None = None

    def line(self, observation: Observation) -> bytes:
        """Never longer than a reader takes. Raises InputError."""
        observation = without_private_details(observation)
        nvml = observation.nvml
        node = Node(nvml.gpus, nvml.gpus_expected, observation.engines, observation.cluster)
        before, self._node = self._node, node
        return _bounded_line(
            RecordedTick(
                observation.at,
                observation.wall_time,
                None if node == before else node,
                nvml.samples,
                observation.dcgm,
                observation.engine_samples,
                nvml.gpu_faults,
                observation.source_faults,
                observation.under_test,
            )
        )


def _bounded_line(tick: RecordedTick) -> bytes:
    """If the tick is too long, the largest engine samples become faults until it fits."""
    line = _line(tick)
    if len(line) <= LONGEST_JSON_LINE_CHARACTERS:
        return line
    samples, excess = list(tick.engine_samples), len(line) - LONGEST_JSON_LINE_CHARACTERS
    for place, sample in sorted(enumerate(samples), key=lambda each: -len(_line(each[1]))):
        samples[place] = EngineSample(sample.engine_id, sample.at, fault=_TOO_LARGE)
        excess -= len(_line(sample)) - len(_line(samples[place]))
        if excess <= 0:
            return _line(structs.replace(tick, engine_samples=tuple(samples)))
    raise InputError(f"cannot record: a tick is over {LONGEST_JSON_LINE_CHARACTERS:,} bytes")


def is_recording(first_line: str) -> bool:
    return _HEADER.match(first_line) is not None


def read_recording(name: str, pieces: Iterable[str]) -> Iterator[tuple[Observation, Settings]]:
    """Each tick with the settings it was taken under. A last line that is cut short is left out."""
    settings = None
    node = Node()
    before = float("-inf")
    decode_tick = msgspec.json.Decoder(RecordedTick).decode
    for number, line in _whole_lines(name, iter(pieces)):
        if not line.strip():
            continue
        if settings is None and not is_recording(line):
            raise InputError(f"{name}: {_NO_RECORDING}")
        try:
            if settings is None:
                settings = _settings(line)
                continue
            tick = decode_tick(line)
            check_values(tick)
            if tick.at < before:
                raise ValueError("its time is before that of the line above")
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            if settings and not line.endswith("\n"):
                return
            cause = _JOINED if settings and is_recording(line) else error
            raise InputError(f"{name}:{number}: cannot read this recording: {cause}") from None
        before, node = tick.at, tick.node or node
        yield _observation(tick, node), settings


def _whole_lines(name: str, pieces: Iterator[str]) -> Iterator[tuple[int, str]]:
    limit = LONGEST_JSON_LINE_CHARACTERS
    for number, piece in enumerate(pieces, 1):
        line = piece
        while not line.endswith("\n") and (more := next(pieces, "")):
            if len(line := line + more) > limit:
                raise InputError(f"{name}: line {number} is over the limit of {limit:,} characters")
        yield number, line


def _settings(line: str) -> Settings:
    version = msgspec.json.decode(line, type=_Versioned).version
    if version != VERSION:
        raise ValueError(f"it has format version {version}, which needs a newer gpu-regime")
    header = msgspec.json.decode(line, type=RecordingHeader)
    check_values(header)
    return Settings(
        interval=Duration(header.interval_seconds),
        window=Duration(header.window_seconds),
        gpus_expected=header.gpus_expected,
        decode=DecodeSettings(Ratio(header.threshold_ratio), Duration(header.stall_after_seconds)),
        gpus=tuple(
            GpuSettings(rule.match, rule.role, _threshold(rule)) for rule in header.gpu_rules
        ),
        workloads=tuple(
            WorkloadSettings(rule.namespace, rule.workload, rule.model, rule.role, _threshold(rule))
            for rule in header.workload_rules
        ),
        gpu_peaks=tuple(GpuPeakSettings(*structs.astuple(each)) for each in header.gpu_peaks),
    )


def _threshold(rule: GpuRule | WorkloadRule) -> Ratio | None:
    return None if rule.threshold_ratio is None else Ratio(rule.threshold_ratio)


def _observation(tick: RecordedTick, node: Node) -> Observation:
    fault = tick.source_faults.get("nvml")
    return Observation(
        at=tick.at,
        wall_time=tick.time,
        nvml=NvmlReport(node.gpus, tick.samples, tick.gpu_faults, fault, node.gpus_expected),
        dcgm=tick.dcgm,
        engines=node.engines,
        engine_samples=tick.engine_samples,
        cluster=node.cluster,
        source_faults=tick.source_faults,
        under_test=tick.under_test,
    )


def _line(record: Struct) -> bytes:
    # The only values that msgspec does not know are the settings' subclasses of float.
    return msgspec.json.encode(record, enc_hook=float) + b"\n"
