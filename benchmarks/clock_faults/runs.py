"""One seeded run: a clock test, faults and pins at random moments, and a last start."""

import random
import tempfile
from collections import Counter
from functools import partial

from benchmarks.clock_faults.driver import BEYOND_THE_LIMIT, TOP_MHZ, Lock
from benchmarks.clock_faults.node import PHASE_SECONDS, Node
from gpu_regime.clock_test.journal import JOURNAL

LEFT_LOCKED = "LEFT WITH OUR LOCK"
NOT_SETTLED = "JOURNAL OR GUARD STILL THERE"
FAILURES = (LEFT_LOCKED, NOT_SETTLED, BEYOND_THE_LIMIT)
# The third is the test's own clock.
_PINS_MHZ = (900, 1200, 1485, 1740, TOP_MHZ)
_SETTLE_SECONDS = 300


def run(seed):
    """Counts of what happened."""
    chance, counts = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as folder:
        node = Node(folder, chance.choice((1, 2, 2)), idles_at_its_lock=chance.random() < 0.5)
        with node.running():
            node.start_daemon(tests=True)
            node.scheduler.run(_first_moment(chance))
            for _ in range(chance.randint(1, 6)):
                kind, action = _fault(node, chance)
                counts[kind] += 1
                counts["of those, under our lock"] += bool(_ours(node))
                action()
                node.scheduler.run(chance.expovariate(1 / chance.choice((0.1, 1, 4))))
            settled = _settle(node)
            counts.update(node.driver.lost_pins)
            counts["locks set"] += node.driver.locks_set
            counts["pins in force at the end"] += sum(bool(gpu.lock) for gpu in node.gpus)
            counts[LEFT_LOCKED] += len(_ours(node))
            counts[NOT_SETTLED] += not settled
    return counts


def _first_moment(chance):
    """Anywhere in the test, and more often as the lock is set and as it ends."""
    lock_at, unlock_at = PHASE_SECONDS + 0.3, 2 * PHASE_SECONDS + 0.4
    return chance.choice(
        (
            chance.uniform(0, 3 * PHASE_SECONDS),
            chance.uniform(lock_at, unlock_at),
            chance.gauss(lock_at, 0.2),
            chance.gauss(unlock_at, 0.2),
        )
    )


def _ours(node):
    return [gpu for gpu in node.gpus if gpu.lock and gpu.lock.ours]


def _fault(node, chance):
    gpu, now = chance.choice(node.gpus), node.scheduler.now
    seconds = chance.choice((0.3, 2, 10, 70)) * chance.uniform(0.5, 1)
    guards = [guard for guard in node.guards if guard.alive]
    victims = chance.choice(([node.daemon], guards, [*guards, node.daemon]))

    def restart():
        node.daemon.kill()
        node.scheduler.run(chance.uniform(0, 1))
        node.start_daemon(tests=chance.random() < 0.5)

    pin = Lock(chance.choice(_PINS_MHZ), now, ours=False)
    spell = chance.choice(list(gpu.spells))
    faults = {
        "pins": (6, partial(gpu.set_lock, pin)),
        "kills": (5, lambda: [each.kill() for each in victims]),
        "stalls": (3, lambda: [each.stall(seconds) for each in victims]),
        "restarts": (3, restart),
        "SIGTERMs": (1, node.stop_daemon),
        "runs of restore-clocks": (1, node.restore_clocks),
        "driver faults, idleness and power caps": (
            4,
            partial(gpu.spells[spell].append, (now, now + seconds)),
        ),
    }
    (kind,) = chance.choices(list(faults), [weight for weight, _ in faults.values()])
    return kind, faults[kind][1]


def _settle(node):
    """With a daemon running, until nothing is left that could still set a clock."""
    for _ in range(_SETTLE_SECONDS):
        if not node.daemon.alive:
            node.start_daemon(tests=False)
        node.scheduler.run(1)
        busy = node.tester.experiment or any(guard.alive for guard in node.guards)
        if not busy and not node.state.has(JOURNAL):
            return True
    return False
