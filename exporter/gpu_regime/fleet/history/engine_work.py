"""What each pod's engine did in each step, and decode's own share of that."""

from typing import NamedTuple, cast

import numpy as np

from gpu_regime.core.decode.periods import MOST_PREFILL_SHARE
from gpu_regime.core.decode.prefill_cost import ASSUMED_ERROR_FACTOR, tokens_worth_a_step
from gpu_regime.core.profile.records import ProfileKey
from gpu_regime.core.regime.evidence import DRAM_PER_MEMORY_BUSY
from gpu_regime.fleet.arrays import Floats, Groups, first_known, grouped, over
from gpu_regime.fleet.curve.load import Load, Replica
from gpu_regime.fleet.history.gpu_figures import Readings
from gpu_regime.fleet.history.records import Sum
from gpu_regime.fleet.history.time_steps import Steps
from gpu_regime.fleet.prometheus.labels import PodKey
from gpu_regime.fleet.prometheus.pod_owners import PodOwners, of_pod
from gpu_regime.fleet.serving.replicas import Workloads

# An engine that had requests for this share of a window had them throughout.
IN_FLIGHT_RATIO = 0.95
# A window has no dram% if the doubt about its prefill could move that by more than this share.
_MOST_DOUBT = 1 / 8
# In the time that prompts add, their activations keep memory at least this busy.
_PREFILL_DRAM_RATIO = 0.05


class _Rates(NamedTuple):
    """For each window of one scheduler, or summed over a pod's schedulers for each step."""

    schedulers: Floats
    busy: Floats  # the share of the time with requests
    decode: Floats  # the same without prefill
    requests: Floats  # decoding at once, without prefill's share of their time
    tokens: Floats
    generated: Floats  # with each request's first token
    judged: Floats  # 1 if it was busy throughout, and the share of prefill is known well enough


class PodEngines:
    def __init__(self, workloads: Workloads, owners: PodOwners) -> None:
        self._owners = owners
        self._engines = grouped(
            ((key, each) for key, replicas in workloads.items() for each in replicas),
            lambda x: PodKey(x[0].cluster, x[0].namespace or "", x[1].pod or ""),
        )

    def key_of(self, owner: PodKey | ProfileKey | None) -> ProfileKey:
        """A pod's workload, with the model and the kind of its engine."""
        if not isinstance(owner, PodKey):
            return owner or ProfileKey()
        found = ProfileKey(owner.namespace, *self._owners.name_of(owner))
        for key, replica in of_pod(self._engines, owner) or ():
            found = found._replace(model=key.model, engine=replica.engine)
        return found

    def in_steps(self, readings: Readings, steps: Steps) -> tuple[Floats, dict[Sum, Floats]]:
        """For each claim and step: the share of time with requests, and the engine's rates."""
        pods = Groups(each.owner for each in readings.claims)
        ends = steps.edges[1:]
        table = np.zeros((len(_Rates._fields), len(pods.keys), len(ends)))
        for row, pod in enumerate(pods.keys):
            for _, replica in (
                of_pod(self._engines, pod) if isinstance(pod, PodKey) else None
            ) or ():
                table[:, row] += _at(replica, ends, steps.step)
        pod_rates = _Rates(*table[:, pods.of_row])
        count, known = pod_rates.schedulers, pod_rates.schedulers > 0
        # A pod's tokens are divided between its GPUs, so that they are counted once.
        seconds, present, _ = readings.holdings
        part = over(pods.max(present), pods.sum(seconds))[pods.of_row]

        figures, absent = readings.figures, np.full(seconds.shape, np.nan)
        estimate = DRAM_PER_MEMORY_BUSY * figures.get("memory_busy_ratio", absent)
        dram = first_known(figures.get("dram", absent), estimate)
        judged = known & (pod_rates.judged == count) & ~np.isnan(dram) & (readings.frozen == 0)
        decode = over(pod_rates.decode, pod_rates.busy)
        own = over(dram - (1 - decode) * np.minimum(dram, _PREFILL_DRAM_RATIO), decode)
        return np.where(known, over(pod_rates.busy, count), np.nan), {
            Sum.GENERATED_TOKENS: np.where(known, pod_rates.generated * part, np.nan),
            Sum.DECODE_SECONDS: pod_rates.decode,
            Sum.REQUEST_SECONDS: pod_rates.requests,
            Sum.DECODE_TOKENS: pod_rates.tokens,
            Sum.JUDGED_SECONDS: 1.0 * judged,
            Sum.DRAM_SECONDS: judged * np.minimum(own, 1),
        }


def _at(replica: Replica, ends: Floats, step: float) -> Floats:
    """The rates of the window that has most of each step's end, or else of its last one."""
    load, seconds = replica.load, replica.load.seconds.max()
    places = np.searchsorted(load.end, ends + seconds - min(step, seconds) / 2, side="right") - 1
    found = load[places.clip(0)]
    is_near = (places >= 0) & (found.end >= ends - step - found.seconds)
    return np.where(is_near, np.nan_to_num(_rates(found, replica.engine)), 0)


def _rates(load: Load, engine: str | None) -> Floats:
    decoding, tokens = load.decoding.astype(float), load.tokens_per_second.astype(float)
    step_seconds = over(decoding, tokens) * np.fmax(load.tokens_per_step, 1)
    busy = np.fmin(np.minimum(decoding, 1), load.steps_per_second * step_seconds)
    prompts = over(load.prompt_tokens_per_second * step_seconds, busy)
    # The daemon's formula is plain arithmetic, so it takes an array as well.
    assumed = over(prompts, prompts + tokens_worth_a_step(cast("float", over(decoding, busy))))
    is_timed = ~np.isnan(load.prefill_ratio)
    prefill = np.where(
        is_timed, np.fmin(load.prefill_ratio, ASSUMED_ERROR_FACTOR * assumed), assumed
    )
    # Evenly spaced prompts share no steps, so vLLM's figure may be off by the prompts in two steps.
    crowding = 2 * load.requests_per_second * step_seconds * (engine == "vllm")
    doubt = prefill * np.where(is_timed, np.nan_to_num(crowding), 1 / ASSUMED_ERROR_FACTOR)
    judged = (busy >= IN_FLIGHT_RATIO) & (prefill <= MOST_PREFILL_SHARE)
    judged &= doubt <= _MOST_DOUBT * (1 - prefill)
    # After a burst, prompts can be timed at more than the window had. Its decode is then unknown.
    is_known = ~(load.prefill_ratio >= 1)
    decode = is_known * (1 - np.nan_to_num(prefill))
    generated = tokens + np.nan_to_num(load.requests_per_second)
    of_decode = busy * decode, decoding * decode, is_known * tokens
    return np.array(_Rates(np.ones(len(load)), busy, *of_decode, generated, is_known * judged))
