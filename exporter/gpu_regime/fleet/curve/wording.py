"""The curve's answers in plain words, and the first step that follows from each."""

from gpu_regime.core.quantities import duration, percent
from gpu_regime.fleet.curve.records import Cause, Judgement, Limit, Outcome

CAUSES = {
    Cause.GAPS: "the GPU waits between kernels (dram% fell), as in eager mode or on a starved CPU",
    Cause.MORE_BYTES: "each step reads more bytes (dram% held), as when quantisation is lost",
    Cause.ATTENTION: "attention is slower, as the delay grows with the cached tokens",
    Cause.PREFILL: "prefill is slower, as the delay grows with the prompt tokens",
    Cause.FEWER_TOKENS: "a step gives fewer tokens, as when speculative decoding stops working",
    Cause.THROTTLING: "the GPU is throttled",
    Cause.SLOWER_STEPS: "steps take longer, and the series do not show why",
}
_FIRST_STEPS = {
    Cause.GAPS: "Check that CUDA graphs are on, and that the pod's CPU is not throttled or shared.",
    Cause.MORE_BYTES: "Check the dtype of the weights and the KV cache, and who shares the GPU.",
    Cause.ATTENTION: "Check the attention backend and the KV cache's dtype in the engine's log.",
    Cause.PREFILL: "Check the chunked-prefill settings and the attention backend.",
    Cause.FEWER_TOKENS: "Check that the draft model is loaded, and its acceptance rate.",
    Cause.THROTTLING: "Check the node's cooling and power, and move the pods off it.",
    Cause.SLOWER_STEPS: "Look for what changed then in the engine's log and on its nodes.",
}
LIMITS = {
    Limit.LATENCY: "inter-token latency reaches its target",
    Limit.KV_CACHE: "the KV cache fills",
    Limit.BATCH_LIMIT: "the batch limit is reached",
    Limit.KNOWLEDGE: "the loads seen so far say nothing about more",
}


def first_step(cause: Cause | None, *, after_rollout: bool = False) -> str:
    check = _FIRST_STEPS[cause or Cause.SLOWER_STEPS]
    rollback = "Roll back this revision, which was slower from its start. "
    return rollback + check if after_rollout else check


def reason(found: Judgement, *, unseen: bool = False) -> str:
    """`unseen` is whether the curve's own range, and not chance, leaves the outcome open."""
    ratio, (low, high) = found.ratio or 1, found.ratio_range or (1, 1)
    seconds = found.inter_token_seconds or 0
    times = f"{duration(seconds)} a token, against {duration(seconds / ratio)} at like load"
    match found.outcome:
        case Outcome.SLOWER:
            cause = CAUSES[found.cause or Cause.SLOWER_STEPS]
            return f"Tokens take {percent(ratio - 1)} longer ({times}): {cause}."
        case Outcome.FASTER:
            return f"Tokens take {percent(1 - ratio)} less time ({times})."
        case Outcome.SAME:
            return f"Tokens are no slower than the threshold allows ({times})."
    lack = "The reference has not seen a load like this" if unseen else "The windows vary too much"
    return f"{lack}: tokens take from {low:.2f} to {high:.2f} times as long as at like load."
