import csv
import re
from statistics import fmean

import pytest
from msgspec import structs

from gpu_regime.core.engines import EngineStatus
from gpu_regime.core.roofline.models import GpuPeaks
from gpu_regime.core.roofline.peaks import peaks_named
from gpu_regime.core.roofline.running_engine import live_roofline
from gpu_regime.roofline.model_config import load_model, model_from_text
from tests.support.components import recordings
from tests.support.models import LLAMA_70B, model_of

H100 = peaks_named("H100 SXM")
MODEL = model_of(LLAMA_70B)
ENGINE = EngineStatus(
    "e", up=True, batch_size=32, context_tokens=1024, step_seconds=0.01, steps_per_second=50
)
BY_SIZE = model_from_text('{"parameters": "70B"}')


def live(model=MODEL, peaks=H100, **changes):
    return live_roofline(model, peaks, structs.replace(ENGINE, **changes), 8)


def test_utilisation_is_over_wall_time_and_the_floor_is_against_one_step():
    roofline = live()
    gigabytes = (139.0 + 32 * 1024 * 327_680 / 1e9) / 8
    assert roofline.mbu_ratio == pytest.approx(gigabytes * 50 / 3350, rel=1e-3)
    assert roofline.step_over_floor == pytest.approx(0.01 * 3350 / gigabytes, rel=1e-3)
    assert roofline.mfu_ratio == pytest.approx(
        roofline.mbu_ratio * roofline.intensity / 295.2, 1e-3
    )
    assert (roofline.regime, roofline.kv_dominates, roofline.note) == ("memory", False, None)


def test_long_contexts_let_the_cache_dominate():
    assert live(context_tokens=16_000).kv_dominates


@pytest.mark.parametrize("changes", [{"up": False}, {"batch_size": None}])
def test_without_decode_there_is_only_the_ridge(changes):
    roofline = live(**changes)
    assert (round(roofline.ridge), roofline.mbu_ratio, roofline.intensity) == (295, None, None)


@pytest.mark.parametrize("changes", [{"model": BY_SIZE}, {"context_tokens": None}])
def test_an_unknown_cache_is_owned_up_to_and_never_called_compute_bound(changes):
    roofline = live(batch_size=512, step_seconds=0.02, **changes)
    assert (roofline.regime, roofline.kv_dominates) == (None, None)
    assert "KV cache is left out" in roofline.note


def test_each_unknown_peak_takes_away_only_what_rests_on_it():
    bandwidth_only = live(peaks=GpuPeaks("x", 3350e9))
    assert bandwidth_only.mbu_ratio == live().mbu_ratio
    assert (bandwidth_only.mfu_ratio, bandwidth_only.regime) == (None, None)
    assert (live(peaks=None).intensity, live(peaks=None).mbu_ratio) == (live().intensity, None)


def test_steps_that_beat_the_floor_cast_doubt_on_the_model():
    assert "not as given" in live(step_seconds=0.003).note


def test_more_steps_than_the_peaks_allow_give_no_utilisation():
    roofline = live(step_seconds=0.003, steps_per_second=300)
    assert (roofline.mbu_ratio, roofline.mfu_ratio, roofline.step_over_floor) == (None, None, None)
    assert "not as given" in roofline.note


def test_without_a_model_the_engines_byte_counter_gives_mbu():
    assert live(model=None) is None
    assert live(model=None, read_bytes_per_second=1675e9).mbu_ratio == 0.5
    assert live(model=None, read_bytes_per_second=4000e9).mbu_ratio is None
    assert live(read_bytes_per_second=1675e9).mbu_ratio == live().mbu_ratio


@pytest.mark.parametrize(("batch", "mbu"), [(1, 0.75), (32, 0.68), (128, 0.62)])
def test_mbu_on_recorded_h100_runs(batch, mbu):
    stem = recordings("engines") / "vllm-v0-h100-llama2-7b"
    with stem.with_name(f"{stem.name}-b{batch}-scrapes.csv").open() as file:
        rows = [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]
    rows = [row for row in rows if row["num_requests_running"]]
    cache = stem.with_name(f"{stem.name}-cache-config.prom").read_text()
    capacity = 16 * int(re.search(r'num_gpu_blocks="(\d+)"', cache)[1])
    running = fmean(row["num_requests_running"] for row in rows)
    tokens, seconds = (
        rows[-1][key] - rows[0][key] for key in ("generation_tokens_total", "time [s]")
    )
    engine = EngineStatus(
        "e",
        up=True,
        batch_size=running,
        steps_per_second=tokens / running / seconds,
        context_tokens=fmean(row["gpu_cache_usage_perc"] for row in rows) * capacity / running,
    )
    model = load_model(str(recordings("models") / "llama-2-7b.json"))
    roofline = live_roofline(model, GpuPeaks("H100 64GB", 1631e9), engine, 1)
    assert roofline.mbu_ratio == pytest.approx(mbu, abs=0.05)
