import pytest
import yaml
from click.testing import CliRunner

from gpu_regime.cli import main
from gpu_regime.core.decode.records import BatchTotals, TokenTotals
from gpu_regime.core.errors import InputError
from gpu_regime.core.gpus import DeviceTotals
from gpu_regime.core.profile.records import Label, LabelSums, Part, Profile, ProfileKey, Sums
from gpu_regime.core.regime.records import Regime, Source
from gpu_regime.fleet.report.build import build_report
from gpu_regime.fleet.report.prices import Prices
from gpu_regime.fleet.report.records import History
from gpu_regime.fleet.report.unowned import add_parts

HOUR = 3600


def part(hour, workload="chat", revision="v1", gpu_model="NVIDIA A100"):
    return Part(ProfileKey("ml", workload, revision, None, gpu_model, "vllm"), None, hour * HOUR)


def decoding(token_seconds=0.01, dram=0.8, batch=4, regime=Regime.MEMORY, seconds=HOUR):
    tokens = batch * seconds / token_seconds
    return Sums(
        {Label(regime, source=Source.GPM): LabelSums(seconds)},
        decode={"3-11": BatchTotals(seconds, dram * seconds)},
        tokens={
            "3-11": TokenTotals(seconds, tokens, batch * seconds, tokens, batch * seconds * 900)
        },
        generated_tokens=tokens,
    )


def report_of(parts, *prices):
    profile = Profile()
    add_parts(profile, parts.items(), "node-1")
    history = History(
        source="", profiles={None: profile}, start=0, end=9 * HOUR, period_seconds=HOUR
    )
    return build_report(history, Prices(prices))


def fired(after, **changes):
    report = report_of({part(0): decoding(), part(1, revision="v2", **changes): after})
    return [each.alert for each in report.would_have_fired]


def test_a_revision_is_slower_only_at_like_load_on_like_gpus_and_with_enough_decode():
    assert fired(decoding(0.019)) == ["GpuDecodeSlower"]
    assert fired(decoding(0.019, batch=10)) == []
    assert fired(decoding(0.019), gpu_model="NVIDIA L4") == []
    assert fired(decoding(0.019, seconds=60)) == []


def test_decode_that_is_compute_bound_is_not_low():
    assert fired(decoding(dram=0.5)) == ["GpuDecodeDramLow"]
    assert fired(decoding(dram=0.5, regime=Regime.COMPUTE)) == []


def test_a_slowdown_that_was_fixed_fired_and_needs_no_action():
    hours = {"v1": decoding(), "v2": decoding(0.04, 0.2), "v3": decoding()}
    report = report_of(
        {part(n, revision=name): sums for n, (name, sums) in enumerate(hours.items())}
    )
    assert report.would_have_fired[0].text.startswith("Revision v2 takes 4.0x as long")
    assert report.quiet_values is None
    assert "roll back" not in report.workloads[0].first_step


@pytest.mark.parametrize("name", ["chat", "4711", "no", "a}\nb: c"])
def test_the_quiet_threshold_is_under_the_lowest_hours_and_any_name_stays_a_name(name):
    report = report_of({part(0, name): decoding(dram=0.75), part(1, name): decoding(dram=0.47)})
    assert yaml.safe_load(report.quiet_values) == {
        "workloads": [{"namespace": "ml", "workload": name, "threshold": "40%"}]
    }


def test_the_first_step_fits_the_engine_and_never_lowers_a_low_dram():
    healthy, low = (report_of({part(0): decoding(dram=each)}).workloads[0] for each in (0.8, 0.5))
    assert "--quantization" in healthy.first_step
    assert "uantis" not in low.first_step


def test_the_quiet_values_are_a_valid_config(tmp_path):
    (tmp_path / "config.yaml").write_text(report_of({part(0): decoding(dram=0.47)}).quiet_values)
    result = CliRunner().invoke(main, ["check-config", str(tmp_path / "config.yaml")])
    assert result.exit_code == 0, result.output


def test_with_no_owner_idle_time_is_unallocated_and_work_goes_under_the_node():
    labels = {
        Label(Regime.IDLE): LabelSums(3 * HOUR, {"power_watts": 3 * HOUR * 100}),
        Label(Regime.COMPUTE): LabelSums(HOUR, {"power_watts": HOUR * 700}),
    }
    report = report_of({Part(ProfileKey(), None, 0): Sums(labels, DeviceTotals(HOUR * 1000))})
    (row,) = report.workloads
    assert (row.workload, row.gpu_hours, row.energy_kwh) == ("node-1", 1, pytest.approx(0.7))
    assert (report.unallocated_gpu_hours, report.reclaimable_gpu_hours) == (3, 0)
    assert "no_owner" in [each.id for each in report.data_gaps]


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
    report = report_of({part(0): decoding(), part(0, "b", gpu_model="L4"): decoding()}, "A100=2")
    assert {row.workload: row.cost for row in report.workloads} == {"chat": 2, "b": None}
    assert report.cost is None
    assert "No --price matches L4" in report.data_gaps[-1].text
