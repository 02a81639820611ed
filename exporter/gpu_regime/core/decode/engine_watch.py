"""One engine: whether it answers, whether it has stalled, and what it did in a given interval."""

from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from gpu_regime.core.decode.periods import ScrapePeriod
from gpu_regime.core.decode.prefill_cost import DEFAULT_RIDGE
from gpu_regime.core.decode.rank import LONGEST_WAIT_SECONDS, Limits, Rank
from gpu_regime.core.decode.records import DecodeInput
from gpu_regime.core.decode.work import Interval, IntervalWork, of_ranks
from gpu_regime.core.engines import EngineSample, EngineStatus, EngineTarget, RankReading, Role
from gpu_regime.core.sums import ratio, total
from gpu_regime.core.traffic import TrafficTotals

# A hung kernel, such as a collective that waits for a dead rank, keeps a GPU 100% busy but moves
# almost no memory; a large GEMM reads 20-32%. Above this the engine may be inside one long prefill,
# and gets this many times `decode.stall_after` to come out of it.
_WORKING_DRAM_RATIO = 0.05
_LONG_PREFILL_PATIENCE = 4
# The connections of clients that abort must close within this many scrapes of the last token.
_SCRAPES_TO_CLOSE = 2
# A GPU this busy with no step to show is hung, whatever the clients did.
_HUNG_BUSY_RATIO = 0.9
# Batch size and step time are means over the window, but at most this long, to bound the work.
_LONGEST_MEAN_SECONDS = 60.0
# With this share of the time in prefill, even twice the batch adds under a fifth to the throughput.
_MOST_PREFILL_WITH_ROOM = 2 / 3


class Engine:
    def __init__(self) -> None:
        self.role: Role | None = None
        self.up = self.contradictory = self.in_flight = False
        self.fault: str | None = None  # of the latest scrape
        self.no_phase: str | None = None
        self.stalled: bool | None = None
        self.requests_ratio: float | None = None
        self.new_tokens_per_gpu = 0.0  # since the tick before
        self._good: EngineSample | None = None
        self._final_until = self._steps_total = 0.0
        self._ranks: dict[str | None, Rank] = {}
        self._work: dict[Interval, IntervalWork] = {}  # of this tick
        self._aborts = _AbortWatch()

    def step(
        self,
        now: float,
        target: EngineTarget,
        samples: Sequence[EngineSample],
        gpus: Sequence[DecodeInput],
        limits: Limits,
    ) -> EngineStatus:
        tokens, self._work = 0.0, {}
        for sample in samples:
            self.fault = sample.fault
            if sample.fault is None:
                roles = {gpu.role for gpu in gpus}
                self.role = target.role or (roles.pop() if len(roles) == 1 else None) or sample.role
                tokens += self._add(sample, gpus, limits)
        self.new_tokens_per_gpu = tokens / max(1, len(gpus) + target.gpus_elsewhere)
        ranks = self._ranks.values()
        self._final_until = min([each.finalise(now, limits) for each in ranks], default=now)
        if self._good and not self.fault and now - self._good.at > 2 * limits.longest_gap_seconds:
            self.fault = "no recent answer"
        self.up = self._good is not None and self.fault is None
        self.contradictory = any(each.contradictory for each in ranks)
        watched = self.up and bool(ranks)
        self.in_flight = watched and all(each.in_flight for each in ranks)
        self.stalled = self._is_stalled(gpus, limits) if watched else None
        # A page that could show a stall can also tell a pause from a gap.
        ratios = [] if self.stalled is None else [each.requests_ratio for each in ranks]
        # Any GPU may be the least busy rank's.
        least = min([each or 0.0 for each in ratios], default=None)
        self.requests_ratio = None if ratios.count(None) == len(ratios) else least
        return self._status(target.id, limits)

    def work_in(self, interval: Interval, now: float) -> IntervalWork | None:
        """None until it is known. The result is shared among GPUs, so it must not be changed."""
        start, end, slack_seconds = interval
        if self._final_until < end - slack_seconds and now - end < LONGEST_WAIT_SECONDS:
            return None
        if interval not in self._work:
            periods = [period for rank in self._ranks.values() for period in rank.since(start)]
            work = self._work[interval] = of_ranks(periods, len(self._ranks), interval)
            if self.role is Role.PREFILL or self.contradictory:
                work.judged, work.totals = False, None
        return self._work[interval]

    def _add(self, sample: EngineSample, gpus: Sequence[DecodeInput], limits: Limits) -> float:
        """Returns the tokens that were generated since the sample before."""
        is_abandoned = self._aborts.is_abandoned(sample)
        if is_abandoned and all((gpu.busy_ratio or 0.0) <= _HUNG_BUSY_RATIO for gpu in gpus):
            idle = (replace(x, running=0.0, waiting=0.0, kv_usage_ratio=0.0) for x in sample.ranks)
            sample = replace(sample, ranks=tuple(idle))
        self._good, self.no_phase = sample, sample.no_phase
        # A decode worker counts prompts whose prefill was done elsewhere.
        ridges = (gpu.ridge for gpu in gpus if gpu.ridge)
        ridge = None if self.role is Role.DECODE else next(ridges, DEFAULT_RIDGE)
        ranks, made = {}, 0.0
        for reading in () if sample.no_phase else sample.ranks:
            rank = ranks[reading.rank] = self._ranks.get(reading.rank) or Rank()
            steps, tokens = rank.add(sample.at, reading, ridge, limits)
            self._steps_total += steps
            made += tokens
        self._ranks = ranks
        return made

    def _is_stalled(self, gpus: Sequence[DecodeInput], limits: Limits) -> bool | None:
        known = [each.stuck_seconds for each in self._ranks.values()]
        if None in known:
            return None
        quiet_seconds = max(seconds or 0.0 for seconds in known)
        if quiet_seconds < limits.stall_after_seconds:
            return False
        if self.stalled or quiet_seconds >= _LONG_PREFILL_PATIENCE * limits.stall_after_seconds:
            return True
        # What a GPU does says nothing of one of several ranks or engines that may be on it.
        own = [gpu for gpu in gpus if len(gpu.engine_ids) == len(self._ranks) == 1]
        return not any((gpu.dram_ratio or 0.0) > _WORKING_DRAM_RATIO for gpu in own)

    def _status(self, engine_id: str, limits: Limits) -> EngineStatus:
        good, ranks = self._good, self._ranks.values()
        if good is None:
            return EngineStatus(engine_id, False, fault=self.fault)
        named = engine_id, self.up, good.kind, good.model_name, self.fault
        traffic = {name: each.meter.totals for name, each in self._ranks.items()}
        if self.role is Role.PREFILL or good.from_leader:
            traffic = {}
        if not self.up:
            return EngineStatus(*named, traffic=traffic)
        if self.contradictory:
            return EngineStatus(*named, ranks=max(1, len(good.ranks)))
        start = self._final_until - min(limits.window_seconds, _LONGEST_MEAN_SECONDS)
        final = [period for each in ranks for period in each.since(start)]
        periods = final + [period for each in ranks for period in each.waiting_for_cost]
        decoding = [each for each in periods if each.timed and each.decode_seconds]
        # Only these figures rest on the prefill cost, so only they wait for it.
        costed = [each for each in final if not each.prefill_is_guessed]
        timed = [each for each in costed if each.timed and each.decode_seconds]
        prefill_share = ratio(sum([each.prefill_seconds for each in costed]), _seconds(final))
        has_room = False if (prefill_share or 0.0) > _MOST_PREFILL_WITH_ROOM else None
        shortages = (each.meter.shortage(has_room) for each in ranks)
        recent = total((each.meter.recent() for each in ranks), None) or TrafficTotals()
        seconds, watched_seconds = recent.seconds / max(1, len(self._ranks)), _seconds(periods)
        steps = sum([each.steps for each in periods]) if decoding else None
        read_bytes = sum([each.read_bytes or 0.0 for each in periods])
        counts = [(each.steps_total, each.generated_tokens_total) for each in good.ranks]
        costs = filter(None, (each.cost.seconds_per_token for each in ranks))
        return EngineStatus(
            *named,
            stalled=self.stalled,
            sampled_at=good.at,
            steps_total=self._steps_total if self._ranks and (None, None) not in counts else None,
            prompt_tokens_total=total((each.meter.totals.prompt_tokens for each in ranks), None),
            prefill_cost_seconds=max(costs, default=None),
            running=total((each.running for each in good.ranks), None),
            waiting=total((each.waiting for each in good.ranks), None),
            batch_size=_mean([(each.batch, each.steps) for each in decoding]),
            step_seconds=_mean([(each.decode_seconds / each.steps, each.steps) for each in timed]),
            steps_per_second=ratio(steps, watched_seconds),
            context_tokens=_mean([(each.context_tokens, each.steps) for each in decoding]),
            tokens_per_request_step=_mean([(x.tokens_per_request_step, x.steps) for x in decoding]),
            ranks=max(1, len(good.ranks)),
            # vLLM leaves its byte counter at 0 unless it is asked to keep it.
            read_bytes_per_second=ratio(read_bytes or None, watched_seconds),
            inter_token_seconds=ratio(recent.inter_token_seconds, recent.tokens),
            first_token_seconds=ratio(recent.first_token_seconds, recent.first_tokens),
            tokens_per_second=ratio(recent.tokens, seconds),
            requests_per_second=ratio(recent.requests, seconds),
            preemptions_per_second=ratio(recent.preemptions, seconds),
            kv_usage_ratio=ratio(recent.kv_usage_seconds, recent.seconds),
            prefix_hit_ratio=ratio(recent.prefix_hit_tokens, recent.prefix_query_tokens),
            shortage=None if self.stalled else next(filter(None, shortages), None),
            traffic=traffic,
        )


class _AbortWatch:
    """Sees through gauges that stay up after every client has aborted, as some of vLLM's do.

    They look like a stall. But an idle engine stopped because its clients left, so their
    connections closed at that moment. The clients of a hung engine leave later, as they time out.
    """

    def __init__(self) -> None:
        # The tokens, and the connections that closed less the requests that finished.
        self._recent: deque[tuple[float, float]] = deque(maxlen=_SCRAPES_TO_CLOSE + 2)
        self._abandoned: tuple[tuple[RankReading, ...], float] | None = None

    def is_abandoned(self, sample: EngineSample) -> bool:
        """True for as long as the page stays as the last client left it."""
        ranks, closed = sample.ranks, sample.closed_requests_total
        if closed is None:
            return False
        tokens = sum(each.generated_tokens_total or 0.0 for each in ranks)
        aborted = closed - sum(each.finished_total or 0.0 for each in ranks)
        self._recent.append((tokens, aborted))
        if self._abandoned != (ranks, closed):
            # Aborts count from the scrape before the last token, if the tokens have just stopped.
            before = [count for made, count in self._recent if made < tokens]
            lately = aborted - before[-1] if 0 < len(before) < len(self._recent) - 1 else 0.0
            shown = sum(each.in_flight for each in ranks)
            self._abandoned = (ranks, closed) if 0 < shown <= lately else None
        return self._abandoned is not None


def _seconds(periods: Sequence[ScrapePeriod]) -> float:
    return sum([each.end - each.start for each in periods])


def _mean(weighted: Sequence[tuple[float | None, float]]) -> float | None:
    """Of those values that are known."""
    values = weights = 0.0
    for value, weight in weighted:
        if value is not None:
            values += value * weight
            weights += weight
    return ratio(values, weights)
