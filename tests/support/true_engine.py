"""The simulated engine, with the true figures beside those that it reports."""

from msgspec import Struct

from gpu_regime.demo.simulated_engine import SimulatedEngine


class Truth(Struct):
    """Running sums. Prefill is the time that prompts added to the steps."""

    decode_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_dram_seconds: float = 0.0
    steps: float = 0.0  # that decoded something
    request_steps: float = 0.0
    decode_tokens: float = 0.0


class TrueEngine(SimulatedEngine):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.truth = Truth()

    def _spend(self, run, seconds):
        parts = super()._spend(run, seconds)
        if run:
            decoding = parts[0][0] if self._decoding else 0.0
            self.truth.decode_seconds += decoding
            self.truth.prefill_seconds += seconds - decoding
            self.truth.decode_dram_seconds += decoding * run.decode.counters.dram
        return parts

    def _finish(self, run):
        gaps = run.steps * len(self._decoding)
        self.truth.steps += run.steps if gaps else 0
        self.truth.request_steps += gaps
        self.truth.decode_tokens += gaps * self.server.tokens_per_step
        super()._finish(run)
