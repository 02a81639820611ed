"""The demo's engine under traffic that tests can change, with the true figures beside its own."""

import heapq
import math

from msgspec import Struct
from msgspec.structs import replace

from gpu_regime.demo import physics, simulated_engine
from gpu_regime.demo.simulated_engine import SimulatedEngine


class Traffic(simulated_engine.Traffic, frozen=True):
    requests_per_second: float = 0.0  # that arrive whatever happens, beside those of the users


class Truth(Struct):
    """Running sums. Prefill is the time that prompts added to the steps."""

    decode_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_dram_seconds: float = 0.0
    steps: float = 0.0  # that decoded something
    request_steps: float = 0.0
    decode_tokens: float = 0.0


class TrueEngine(SimulatedEngine):
    """`server` and `traffic` may be replaced at any time."""

    def __init__(self, server, traffic, seed=0):
        super().__init__(server, replace(traffic, users=0), seed)
        self.traffic, self.truth = traffic, Truth()
        self._users = 0
        self._user_arrivals = []  # a heap
        self._of_users = set()  # the ids of their requests
        self._next_arrival = math.inf

    def advance(self, *arguments):
        while self._users < self.traffic.users:
            self._users += 1
            self._user_arrives()
        if self._next_arrival == math.inf or not self.traffic.requests_per_second:
            self._next_arrival = self._now + self._time_to_next_arrival()
        return super().advance(*arguments)

    def _user_arrives(self):
        self._random.random()  # The tests' figures were recorded with this draw in the sequence.
        heapq.heappush(self._user_arrivals, self._now)

    def _time_to_next_arrival(self):
        rate = self.traffic.requests_per_second
        return self._random.expovariate(rate) if rate else math.inf

    def _begin(self, until, clock_mhz, pace):
        while (at := min([self._next_arrival, *self._user_arrivals[:1]])) <= self._now:
            from_user = at != self._next_arrival
            if from_user:
                heapq.heappop(self._user_arrivals)
            else:
                self._next_arrival += self._time_to_next_arrival()
            self._waiting.append(self._request(at))
            if from_user:
                self._of_users.add(id(self._waiting[-1]))
        if self._waiting or self._decoding:
            return super()._begin(min(until, at), clock_mhz, pace)
        return simulated_engine._Run(0, [], physics.IDLE, None, 1.0, min(until, at))

    def _answered(self, request):
        if id(request) in self._of_users:
            self._of_users.remove(id(request))
            if self._users > self.traffic.users:
                self._users -= 1
            else:
                self._user_arrives()

    def _spend(self, run, seconds):
        parts = super()._spend(run, seconds)
        if run.steps:
            decoding = parts[0][0] if self._decoding else 0.0
            self.truth.decode_seconds += decoding
            self.truth.prefill_seconds += seconds - decoding
            self.truth.decode_dram_seconds += decoding * run.decode.dram
        return parts

    def _finish(self, run):
        gaps = run.steps * len(self._decoding)
        self.truth.steps += run.steps if gaps else 0
        self.truth.request_steps += gaps
        self.truth.decode_tokens += gaps * self.server.tokens_per_step
        super()._finish(run)
