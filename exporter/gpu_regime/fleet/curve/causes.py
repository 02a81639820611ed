"""Why a stretch is slower: which term of the curve grew, and what the GPU shows."""

from enum import StrEnum

import numpy as np

from gpu_regime.fleet.curve.fit import PROMPT, Curve, fit_terms
from gpu_regime.fleet.curve.load import Column, Steps, quantile


class Cause(StrEnum):
    """Why tokens take longer at like load."""

    GAPS = "gaps"
    MORE_BYTES = "more_bytes"
    ATTENTION = "attention"
    PREFILL = "prefill"
    FEWER_TOKENS = "fewer_tokens"
    THROTTLING = "throttling"
    SLOWER_STEPS = "slower_steps"  # with nothing to say which of the others it is


CAUSES = {
    Cause.GAPS: "the GPU waits between kernels (dram% fell), as in eager mode or on a starved CPU",
    Cause.MORE_BYTES: "each step reads more bytes (dram% held), as when quantisation is lost",
    Cause.ATTENTION: "attention is slower, as the delay grows with the cached tokens",
    Cause.PREFILL: "prefill is slower, as the delay grows with the prompt tokens",
    Cause.FEWER_TOKENS: "a step gives fewer tokens, as when speculative decoding stops working",
    Cause.THROTTLING: "the GPU is throttled",
    Cause.SLOWER_STEPS: "steps take longer, and the series do not show why",
}
FIRST_STEPS = {
    Cause.GAPS: "Check that CUDA graphs are on, and that the pod's CPU is not throttled or shared.",
    Cause.MORE_BYTES: "Check the dtype of the weights and the KV cache, and who shares the GPU.",
    Cause.ATTENTION: "Check the attention backend and the KV cache's dtype in the engine's log.",
    Cause.PREFILL: "Check the chunked-prefill settings and the attention backend.",
    Cause.FEWER_TOKENS: "Check that the draft model is loaded, and its acceptance rate.",
    Cause.THROTTLING: "Check the node's cooling and power, and move the pods off it.",
    Cause.SLOWER_STEPS: "Look for what changed then in the engine's log and on its nodes.",
}

_THROTTLED_RATIO = 0.25  # more of the time than in the reference
_FEWEST_WINDOWS = 6
_MOST_INDEPENDENT_WINDOWS = 30
# The first token is this much later, beside the step, when prompts have become slower.
_LATER_FIRST_TOKEN_RATIO = 1.15
_LATER_FIRST_TOKEN_EVIDENCE = 6
# A window's error grows with the share of its time that prompts take, as it is chance whom they
# interrupt. With this share it is twice that of a window with none.
_NOISY_PROMPT_SHARE = 0.15
# The context is read from a few samples of a gauge, so only this power of its swings is believed.
_CONTEXT_POWER = 0.25
_MOST_DOUBT = 10  # the evidence that attention can gain by that
# The added time may be the same in every step, or in proportion to the whole step, the batch, the
# prompts or the cached tokens. For each cause: which it is, and by how much more likely than each
# of the five it must be, as a logarithm. Attention differs from other work for each request only by
# the swings of the context. Gaps are the commonest cause, so they are named where nothing tells.
_EVERY_STEP, _WHOLE_STEP, _BATCH, _PROMPTS, _CACHED = range(5)
_MARGINS = {
    Cause.PREFILL: (_PROMPTS, (3, 0, 3, 0, 3)),
    Cause.ATTENTION: (_CACHED, (3, 3, 0.25, 1, 0)),
    Cause.GAPS: (_EVERY_STEP, (0, -3, -1, -1, -1)),
}


def cause_of(curve: Curve, reference: Steps, stretch: Steps) -> Cause:
    terms = curve.terms_of(stretch)
    expected = curve.at(stretch).likely
    step_ratio = quantile(stretch.step_seconds / expected)
    if curve.tokens_per_step[1] / quantile(stretch.tokens_per_step) > step_ratio:
        return Cause.FEWER_TOKENS
    usually_throttled = np.nan_to_num(quantile(reference.throttled_ratio))
    if quantile(stretch.throttled_ratio) > usually_throttled + _THROTTLED_RATIO:
        return Cause.THROTTLING
    bytes_ratio = _bytes_ratio(curve, reference, stretch, terms)
    if bytes_ratio - 1 > (step_ratio - 1) / 2:
        return Cause.MORE_BYTES

    fixed, batch, _, cached, prompt = terms.T
    prompt_share = prompt * curve.rivals[0, PROMPT] / expected
    error = stretch.step_seconds * (1 + prompt_share / _NOISY_PROMPT_SHARE)
    believed = batch * (cached / batch) ** _CONTEXT_POWER
    *evidence, of_believed = (
        _evidence((stretch.step_seconds - expected) / error, term / error)
        for term in (fixed, expected, batch, prompt, cached, believed)
    )
    evidence[_CACHED] = np.clip(of_believed, evidence[_CACHED], evidence[_CACHED] + _MOST_DOUBT)
    first_token_ratio = _first_token_ratio(curve, reference, stretch, terms)
    if first_token_ratio < 1:
        evidence[_PROMPTS] = -np.inf
    elif first_token_ratio > _LATER_FIRST_TOKEN_RATIO:
        evidence[_PROMPTS] += _LATER_FIRST_TOKEN_EVIDENCE
    for cause, (own, margins) in _MARGINS.items():
        is_shown = cause is not Cause.GAPS or np.isfinite(bytes_ratio)
        if is_shown and evidence[own] >= np.add(evidence, margins).max():
            return cause
    return Cause.SLOWER_STEPS


def _evidence(added: Column, term: Column) -> float:
    """The log-likelihood that the time which was added is in proportion to this term."""
    if not term.any():
        return -np.inf
    if len(added) < _FEWEST_WINDOWS:
        return 0
    left = added - term * (added @ term) / (term @ term)
    return float(-min(len(left), _MOST_INDEPENDENT_WINDOWS) / 2 * np.log(np.mean(left**2) + 1e-5))


def _bytes_ratio(curve: Curve, reference: Steps, stretch: Steps, terms: Column) -> float:
    """The bytes that a step reads, over the reference's at like load."""
    known = reference[np.isfinite(reference.dram_seconds)]
    if len(known) < _FEWEST_WINDOWS / 2:
        return np.nan
    rivals, _, _ = fit_terms(curve.terms_of(known), known.dram_seconds)
    return quantile(stretch.dram_seconds / (terms @ rivals[0]))


def _first_token_ratio(curve: Curve, reference: Steps, stretch: Steps, terms: Column) -> float:
    """How much more the time to first token has grown than the step, where nothing queues."""

    def own_terms(steps: Steps, step_seconds: Column) -> Column:
        # A request waits for a step or two, and then for its own prompt.
        unused = np.zeros(len(steps))
        return np.array((unused, step_seconds, unused, unused, steps.request_prompt_tokens)).T

    def shown(steps: Steps) -> np.ndarray:
        return (steps.first_token_seconds * steps.request_prompt_tokens > 0) & ~(steps.waiting >= 1)

    known = reference[shown(reference)]
    if len(known) < _FEWEST_WINDOWS:
        return np.nan
    rivals, _, _ = fit_terms(own_terms(known, known.step_seconds), known.first_token_seconds)
    expected_step = terms @ curve.rivals[0]
    with np.errstate(all="ignore"):
        later = stretch.first_token_seconds / (own_terms(stretch, expected_step) @ rivals[0])
    return quantile((later * expected_step / stretch.step_seconds)[shown(stretch)])
