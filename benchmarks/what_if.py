"""Prints how far the what-if is from measured decode steps, and the calibration that they give.

    python -m benchmarks.what_if FOLDER

FOLDER/steps/steps.csv has a row for each step: set, task, model, gpu, tp, dtype, nominal (the batch
asked for), batch, context and measured_ms. MODEL.json is beside it or in FOLDER/models. Every
step is predicted from every other of the same set, task and model, by a calibration that was fitted
without that model. The exit status is 1 if a target is missed.
"""

import csv
import math
import sys
from itertools import permutations
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import NamedTuple

from gpu_regime.core.roofline.gains import CALIBRATION, Calibration, changes, predict
from gpu_regime.core.roofline.models import Deployment, ModelSettings
from gpu_regime.core.roofline.peaks import peaks_named
from gpu_regime.core.roofline.step import decode_floor, fit
from gpu_regime.roofline.model_config import load_model

# The column of steps.csv in which each kind of change shows.
COLUMNS = {"gpu": "gpu", "tp": "tp", "dtype": "dtype", "batch": "nominal"}
TITLES = {"gpu": "GPU", "tp": "parallelism", "dtype": "dtype", "batch": "batch", None: "several"}
EVEN_BATCHES = (16, 32, 48, 64, 96, 128, 192, 256)
# A range is fitted to hold this many in a hundred, so that it holds 75 on a model not yet seen.
FITTED_PERCENTILE = 80
MOST_MEDIAN_ERROR = 0.2
LEAST_INSIDE = 0.75


class Measured(NamedTuple):
    row: dict
    deployment: Deployment
    seconds: float


class Pair(NamedTuple):
    model: str
    kind: str | None  # None where several things change
    before: Measured
    after: Measured

    def prediction(self, calibration):
        before = self.before
        return predict(before.deployment, before.seconds, self.after.deployment, calibration)

    def error(self, calibration):
        return abs(self.prediction(calibration).seconds / self.after.seconds - 1)

    def spread(self, calibration):
        """The least spread whose range would hold the measured step."""
        ratio = self.after.seconds / self.prediction(calibration).seconds
        size = changes(self.before.deployment, self.after.deployment)[self.kind]
        return abs(math.log(ratio)) / math.sqrt(size)


class Result(NamedTuple):
    pair: Pair
    error: float
    inside: bool
    width: float  # the range's high end over its low end


def read_steps(folder):
    with (folder / "steps" / "steps.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    steps = []
    for row in rows:
        config = next(folder.glob(f"[sm]*s/{row['model']}.json"))
        model = load_model(ModelSettings(config=str(config), dtype=row["dtype"]))
        load = int(row["batch"]), int(row["context"]), int(row["tp"])
        deployment = Deployment(model, peaks_named(row["gpu"]), *load)
        steps.append(Measured(row, deployment, float(row["measured_ms"]) / 1000))
    return steps


def pairs_of(steps):
    pairs = []
    for before, after in permutations(steps, 2):
        if all(before.row[key] == after.row[key] for key in ("set", "task", "model")):
            kinds = [kind for kind, key in COLUMNS.items() if before.row[key] != after.row[key]]
            kind = kinds[0] if len(kinds) == 1 else None
            pairs.append(Pair(before.row["model"], kind, before, after))
    return pairs


def calibrate(pairs):
    """A kind of change that no pair shows takes the spread of all the others together."""
    single = [pair for pair in pairs if pair.kind]

    def batch_error(even_batch):
        trial = Calibration(even_batch, CALIBRATION.spreads)
        return fmean(pair.error(trial) for pair in single if pair.kind == "batch")

    trial = Calibration(min(EVEN_BATCHES, key=batch_error), CALIBRATION.spreads)
    spreads = {}
    for kind in COLUMNS:
        alike = [pair for pair in single if pair.kind == kind] or single
        cuts = quantiles((pair.spread(trial) for pair in alike), n=100, method="inclusive")
        spreads[kind] = round(cuts[FITTED_PERCENTILE - 1], 2)
    return Calibration(trial.even_batch, spreads)


def held_out(pairs):
    results = []
    for model in sorted({pair.model for pair in pairs}):
        calibration = calibrate([pair for pair in pairs if pair.model != model])
        for pair in (pair for pair in pairs if pair.model == model):
            step = pair.prediction(calibration)
            inside = step.low_seconds <= pair.after.seconds <= step.high_seconds
            width = step.high_seconds / step.low_seconds
            results.append(Result(pair, pair.error(calibration), inside, width))
    return results


def table(results):
    groups = {
        f"change of {title}": [each for each in results if each.pair.kind == kind]
        for kind, title in TITLES.items()
    }
    for model in sorted({each.pair.model for each in results}):
        groups[model] = [each for each in results if each.pair.model == model]
    lines = ["| | pairs | median error | inside the range | median high / low |", "|---" * 5 + "|"]
    for title, group in (groups | {"all": results}).items():
        error, inside = median(each.error for each in group), fmean(each.inside for each in group)
        width = median(each.width for each in group)
        lines.append(f"| {title} | {len(group):,} | {error:.0%} | {inside:.0%} | {width:.1f} |")
    return lines


def misses(steps, results):
    found = [
        f"under its floor: {step.row}"
        for step in steps
        if step.seconds < decode_floor(step.deployment).seconds
    ]
    found += [
        f"the median error for {TITLES[kind]} is over {MOST_MEDIAN_ERROR:.0%}"
        for kind in ("gpu", "tp")
        if median(each.error for each in results if each.pair.kind == kind) > MOST_MEDIAN_ERROR
    ]
    if fmean(each.inside for each in results) < LEAST_INSIDE:
        found.append(f"under {LEAST_INSIDE:.0%} are inside the range")
    return found


def main(folder):
    steps = read_steps(folder)
    pairs = pairs_of(steps)
    results = held_out(pairs)
    over = [step.seconds / decode_floor(step.deployment).seconds for step in steps]
    fitting = sum(bool(fit(step.deployment).fits) for step in steps)
    print(f"{len(steps)} steps take {min(over):.2f} times their floor at least,", end=" ")
    print(f"and {median(over):.2f} at the median. {fitting} are said to fit.\n")
    print("\n".join(table(results)))
    print(f"\nFitted to all models: {calibrate(pairs)}")
    missed = misses(steps, results)
    for each in missed:
        print(f"Missed: {each}")
    return 1 if missed else 0


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1])))
