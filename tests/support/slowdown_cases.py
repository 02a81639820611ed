"""Changes to a simulated model server, and what `compare` must find for each."""

from typing import NamedTuple

from gpu_regime.core.roofline.step import decode_step
from gpu_regime.demo import physics
from gpu_regime.demo.simulated_engine import EngineSetup
from tests.support.models import LLAMA_70B, model_of
from tests.support.replica import Setup
from tests.support.true_engine import Traffic

LLAMA_8B = LLAMA_70B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
BF16, FP8 = model_of(LLAMA_8B), model_of(LLAMA_8B, "fp8")

# Long answers, chat, and long answers that arrive at a fixed rate however slow the server is.
STEADY = Setup(EngineSetup(BF16), Traffic(200, 1500, users=8))
CHAT = Setup(EngineSetup(BF16), Traffic(1000, 250, users=16))
OPEN = Setup(EngineSetup(BF16), Traffic(200, 1000, requests_per_second=1.35))


class Change(NamedTuple):
    before: Setup
    after: Setup
    finding: str  # the cause of a slowdown, or else the verdict


def with_gaps(setup, times):
    """The GPU waits for the host until each step takes that many times as long."""
    traffic, server = setup.traffic, setup.server
    context = traffic.prompt_tokens + traffic.output_tokens / 2
    step = decode_step(server.model, traffic.users or 8, context, server.gpus)
    work = physics.Work(step.flops, step.bytes, server.host_seconds)
    seconds = physics.run(work, physics.MAX_SM_CLOCK_MHZ).step_seconds
    return setup.serving(host_seconds=server.host_seconds + (times - 1) * seconds)


def rolled_out(setup):
    return setup.but(revision="v2")


def _regressions(usual):
    quantised = usual.serving(model=FP8, host_seconds=0.0001)
    speculative = usual.serving(tokens_per_step=3)
    eager = rolled_out(with_gaps(usual, 4))
    return {
        "eager mode": Change(usual, eager, "gaps"),
        "quantisation lost": Change(
            quantised, rolled_out(quantised.serving(model=BF16)), "more_bytes"
        ),
        "speculation dies": Change(speculative, usual, "fewer_tokens"),
        "eager mode under a new model name": Change(usual, eager.but(model_name="new"), "gaps"),
        "30% slower": Change(usual, with_gaps(usual, 1.3), "gaps"),
        "30% slower in a new revision": Change(usual, rolled_out(with_gaps(usual, 1.3)), "gaps"),
    }


_OPEN_CHAT = CHAT.under(users=0, requests_per_second=4.5)
SLOWER = {
    **_regressions(STEADY),
    **{f"{name}, on chat": change for name, change in _regressions(CHAT).items()},
    "the queue makes the batch": Change(OPEN, with_gaps(OPEN, 2.5), "gaps"),
    "the queue makes the batch, on chat": Change(_OPEN_CHAT, with_gaps(_OPEN_CHAT, 2.5), "gaps"),
}

_LONG = STEADY.under(prompt_tokens=3000, users=16)
HARMLESS = {
    "4x the traffic": Change(STEADY, STEADY.under(users=32), "same"),
    "4x the traffic, on chat": Change(CHAT, CHAT.under(users=64), "same"),
    "4x the request rate": Change(OPEN, OPEN.under(requests_per_second=5.4), "same"),
    "contexts 4x longer": Change(_LONG, _LONG.under(prompt_tokens=14250), "same"),
    "twice the prompt length": Change(CHAT, CHAT.under(prompt_tokens=2000), "same"),
    "scale-out": Change(STEADY, STEADY.under(users=2), "same"),
    "FP8 gained": Change(STEADY, rolled_out(STEADY.serving(model=FP8)), "faster"),
    "clock tests": Change(CHAT, CHAT.but(clock_tests=True), "same"),
    "10% noise": Change(STEADY.but(noise=0.1), rolled_out(STEADY.but(noise=0.1)), "same"),
}
