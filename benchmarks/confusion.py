"""Prints how the verdicts on a folder of GPU logs compare with the labels in its manifest.

    python benchmarks/confusion.py FOLDER

FOLDER/manifest.json is a list of objects with `file`, `expected_regime` and, for a log without
timestamps, `interval_s`. The exit status is 1 if a wrong label was given with high confidence.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from gpu_regime.cli.analyze import analyze
from gpu_regime.records.errors import InputError
from gpu_regime.records.regime import Confidence, Regime, Verdict

SCORED = (Regime.COMPUTE, Regime.MEMORY, Regime.BALANCED, Regime.LATENCY, Regime.IDLE)


class Case(NamedTuple):
    file: str
    gpu: int
    expected: Regime
    verdict: Verdict


def cases(folder):
    """One for each GPU that worked. In a log where none did, one for each GPU."""
    for entry in json.loads((folder / "manifest.json").read_text()):
        if entry["expected_regime"] not in SCORED or entry["file"].endswith(".engine.csv"):
            continue
        summary, _ = analyze(str(folder / entry["file"]), entry.get("interval_s"))
        expected = Regime(entry["expected_regime"])
        working = [gpu for gpu in summary.gpus if gpu.verdict.regime is not Regime.IDLE]
        for gpu in summary.gpus if expected is Regime.IDLE or not working else working:
            # Under MIG a log may hold no figure at all, and then no label is the right one.
            wanted = Regime.UNKNOWN if gpu.verdict.source is None else expected
            yield Case(entry["file"], gpu.gpu.index, wanted, gpu.verdict)


def report(found):
    counts = Counter((case.expected, case.verdict.regime) for case in found)
    lines = ["| expected \\ given | " + " | ".join(Regime) + " |", "|---" * (len(Regime) + 1) + "|"]
    for expected in Regime:
        row = [counts[expected, given] for given in Regime]
        if any(row):
            lines.append(f"| {expected} | " + " | ".join(map(str, row)) + " |")
    misses = [case for case in found if case.verdict.regime is not case.expected]
    sure = sum(case.verdict.confidence is Confidence.HIGH for case in found)
    right, logs = len(found) - len(misses), len({case.file for case in found})
    lines += ["", f"{right} of {len(found)} GPUs right, in {logs} logs; {sure} at high confidence."]
    lines += (
        f"- {case.file}, GPU {case.gpu}: {case.verdict.regime} at {case.verdict.confidence} "
        f"confidence, expected {case.expected}. {case.verdict.reason}"
        for case in misses
    )
    return "\n".join(lines)


def main(arguments):
    if len(arguments) != 1:
        print(__doc__, file=sys.stderr)
        return 2
    try:
        found = list(cases(Path(arguments[0])))
    except (InputError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    print(report(found))
    wrong = (case.verdict for case in found if case.verdict.regime is not case.expected)
    return int(any(verdict.confidence is Confidence.HIGH for verdict in wrong))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
