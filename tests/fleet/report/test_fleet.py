"""`report` on the simulated fleet, whose truth is known, through real servers."""

import pytest

from gpu_regime.demo.fleet import Fleet
from tests.support.history import SERVERS, START, holding, report_on, rows_of, scraped, truth

pytestmark = pytest.mark.xdist_group("report_fleet")

FLEET = Fleet(START, START + 86400)
SCRAPE_SECONDS = 60
HOURS, DRAM = truth(FLEET, 300)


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
        assert row["gpu_hours"] == pytest.approx(whole, rel=0.03), key
        assert row["cost"] == pytest.approx(2 * whole, rel=0.03), key
        for regime, hours in row["hours"].items():
            assert hours == pytest.approx(HOURS[key][regime], abs=0.03 * whole), (key, regime)


def test_decode_dram_is_within_5_points(report):
    found = {key: row["decode_dram_active_ratio"] for key, row in rows_of(report).items()}
    assert {k: v for k, v in found.items() if v is not None} == pytest.approx(DRAM, abs=0.05)


def test_reclaimable_hours_are_idle_time_and_the_gaps_alone(report):
    hours = {key[1]: row["reclaimable_gpu_hours"] for key, row in rows_of(report).items()}
    assert list(hours.values()) == sorted(hours.values(), reverse=True)
    assert hours["notebook"] == pytest.approx(4 * 22, rel=0.03)
    assert hours["finetune"] == pytest.approx(4 * 12 * (1 - 0.38), rel=0.05)
    assert hours["ranker"] == hours["chat"] == 0


def test_tokens_and_energy_follow_from_the_points(report):
    row = rows_of(report)["inference", "chat"]
    served = [next(use for _, use in FLEET.uses(at) if use.pods[0].workload == "chat").activity
              for at in range(START, FLEET.end, 600)]  # fmt: skip
    rates = [
        a.serving.batch * (1 - a.serving.prefill_share) / a.serving.step_seconds for a in served
    ]
    assert row["tokens_per_gpu_hour"] == pytest.approx(3600 * sum(rates) / len(rates) / 2, rel=0.03)
    watts = sum(each.watts for each in served) / len(served)
    assert row["energy_kwh"] == pytest.approx(8 * 24 * watts / 1000, rel=0.03)


def test_the_slower_revision_and_the_small_model_would_have_fired(report):
    assert [(each["alert"], each["workload"]) for each in report["would_have_fired"]] == [
        ("GpuDecodeSlower", "support-bot"),
        ("GpuDecodeDramLow", "autocomplete"),
        ("GpuDecodeDramLow", "support-bot"),
    ]
    before, after = rows_of(report)["inference", "support-bot"]["revisions"]
    assert before["token_seconds"] == pytest.approx(0.0065, rel=0.1)
    assert after["token_seconds"] == pytest.approx(0.023, rel=0.1)


def test_it_says_what_the_data_lacks(report):
    assert not report["partial"]
    assert {each["id"] for each in report["data_gaps"]} == {
        "short_history",
        "no_sm_active",
        "no_engine",
    }
