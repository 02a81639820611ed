import pytest
import yaml
from click.testing import CliRunner

from gpu_regime.cli import main
from gpu_regime.core.decode.records import BatchTotals, TokenTotals
from gpu_regime.core.errors import InputError
from gpu_regime.core.ownership import Owner
from gpu_regime.core.profile.records import Label, LabelSums, Sums
from gpu_regime.core.regime.records import Regime, Source
from gpu_regime.core.settings import WorkloadSettings
from gpu_regime.fleet.history.records import Account, History, Holder, Timeline
from gpu_regime.fleet.report import wording
from gpu_regime.fleet.report.build import build_report
from gpu_regime.fleet.report.prices import Prices
from tests.support.fleet_reports import demo_report

HOUR = 3600


def hour(number, workload="chat", revision="v1", model="A100", dram=0.8, regime=Regime.MEMORY):
    sums = Sums(
        {Label(regime, source=Source.GPM): LabelSums(HOUR)},
        decode={"3-11": BatchTotals(HOUR, dram * HOUR)},
        tokens={"3-11": TokenTotals(HOUR, 400 * HOUR, 4 * HOUR)},
    )
    start, end = number * HOUR, (number + 1) * HOUR
    holder = Holder(None, Owner("ml", workload, revision, None, model, "vllm"))
    return Account(holder, sums.labels, Timeline.of(sums, start, end, HOUR), start, end)


def report_of(*accounts, prices=(), settings=()):
    times = {"start": 0, "end": 9 * HOUR, "period_seconds": HOUR, "covered_seconds": 9 * HOUR}
    history = History(source="", accounts=accounts, gpus=1, **times)
    return build_report(history, Prices(prices), settings)


def test_decode_that_is_compute_bound_is_not_low():
    assert report_of(hour(0, dram=0.5)).would_have_fired[0].alert == "GpuDecodeDramLow"
    assert not report_of(hour(0, dram=0.5, regime=Regime.COMPUTE)).would_have_fired


def test_the_low_dram_of_a_workload_that_is_gone_no_longer_fires():
    report = report_of(hour(0, "gone", dram=0.5), hour(8, "here", dram=0.5))
    assert {x.workload: x.firing for x in report.would_have_fired} == {"gone": False, "here": True}


def test_after_a_rollback_the_older_revision_is_the_current_one():
    report = report_of(hour(0), hour(1, revision="v2", dram=0.2), hour(2))
    found = [(each.revision, each.current) for each in report.workloads[0].revisions]
    assert found == [("v2", False), ("v1", True)]
    assert report.quiet_values is None


@pytest.mark.parametrize("revision", ["v1", "v2"])
def test_no_threshold_is_suggested_for_a_workload_whose_dram_has_fallen(revision):
    report = report_of(hour(0, dram=0.65), hour(1, revision=revision, dram=0.47))
    assert report.would_have_fired
    assert report.quiet_values is None


@pytest.mark.parametrize("name", ["chat", "4711", "no", "a}\nb: c"])
def test_the_quiet_threshold_is_under_the_lowest_hours_and_any_name_stays_a_name(name):
    report = report_of(hour(0, name, dram=0.47), hour(1, name, dram=0.52))
    assert yaml.safe_load(report.quiet_values) == {
        "workloads": [{"namespace": "ml", "workload": name, "threshold": "40%"}]
    }


def test_the_first_step_fits_the_engine_and_never_lowers_a_low_dram():
    healthy, low = (report_of(hour(0, dram=each)).workloads[0] for each in (0.8, 0.5))
    assert "--quantization" in healthy.first_step
    assert "uantis" not in low.first_step


@pytest.mark.parametrize(("threshold", "is_low"), [(0.9, True), (0.6, False)])
def test_the_first_step_goes_by_the_workload_s_own_threshold(threshold, is_low):
    own = [WorkloadSettings(workload="chat", threshold=threshold)]
    for dram in (0.65, 0.8):
        (row,) = report_of(hour(0, dram=dram), settings=own).workloads
        assert ("--quantization" not in row.first_step) is is_low


def test_the_quiet_values_are_a_valid_config(tmp_path):
    (tmp_path / "config.yaml").write_text(report_of(hour(0, dram=0.47)).quiet_values)
    result = CliRunner().invoke(main, ["check-config", str(tmp_path / "config.yaml")])
    assert result.exit_code == 0, result.output


def test_no_hour_is_both_reclaimable_and_spare():
    row = next(each for each in demo_report().workloads if each.workload == "autocomplete")
    ((_, assessment),) = row.assessments
    assert row.hours[Regime.IDLE] > 0
    assert 0 < row.spare_gpu_hours < assessment.capacity.spare_gpu_hours
    needed = sum(not each.idle for each in assessment.capacity.by_hour)
    assert row.saving_gpu_hours <= row.gpu_hours - 0.9 * needed


def test_the_ranking_follows_money_where_prices_differ():
    cheap = [hour(n, "cheap", model="L4", regime=Regime.IDLE) for n in range(3)]
    dear = hour(0, "dear", regime=Regime.IDLE)
    assert report_of(*cheap, dear).workloads[0].workload == "cheap"
    report = report_of(*cheap, dear, prices=["A100=4 eur", "0.5"])
    assert report.workloads[0].workload == "dear"
    assert (wording.money(report.cost, report), report.prices) == (
        "5.5 EUR",
        {"A100": 4, "L4": 0.5},
    )


def test_a_price_matches_whole_words_and_the_closest_name_wins():
    prices = Prices(["a10=1", "H100=$3", "H100 PCIe=2"])
    names = ("NVIDIA A10", "NVIDIA A100-SXM4-80GB", "NVIDIA H100 NVL", "NVIDIA H100 PCIe", None)
    assert [prices.per_hour(each) for each in names] == [1, None, 3, 2, None]
    assert Prices(["H100=3", "0.5"]).per_hour(None) == 0.5


@pytest.mark.parametrize("text", ["H100", "H100=", "H100=2,50", "H100=-1", "H100=nan"])
def test_a_bad_price_is_refused(text):
    with pytest.raises(InputError, match=r"H100=2\.50"):
        Prices([text])


def test_a_model_with_no_price_leaves_its_costs_and_the_total_absent():
    report = report_of(hour(0), hour(0, "b", model="L4"), prices=["A100=2"])
    assert {row.workload: row.cost for row in report.workloads} == {"chat": 2, "b": None}
    assert report.cost is None
    assert "No --price matches L4" in report.data_gaps[-1].text
