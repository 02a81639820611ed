import functools

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_regime.core.advice.by_regime import advise
from gpu_regime.core.advice.guidance import current_advice
from gpu_regime.core.cluster import ClusterView, Workload
from gpu_regime.core.gpus import Counters, Gpu, GpuSample, Links, MigInstance, NvmlReport
from gpu_regime.core.profile.profiler import Profiler
from gpu_regime.core.profile.totals import (
    decode_totals,
    gap_seconds,
    grouped,
    regime_seconds,
    verdict_of,
    was_held_back,
)
from gpu_regime.core.settings import Settings
from gpu_regime.core.snapshot import Observation
from gpu_regime.core.sums import added, increase
from gpu_regime.files.recording.format import TickEncoder, header_line, read_recording
from gpu_regime.files.summary import summarize
from tests.support.demo import demo_observations

GPU = Gpu("GPU-a", 0, "NVIDIA H100 80GB HBM3")
DECODING = Counters(1, 0.9, 0.78, 0.14, 0, 0, 0, 0)
SECONDS = 120
# At a cut, labels start again from an empty window, and an engine's counters from a first scrape.
AT_THE_CUT_SECONDS = Settings().window + 3


def sample(**fields):
    return GpuSample(GPU.uuid, **{"gpu_busy_ratio": 1, "gpm": DECODING} | fields)


def ticks(samples, *, gpu=GPU, pods=lambda at: ()):
    for at, each in enumerate(samples):
        view = ClusterView(tuple(Workload("ns", name, (0,), name) for name in pods(at)))
        yield Observation(at, 1000.0 + at, NvmlReport((gpu,), (each,)), cluster=view), Settings()


def sums_by(field, played):
    profile = Profiler().add_all(played).profile()
    return grouped(
        profile, lambda part: getattr(part.key, field, None) or getattr(part, field, None)
    )


def gpu_seconds(sums):
    return sum(regime_seconds(sums).values())


@functools.cache
def recording():
    encoder = TickEncoder()
    lines = [header_line(Settings()), *map(encoder.line, demo_observations(SECONDS))]
    return list(read_recording("demo", [line.decode() for line in lines]))


def profile_of(ticks):
    return Profiler().add_all(ticks).profile()


@functools.cache
def whole():
    return profile_of(recording())


@settings(max_examples=8)
@given(st.integers(1, SECONDS - 1))
def test_the_profiles_of_two_halves_add_up_to_that_of_the_whole(cut):
    merged = added(profile_of(recording()[:cut]), profile_of(recording()[cut:]))
    assert merged.keys() == whole().keys()
    for part, sums in whole().items():
        other, seconds = merged[part], gpu_seconds(sums)
        assert gpu_seconds(other) == pytest.approx(seconds)
        assert regime_seconds(other) == pytest.approx(regime_seconds(sums), abs=AT_THE_CUT_SECONDS)
        judged = decode_totals(sums).seconds
        assert decode_totals(other).seconds == pytest.approx(judged, abs=AT_THE_CUT_SECONDS)
        assert other.device.joules == pytest.approx(sums.device.joules)
        if tokens := sums.generated_tokens:
            assert other.generated_tokens == pytest.approx(tokens, AT_THE_CUT_SECONDS / seconds)
    assert any(sums.generated_tokens for sums in merged.values())


def test_what_was_not_measured_stays_absent_in_a_sum():
    (sums,) = sums_by("workload", ticks([sample()] * 5)).values()
    twice = added(sums, sums)
    assert (twice.device.joules, twice.generated_tokens, gpu_seconds(twice)) == (None, None, 10)
    assert added({}, {}) == {}


def test_a_counter_that_fell_has_started_again():
    assert increase({"a": 5.0, "b": 1.0}, {"a": 2.0, "b": 4.0, "c": 1.0}) == {
        "a": 2,
        "b": 3,
        "c": 1,
    }


def test_each_second_and_joule_goes_to_the_owner_of_its_own_tick():
    samples = [sample(power_watts=100)] * 10 + [sample(power_watts=300)] * 20
    owners = ["old"] * 10 + ["new"] * 15 + [None] * 5
    by = sums_by("workload", ticks(samples, pods=lambda at: filter(None, [owners[at]])))
    assert {name: (gpu_seconds(each), each.device.joules) for name, each in by.items()} == {
        "old": (10, 1000), "new": (15, 4500), None: (5, 1500),
    }  # fmt: skip


def test_a_shared_gpu_is_split_and_a_mig_instance_counts_by_its_size():
    by = sums_by("workload", ticks([sample()] * 10, pods=lambda at: "ab"))
    assert {name: gpu_seconds(each) for name, each in by.items()} == {"a": 5, "b": 5}
    split = msgspec.structs.replace(
        GPU, mig_enabled=True, mig_instances=(MigInstance(1, "3g.40gb"),)
    )
    samples = [GpuSample(GPU.uuid, power_watts=70, mig_gpm={1: DECODING})] * 7
    (sums,) = sums_by("workload", ticks(samples, gpu=split)).values()
    assert (gpu_seconds(sums), sums.device.joules) == pytest.approx((3, 210))


def test_the_mig_instances_of_a_gpu_divide_its_energy_in_a_summary():
    instances = (MigInstance(1, "3g.40gb"), MigInstance(2, "4g.40gb"))
    split = msgspec.structs.replace(GPU, mig_enabled=True, mig_instances=instances)
    samples = [GpuSample(GPU.uuid, power_watts=70, mig_gpm={1: DECODING, 2: DECODING})] * 10
    summary = summarize(Profiler().add_all(ticks(samples, gpu=split)))
    assert [each.sums.device.joules for each in summary.gpus] == pytest.approx([300, 400])


def test_a_workload_that_moves_to_another_gpu_ran_for_the_time_on_both():
    gpus = (GPU, Gpu("GPU-b", 1, GPU.name))
    report = NvmlReport(gpus, tuple(GpuSample(each.uuid, 1, gpm=DECODING) for each in gpus))
    profiler = Profiler()
    for at in range(20):
        view = ClusterView((Workload("ns", "pod", (at // 10,), "chat"),))
        profiler.add(Observation(at, at, report, cluster=view), Settings())
    assert [each.seconds for each in summarize(profiler).workloads] == [20]


def test_a_gpu_that_leaves_the_list_and_returns_loses_no_energy():
    played = list(ticks([sample(power_watts=100)] * 30))
    played[10] = (Observation(10, 1010.0, NvmlReport()), Settings())
    assert sums_by("workload", played)[None].device.joules == 2900


def test_gaps_count_when_samples_are_too_long_to_show_each_wait():
    mean = sample(gpu_busy_ratio=None, gpm=Counters(0.6, 0.58, 0.1, 0.55, 0, 0, 0, 0))
    (sums,) = sums_by("workload", ticks([mean] * 20)).values()
    assert gap_seconds(sums) == pytest.approx(8)


def test_gpm_zeros_beside_light_work_are_not_believed():
    silent = sample(gpu_busy_ratio=0.25, memory_busy_ratio=0.05, gpm=Counters(*[0] * 8))
    (gpu,) = Profiler().add_all(ticks([silent] * 5)).pipeline.snapshot().gpus
    assert (gpu.verdict.regime, gpu.verdict.source) == ("latency", "nvml")
    assert gpu.gpm_fault


def test_periods_divide_the_sums_by_the_wall_clock():
    profiler = Profiler(most_periods=4).add_all(ticks([sample(links=Links(pcie_receive=2))] * 50))
    by = grouped(profiler.profile(), lambda part: part.period * profiler.period_seconds)
    assert {start: each.device.link_bytes["pcie_receive"] for start, each in by.items()} == {
        992: 16, 1008: 32, 1024: 32, 1040: 20,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("meter", "joules"),
    [
        ([1000, 1250, 1500, 1750], 100 + 750),
        ([1000, 1000, 1000, 1750], 100 + 750),  # DCGM repeats a reading
        ([1000] * 30 + [31_000], 100 + 30_000),  # for half a minute, at 1 kW
        ([1000, 1250, 5, 255], 100 + 250 + 100 + 250),  # the driver was reloaded
        ([None] * 4, 400),
    ],
)
def test_energy_comes_from_the_meter_and_else_from_power(meter, joules):
    samples = [sample(power_watts=100, energy_joules=each) for each in meter]
    assert sums_by("workload", ticks(samples))[None].device.joules == joules


@pytest.mark.parametrize(
    ("limit", "default", "busy", "advice"),
    [(70, 70, 1, "memory"), (70, None, 1, "memory"), (50, 70, 1, "throttled"), (50, 70, 0, None)],
)
def test_a_power_cap_gets_the_same_advice_live_and_offline(limit, default, busy, advice):
    capped = sample(
        gpu_busy_ratio=busy, gpm=DECODING if busy else None, throttle_mask=0x4, sm_clock_mhz=900,
        power_limit_watts=limit, default_power_limit_watts=default,
    )  # fmt: skip
    gpu = msgspec.structs.replace(GPU, max_sm_clock_mhz=1590)
    profiler = Profiler().add_all(ticks([capped] * 20, gpu=gpu))
    (sums,) = profiler.profile().values()
    whole = advise(verdict_of(sums), throttled=was_held_back(sums))
    given_advice = (current_advice(profiler.pipeline.snapshot().gpus[0]), whole)
    assert [each and each.id for each in given_advice] == [advice, advice]
