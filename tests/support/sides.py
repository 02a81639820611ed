"""Simulated runs as `compare` takes them: as a side, or as a recording."""

import random

from gpu_regime.core.settings import Settings, paced
from gpu_regime.files.recording.format import TickEncoder, header_line
from gpu_regime.fleet.compare.recordings import compare_recordings, recording_of
from tests.support.replica import Replica


def observed(setup, seconds, seed=0, interval=1.0, lead_in_seconds=30):
    """Of a server that has been under this traffic for a while."""
    replica = Replica(seed, interval)
    list(replica.observations(setup, lead_in_seconds))
    return list(replica.observations(setup, seconds))


def wandering(setup, seconds, seed, spread, lasts_seconds):
    """The server's speed wanders with this standard deviation, and about this slowly."""
    replica, chance = Replica(seed), random.Random(seed)
    list(replica.observations(setup, 5))
    kept, drift = 1 - 1 / lasts_seconds, chance.gauss(0, spread)
    for _ in range(seconds):
        drift = kept * drift + chance.gauss(0, spread * (1 - kept**2) ** 0.5)
        yield from replica.observations(setup.but(pace=setup.pace * (1 + drift)), 1)


def side(observations, interval=1.0):
    settings = paced(Settings(), interval)
    return recording_of("run", ((each, settings) for each in observations))


def compare(before, after, tolerance=0.1):
    return compare_recordings((before, after), tolerance)


def recording(path, observations):
    lines = map(TickEncoder().line, observations)
    path.write_bytes(header_line(Settings()) + b"".join(lines))
    return str(path)
