import pytest

from tests.support.rule_cases import GONE, H100, IDLE, REGRESSED, SERVING, TRAINING, Case, node

STALLED = "GpuEngineStalled"
LATENCY = "GpuServingLatencyBound"
BLIND = "GpuDecodeNotObservable"
RARE = "GpuDecodeRarelyJudged"
LABELS = {"job": "gpu-regime", "workload_namespace": "prod", "workload": "chat", "revision": "v1"}
LABELS |= {"model": "llama", "gpu_model": H100, "severity": "warning"}

# For each alert: what sets it off, its duration, what must not, and its labels and text on 2 GPUs.
FAULTS = {
    STALLED: (
        IDLE.but(busy=1.0, stalled=True),
        2,
        [SERVING, IDLE, TRAINING],
        {"severity": "critical"},
        "An engine of prod/chat revision v1 has stalled",
        (
            "chat shows requests in flight and makes no step on 2 GPU(s). Nodes: a b. Either it "
            "hangs, or every client has aborted and its gauges have stayed up. Send it one "
            "request: if that gets no answer, save stack dumps with py-spy and restart all its "
            "ranks."
        ),
    ),
    LATENCY: (
        REGRESSED.but(revision="v1"),
        30,
        [SERVING, IDLE, TRAINING.but(regime="latency"), REGRESSED.but(blind="prefill_role")],
        {},
        "prod/chat revision v1 is latency-bound",
        (
            f"chat on {H100} is latency-bound for 100% of its working time: its GPUs mostly "
            "wait. Run gpu-regime status on one of its nodes, which names the likely cause."
        ),
    ),
    BLIND: (
        SERVING.but(blind="engine_down"),
        30,
        [SERVING, IDLE, TRAINING, SERVING.but(blind="prefill_role")],
        {"reason": "engine_down"},
        "Decode of prod/chat revision v1 cannot be judged",
        (
            "Decode of chat cannot be judged on 2 GPU(s) (engine_down), so the alerts on dram% "
            "are blind there. Run gpu-regime doctor on such a node, which gives the fix."
        ),
    ),
    RARE: (
        SERVING.but(judged=0.04),
        60,
        [
            SERVING.but(judged=0.5),
            SERVING.but(judged=0.0, busy=0.2),
            SERVING.but(blind="prefill_role"),
            SERVING.but(judged=0.0, stalled=True),
            SERVING.but(batch="192+", compute=0.8, dram=0.3),
        ],
        {},
        "Decode of prod/chat revision v1 is rarely judged",
        (
            "Only 4% of the busy time of chat can be judged as decode, so the alerts on dram% may "
            "miss a fault. Look at its phase shares: long prompts and very short requests are the "
            "usual causes."
        ),
    ),
}


@pytest.mark.parametrize("alert", FAULTS)
def test_it_fires_once_for_a_workload_with_its_text_and_clears(alert, tmp_path):
    fault, minutes, _, labels, summary, description = FAULTS[alert]
    timeline = {0: node(fault), minutes + 5: node(SERVING)}
    case = Case({"a": timeline, "b": timeline})
    case.silent(alert, until=minutes - 1)
    case.reads(alert, minutes + 3, LABELS | labels, summary, description)
    case.silent(alert, since=minutes + 12, until=minutes + 13)
    case.run(tmp_path)


@pytest.mark.parametrize("alert", FAULTS)
def test_restarts_gaps_mig_and_sharing_neither_end_it_nor_set_it_off(alert, tmp_path):
    fault, minutes, sound, *_ = FAULTS[alert]
    start = minutes + 3

    def troubled(*gpus):
        usual = node(*gpus)
        return {
            0: usual,
            start + 1: usual.but(process=2),
            start + 4: usual.but(answers=False),
            start + 6: usual.but(process=3),
            start + 10: GONE,
            start + 12: usual.but(pod=2, process=4),
        }

    case = Case(
        {
            "a": troubled(fault.but(revision="canary"), SERVING, fault.but(workload="(shared)")),
            "b": troubled(
                fault.but(workload="slice", mig=(0, 1, "1g.10gb")),
                SERVING.but(workload="sound", mig=(0, 2, "1g.10gb")),
            ),
            "c": troubled(*(gpu.but(workload=f"sound{n}") for n, gpu in enumerate(sound))),
            "d": {0: node(fault.but(workload="static"), pod=None)},
        }
    )
    end = start + 18
    case.firing(alert, start, end, count=4)
    case.firing(alert, start, end, workload="chat", revision="canary")
    for name in ("(shared)", "slice", "static"):
        case.firing(alert, start, end, workload=name)
    case.run(tmp_path)


def test_counters_that_contradict_each_other_are_a_fault(tmp_path):
    case = Case({"a": {0: node(SERVING.but(blind="contradictory"))}})
    case.firing(BLIND, 31, 32, reason="contradictory")
    case.run(tmp_path)


def test_a_model_that_is_still_loading_and_a_short_stall_are_let_pass(tmp_path):
    loading = {0: node(SERVING.but(blind="engine_down")), 15: node(SERVING)}
    hiccup = {0: node(SERVING), 5: node(SERVING.but(stalled=True)), 6: node(SERVING)}
    case = Case({"a": loading, "b": hiccup})
    case.silent(BLIND, until=35)
    case.silent(STALLED, until=35)
    case.run(tmp_path)


@pytest.mark.parametrize("alert", [LATENCY, RARE])
def test_a_share_just_inside_the_line_holds_the_alert_and_would_not_set_it_off(alert, tmp_path):
    fault, minutes, *_ = FAULTS[alert]
    eased = {LATENCY: [fault] * 3 + [SERVING], RARE: [SERVING.but(judged=0.12)]}[alert]
    case = Case(
        {
            "a": {0: node(*[fault] * len(eased)), minutes + 3: node(*eased)},
            "b": {0: node(*(gpu.but(workload="mild") for gpu in eased))},
        }
    )
    case.firing(alert, minutes + 3, minutes + 15, workload="chat")
    case.silent(alert, until=minutes + 15, workload="mild")
    case.run(tmp_path)
