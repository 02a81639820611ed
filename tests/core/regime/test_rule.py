import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpu_regime.core.advice.by_regime import advise
from gpu_regime.core.gpus import Counters, GpuSample, Links
from gpu_regime.core.regime.evidence import best_evidence, estimated_dram_ratio, is_working
from gpu_regime.core.regime.records import Evidence, Regime, Source
from gpu_regime.core.regime.rule import classify, decide
from gpu_regime.core.regime.verdict import explain

LOW = st.floats(0, 0.399)
CORNERS = st.one_of(
    st.tuples(st.floats(0.701, 1), LOW, st.just(Regime.COMPUTE)),
    st.tuples(LOW, st.floats(0.701, 1), st.just(Regime.MEMORY)),
    st.tuples(st.floats(0.601, 1), st.floats(0.601, 1), st.just(Regime.BALANCED)),
    st.tuples(LOW, LOW, st.just(Regime.LATENCY)),
)
MAYBE = st.none() | st.floats(0, 1)
COUNTERS = st.none() | st.builds(Counters, *[MAYBE] * 8)
SAMPLES = st.none() | st.builds(
    GpuSample,
    st.just("GPU-0"),
    MAYBE,
    MAYBE,
    power_watts=st.none() | st.floats(0, 1200),
    power_limit_watts=st.sampled_from([None, 0, 70, 700]),
)


def nvml(busy, memory, watts=None, limit=None, mask=None):
    return GpuSample(
        "GPU-0", busy, memory, power_watts=watts, power_limit_watts=limit, throttle_mask=mask
    )


def clocked(busy, memory, watts, mhz):
    return replace(nvml(busy, memory, watts, 250), sm_clock_mhz=mhz, max_sm_clock_mhz=1530)


def hbm(busy, memory, watts, mhz):
    return replace(nvml(busy, memory, watts), memory_clock_mhz=mhz)


def gpm(busy, sm_active, pipe, dram):
    return Counters(busy, sm_active, dram, pipe, 0.0, 0.0, 0.0, 0.0)


def judged(sample=None, gpm=None, dcgm=None):
    evidence = best_evidence(sample, gpm, dcgm)
    return explain(decide(evidence), evidence)


@pytest.mark.parametrize("source", ["gpm", "dcgm"])
def test_a_mean_that_is_mostly_waits_is_latency_and_a_lesser_share_is_told(source):
    starved = judged(**{source: gpm(0.45, 0.44, 0.43, 0.1)})
    assert (starved.regime, starved.cause, starved.confidence) == ("latency", "gaps", "low")
    fed = judged(**{source: gpm(0.6, 0.58, 0.55, 0.1)})
    assert fed.regime == "compute"
    assert "kernels run 60% of the time" in fed.reason


@pytest.mark.parametrize(
    ("watts", "limit", "mhz", "regime"),
    [
        (130, 200, 1980, "latency"),  # small kernels, which do not reach the lowered limit
        (199, 200, 900, "compute"),
        (450, 1400, 1980, "compute"),  # a raised limit
    ],
)
def test_a_changed_power_limit_that_is_not_reached_changes_no_label(watts, limit, mhz, regime):
    sample = replace(
        nvml(1, 0.05, watts, limit),
        default_power_limit_watts=700, sm_clock_mhz=mhz, max_sm_clock_mhz=1980,
    )  # fmt: skip
    assert judged(sample).regime == regime


def test_the_few_kernels_of_a_transcoder_are_not_judged_and_a_model_beside_a_decoder_is():
    transcoder = judged(replace(nvml(0.18, 0.14), encoder_busy_ratio=0.98))
    assert (transcoder.regime, advise(transcoder)) == ("unknown", None)
    assert judged(replace(nvml(0.95, 0.9), decoder_busy_ratio=0.98)).regime == "memory"


def test_advice_claims_no_roof_that_was_not_measured_and_asks_for_what_is_missing():
    assert advise(judged(nvml(1, 0.3, 390, 400))).title.startswith("Likely compute-bound")
    assert "DRAM_ACTIVE" in advise(judged(dcgm=Counters(sm_active=0.7, tensor=0.2))).helps[0]


def test_one_direction_of_pcie_alone_names_no_cause():
    evidence = best_evidence(None, gpm(1, 0.08, 0.01, 0.02), None, Links(pcie_receive=12e9))
    assert explain(decide(evidence), evidence).cause == "few_sms"


@given(CORNERS, st.floats(0, 1), st.sampled_from([None, *Regime]))
def test_the_four_corners_hold_whatever_the_sms_read_and_the_label_was(corner, sm_active, held):
    compute, dram, regime = corner
    assert classify(compute, dram) is regime
    assert decide(best_evidence(None, gpm(1, sm_active, compute, dram), None), held) is regime


@pytest.mark.parametrize(
    ("counters", "regime", "below_roof"),
    [
        (gpm(1, 0.9, 0.15, 0.63), "memory", True),
        (gpm(1, 0.9, 0.15, 0.78), "memory", False),
        (gpm(0.98, 0.86, 0.57, 0.36), "compute", True),
        (gpm(1, 0.99, 0.96, 0.25), "compute", False),
        (gpm(1, 0.99, 0.75, 0.65), "balanced", False),
    ],
    ids=["decode", "tuned decode", "training", "gemm", "fused"],
)
def test_between_the_corners_the_larger_axis_wins_below_the_roof(counters, regime, below_roof):
    verdict = judged(gpm=counters)
    assert (verdict.regime, verdict.below_roof, verdict.confidence) == (regime, below_roof, "high")
    assert ("below the roof" in verdict.reason) == below_roof
    assert f"{counters.dram:.0%}" in verdict.reason


def test_a_close_call_between_the_axes_is_not_sure():
    assert judged(gpm=gpm(1, 0.9, 0.52, 0.48)).confidence == "low"


@pytest.mark.parametrize("pipe", ["tensor", "fp64", "fp32", "fp16", "integer"])
def test_the_busiest_pipe_is_the_compute_axis(pipe):
    pipes = dict.fromkeys(["tensor", "fp64", "fp32", "fp16", "integer"], 0.05) | {pipe: 0.9}
    verdict = judged(gpm=Counters(1, 1, dram=0.1, **pipes))
    assert (verdict.regime, verdict.compute_ratio) == ("compute", 0.9)


@pytest.mark.parametrize(
    ("counters", "cause"),
    [
        (gpm(0.4, 0.08, 0.01, 0.05), "gaps"),
        (gpm(1, 0.12, 0.0, 0.02), "few_sms"),
        (gpm(1, 0.97, 0.01, 0.04), "stalls"),
    ],
    ids=["eager launches", "nccl spin", "shared memory"],
)
def test_latency_names_its_likely_cause(counters, cause):
    verdict = judged(gpm=counters)
    assert (verdict.regime, verdict.cause, verdict.confidence) == ("latency", cause, "high")


def test_efficient_kernels_with_time_between_them_may_be_light_traffic():
    verdict = judged(gpm=gpm(0.4, 0.36, 0.05, 0.3))
    assert (verdict.regime, verdict.confidence) == ("latency", "low")
    assert "light traffic" in verdict.reason


@pytest.mark.parametrize(
    ("sample", "regime"),
    [
        pytest.param(nvml(0.93, 0.93, 223, 400), "memory", id="stream"),
        pytest.param(nvml(0.99, 0.29, 390, 400), "compute", id="dgemm"),
        pytest.param(nvml(1, 0.85, 68, 70), "memory", id="decode at a small card's power cap"),
        pytest.param(nvml(1, 0.58, 690, 700), "compute", id="training with heavy traffic"),
        pytest.param(nvml(0.9, 0.58, 350, 700), "unknown", id="small model decode"),
        pytest.param(nvml(0.9, 0.0, 270, 500), "compute", id="fp32 from registers"),
        pytest.param(nvml(1, 0.02, 110, 700), "unknown", id="tiny kernels"),
        pytest.param(nvml(1, 0.0, 38, 70), "unknown", id="tiny kernels on a small card"),
        pytest.param(nvml(1, 0.12, 170, 600), "unknown", id="nccl spin"),
        pytest.param(nvml(0.69, 0.19, 206, 700), "latency", id="eager decode"),
        pytest.param(nvml(1, 0.08, 390), "compute", id="no limit, high draw"),
        pytest.param(hbm(1, 0.58, 690, 2619), "compute", id="no limit, training on an H100"),
        pytest.param(hbm(1, 0.58, 690, 3996), "unknown", id="no limit, decode on a B200"),
        pytest.param(nvml(1, 0.58, 690), "unknown", id="no limit, either of those"),
        pytest.param(nvml(1, 0.3, 1150), "compute", id="no limit, gemm on a Blackwell"),
        pytest.param(nvml(1, 0.12, 170), "unknown", id="no limit, nccl spin"),
        pytest.param(nvml(1, 0.35, 69), "compute", id="no limit, gemm on a small card"),
        pytest.param(nvml(1, 0.02, 69, mask=0x4), "compute", id="no limit, but capped"),
        pytest.param(nvml(1, 0.4), "compute", id="no power, operands stream"),
        pytest.param(nvml(1, 0.01), "unknown", id="no power, no traffic"),
        pytest.param(nvml(0.96, 0.13, 106, 250), "unknown", id="low-power arithmetic"),
        pytest.param(nvml(0.96, 0.13, 106, 250, 0x20), "compute", id="the same, and too hot"),
        pytest.param(clocked(0.96, 0.13, 106, 456), "compute", id="the same, at a low clock"),
        pytest.param(clocked(0.96, 0.13, 106, 1530), "unknown", id="the same, at full clock"),
        pytest.param(clocked(1, 0.01, 50, 1530), "latency", id="tiny kernels at full clock"),
        pytest.param(clocked(1, 0.01, 45, 400), "unknown", id="tiny kernels at a low clock"),
        pytest.param(nvml(0.96, None), "unknown", id="no memory figure"),
        pytest.param(nvml(0.25, None), "latency", id="no memory figure, mostly gaps"),
    ],
)
def test_plain_nvml_is_judged_with_power_and_never_sure(sample, regime):
    verdict = judged(sample)
    assert (verdict.regime, verdict.source, verdict.confidence) == (regime, "nvml", "low")
    assert verdict.compute_ratio is None


@pytest.mark.parametrize(
    ("sample", "counters", "regime"),
    [
        (None, Counters(sm_active=0.99, tensor=0, dram=0.23), "compute"),
        (nvml(1, 0.3, 330, 400), Counters(graphics=1, tensor=0, dram=0.23), "compute"),
        (nvml(1, 0.03, 90, 400), Counters(graphics=1, tensor=0, dram=0.02), "latency"),
        (None, Counters(graphics=1, tensor=0.1, dram=0.2), "latency"),
        (None, Counters(sm_active=0.9, tensor=0.2, dram=0.55), "memory"),
        (None, Counters(graphics=1, tensor=0, dram=0.2), "compute"),
        (None, Counters(graphics=1, tensor=0, dram=0.1), "latency"),
    ],
    ids=["fp64 by sms", "fp64 by power", "spin", "nothing else known", "decode", "fp32", "tiny"],
)
def test_with_only_the_tensor_pipe_low_readings_prove_little(sample, counters, regime):
    verdict = judged(sample, dcgm=counters)
    assert (verdict.regime, verdict.source, verdict.confidence) == (regime, "dcgm", "low")


def test_sources_are_taken_best_first():
    sample, counters = nvml(1, 0.9), gpm(1, 0.9, 0.1, 0.7)
    assert best_evidence(sample, counters, counters).source == "gpm"
    assert best_evidence(sample, Counters(), counters).source == "dcgm"
    assert best_evidence(sample, None, Counters()).source == "nvml"


def test_counters_without_dram_borrow_the_estimate_and_its_source():
    verdict = judged(nvml(1, 0.1), dcgm=Counters(sm_active=0.05))
    assert (verdict.regime, verdict.source, verdict.sm_active_ratio) == ("latency", "nvml", 0.05)


@pytest.mark.parametrize(("busy_now", "mean_busy"), [(1, 0.25), (0, 0.25), (0.3, 0), (0.2, 1)])
def test_a_dcgm_mean_of_another_time_gives_way_to_nvml(busy_now, mean_busy):
    mean = Counters(graphics=mean_busy, tensor=0.02, dram=mean_busy * 0.7)
    assert best_evidence(nvml(busy_now, busy_now * 0.9), None, mean).source == "nvml"


@pytest.mark.parametrize(("share", "source"), [(0, "nvml"), (0.3, "dcgm")])
def test_a_gemm_that_began_late_in_a_dcgm_period_is_not_surely_latency(share, source):
    means = Counters(sm_active=0.99 * share, tensor=0.95 * share, dram=0.2 * share)
    verdict = judged(nvml(1, 0.26, 390, 400), dcgm=means)
    assert (verdict.source, verdict.confidence) == (source, "low")


def test_dcgm_is_not_sure_while_nvml_shows_other_work():
    gemm = Counters(graphics=1, tensor=0.95, dram=0.2)
    assert judged(nvml(1, 0.28), dcgm=gemm).confidence == "high"
    assert judged(nvml(1, 1.0), dcgm=gemm).confidence == "low"


def test_an_idle_card_at_a_low_memory_clock_moves_no_data():
    sample = nvml(0, 0.23)
    assert estimated_dram_ratio(sample) == 0
    assert is_working(best_evidence(sample, None, None)) is False


def test_absent_figures_are_not_zero():
    assert estimated_dram_ratio(nvml(0, None)) is None
    assert best_evidence(nvml(None, None, 440, 700), Counters(), None) is None
    assert is_working(Evidence(Source.DCGM, power_watts=300)) is None


@given(SAMPLES, COUNTERS, COUNTERS, st.sampled_from([None, *Regime]))
def test_any_evidence_gets_one_sentence_and_is_sure_only_with_counters(sample, gpm, dcgm, held):
    evidence = best_evidence(sample, gpm, dcgm)
    verdict = explain(decide(evidence, held) if evidence else Regime.UNKNOWN, evidence)
    assert verdict.reason.endswith(".")
    assert ". " not in verdict.reason
    assert "None" not in verdict.reason
    assert (verdict.cause is not None) == (verdict.regime == "latency")
    if verdict.confidence == "high":
        assert verdict.source in ("gpm", "dcgm")
        assert classify(verdict.compute_ratio, verdict.dram_ratio) is verdict.regime


def test_unknown_says_what_it_could_be_and_how_to_find_out():
    reason = judged(nvml(1, 0.1, 100, 250)).reason
    assert "either compute or latency" in reason
    assert "dcgm-exporter" in reason


def test_an_engine_settles_that_modest_traffic_is_memory():
    assert decide(replace(best_evidence(nvml(0.9, 0.58), None, None), in_flight=True)) == "memory"


@pytest.mark.parametrize(("sm_active", "regime"), [(0.79, "latency"), (0.81, "compute")])
def test_with_pipes_unmeasured_four_fifths_of_the_sms_mean_arithmetic(sm_active, regime):
    assert judged(dcgm=Counters(1, sm_active, dram=0.2, tensor=0.05)).regime == regime


def test_half_of_the_sms_at_the_power_limit_mean_arithmetic():
    counters = Counters(1, 0.6, dram=0.13, tensor=0.15)
    assert judged(nvml(1, 0.17, 69, 70), dcgm=counters).regime == "compute"
    assert judged(nvml(1, 0.17, 45, 70), dcgm=counters).regime == "latency"


SPINNING, GAPPY = gpm(1, 0.1, 0.01, 0.03), gpm(0.4, 0.08, 0.01, 0.05)


@pytest.mark.parametrize(
    ("counters", "gigabytes", "cause"),
    [
        (SPINNING, {"nvlink_receive": 50}, "communication"),
        (
            SPINNING,
            {"pcie_receive": 12, "pcie_transmit": 2.5, "nvlink_receive": 0},
            "communication",
        ),
        (SPINNING, {"pcie_receive": 12, "pcie_transmit": 6, "nvlink_receive": 3}, "transfers"),
        (SPINNING, {"pcie_receive": 12, "pcie_transmit": 1}, "transfers"),
        (SPINNING, {"c2c_receive": 200}, "transfers"),
        (SPINNING, {"pcie_receive": 0.4, "nvlink_receive": 1.5}, "few_sms"),
        (GAPPY, {"nvlink_receive": 50}, "gaps"),
        (GAPPY, {"pcie_receive": 20, "pcie_transmit": 1}, "transfers"),
        (gpm(1, 0.9, 0.6, 0.35), {"nvlink_receive": 50}, None),
    ],
)
def test_the_links_tell_what_a_gpu_waits_for(counters, gigabytes, cause):
    links = Links(**{name: rate * 1e9 for name, rate in gigabytes.items()})
    evidence = best_evidence(None, counters, None, links)
    verdict = explain(decide(evidence), evidence)
    assert verdict.cause == cause
    assert ("GB/s" in verdict.reason) == (cause not in (None, "few_sms"))


def test_on_plain_nvml_busy_links_settle_that_it_is_latency():
    evidence = best_evidence(nvml(1, 0.1, 120, 400), None, None, Links(nvlink_receive=4e10))
    assert explain(decide(evidence), evidence).cause == "communication"


def test_video_work_is_not_idleness():
    sample = replace(nvml(0.03, 0.02), encoder_busy_ratio=0.2, decoder_busy_ratio=0.85)
    assert is_working(best_evidence(sample, None, None))
    assert judged(sample).regime == "unknown"
    assert "video engines are 85% busy" in judged(sample).reason
