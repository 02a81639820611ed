"""What needs a person's attention now, in the words that the page and the terminal both show."""

from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct

from gpu_regime.clock_test.judging import wording
from gpu_regime.collectors.engines.tips import advice_and_gains, queue_advice
from gpu_regime.core.advice.by_regime import ADVICE
from gpu_regime.core.advice.guidance import is_decode_low, is_held_back
from gpu_regime.core.decode.records import Blindness
from gpu_regime.core.regime.records import Regime, Source
from gpu_regime.core.regime.stragglers import stragglers
from gpu_regime.core.snapshot import GpuStatus, Snapshot
from gpu_regime.server.node_report import Mode, NodeReport
from gpu_regime.server.trend import LEAST_POINTS, MUCH_LONGER_RATIO, Change
from gpu_regime.server.words import against_threshold, before_and_now, requests, throttled_by


class Severity(StrEnum):
    """The worst comes first."""

    CRITICAL = "critical"
    WARNING = "warning"
    INFO = "info"


class Notice(Struct, frozen=True):
    id: str
    severity: Severity
    text: str
    weight: float = 0.0  # orders those of one severity: about the share of its speed that is lost
    since: float | None = None  # Unix time
    detail: str | None = None
    action: str | None = None  # the first thing to try


# GPM needs two samples for its first figure, and dcgm-exporter a scrape.
_FIRST_FIGURE_SECONDS = 3.0
_RESTORE = "Run `gpu-regime restore-clocks` on this node."
_DOCTOR = "Run `gpu-regime doctor` to see what would."
XID = "Look for Xid errors in the kernel's log."
_HUNG = "Save each rank's stack (`py-spy dump`) and the engine's log, then restart all its ranks."
_UNEVEN = "Compare its clocks, power limit and share of the work with those of the others."
_ROLLOUT = (
    "Compare the batch and the traffic before and now. If they do not explain it, roll back. "
    "`gpu-regime compare` tells whether it is slower at like load."
)
_IN_PLACE = (
    "Compare the batch and the traffic before and now. "
    "`gpu-regime fleet` tells whether it is slower at like load, and why."
)
# What a straggler costs its job is not measured, so it ranks in the middle.
_STRAGGLER_WEIGHT = 0.5
# Users who wait in a queue get no tokens at all, so it ranks above most slowdowns.
_QUEUE_WEIGHT = 0.9
# After a rollout, a smaller rise in the time per token is worth a note.
_LONGER_RATIO = 1.2
_SOURCE_COSTS = {
    "gpm": "GPM counters fail, so those GPUs are judged by dcgm-exporter or NVML's estimates",
    "dcgm": "dcgm-exporter cannot be read, so GPUs without GPM fall back to NVML's estimates",
    "kubelet": "The kubelet cannot be read, so workloads may be missing or out of date",
    "apiserver": "The API server cannot be read, so workloads and engines may be out of date",
    "slurm": "Some GPUs may lack their Slurm job",
}


def node_notices(report: NodeReport) -> list[Notice]:
    return sorted(_of_node(report), key=_worst_first)


def gpu_notices(gpu: GpuStatus, report: NodeReport) -> list[Notice]:
    return sorted(_of_gpu(gpu, report), key=_worst_first)


def missing_gpus(snapshot: Snapshot) -> str | None:
    """The end of a sentence on the node, if it should have GPUs that the driver has never named."""
    expected = snapshot.gpus_expected or 0
    missing = expected - len({gpu.key.uuid for gpu in snapshot.gpus})
    return f"should have {expected} GPUs, and the driver lacks {missing}" if missing > 0 else None


def sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


def _worst_first(notice: Notice) -> tuple[int, float]:
    return list(Severity).index(notice.severity), -notice.weight


def _of_node(report: NodeReport) -> Iterator[Notice]:
    snapshot = report.snapshot
    if report.mode is Mode.DEMO:
        text = "Demo: every figure is simulated, and no GPU is being read."
        yield Notice("demo", Severity.INFO, text)
    elif report.mode is Mode.REPLAY:
        source = report.replay_file or "a file"
        text = f"Replay: these figures come from {source}, and no GPU is being read."
        yield Notice("replay", Severity.INFO, " ".join((text, *report.replay_notes)))
    if report.unhealthy:
        text = f"The exporter must be restarted: {sentence(report.unhealthy)}"
        yield Notice("unhealthy", Severity.CRITICAL, text)
    else:
        yield from _of_driver(snapshot)
    if fault := report.clock_test.journal_fault:
        text = f"The clock test's journal is damaged, so a GPU may be slow: {sentence(fault)}"
        yield Notice("journal_damaged", Severity.CRITICAL, text)
    # A lock is on record by UUID, also while the driver cannot say which GPU that is.
    for uuid in sorted(report.restore_pending - {gpu.key.uuid for gpu in snapshot.gpus}):
        text = f"A clock test may have left {uuid} slow. {_RESTORE}"
        yield Notice("restore_pending", Severity.CRITICAL, text)
    for source, cost in _SOURCE_COSTS.items():
        if fault := snapshot.source_faults.get(source):
            yield Notice("source_down", Severity.WARNING, f"{cost}: {sentence(fault)}")
    for engine, fault in snapshot.unplaced_engines.items():
        yield Notice("engine_unplaced", Severity.WARNING, f"Engine {engine}: {sentence(fault)}")
    if not report.reload_successful:
        text = "The config file was refused, so the settings before it still apply: see the log."
        yield Notice("reload_failed", Severity.WARNING, text)


def _of_driver(snapshot: Snapshot) -> Iterator[Notice]:
    if snapshot.driver_work:
        text = f"GPUs are not read during planned driver work: {sentence(snapshot.driver_work)}"
        yield Notice("driver_work", Severity.INFO, text)
    elif fault := snapshot.source_faults.get("nvml"):
        yield Notice("no_driver", Severity.CRITICAL, f"No GPU can be read: {sentence(fault)}")
    elif not snapshot.gpus:
        yield Notice("starting", Severity.INFO, "Waiting for the driver's first answer.")
    elif missing := missing_gpus(snapshot):
        text = f"This node {missing}. {XID}"
        yield Notice("gpus_missing", Severity.CRITICAL, text, weight=1.0)


def _of_gpu(gpu: GpuStatus, report: NodeReport) -> Iterator[Notice]:
    # What befalls a whole GPU is said once, of the parent, and not again for each MIG instance.
    if gpu.instance is None:
        yield from _of_device(gpu, report)
    unjudged_seconds = gpu.state_seconds.get(Regime.UNKNOWN, 0.0)
    if gpu.verdict and gpu.verdict.source is None and unjudged_seconds > _FIRST_FIGURE_SECONDS:
        text = "No source gives any figure for it."
        yield Notice("no_source", Severity.WARNING, text, action=_DOCTOR)
    yield from _of_engine(gpu)
    change = trend.change if gpu.decode and (trend := report.trends.get(gpu.key)) else None
    if low := _low_decode(gpu, change):
        yield low
    # A change that the notice above has dated is not told twice.
    if change and not (low and low.since):
        yield from _slower_decode(gpu, change)
    held_back = ((each, is_held_back(each)) for each in report.snapshot.gpus)
    if straggler := stragglers(held_back).get(gpu.key):
        severity = Severity.WARNING if straggler.owner_known else Severity.INFO
        action = None if is_held_back(gpu) else _UNEVEN
        yield Notice("straggler", severity, straggler.text, _STRAGGLER_WEIGHT, action=action)


def _of_device(gpu: GpuStatus, report: NodeReport) -> Iterator[Notice]:
    snapshot, uuid = report.snapshot, gpu.key.uuid
    if uuid in report.restore_pending:
        mhz = report.clock_test.locked_mhz.get(uuid)
        text = f"A clock test may have left it slow{f', at {mhz} MHz' if mhz else ''}."
        yield Notice("restore_pending", Severity.CRITICAL, text, action=_RESTORE)
    if not (gpu.up or snapshot.driver_work or snapshot.source_faults.get("nvml")):
        text = f"It does not answer: {sentence(gpu.fault or 'no cause is known')}"
        yield Notice("gpu_down", Severity.CRITICAL, text, weight=1.0, action=XID)
    if test := wording.running(uuid, report):
        yield Notice("clock_test", Severity.INFO, test)
    if is_held_back(gpu) and not (gpu.verdict and gpu.verdict.regime is Regime.IDLE):
        reasons = throttled_by(gpu)
        clock, most = gpu.sample and gpu.sample.sm_clock_mhz, gpu.gpu.max_sm_clock_mhz
        held, lost = "", 0.0
        if clock and most:
            held, lost = f" to {clock:.0f} of {most:.0f} MHz", max(1 - clock / most, 0.0)
        text = f"Its clock is held down{held} ({reasons})."
        # The first step of that advice is about cooling, and the second about the power limit.
        action = sentence(ADVICE["throttled"].helps[reasons == "power cap"])
        yield Notice("throttled", Severity.WARNING, text, weight=lost, action=action)


def _of_engine(gpu: GpuStatus) -> Iterator[Notice]:
    decode = gpu.decode
    if decode and decode.stalled:
        text = "Its engine has stalled: requests are in flight, and it takes no steps."
        yield Notice("engine_stalled", Severity.CRITICAL, text, weight=1.0, action=_HUNG)
    if decode and decode.blindness not in (None, Blindness.NO_ENGINE, Blindness.PREFILL_ROLE):
        text = f"Decode cannot be judged. {decode.reason}"
        yield Notice("decode_unobservable", Severity.WARNING, text)
    for engine in gpu.engines:
        if engine.shortage and not engine.stalled:
            advice = queue_advice(engine.shortage, engine.kind)
            text = f"{advice.title}. Requests: {requests(engine)}."
            action = sentence(advice.helps[0])
            yield Notice("engine_saturated", Severity.WARNING, text, _QUEUE_WEIGHT, action=action)


def _low_decode(gpu: GpuStatus, change: Change | None) -> Notice | None:
    decode, threshold, shown = gpu.decode, gpu.threshold_ratio, against_threshold(gpu)
    if not (is_decode_low(gpu) and decode and threshold and shown):
        return None
    subject = "The estimate of decode dram%" if decode.source is Source.NVML else "Decode dram%"
    text = f"{subject} is {shown[0]}, under its threshold of {shown[1]}."
    lost = 1 - (decode.dram_ratio or 0.0) / threshold
    since = detail = None
    # When it began is known only if the exporter saw it over the threshold.
    if change and (change.before.figures.dram_ratio or 0) >= threshold:
        since, detail = change.since, before_and_now(change, gpu)
    return Notice("decode_low", Severity.WARNING, text, lost, since, detail, _first_to_try(gpu))


def _slower_decode(gpu: GpuStatus, change: Change) -> Iterator[Notice]:
    ratio = change.ratio or 1.0
    least_ratio = _LONGER_RATIO if change.is_rollout else MUCH_LONGER_RATIO
    if ratio < least_ratio or change.now.points < LEAST_POINTS:
        return
    # The batch would not do as a measure of traffic, since slower tokens alone raise it.
    now, before = change.now.figures.tokens_per_second, change.before.figures.tokens_per_second
    traffic = now / before if now and before else 1.0
    # Latency outgrows the traffic only on a server that is slower, or is past half of its capacity.
    is_busier = traffic >= ratio
    load = f", under {traffic:.1f} times the traffic" * is_busier
    text = f"Tokens take {ratio:.1f} times as long as before{load}."
    severity = Severity.WARNING if ratio >= MUCH_LONGER_RATIO and not is_busier else Severity.INFO
    detail, action = before_and_now(change, gpu), _ROLLOUT if change.is_rollout else _IN_PLACE
    yield Notice("decode_slower", severity, text, 1 - 1 / ratio, change.since, detail, action)


def _first_to_try(gpu: GpuStatus) -> str | None:
    """The first advice that is a step. "Cut the overhead" is a goal, and is passed over."""
    advice, gains = advice_and_gains(gpu)
    goals = tuple(gain.change for gain in gains if gain.id == "overhead")
    steps = (line for line in (advice.helps if advice else ()) if not line.startswith(goals))
    return next(map(sentence, steps), None)
