"""Known work on a real GPU, as `gpu-regime record` saved it. These tests need no GPU.

The recordings in h100/ are ours, from an H100 80GB HBM3 with driver 580.178.04 and PyTorch 2.11.
Only the GPU's UUID was replaced. Each expected label follows from what the load does.
"""

import gzip
import json
import statistics
from pathlib import Path

import pytest

from gpu_regime.files.summary import analyze

FOLDER = Path(__file__).with_name("h100")
PEAK_BYTES_PER_SECOND = 3352e9
# A load with the name of a method of test_real_gpu.Work does that work.
LOADS = {
    "idle": ("idle", None),
    "gemm_fp16": ("compute", None),  # Work.gemm, and then the same at three other precisions
    "gemm_fp8": ("compute", None),
    "gemm_fp32": ("compute", None),
    "gemm_fp64": ("compute", None),
    "attention": ("compute", None),  # causal, over 8,192 tokens
    "training": ("compute", None),  # four transformer layers of width 4,096, with AdamW
    "copy": ("memory", None),
    "device_memcpy": ("memory", None),  # Tensor.copy_ within the GPU
    "decode_like": ("memory", None),
    "tiny_kernels": ("latency", "gaps"),
    "data_starved": ("latency", "gaps"),
    "spin": ("latency", "few_sms"),  # one thread that waits, as a collective does
    "host_copies": ("latency", "transfers"),
}


def ticks(name):
    with gzip.open(FOLDER / f"{name}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


def judged(folder, header, *rest):
    path = folder / "recording.jsonl"
    path.write_text("".join(json.dumps(each) + "\n" for each in (header, *rest)))
    (gpu,) = analyze([str(path)])[0].gpus
    return gpu


def without(field, lines):
    for tick in lines[1:]:
        tick["samples"][0][field] = None
    return lines


@pytest.mark.parametrize(("name", "expected"), LOADS.items())
def test_known_work_gets_its_label_from_the_counters(tmp_path, name, expected):
    verdict = judged(tmp_path, *ticks(name)).verdict
    assert (verdict.regime, verdict.cause, verdict.source) == (*expected, "gpm")
    # With no engine to ask, bursts of work could be light traffic.
    assert verdict.confidence == ("low" if name == "data_starved" else "high")


@pytest.mark.parametrize(("name", "expected"), LOADS.items())
def test_plain_nvml_gives_the_same_label_at_low_confidence(tmp_path, name, expected):
    verdict = judged(tmp_path, *without("links", without("gpm", ticks(name)))).verdict
    assert (verdict.regime, verdict.source, verdict.confidence) == (expected[0], "nvml", "low")


@pytest.mark.parametrize(
    ("name", "bytes_per_second"),
    # The steps a second that each load timed for itself, and the bytes that a step moves.
    [
        ("copy", 28.089 * 100 * 2**30),
        ("device_memcpy", 28.015 * 100 * 2**30),
        ("decode_like", 653.82 * 4 * 2**30),
    ],
)
def test_dram_activity_is_the_share_of_the_peak_that_the_load_moved(
    tmp_path, name, bytes_per_second
):
    verdict = judged(tmp_path, *ticks(name)).verdict
    assert verdict.dram_ratio == pytest.approx(bytes_per_second / PEAK_BYTES_PER_SECOND, abs=0.01)


def test_the_link_rate_is_what_was_copied_and_its_packets_headers():
    rate = statistics.mean(
        tick["samples"][0]["links"]["pcie_receive"] for tick in ticks("host_copies")[2:]
    )
    assert 1.0 < rate / (16.873 * 5 * 2**29) < 1.1


def one_after_the_other(first, second):
    """The first tick of a recording has no counters yet, so the second one's is left out."""
    lines = first + second[2:]
    for at, tick in enumerate(lines[1:]):
        tick["at"] = tick["time"] = 1e9 + at
        tick["samples"][0]["energy_joules"] = None
    return lines


@pytest.mark.parametrize(
    ("missing", "regime"), [(None, "latency"), ("links", "unknown"), ("gpu_busy_ratio", "unknown")]
)
def test_copies_that_follow_kernels_are_never_idle(tmp_path, missing, regime):
    copies = without(missing, ticks("host_copies")) if missing else ticks("host_copies")
    gpu = judged(tmp_path, *one_after_the_other(ticks("gemm_fp16"), copies))
    assert [span.regime for span in gpu.timeline] == ["compute", regime]


def test_rest_that_follows_copies_is_idle(tmp_path):
    gpu = judged(tmp_path, *one_after_the_other(ticks("host_copies"), ticks("idle")))
    assert [span.regime for span in gpu.timeline] == ["latency", "idle"]
