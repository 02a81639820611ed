"""How often `compare` is wrong: 200 pairs of simulated runs for each row, none sharing a run."""

from collections import Counter

from gpu_regime.fleet.compare.outcome import VERDICTS
from tests.support.sides import compare, side, wandering
from tests.support.slowdown_cases import CHAT, OPEN, STEADY, with_gaps

PAIRS = 200
TOLERANCE = 0.1
# The traffic, the seconds in a run, the speed's standard deviation, and how long a change lasts.
ROWS = {
    "8 users": (STEADY, 30, 0.10, 1),
    "16 users of chat": (CHAT, 60, 0.05, 3),
    "random arrivals": (OPEN, 60, 0.05, 3),
    "8 users, a restless machine": (STEADY, 30, 0.10, 5),
}


def main():
    print("| traffic | run | noise | equal runs | 20% slower |\n|---|---|---|---|---|")
    for name, (setup, seconds, *noise) in ROWS.items():
        outcomes = Counter(), Counter()
        for pair in range(PAIRS):
            before, *afters = (
                side(wandering(each, seconds, 3 * pair + number, *noise))
                for number, each in enumerate((setup, setup, with_gaps(setup, 1.2)))
            )
            for counts, after in zip(outcomes, afters, strict=True):
                counts[VERDICTS[compare(before, after, TOLERANCE).outcome]] += 1
        equal, slower = (", ".join(f"{n} {o}" for o, n in each.most_common()) for each in outcomes)
        print(f"| {name} | {seconds} s | {noise[0]:.0%}, {noise[1]} s | {equal} | {slower} |")


if __name__ == "__main__":
    main()
