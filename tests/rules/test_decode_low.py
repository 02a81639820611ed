from tests.support.rule_cases import GONE, H100, IDLE, REGRESSED, SERVING, TRAINING, Case, node

LOW = "GpuDecodeDramLow"


def apart(**timelines):
    """Each timeline of GPUs on a node of its own, as a workload of that name."""
    return {
        name: {minute: node(gpu.but(workload=name)) for minute, gpu in timeline.items()}
        for name, timeline in timelines.items()
    }


def test_it_fires_after_ten_minutes_and_gives_the_value_the_workload_and_the_next_step(tmp_path):
    case = Case(
        {"a": {0: node(SERVING), 10: node(REGRESSED.but(revision="v1")), 30: node(SERVING)}}
    )
    case.silent(LOW, until=20)
    case.firing(LOW, 23, 30)
    labels = {"job": "gpu-regime", "workload_namespace": "prod", "workload": "chat"}
    labels |= {"revision": "v1", "model": "llama", "gpu_model": H100, "threshold": "0.7"}
    case.reads(
        LOW,
        25,
        labels | {"severity": "warning"},
        "Decode of prod/chat revision v1 uses too little memory bandwidth",
        f"Decode dram% of chat on {H100} is 18%, against a threshold of "
        "70%. Look at its regime with gpu-regime status: if that is latency, look for gaps "
        "between kernels, since quantising will not help.",
    )
    case.silent(LOW, since=37, until=40)
    case.run(tmp_path)


def test_it_needs_decode_that_is_low_for_long_enough_and_enough_of_it(tmp_path):
    bad = REGRESSED.but(revision="v1")
    case = Case(
        apart(
            healthy={0: SERVING},
            idle={0: IDLE},
            training={0: TRAINING},
            prefill={0: TRAINING.but(blind="prefill_role", busy=1.0)},
            trickle={0: bad.but(judged=0.05)},
            dip={0: SERVING, 5: bad, 12: SERVING},
            light={0: bad.but(judged=0.15)},
            declared={0: bad.but(step_seconds=None, busy=None)},
        )
    )
    case.firing(LOW, 15, 25, count=2)
    case.firing(LOW, 15, 25, workload="light")
    case.firing(LOW, 15, 25, workload="declared")
    case.run(tmp_path)


def test_a_day_old_workload_that_was_no_better_gets_info_with_a_threshold(tmp_path):
    def after_a_day(**timelines):
        """Each is away for most of that day, which keeps the test short."""
        nodes = apart(**timelines).items()
        return Case({k: {32: GONE, 1380: v[0]} | v for k, v in nodes}, every_minutes=4)

    moe, just_above = SERVING.but(dram=0.392, regime="latency"), SERVING.but(dram=0.72)
    case = after_a_day(
        moe={0: moe},
        wavers={0: just_above, 1420: SERVING.but(dram=0.68)},
        dropped={0: just_above, 1420: SERVING.but(dram=0.62)},
    )
    case.firing(LOW, 1440, 1448, count=2, severity="info")
    case.firing(LOW, 1440, 1448, severity="warning")
    case.firing(LOW, 1440, 1448, severity="warning", workload="dropped")
    case.run(tmp_path)

    case = after_a_day(moe={0: moe})
    labels = {"job": "gpu-regime", "workload_namespace": "prod", "workload": "moe"}
    labels |= {"revision": "v1", "model": "llama", "gpu_model": H100, "threshold": "0.7"}
    case.reads(
        LOW,
        1420,
        labels | {"severity": "info"},
        "Decode of prod/moe revision v1 uses too little memory bandwidth",
        f"Decode dram% of moe on {H100} is 39.2%, against a threshold of 70%. That is usual for "
        "it, as it is for small, MoE, speculative and tensor-parallel models. If its speed is "
        "fine, give it a threshold in the config's workloads, such as 34%.",
    )
    case.run(tmp_path)


def test_each_workload_is_held_to_its_own_threshold(tmp_path):
    moe = SERVING.but(dram=0.39, threshold=0.3)
    case = Case(apart(moe={0: moe}, slow_moe={0: moe.but(dram=0.25)}))
    case.silent(LOW, until=15, workload="moe")
    case.firing(LOW, 13, 15, workload="slow_moe", threshold="0.3")
    case.run(tmp_path)


def test_it_does_not_flap_around_the_line_and_clears_just_above_it(tmp_path):
    def wavering(start):
        return {at: SERVING.but(dram=(0.72, 0.68)[at // 7 % 2]) for at in range(start, 56, 7)}

    case = Case(
        apart(
            was_low={0: SERVING.but(dram=0.6), **wavering(14), 56: SERVING.but(dram=0.71)},
            never_low=wavering(0),
        )
    )
    case.firing(LOW, 13, 60, workload="was_low")
    case.silent(LOW, since=73, until=75, workload="was_low")
    case.silent(LOW, until=55, workload="never_low")
    case.run(tmp_path)


def test_only_counters_at_a_large_batch_excuse_decode_as_compute_bound(tmp_path):
    bound = SERVING.but(regime="compute", dram=0.35, compute=0.75, batch="192+")
    case = Case(
        apart(
            large={0: bound},
            balanced={0: bound.but(regime="balanced", dram=0.66, compute=0.62)},
            grown={0: SERVING, 5: bound},
            small={0: bound.but(batch="1-2")},
            guessed={0: bound.but(compute=None)},
            waiting={0: bound.but(regime="latency", compute=0.2)},
        )
    )
    case.firing(LOW, 15, 20, count=3)
    for name in ("small", "guessed", "waiting"):
        case.firing(LOW, 15, 20, workload=name)
    case.run(tmp_path)


def test_it_keeps_firing_through_restarts_missed_scrapes_and_a_new_pod(tmp_path):
    def troubled(gpu):
        usual = node(gpu)
        return {
            0: usual,
            5: usual.but(process=2),
            16: usual.but(process=2, answers=False),
            19: usual.but(process=2),
            25: GONE,
            27: usual.but(pod=2, process=3),
        }

    case = Case({"a": troubled(REGRESSED), "b": troubled(SERVING.but(workload="sound"))})
    case.firing(LOW, 13, 35, workload="chat")
    case.silent(LOW, until=35, workload="sound")
    case.run(tmp_path)


def test_an_old_and_a_new_exporter_pod_at_once_count_each_gpu_once(tmp_path):
    case = Case({"a#old": {0: node(REGRESSED), 14: GONE}, "a#new": {8: node(REGRESSED, pod=2)}})
    case.firing(LOW, 12, 20)
    case.expect("round(sum(batch:gpu_regime_decode_seconds:rate2m), 0.125)", 12, 1)
    case.run(tmp_path)


def test_a_gpus_next_owner_is_not_charged_with_the_last_ones_work(tmp_path):
    case = Case({"a": {0: node(REGRESSED), 15: node(SERVING.but(workload="next"))}})
    dram = 'revision:gpu_regime_decode_dram_active:ratio5m{workload="next"}'
    case.expect(f"round(100 * min(min_over_time({dram}[1h])))", 22, 78)
    case.silent(LOW, since=21, until=25)
    case.run(tmp_path)


def test_64_bad_gpus_are_one_alert_and_a_canary_of_4_in_64_is_not_averaged_away(tmp_path):
    nodes = {f"bad{n}": {0: node(*[REGRESSED.but(workload="all")] * 8)} for n in range(8)}
    nodes |= {f"good{n}": {0: node(*[SERVING] * 8)} for n in range(7)}
    case = Case(nodes | {"mixed": {0: node(*[SERVING, REGRESSED] * 4)}})
    case.firing(LOW, 12, 12, workload="all")
    case.firing(LOW, 12, 12, workload="chat", revision="v2")
    case.silent(LOW, until=12, revision="v1")
    case.run(tmp_path)


def test_mig_instances_shared_gpus_and_gpu_models_are_judged_apart(tmp_path):
    small, large = SERVING.but(mig=(0, 1, "1g.10gb")), SERVING.but(mig=(0, 2, "3g.40gb"))
    shared = REGRESSED.but(workload="(shared)", namespace="(shared)", revision="(shared)")
    others = node(SERVING, SERVING.but(name="NVIDIA L4", dram=0.5), shared)
    case = Case({"a": {0: node(small.but(dram=0.2), large)}, "b": {0: others}})
    case.firing(LOW, 12, 14, count=3)
    case.firing(LOW, 12, 14, gpu_model=f"{H100} 1g.10gb")
    case.firing(LOW, 12, 14, gpu_model="NVIDIA L4")
    case.firing(LOW, 12, 14, workload="(shared)")
    case.run(tmp_path)


def test_clusters_jobs_and_static_targets_with_the_same_names_stay_apart(tmp_path):
    bad = REGRESSED.but(revision="v1")
    port = {"workload": "engine-8000", "namespace": "", "revision": ""}
    case = Case(
        {
            "a#1": {0: node(bad, labels=(("cluster", "east"),))},
            "a#2": {0: node(SERVING, labels=(("cluster", "west"),))},
            "a#3": {0: node(SERVING, labels=(("cluster", "east"), ("job", "second")))},
            "b": {0: node(bad.but(model="qwen", **port), pod=None)},
            "c": {0: node(SERVING.but(**port), pod=None)},
        }
    )
    case.firing(LOW, 12, 14, count=2)
    case.firing(LOW, 12, 14, cluster="east", job="gpu-regime")
    case.firing(LOW, 12, 14, workload="engine-8000", model="qwen")
    case.run(tmp_path)
