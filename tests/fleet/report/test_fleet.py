"""`report` on the simulated fleet, whose truth is known, through real servers."""

import numpy as np
import pytest

from gpu_regime.demo.fleet_traffic import OUTPUT_TOKENS
from gpu_regime.demo.simulated_fleet import Fleet
from tests.support.history import SERVERS, START, holding, report_on, rows_of, scraped, truth

pytestmark = pytest.mark.xdist_group("report_fleet")

FLEET = Fleet(START, START + 86400)
SCRAPE_SECONDS = 60
HOURS, DRAM = truth(FLEET, SCRAPE_SECONDS)
TIMES = np.arange(START + 60.0, FLEET.end + 1, 60)


@pytest.fixture(scope="module")
def series():
    return scraped(FLEET, SCRAPE_SECONDS)


@pytest.fixture(scope="module", params=SERVERS)
def report(request, series, tmp_path_factory):
    """Most samples fall between the points, as they do for a large fleet."""
    with holding(request.param, tmp_path_factory.mktemp("fleet"), series) as url:
        return report_on(url, START - 6 * 86400, FLEET.end, "--step", "211s", "--price", "H100=2")


def test_each_workloads_hours_are_within_3_percent(report):
    rows = rows_of(report)
    assert rows.keys() == HOURS.keys() - {None}
    assert report["unallocated_gpu_hours"] == pytest.approx(HOURS[None].total(), rel=0.03)
    for key, row in rows.items():
        whole = HOURS[key].total()
        assert row["gpu_hours"] == pytest.approx(whole, rel=2e-3), key
        assert row["cost"] == pytest.approx(2 * whole, rel=0.03), key
        for regime, hours in row["hours"].items():
            assert hours == pytest.approx(HOURS[key][regime], abs=0.03 * whole), (key, regime)


def test_decode_dram_is_within_half_a_point(report):
    found = {key: row["decode_dram_active_ratio"] for key, row in rows_of(report).items()}
    assert {k: v for k, v in found.items() if v is not None} == pytest.approx(DRAM, abs=0.005)


def test_reclaimable_hours_are_idle_time_and_the_gaps_alone(report):
    hours = {key[1]: row["reclaimable_gpu_hours"] for key, row in rows_of(report).items()}
    assert hours["notebook"] == pytest.approx(4 * 22, rel=0.03)
    assert hours["finetune"] == pytest.approx(4 * 12 * (1 - 0.38), rel=0.05)
    assert hours["ranker"] == hours["chat"] == 0


def test_tokens_latency_and_energy_follow_from_the_series(report):
    row = rows_of(report)["inference", "chat"]
    uses = [use for _, use in FLEET.uses(TIMES) if use.pod and use.pod.workload == "chat"]
    tokens = np.mean([use.served.requests_per_second for use in uses]) * OUTPUT_TOKENS
    per_gpu_hour, watts = 3600 * tokens / 2, np.mean([use.work.watts for use in uses])
    assert row["tokens_per_gpu_hour"] == pytest.approx(per_gpu_hour, rel=0.03)
    assert row["cost_per_million_tokens"] == pytest.approx(2e6 / per_gpu_hour, rel=0.03)
    assert row["energy_kwh"] == pytest.approx(8 * 24 * watts / 1000, rel=0.002)
    assert row["energy_kwh_per_million_tokens"] == pytest.approx(
        1000 * watts / per_gpu_hour, rel=0.03
    )
    running = np.mean([use.served.running for use in uses])
    assert row["inter_token_seconds"] == pytest.approx(running / tokens, rel=0.02)
    assert row["token_seconds"] < 0.97 * row["inter_token_seconds"]


def test_the_slower_rollout_the_overload_and_the_small_model_would_have_fired(report):
    assert sorted((each["alert"], each["workload"]) for each in report["would_have_fired"]) == [
        ("GpuDecodeDramLow", "autocomplete"),
        ("GpuDecodeDramLow", "support-bot"),
        ("GpuDecodeSlower", "support-bot"),
        ("GpuWorkloadSaturated", "summarizer"),
    ]
    row = rows_of(report)["inference", "support-bot"]
    before, after = row["revisions"]
    assert (before["current"], after["current"]) == (False, True)
    assert after["first_seen"] == pytest.approx(FLEET.trouble_at, abs=SCRAPE_SECONDS)
    assert f"roll back to {before['revision']}" in row["first_step"]
    assert "support-bot" not in report["quiet_values"]


def test_the_over_provisioned_workload_has_the_largest_share_of_spare_hours(report):
    shares = {
        x["workload"]: (x["spare_gpu_hours"] or 0) / x["gpu_hours"] for x in report["workloads"]
    }
    assert max(shares, key=shares.get) == "translator"
    assert (
        "Run fewer replicas. It runs 4" in rows_of(report)["inference", "translator"]["first_step"]
    )


def test_it_says_what_the_data_lacks(report):
    assert not report["partial"]
    assert {each["id"] for each in report["data_gaps"]} == {
        "short_history",
        "no_sm_active",
        "no_engine",
    }
