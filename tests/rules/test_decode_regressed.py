from tests.support.rule_cases import GONE, H100, IDLE, REGRESSED, SERVING, Case, node

PAGE = "GpuDecodeDramRegressed"
BASELINE = "baseline:gpu_regime_decode_dram_active:median1d"
LEARNT = 35  # the minute by which a baseline can page


def after_learning(**changes):
    """For each name, a workload that is sound until LEARNT and then follows its own timeline."""
    return {
        name: {
            minute: node(gpu.but(workload=name)) for minute, gpu in ({0: SERVING} | rest).items()
        }
        for name, rest in changes.items()
    }


def test_a_rollout_to_other_gpus_pages_names_the_revision_and_clears_on_rollback(tmp_path):
    odd = {"workload": 'chat"} or \\ {{ . }}'}
    case = Case(
        {
            "a": {0: node(SERVING.but(**odd)), LEARNT: GONE},
            "b": {LEARNT + 3: node(REGRESSED.but(**odd)), 55: node(SERVING.but(**odd))},
        }
    )
    case.silent(PAGE, until=48)
    labels = {"job": "gpu-regime", "workload_namespace": "prod", "revision": "v2", **odd}
    labels |= {"model": "llama", "gpu_model": H100, "severity": "critical"}
    case.reads(
        PAGE,
        52,
        labels,
        f"Decode of prod/{odd['workload']} revision v2 has regressed",
        f"Decode dram% of {odd['workload']} on {H100} has fallen from 78% to 18%, and more "
        "traffic does not explain it. If this revision is new, roll it back; if not, look at its "
        "regime with gpu-regime status.",
    )
    case.silent(PAGE, since=61, until=63)
    case.run(tmp_path)


def test_a_canary_of_1_in_16_pages_alone(tmp_path):
    stable = {0: node(*[SERVING] * 8)}
    case = Case({"a": stable, "b": stable | {LEARNT: node(*[SERVING] * 7, REGRESSED)}})
    case.firing(PAGE, 48, 49, revision="v2")
    case.silent(PAGE, until=49, revision="v1")
    case.expect(f"round(1000 * max(last_over_time({BASELINE}[5m])))", 49, 780)
    case.run(tmp_path)


def test_changes_that_are_not_regressions_do_not_page(tmp_path):
    case = Case(
        after_learning(
            same={},
            quantised={LEARNT: SERVING.but(revision="v2", dram=0.5, step_seconds=0.007)},
            long_contexts={LEARNT: SERVING.but(step_seconds=0.02)},
            slight={LEARNT: SERVING.but(dram=0.7, step_seconds=0.011)},
            other_batch={LEARNT: REGRESSED.but(batch="48-191")},
            other_gpu={LEARNT: REGRESSED.but(name="NVIDIA L4")},
            other_model={LEARNT: REGRESSED.but(model="tiny")},
            night={LEARNT: IDLE},
            burst={LEARNT: REGRESSED, LEARNT + 4: IDLE.but(revision="v2")},
            too_new={0: IDLE, 25: SERVING, LEARNT: REGRESSED},
            in_place={LEARNT: REGRESSED.but(revision="v1")},
        )
    )
    case.firing(PAGE, 52, 56)
    case.firing(PAGE, 52, 56, workload="in_place")
    case.run(tmp_path)


def test_a_workload_that_was_always_under_the_threshold_is_held_to_its_own_normal(tmp_path):
    moe = SERVING.but(dram=0.39, mig=(0, 1, "3g.40gb"))
    slower = moe.but(dram=0.26, step_seconds=0.015, revision="v2")
    shared = {"workload": "(shared)", "revision": "(shared)"}
    large = SERVING.but(workload="large", batch="192+")
    bound = large.but(dram=0.4, compute=0.8, step_seconds=0.03)
    case = Case(
        {
            "a": {0: node(moe), LEARNT: node(slower)},
            "b": {
                0: node(SERVING.but(**shared), large),
                LEARNT: node(REGRESSED.but(**shared), bound),
            },
        }
    )
    case.firing(PAGE, 50, 56)
    case.firing(PAGE, 50, 56, gpu_model=f"{H100} 3g.40gb")
    case.run(tmp_path)


def test_the_page_holds_until_there_is_evidence(tmp_path):
    nodes = after_learning(
        lull={LEARNT: REGRESSED, 52: IDLE.but(revision="v2")},
        backlog={LEARNT: REGRESSED, 52: REGRESSED.but(batch="48-191")},
        better={LEARNT: REGRESSED, 52: REGRESSED.but(dram=0.62, step_seconds=0.0125)},
        cured={LEARNT: REGRESSED, 52: SERVING.but(revision="v2")},
        new_threshold={LEARNT: REGRESSED, 52: REGRESSED.but(threshold=0.15)},
    )
    bad = node(REGRESSED)
    nodes["restarts"] = {
        0: node(SERVING),
        LEARNT: bad,
        52: bad.but(process=2),
        60: bad.but(answers=False),
        63: bad.but(process=3),
        70: GONE,
        72: bad.but(pod=2, process=4),
    }
    case = Case(nodes)
    for name in ("lull", "backlog", "better", "new_threshold", "chat"):
        case.firing(PAGE, 50, 100, workload=name)
    case.firing(PAGE, 50, 52, workload="cured")
    case.silent(PAGE, since=60, until=100, workload="cured")
    case.run(tmp_path)


def test_a_threshold_that_moves_before_a_regression_silences_nothing(tmp_path):
    moved = {LEARNT - 2: SERVING.but(threshold=0.69), LEARNT: REGRESSED.but(threshold=0.69)}
    case = Case(after_learning(moved=moved))
    case.firing(PAGE, 49, 55)
    case.firing("GpuDecodeDramLow", 49, 55, threshold="0.69", severity="warning")
    case.run(tmp_path)


def test_a_batch_that_slower_steps_made_is_no_excuse_but_one_that_traffic_made_is(tmp_path):
    usual, larger = SERVING.but(tokens_per_second=800), REGRESSED.but(batch="12-47", revision="v1")
    queued = larger.but(tokens_per_second=800)
    case = Case(
        after_learning(
            queued={0: usual, LEARNT: queued},
            rolled_out={0: usual, LEARNT: queued.but(revision="v2")},
            cured={0: usual, LEARNT: queued, 100: usual},
            busier={0: usual, LEARNT: larger.but(tokens_per_second=1100)},
            overloaded={0: usual, LEARNT: queued.but(regime="compute", compute=None)},
            quieter={
                0: usual,
                LEARNT: usual.but(batch="1-2", dram=0.4, step_seconds=0.009, tokens_per_second=100),
            },
        )
    )
    case.firing(PAGE, 50, 100, count=3)
    case.firing(PAGE, 110, 150, count=2)
    for name in ("queued", "rolled_out"):
        case.firing(PAGE, 50, 150, workload=name)
    case.run(tmp_path)


def test_a_series_that_relabelling_drops_does_not_silence_the_decode_alerts(tmp_path):
    metrics = ("gpu_info", "decode_dram_threshold_ratio", "decode_steps_total", "workload_info")
    nodes = {
        name: {
            minute: node(gpu.but(workload=name), dropped=name)
            for minute, gpu in ((0, SERVING), (LEARNT, REGRESSED))
        }
        for name in metrics
    }
    nodes["late"] = {0: node(SERVING), LEARNT: node(REGRESSED, dropped="decode_steps_total")}
    quantised = SERVING.but(workload="quantised", threshold=0.4)
    nodes["quantised"] = {
        minute: node(gpu, dropped="decode_steps_total")
        for minute, gpu in ((0, quantised), (LEARNT, quantised.but(dram=0.5)))
    }
    case = Case(nodes)
    for alert in (PAGE, "GpuDecodeDramLow"):
        case.firing(alert, 53, 55, count=5)
        case.firing(alert, 53, 55, workload="gpu_info", gpu_model="(unknown)")
        case.firing(alert, 53, 55, workload="workload_info GPU 0")
        case.silent(alert, until=55, workload="quantised")
    case.run(tmp_path)


def test_gpus_with_no_workload_name_are_judged_one_by_one(tmp_path):
    nameless = {"workload": "", "namespace": "", "revision": "", "model": ""}
    good, bad = SERVING.but(**nameless), REGRESSED.but(**nameless)
    role = good.but(step_seconds=None, busy=None)
    case = Case(
        {
            "a": {0: node(*[good] * 8, pod=None), LEARNT: node(*[good] * 7, bad, pod=None)},
            "role": {0: node(role), LEARNT: node(role.but(dram=0.18))},
        }
    )
    case.firing(PAGE, 50, 52)
    case.firing(PAGE, 50, 52, workload="a:10940 GPU 7")
    case.firing("GpuDecodeDramLow", 50, 52, count=2)
    case.firing("GpuDecodeDramLow", 50, 52, workload="role GPU 0")
    case.run(tmp_path)


def test_a_ruler_that_gets_its_results_back_a_minute_late_only_delays_the_alerts(tmp_path):
    case = Case(after_learning(chat={LEARNT: REGRESSED}))
    for alert in (PAGE, "GpuDecodeDramLow"):
        case.firing(alert, LEARNT + 16, LEARNT + 25)
    case.run(tmp_path, "late")
