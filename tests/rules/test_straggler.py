from tests.support.rule_cases import H100, SERVING, TRAINING, Case, node

STRAGGLER = "GpuStraggler"
WAITS = TRAINING.but(regime="latency", advice="latency_communication")
SPINS = WAITS.but(advice="latency_few_sms")


def job(name, *nodes):
    return {
        f"{name}{n}": {0: node(*(gpu.but(workload=name) for gpu in gpus))}
        for n, gpus in enumerate(nodes)
    }


def test_it_names_the_node_and_gpu_that_other_nodes_wait_for_and_clears(tmp_path):
    sound = node(TRAINING, TRAINING)
    case = Case(
        {
            "a": {0: node(WAITS, SPINS), 20: sound},
            "b": {0: node(WAITS, TRAINING), 20: sound},
        }
    )
    case.silent(STRAGGLER, until=12)
    labels = {"job": "gpu-regime", "workload_namespace": "prod", "workload": "train"}
    labels |= {"revision": "v1", "gpu_model": H100, "node": "b", "severity": "warning"}
    case.reads(
        STRAGGLER,
        15,
        labels,
        "prod/train waits for b",
        "Most GPUs of train wait, while 1 on b work or are throttled: "
        "GPU 1. Run gpu-regime status on that node, and compare its clocks with the others'.",
    )
    case.silent(STRAGGLER, since=28, until=30)
    case.run(tmp_path)


def test_it_needs_one_job_in_which_most_wait_for_the_same_rank(tmp_path):
    throttled = TRAINING.but(regime="latency", advice="throttled")
    idle_server = SERVING.but(regime="latency", advice="latency_few_sms")
    turns = {
        minute: node(*((TRAINING if n == minute % 4 else WAITS) for n in range(4)))
        for minute in range(20)
    }
    case = Case(
        job("throttled", [WAITS, WAITS], [WAITS, throttled])
        | job("one-engine", [idle_server] * 3 + [SERVING])
        | job("all-wait", [WAITS] * 2, [WAITS] * 2)
        | job("half-wait", [WAITS] * 2, [TRAINING] * 2)
        | job("pair", [WAITS], [TRAINING])
        | job("data", [WAITS.but(advice="latency_gaps")] * 3, [TRAINING])
        | job("replicas", [idle_server], [idle_server], [idle_server], [SERVING])
        | {"turns": turns}
    )
    case.firing(STRAGGLER, 15, 19, count=2)
    case.firing(STRAGGLER, 15, 19, node="throttled1")
    case.firing(STRAGGLER, 15, 19, node="one-engine0")
    case.run(tmp_path)
