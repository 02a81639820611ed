"""Random fleets with short jobs, hand-overs, MIG, time slices, copies and holes add up."""

import os
import random
from collections import Counter, defaultdict

import pytest

from tests.support.history import SERVERS, START, holding, report_on
from tests.support.history_lab import CHAT, END, FREE, IDLE, STARVED, TIMES, TRAIN, Lab, held

pytestmark = pytest.mark.xdist_group("random_fleets")

SEEDS = range(int(os.environ.get("RANDOM_FLEETS", "4")))
FIGURES = {"compute": TRAIN, "memory": CHAT, "latency": STARVED, "idle": IDLE}
SAMPLE_HOURS = 30 / 3600
# The samples that each replica of Prometheus missed.
DOWN = {"": (), "a": range(30, 58), "b": range(62, 81)}


def jobs(chance):
    """For each sample, the workload that holds a GPU and its regime."""
    samples = []
    while len(samples) < len(TIMES):
        workload = chance.choice([None, "a", "b", "c", "d"])
        regimes = [chance.choice([*FIGURES]) if workload else "idle", "idle"]
        for phase in range(chance.choice([1, 1, 2, 5])):
            samples += [(workload, regimes[phase % 2])] * chance.choice([2, 3, 8, 20, 60])
    return samples


def build(lab, seed):
    """The true hours by regime and kWh of each workload, and whether anything went unscraped."""
    chance, truth = random.Random(seed), defaultdict(Counter)
    outage = range(*sorted(chance.sample(range(20, 220), 2))) if seed % 3 == 0 else ()
    has_holes = len(outage) > 4

    def note(workload, regime, share, watts):
        truth[workload][regime] += share * SAMPLE_HOURS
        truth[workload]["kwh"] += share * SAMPLE_HOURS * watts / 1000

    for number in range(8):
        kind = ["whole", "mig", "sliced", "daemon"][number % 4] if number < 4 else "whole"
        life = range(len(TIMES)) if number < 6 else range(*sorted(chance.sample(range(240), 2)))
        lapse = range(100, 130) if number == 5 and seed % 2 else ()
        places = [each for each in life if each not in outage and each not in lapse]
        has_holes |= any(each not in outage for each in lapse)
        copies = chance.choice([[""], ["a", "b"]])
        if kind == "daemon":
            plan = jobs(chance)
            samples = [(TIMES[n], *plan[n], FIGURES[plan[n][1]][-1]) for n in places]
            for copy in copies:
                lab.daemon(samples, number, [TIMES[n] for n in DOWN[copy]], replica=copy)
            for _, workload, regime, watts in samples:
                note(workload, regime, 1, watts)
            continue
        slots = {
            "whole": [(1, {})],
            "mig": [(n / 7, {"GPU_I_ID": n, "GPU_I_PROFILE": f"{n}g.40gb"}) for n in (3, 2)],
            "sliced": [(1 / 2, {"vgpu": n}) for n in (1, 2)],
        }[kind]
        for slot, (share, labels) in enumerate(slots):
            plan = [("ab"[slot], "compute")] * len(TIMES) if kind == "sliced" else jobs(chance)
            for place in places:
                workload, regime = plan[place]
                if (kind, slot, regime) == ("mig", 0, "latency"):
                    regime = "compute"  # low figures of the larger instance get no label
                figures = (
                    (*FIGURES[regime][:3], None, None, 140) if kind == "mig" else FIGURES[regime]
                )
                owner = held("ml", f"{workload}-0") if workload else FREE
                for copy in (each for each in copies if place not in DOWN[each]):
                    lab.gpu(figures, number, [TIMES[place]], replica=copy, **labels, **owner)
                note(workload, regime, share, figures[-1])
        if kind == "mig":
            note(None, "idle", 2 / 7 * len(places), 140)
    return truth, has_holes


@pytest.fixture(scope="module")
def fleets():
    lab, truths = Lab(), {}
    for seed in SEEDS:
        lab.cluster = f"fleet{seed}"
        truths[seed] = build(lab, seed)
    return lab.series(), truths


@pytest.fixture(scope="module", params=SERVERS)
def url(request, fleets, tmp_path_factory):
    with holding(request.param, tmp_path_factory.mktemp("random"), fleets[0]) as address:
        yield address


@pytest.mark.parametrize("step", ["30s", "2m", "12m"])
@pytest.mark.parametrize("seed", SEEDS)
def test_it_adds_up_and_is_within_its_margin_of_the_truth(url, fleets, seed, step):
    truth, has_holes = fleets[1][seed]
    options = "--selector", f"cluster=fleet{seed}", "--step", step, "--price", "2"
    report = report_on(url, START, END, *options)
    rows = {row["workload"]: row for row in report["workloads"]}

    def summed(records, name):
        return pytest.approx(sum(each[name] for each in records), abs=1e-3)

    for records in (report["workloads"], report["namespaces"]):
        assert report["gpu_hours"] - report["unallocated_gpu_hours"] == summed(records, "gpu_hours")
        assert report["reclaimable_gpu_hours"] == summed(records, "reclaimable_gpu_hours")
        assert report["reclaimable_cost"] == summed(records, "reclaimable_cost")
    assert report["cost"] == pytest.approx(2 * report["gpu_hours"])
    assert report["unallocated_gpu_hours"] == summed(report["periods"], "unallocated_gpu_hours")
    for regime in FIGURES:
        assert report["hours"][regime] == summed([row["hours"] for row in rows.values()], regime)

    hours = {name: sum(each[regime] for regime in FIGURES) for name, each in truth.items()}
    assert report["gpu_hours"] == pytest.approx(sum(hours.values()), rel=0.005)
    assert report["energy_kwh"] == pytest.approx(sum(x["kwh"] for x in truth.values()), rel=0.01)
    assert report["unallocated_gpu_hours"] == pytest.approx(hours[None], rel=0.005, abs=0.03)
    assert rows.keys() == truth.keys() - {None}
    for name, row in rows.items():
        assert row["gpu_hours"] == pytest.approx(hours[name], rel=0.005, abs=0.02), name
        assert row["energy_kwh"] == pytest.approx(truth[name]["kwh"], rel=0.03, abs=0.01), name
        margin = max((row["sampling_error_ratio"] or 0) * row["gpu_hours"], 0.02)
        for regime in FIGURES:
            assert row["hours"][regime] == pytest.approx(truth[name][regime], abs=margin), name
    named = {"hole", "unscraped"} & {each["id"] for each in report["data_gaps"]}
    assert bool(named) == has_holes
