"""Three runs of vLLM with Llama-2-7B on an H100, with the nvidia-smi log of each."""

import csv
import statistics

import pytest

from gpu_regime.core.gpus import Gpu, GpuSample
from gpu_regime.core.regime.evidence import estimated_dram_ratio
from gpu_regime.core.roofline.models import GpuPeakSettings
from gpu_regime.core.roofline.peaks import peaks_for
from gpu_regime.core.roofline.running_engine import live_roofline
from gpu_regime.roofline.model_config import load_model
from tests.support.components import recordings
from tests.support.decode import TrackedGpu, sample_of

RUN = "vllm-v0-h100-llama2-7b"


def replay(batch, prompt_factor=1):
    """The tracked at the end of the run, and the engine's status at each tick."""
    folder = recordings("engines")
    scrapes, dmon = (
        list(csv.DictReader((folder / f"{RUN}-b{batch}-{part}.csv").read_text().splitlines()))
        for part in ("scrapes", "dmon")
    )
    cache_config = (folder / f"{RUN}-cache-config.prom").read_text()
    tracked, statuses = TrackedGpu("engine"), []
    for row, gpu in zip(scrapes, dmon[1:], strict=False):
        at = float(row.pop("time [s]"))
        assert at == float(gpu["time"])
        row["prompt_tokens_total"] = float(row["prompt_tokens_total"]) * prompt_factor
        page = "".join(f"vllm:{name} {value}\n" for name, value in row.items()) + cache_config
        sample = GpuSample("GPU-0", float(gpu["sm"]) / 100, float(gpu["mem"]) / 100)
        tracked.tick(at, [sample_of(page, at)], estimated_dram_ratio=estimated_dram_ratio(sample))
        statuses.append(tracked.status)
    return tracked, statuses


def mean_mbu(statuses):
    model = load_model(str(recordings("models") / "llama-2-7b.json"))
    card = GpuPeakSettings(name="H100 64GB", bandwidth_gb_per_second=1631)
    peaks = peaks_for(Gpu("GPU-0", 0, card.name), [card])
    rooflines = [live_roofline(model, peaks, status, 1) for status in statuses[20:]]
    return statistics.mean(each.mbu_ratio for each in rooflines)


@pytest.mark.parametrize(("batch", "label"), [(1, "1-2"), (32, "12-47"), (128, "48-191")])
def test_decode_is_recognised_in_at_least_85_percent_of_busy_seconds(batch, label):
    tracked, _ = replay(batch)
    assert tracked.health.busy_seconds > 110
    assert tracked.health.by_batch[label].seconds >= 0.85 * tracked.health.busy_seconds
    assert 0.65 < tracked.mean_dram < 0.76


@pytest.mark.parametrize(("batch", "uncorrected"), [(1, 0.724), (32, 0.707), (128, 0.688)])
def test_the_correction_for_prefill_moves_dram_by_under_three_points(batch, uncorrected):
    assert replay(batch)[0].mean_dram == pytest.approx(uncorrected, abs=0.03)


@pytest.mark.parametrize("batch", [32, 128])
def test_prompt_counts_that_the_steps_do_not_bear_out_do_not_raise_the_figure(batch):
    real, inflated = (replay(batch, factor)[0].mean_dram for factor in (1, 10))
    assert inflated == pytest.approx(real, abs=0.1)


@pytest.mark.parametrize(("batch", "mbu"), [(1, 0.75), (32, 0.68), (128, 0.62)])
def test_live_mbu_is_within_five_points_of_the_runs_own(batch, mbu):
    _, statuses = replay(batch)
    assert mean_mbu(statuses) == pytest.approx(mbu, abs=0.05)
