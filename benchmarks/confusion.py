"""Prints how the verdicts on folders of GPU logs compare with their labels.

    python benchmarks/confusion.py FOLDER...

A folder has one of these. The exit status is 1 if a wrong label was given with high confidence.

- labels.csv: a workload's mean figures in each row, with its `case`, `gpu` and `expected` label
- manifest.json: a list of objects with `file`, `expected_regime` and, for a log without timestamps,
  `interval_s`
"""

import csv
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from gpu_regime.core.errors import InputError
from gpu_regime.core.regime.records import Confidence, Regime, Verdict
from gpu_regime.files.summary import analyze

SCORED = (Regime.COMPUTE, Regime.MEMORY, Regime.BALANCED, Regime.LATENCY, Regime.IDLE)
SHARES = """gpu_util mem_util gr_engine_active sm_active tensor_active dram_active fp32_active
    fp64_active fp16_active"""
FIGURES = {title: f"{title} [ratio]" for title in SHARES.split()}
FIGURES |= {"power_w": "power_w", "power_limit_w": "power_limit_w"}


class Case(NamedTuple):
    file: str
    gpu: int
    expected: Regime
    verdict: Verdict


def cases(folder):
    return _means(folder) if (folder / "labels.csv").exists() else _logs(folder)


def _means(folder):
    """Each row's figures, held for 20 s."""
    with (folder / "labels.csv").open() as file, tempfile.TemporaryDirectory() as scratch:
        for row in csv.DictReader(file):
            titles = [title for title in FIGURES if row[title]]
            cells = ",".join([row["gpu"], *(row[title] for title in titles)])
            header = ",".join(["name", *(FIGURES[title] for title in titles)])
            Path(scratch, "log").write_text(f"{header}\n" + f"{cells}\n" * 20)
            (gpu,) = analyze([str(Path(scratch, "log"))])[0].gpus
            yield Case(row["case"], 0, Regime(row["expected"]), gpu.verdict)


def _logs(folder):
    """One for each GPU that worked. In a log where none did, one for each GPU."""
    for entry in json.loads((folder / "manifest.json").read_text()):
        if entry["expected_regime"] not in SCORED or entry["file"].endswith(".engine.csv"):
            continue
        summary, _ = analyze([str(folder / entry["file"])], entry.get("interval_s"))
        expected = Regime(entry["expected_regime"])
        working = [gpu for gpu in summary.gpus if gpu.verdict.regime is not Regime.IDLE]
        for gpu in summary.gpus if expected is Regime.IDLE or not working else working:
            # Under MIG a log may hold no figure at all, and then no label is the right one.
            wanted = Regime.UNKNOWN if gpu.verdict.source is None else expected
            yield Case(entry["file"], gpu.gpu.index, wanted, gpu.verdict)


def misses(found):
    return [case for case in found if case.verdict.regime is not case.expected]


def report(found):
    counts = Counter((case.expected, case.verdict.regime) for case in found)
    lines = ["| expected \\ given | " + " | ".join(Regime) + " |", "|---" * (len(Regime) + 1) + "|"]
    for expected in Regime:
        row = [counts[expected, given] for given in Regime]
        if any(row):
            lines.append(f"| {expected} | " + " | ".join(map(str, row)) + " |")
    working = [case for case in found if case.expected not in (Regime.IDLE, Regime.UNKNOWN)]
    unknown = sum(case.verdict.regime is Regime.UNKNOWN for case in working)
    wrong = len(misses(working)) - unknown
    sure = sum(case.verdict.confidence is Confidence.HIGH for case in misses(found))
    lines.append(
        f"\nOf {len(working)} working GPUs, {len(working) - wrong - unknown} are right, {unknown} "
        f"unknown and {wrong} wrong; {sure} wrong at high confidence."
    )
    lines += (
        f"- {case.file}, GPU {case.gpu}: {case.verdict.regime} at {case.verdict.confidence} "
        f"confidence, expected {case.expected}. {case.verdict.reason}"
        for case in misses(found)
    )
    return "\n".join(lines)


def main(arguments):
    if not arguments:
        print(__doc__, file=sys.stderr)
        return 2
    try:
        found = [case for each in arguments for case in cases(Path(each))]
    except (InputError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    print(report(found))
    return int(any(case.verdict.confidence is Confidence.HIGH for case in misses(found)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
