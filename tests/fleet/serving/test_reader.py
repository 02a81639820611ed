"""The one reader, on real stores. Each case has its own `case` label."""

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpu_regime.fleet.curve.load import Load, WorkloadKey
from gpu_regime.fleet.serving.reader import history_times
from tests.standins.engine_pages import ENGINES
from tests.standins.vllm import Scheduler, steady
from tests.support.history import SERVERS, holding, new_series
from tests.support.serving_series import H100, Scraper, daemon, dcgm, replicas_in, vllm
from tests.support.serving_simulator import MODELS, START, Simulated

pytestmark = pytest.mark.xdist_group("serving_reader")

END = START + 20 * 60
POD, SECOND_POD = "chat-7d9c8b6f54-x2k9q", "chat-7d9c8b6f54-m4p7z"
CHAT = WorkloadKey(None, "prod", "chat", "m", None)
ON_H100 = CHAT._replace(gpu_model=H100)
LOAD = Simulated(MODELS["speculative"]).run(20, 4).load()
OTHER = Simulated(seed=1).run(20, 2).load()
EARLY, LATE = LOAD[:10], LOAD[10:]
OLD = Simulated(start=START - 4 * 3600).run(100, 4).load()
FIGURES = (
    *("decoding", "tokens_per_second", "tokens_per_step", "steps_per_second", "context_tokens"),
    *("prompt_tokens_per_second", "requests_per_second"),
)
CASES = {}


def case(fill):
    CASES[fill.__name__] = fill
    return fill


@pytest.fixture(scope="module", params=SERVERS)
def read(request, tmp_path_factory):
    series = new_series()
    for name, fill in CASES.items():
        fill(own := new_series())
        series |= {(k, (*labels, ("case", name))): each for (k, labels), each in own.items()}
    with holding(request.param, tmp_path_factory.mktemp("serving"), series) as url:
        yield lambda fill, start=START: replicas_in(url, start, END, f"case={fill.__name__}")


def only(workloads, key=CHAT):
    assert list(workloads) == [key]
    (replica,) = workloads[key]
    return replica


def assert_is(found, load, figures=FIGURES):
    assert found.end.tolist() == load.end.tolist()
    for name in figures:
        got, wanted = getattr(found, name), getattr(load, name)
        if name in ("context_tokens", "dram_active_ratio"):
            # A gauge's first sample in a window is still of the window before.
            assert np.median(np.abs(got / wanted - 1)) < 0.1, name
            assert got.mean() == pytest.approx(wanted.mean(), rel=0.03), name
        else:
            assert got == pytest.approx(wanted, rel=0.002), name


def scraped_every(seconds, prefix):
    def fill(series):
        vllm(series, LOAD, POD, every=seconds, prefix=prefix)

    fill.__name__ = f"every_{seconds}"
    return case(fill)


@pytest.mark.parametrize(
    "fill",
    [
        scraped_every(*each)
        for each in ((5, "vllm:"), (15, "kserve_vllm:"), (20, "vllm_"), (30, "ray_vllm_"), (60, ""))
    ],
)
def test_an_engines_own_series_give_its_load_at_any_interval_and_under_any_name(read, fill):
    replica = only(read(fill))
    assert (replica.name, replica.pod, replica.revision) == (POD, POD, "7d9c8b6f54")
    assert_is(replica.load, LOAD)


@case
def older(series):
    vllm(series, OLD, POD)


def test_older_history_is_a_sample_of_the_same_windows(read):
    found = only(read(older, START - 4 * 3600)).load
    assert_is(found, OLD[OLD.end % 300 == 0])


@case
def restarted(series):
    vllm(series, EARLY, POD)
    vllm(series, LATE, POD, phase=15)


def test_a_window_with_a_restart_in_it_is_left_out(read):
    assert_is(only(read(restarted)).load, Load.joined([EARLY, LATE[1:]]))


@case
def everything_at_once(series):
    vllm(series, LOAD, POD)
    vllm(series, LOAD, POD, phase=7, prometheus_replica="b")
    vllm(series, LOAD, POD, phase=3, job="collector", instance="collector:8889", prefix="vllm_")
    vllm(series, LOAD, None, phase=5, job="service", instance=f"{POD}:8000")
    daemon(series, LOAD, POD, "chat", "7d9c8b6f54", gpus=2)
    daemon(series, LOAD, POD, "chat", "7d9c8b6f54", gpus=2, prometheus_replica="b")
    dcgm(series, LOAD, POD, gpus=2)


def test_an_engine_counts_once_however_many_series_show_it(read):
    replica = only(read(everything_at_once), ON_H100)
    assert replica.gpus == 2
    assert len(replica.load) == len(LOAD)
    assert replica.load.tokens_per_second.sum() == pytest.approx(LOAD.tokens_per_second.sum(), 0.01)


@case
def two_addresses(series):
    twin = Simulated(MODELS["speculative"], seed=3).run(20, 4).load()
    for space, pod in (("prod", POD), (None, None)):
        for host, load, phase in (("a", LOAD, 0), ("b", twin, 4), ("[a]", LOAD, 8)):
            vllm(series, load, pod, phase=phase, namespace=space, instance=f"{host}{space}:8000")


def test_one_job_finds_an_engine_at_two_addresses_once_and_its_equally_busy_twin_too(read):
    found = read(two_addresses)
    assert [len(each) for each in found.values()] == [2, 2]
    for replicas in found.values():
        rates = [each.load.tokens_per_second.mean() for each in replicas]
        assert rates == pytest.approx([LOAD.tokens_per_second.mean()] * 2, rel=0.1)


@case
def equal_at_first(series):
    bare = {"pod": None, "namespace": None}
    vllm(series, EARLY, instance="gone:8000", **bare)
    vllm(series, LOAD, instance="x:8000", **bare)
    vllm(series, Load.joined([EARLY, OTHER[10:]]), instance="y:8000", **bare)


def test_engines_whose_counters_were_equal_only_for_a_time_stay_apart(read):
    (replicas,) = read(equal_at_first).values()
    later = Load.joined(each.load for each in replicas).between(LATE.end[0])
    both = Load.joined([LATE[1:], OTHER[11:]])
    assert later.tokens_per_second.sum() == pytest.approx(both.tokens_per_second.sum(), rel=0.01)


@case
def ours_alone(series):
    daemon(series, LOAD, "chat-0", "chat", "r1", gpus=4)


def test_our_series_alone_give_the_same_load(read):
    replica = only(read(ours_alone), ON_H100)
    assert (replica.pod, replica.revision, replica.gpus) == ("chat-0", "r1", 4)
    assert_is(replica.load, LOAD, (*FIGURES, "dram_active_ratio"))


@case
def only_decode_counters(series):
    daemon(own := new_series(), LOAD, "chat-0", "chat", "r1", gpus=2)
    series |= {key: each for key, each in own.items() if "_traffic_" not in key[0]}
    rates = {"seconds": 1, "request_seconds": LOAD.decoding, "tokens": LOAD.tokens_per_second}
    for gpu in range(2):
        labels = {"job": "gpu-regime", "instance": "of-chat-0:10940", "uuid": f"GPU-chat-0-{gpu}"}
        for name, rate in rates.items():
            metric = f"gpu_regime_engine_decode_{name}_total"
            Scraper(series, LOAD, labels).counter(metric, rate, batch="12-31")


def test_history_from_before_the_traffic_counters_gives_its_decode_once(read):
    replica = only(read(only_decode_counters), ON_H100)
    assert (replica.revision, replica.gpus) == ("r1", 2)
    assert_is(replica.load, LOAD, ("decoding", "tokens_per_second"))


@case
def ours_then_both(series):
    daemon(series, EARLY, "chat-0", "chat", "r1")
    daemon(series, LATE[1:], "chat-0", "chat", "r2")
    vllm(series, LOAD[5:], "chat-0")


def test_a_pod_that_keeps_its_name_gets_each_revision_from_the_daemon(read):
    first, second = read(ours_then_both)[ON_H100]
    assert (first.revision, second.revision) == ("r1", "r2")
    assert_is(Load.joined([first.load, second.load]), LOAD)
    assert second.load.end[0] == pytest.approx(LATE.end[0], abs=120)


@case
def gpu_series_come_and_go(series):
    vllm(series, LOAD, POD)
    vllm(series, OTHER, SECOND_POD)
    dcgm(series, LOAD[3:8], POD, name="DCGM_FI_PROF_DRAM_UTIL_RATIO")


def test_a_workload_keeps_its_key_where_gpu_series_are_missing(read):
    ((key, replicas),) = read(gpu_series_come_and_go).items()
    without, with_gpu = sorted(replicas, key=lambda each: each.name)
    assert (key, with_gpu.gpus, with_gpu.node, without.gpus) == (ON_H100, 1, f"of-{POD}", None)
    assert_is(with_gpu.load[3:8], LOAD[3:8], ["dram_active_ratio"])
    assert np.isnan(with_gpu.load.dram_active_ratio[10:]).all()


@case
def sliced_and_hot(series):
    for pod in (POD, SECOND_POD):
        vllm(series, LOAD, pod)
        gpu = {"UUID": "GPU-0", "gpu": 0, "modelName": H100, "Hostname": "n"}
        scraper = Scraper(series, LOAD, gpu | {"namespace": "prod", "pod": pod})
        scraper.gauge("DCGM_FI_DEV_GPU_UTIL", 90)
        scraper.gauge("DCGM_FI_DEV_CLOCK_THROTTLE_REASONS", np.repeat([0x4, 0x20], 10))


def test_a_time_slice_is_a_part_of_a_gpu_and_heat_throttles_it_where_a_power_cap_does_not(read):
    replicas = read(sliced_and_hot)[ON_H100]
    assert [each.gpus for each in replicas] == [0.5, 0.5]
    assert replicas[0].load.throttled_ratio.tolist() == [0] * 10 + [1] * 10


@case
def many_daemons(series):
    for number in range(25):
        daemon(series, EARLY, f"chat-{number}", "chat")
    gpu = {"job": "gpu-regime", "instance": "of-chat-0:10940", "uuid": "GPU-chat-0-0"}
    Scraper(series, EARLY, gpu).counter("gpu_regime_throttled_seconds_total", 0.5, reason="thermal")


def test_daemons_that_take_several_queries_are_all_read_with_their_throttling(read):
    loads = {each.pod: each.load for each in read(many_daemons)[ON_H100]}
    assert [len(each) for each in loads.values()] == [10] * 25
    assert loads["chat-0"].throttled_ratio[2:] == pytest.approx([0.5] * 8, abs=0.02)
    assert np.isnan(loads["chat-1"].throttled_ratio).all()


@case
def several(series):
    vllm(series, LOAD, POD, cluster="a")
    vllm(series, OTHER, POD, cluster="a", engine=1)
    dcgm(series, LOAD, POD, gpus=4, cluster="a")
    vllm(series, LOAD, POD, cluster="b")
    vllm(series, OTHER, POD, cluster="b", instance="p:8001")


def test_ranks_engines_and_clusters_are_kept_apart(read):
    found = read(several)
    ranks, engines = found[ON_H100._replace(cluster="a")], found[CHAT._replace(cluster="b")]
    assert [(x.name, x.pod, x.gpus) for x in ranks] == [(f"{POD}/{n}", POD, 2) for n in (0, 1)]
    assert len({each.name for each in engines}) == 2
    for replicas in (ranks, engines):
        for replica, load in zip(replicas, (LOAD, OTHER), strict=True):
            assert_is(replica.load, load)


@case
def disaggregated(series):
    prompts = {"requests_per_second": 4, "prompt_tokens_per_second": 4000, "running": 1}
    only_prompts = Load.of(LOAD.end, seconds=60, decoding=0, tokens_per_second=0, **prompts)
    vllm(series, only_prompts, "prefill-0")
    vllm(series, OTHER, "dynamo-0", dynamo_component="prefill")
    vllm(series, LOAD, POD)


def test_workers_that_only_prefill_are_not_judged(read):
    only(read(disaggregated))


@case
def bare_metal(series):
    for load, host, address in ((LOAD, "gpu1", "gpu1"), (OTHER, "gpu2", "10.0.0.2")):
        vllm(series, load, None, phase=4, namespace=None, instance=f"{address}:8000")
        daemon(series, load, None, "chat", node=host, engine_id="chat")
    vllm(series, Simulated(seed=2).run(20, 2).load(), None, namespace=None, instance="gpu3:8000")


def test_outside_kubernetes_an_engine_is_matched_with_its_daemon(read):
    ((key, replicas),) = read(bare_metal).items()
    assert key == ON_H100._replace(namespace=None)
    assert {each.name: each.gpus for each in replicas} == {
        "gpu1:8000": 1,
        "10.0.0.2:8000": 1,
        "gpu3:8000": None,
    }


@case
def no_cache_size(series):
    vllm(series, LOAD, POD, kv_tokens=None)


def test_without_the_caches_size_the_context_comes_from_the_lengths(read):
    found = only(read(no_cache_size)).load.context_tokens
    assert found == pytest.approx(LOAD.context_tokens, rel=0.15)


def pages_of(engine):
    def fill(series):
        scheduler = Scheduler(steady(16, 0.05))
        page = engine(scheduler).page
        for seconds in range(0, 181, 15):
            scheduler.advance(seconds + 30)
            for family in text_string_to_metric_families(page()):
                for name, labels, value, *_ in family.samples:
                    labels |= {"namespace": "prod", "pod": POD, "instance": "engine"}
                    series[name, tuple(labels.items())].append((START + seconds, value))

    fill.__name__ = engine.__name__
    return case(fill)


@pytest.mark.parametrize("fill", [*map(pages_of, ENGINES)])
def test_every_engine_gives_its_batch_and_its_latency(read, fill):
    ((replica,),) = read(fill).values()
    load = replica.load
    assert len(load) == 3
    assert load.decoding.mean() == pytest.approx(16, rel=0.1)
    assert load.decoding / load.tokens_per_second == pytest.approx([0.05] * 3, rel=0.05)


def test_as_time_passes_windows_are_dropped_and_only_new_ones_are_added():
    def ends(now):
        return [at for each in history_times(now - 7 * 86400, now) for at in each]

    for now in range(END, END + 7200, 420):
        assert ends(now) == sorted(set(ends(now)))
        assert set(ends(now + 60)) - set(ends(now)) == {now + 60}
