"""One workload's part of a history, what the curve says about it, and its row in the report."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import starmap

import numpy as np
from msgspec.structs import replace

from gpu_regime.core.profile import totals as read
from gpu_regime.core.profile.records import Sums
from gpu_regime.core.quantities import HOUR
from gpu_regime.core.regime.records import Confidence, Regime, Verdict
from gpu_regime.core.roofline.gains import gains
from gpu_regime.core.settings import DecodeSettings, WorkloadSettings
from gpu_regime.fleet.arrays import Floats, grouped, over
from gpu_regime.fleet.curve.load import Column, Replica, WorkloadKey
from gpu_regime.fleet.curve.records import Assessment
from gpu_regime.fleet.history.records import EARLIEST_DATE, Account, History, Periods, Sum, Timeline
from gpu_regime.fleet.report.prices import Prices
from gpu_regime.fleet.report.records import RevisionRow, WorkloadRow
from gpu_regime.fleet.serving.assessing import assess_among, expectations_of

_THRESHOLD_RATIO = float(DecodeSettings().threshold)
# The pods of a workload that is removed do not all go at once.
_SAME_TIME_SECONDS = 90
_KWH_JOULES = 3.6e6
# Times 1 / sqrt(points): the 95% margin of a share at its worst, which is at one half.
_MARGIN = 0.98


def on_one_axis(accounts: Sequence[Account]) -> Sequence[Account]:
    """Logs with no dates cannot share a timeline with those that have them."""
    return [each for each in accounts if each.first_seen >= EARLIEST_DATE] or accounts


def by_gpu_model(accounts: Iterable[Account]) -> dict[str | None, Timeline]:
    groups = grouped((x for x in accounts if x.labels), lambda x: x.holder.key.gpu_model)
    return {model: Timeline.joined(x.timeline for x in some) for model, some in groups.items()}


class WorkloadHistory:
    def __init__(
        self,
        history: History,
        accounts: Sequence[Account],
        curves: Sequence[WorkloadKey],
        settings: Sequence[WorkloadSettings],
    ) -> None:
        """`accounts` and `curves` are its own of the history's, with the busiest curve first."""
        whole = Account.joined(accounts)
        self.key, self.accounts, self.last_seen = whole.holder.workload, accounts, whole.last_seen
        self.sums, self.timeline, self.verdict = whole.sums, whole.timeline, _verdict(whole)
        self.gpu_seconds = float(self.timeline.seconds.sum())
        self.by_gpu_model = by_gpu_model(accounts)
        revisions = map(Account.joined, grouped(accounts, lambda x: x.holder.key.revision).values())
        self.revisions = sorted(revisions, key=lambda x: (self.is_current(x), x.first_seen))

        self.replicas = [each for curve in curves for each in history.replicas[curve]]
        kinds = [x.engine for x in self.replicas] + [x.holder.key.engine for x in accounts]
        self.engine = next(filter(None, kinds), None)  # its kind, if one was scraped
        self.assessments: list[tuple[WorkloadKey, Assessment]] = []
        end = max(each.within.end if each.within else history.end for each in accounts)
        for curve in curves:
            if expected := expectations_of(curve, settings):
                # A file's last window may end a little after the file does.
                now = max(end, *(float(each.load.end[-1]) for each in history.replicas[curve]))
                found = assess_among(curve, history.replicas, now, expected)
                self.assessments.append((curve, found))
        self.spare_hours = dict(self._spare_hours())
        self.models = tuple(sorted(filter(None, {each.holder.key.model for each in accounts})))
        names = [(*self.key[1:], model) for model in self.models or [None]]
        own = (x.threshold for x in reversed(settings) if any(starmap(x.matches, names)))
        self.threshold = next((float(each) for each in own if each is not None), _THRESHOLD_RATIO)

        # The mean step is that of the newest revision, on the GPU model that decodes most.
        newest = self.revisions[-1].holder.key.revision
        known = (x for x in accounts if x.holder.key in history.mean_steps)
        known = (x for x in known if x.holder.key.revision == newest)
        most = max(known, key=lambda each: each.timeline.total(Sum.DECODE_SECONDS), default=None)
        self.mean_step = history.mean_steps[most.holder.key] if most else None

    def is_current(self, revision: Account) -> bool:
        return revision.last_seen > self.last_seen - _SAME_TIME_SECONDS

    def _spare_hours(self) -> Iterator[tuple[str | None, float]]:
        """By GPU model, where the curve knows. What is idle in an hour is not spare as well."""
        is_mixed = len(self.by_gpu_model) > 1
        for model, timeline in self.by_gpu_model.items():
            own = (x for key, x in self.assessments if key.gpu_model == model or not is_mixed)
            needs = (hour for x in own if x.capacity for hour in x.capacity.by_hour)
            spare = [(x.start, x.spare_gpu_hours) for x in needs if x.spare_gpu_hours is not None]
            if spare:
                held = Timeline.joined([timeline], HOUR)
                unneeded = np.minimum(held.by_period(*np.array(spare).T) * HOUR, held.seconds)
                yield model, hours(np.maximum(unneeded - held.reclaimable_seconds, 0).sum())


def _verdict(whole: Account) -> Verdict:
    sums, idle = whole.sums, whole.timeline.total(Regime.IDLE)
    # Over hours, a little work does not make up for mostly holding the GPUs idle.
    if idle > max((1 - read.LEAST_WORK_SHARE) * whole.timeline.seconds.sum(), HOUR):
        sums = Sums({k: v for k, v in sums.labels.items() if k.regime is Regime.IDLE})
    if all(x.known or label.regime is Regime.UNKNOWN for label, x in sums.labels.items()):
        return read.verdict_of(sums)
    # The exporter's counters hold its verdicts, and not the figures behind them.
    regime = read.main_regime(sums)
    own = Sums({label: each for label, each in sums.labels.items() if label.regime is regime})
    kinds = read.seconds_by(own, lambda label: (label.cause, label.below_roof))
    cause, below_roof = max(kinds, key=kinds.__getitem__, default=(None, False))
    sure = read.seconds_by(own, lambda label: label.high_confidence)
    confidence = Confidence.HIGH if sure.get(True, 0) > sure.get(False, 0) else Confidence.LOW
    return Verdict(regime, confidence, "", cause=cause, below_roof=below_roof)


def row_of(
    work: WorkloadHistory, history: History, prices: Prices, cluster: str | None
) -> WorkloadRow:
    key, verdict, timeline = work.key, work.verdict, work.timeline

    def held(seconds: float) -> float | None:
        return hours(seconds) if work.gpu_seconds else None

    def cost_of(seconds: Callable[[Timeline], Floats]) -> float | None:
        by_model = {model: hours(seconds(each).sum()) for model, each in work.by_gpu_model.items()}
        return prices.cost(by_model) if by_model else None

    gpu_hours, cost = hours(work.gpu_seconds), cost_of(lambda each: each.seconds)
    spare_hours = sum(work.spare_hours.values()) if work.spare_hours else None
    causes = read.seconds_by(work.sums, lambda label: label.cause)
    presence = history.presence.get(key)
    points = presence.points if presence and history.step_seconds else 0
    tokens, watts = _tokens_per_gpu_hour(timeline), timeline.ratio(Sum.JOULES, Sum.METERED_SECONDS)
    traffic = _Traffic(work.replicas, history)
    plotted = on_one_axis(work.accounts)
    axis = Timeline.joined(each.timeline for each in plotted)
    spans = [each.within or (history.start, history.end) for each in plotted]
    capacity = next((each.capacity for _, each in work.assessments if each.capacity), None)
    return WorkloadRow(
        cluster=cluster,
        namespace=key.namespace,
        workload=key.workload,
        gpu_hours=gpu_hours or None,
        regime=verdict.regime,
        cause=verdict.cause,
        confidence=verdict.confidence,
        hours={regime: held(timeline.total(regime)) for regime in Regime},
        latency_hours={cause: hours(each) for cause, each in causes.items() if cause},
        gap_gpu_hours=held(timeline.total(Sum.GAP_SECONDS)),
        reclaimable_gpu_hours=held(timeline.reclaimable_seconds.sum()),
        cost=cost,
        reclaimable_cost=cost_of(lambda each: each.reclaimable_seconds),
        decode_dram_active_ratio=timeline.ratio(Sum.DRAM_SECONDS, Sum.JUDGED_SECONDS),
        token_seconds=timeline.ratio(Sum.REQUEST_SECONDS, Sum.DECODE_TOKENS),
        tokens_per_gpu_hour=tokens,
        energy_kwh=energy_kwh(timeline),
        sampling_error_ratio=_MARGIN / math.sqrt(points) if points else None,
        gains=gains(*work.mean_step) if work.mean_step else (),
        gpu_models=tuple(sorted(filter(None, work.by_gpu_model))),
        models=work.models,
        revisions=tuple(_revision(work, each, history) for each in work.revisions),
        periods=Periods(
            axis,
            decode_dram_active_ratio=over(axis[Sum.DRAM_SECONDS], axis[Sum.JUDGED_SECONDS]),
            token_seconds=over(axis[Sum.REQUEST_SECONDS], axis[Sum.DECODE_TOKENS]),
            inter_token_seconds=over(
                *(axis.by_period(traffic.times, x) for x in (traffic.waited, traffic.tokens))
            ),
        ),
        period_seconds=axis.period_seconds,
        start=min(start for start, _ in spans),
        end=max(end for _, end in spans),
        gpus=work.gpu_seconds / presence.seconds if presence and presence.seconds else None,
        spare_gpu_hours=spare_hours,
        spare_cost=prices.cost(work.spare_hours) if work.spare_hours else None,
        inter_token_seconds=traffic.inter_token_seconds,
        first_token_seconds=traffic.first_token_seconds,
        cost_per_million_tokens=cost / gpu_hours / tokens * 1e6 if tokens and cost else None,
        energy_kwh_per_million_tokens=watts / tokens * 1e3 if tokens and watts else None,
        capacity=replace(capacity, spare_gpu_hours=spare_hours) if capacity else None,
        no_capacity=None if capacity else next((x.no_capacity for _, x in work.assessments), None),
        assessments=tuple(work.assessments),
    )


def hours(seconds: float) -> float:
    return float(seconds) / HOUR


def energy_kwh(timeline: Timeline) -> float | None:
    return timeline.total(Sum.JOULES) / _KWH_JOULES if timeline.total(Sum.METERED_SECONDS) else None


class _Traffic:
    """Sums over the engines' windows, each weighted by the time that it stands for."""

    def __init__(self, replicas: Iterable[Replica], history: History) -> None:
        columns: list[list[Column]] = [[np.empty(0)] * 5]
        for load in (each.load for each in replicas):
            apart = np.diff(load.end, prepend=-np.inf)
            seconds = np.where(apart > 2 * load.seconds, history.step_seconds or 0, 0)
            seconds = np.maximum(np.minimum(seconds, apart), load.seconds)
            tokens = np.where(load.decoding > 0, load.tokens_per_second, 0)
            requests = np.where(load.first_token_seconds > 0, load.requests_per_second, 0)
            rates = (load.decoding * (tokens > 0), tokens, load.first_token_seconds * requests)
            sums = (np.nan_to_num(each * seconds) for each in (*rates, requests))
            columns.append([load.end - load.seconds / 2, *sums])
        self.times, self.waited, self.tokens, first, begun = np.hstack(columns)
        self.inter_token_seconds = float(over(self.waited.sum(), self.tokens.sum())) or None
        self.first_token_seconds = float(over(first.sum(), begun.sum())) or None


def _tokens_per_gpu_hour(timeline: Timeline) -> float | None:
    """Over the periods in which an engine was scraped, and all of the workload's GPUs.

    The workers of an engine that spans nodes have no series, and their GPUs count all the same.
    """
    scraped = timeline.seconds[timeline[Sum.SCRAPED_SECONDS] > 0].sum()
    return timeline.total(Sum.GENERATED_TOKENS) / hours(scraped) if scraped else None


def _revision(work: WorkloadHistory, revision: Account, history: History) -> RevisionRow:
    name, timeline = revision.holder.key.revision, revision.timeline
    traffic = _Traffic((each for each in work.replicas if each.revision == name), history)
    return RevisionRow(
        name,
        revision.first_seen,
        revision.last_seen,
        hours(timeline.seconds.sum()) or None,
        timeline.ratio(Sum.DRAM_SECONDS, Sum.JUDGED_SECONDS),
        timeline.ratio(Sum.REQUEST_SECONDS, Sum.DECODE_TOKENS),
        timeline.ratio(Sum.REQUEST_SECONDS, Sum.DECODE_SECONDS),
        traffic.inter_token_seconds,
        work.is_current(revision),
    )
