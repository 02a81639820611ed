import pytest

from gpu_regime.collectors.pod_names import workload_of_controller, workload_of_pod


@pytest.mark.parametrize(
    ("pod", "workload", "revision"),
    [
        ("chat-7d9f8b6c5d-x2k4p", "chat", "7d9f8b6c5d"),
        ("llama-3-8b-5c6f9b7d8-zzzzz", "llama-3-8b", "5c6f9b7d8"),
        ("qwen-predictor-00002-deployment-6b8d7c9f44-q7w2n", "qwen-predictor", "00002"),
        (f"{'a' * 50}-7d9f8b6x2k4p", "a" * 50, "7d9f8b6"),
        ("qwen-decode-db6b6891-7d9f8b6c5d-x2k4p", "qwen-decode", "db6b6891"),
        ("qwen-decode-76630012-7d9f8b6c5d-x2k4p", "qwen-decode", "76630012"),
        (f"{'a' * 44}-7663d0d2-7d9fx2k4p", "a" * 44, "7663d0d2"),
        (f"{'a' * 48}-7663d0d2-x2k4p", "a" * 48, "7663d0d2"),
        (f"{'a' * 49}-7663d0d2x2k4p", "a" * 49, "7663d0d2"),
        ("model-20260115-7d9f8b6c5d-x2k4p", "model-20260115", "7d9f8b6c5d"),
        ("llm-serve-b7kq2-gpu-group-worker-x2k4p", "llm-serve", "b7kq2"),
        ("llm-serve-b7kq2-head-x2k4p", "llm-serve", "b7kq2"),
        ("llm-serve-b7kq2-head", "llm-serve", "b7kq2"),
        ("llm-serve-raycluster-b7kq2-worker-gpu-group-x2k4p", "llm-serve", "b7kq2"),
        ("by-hand-gpu-worker-x2k4p", "by-hand-gpu-worker", None),
        ("nightly-eval-29554560-b7kq2", "nightly-eval", None),
        ("train-20270115-b7kq2", "train-20270115", None),
        ("train-llama70b-x2k4p", "train-llama70b", None),
        ("pretrain-worker-12", "pretrain", None),
        ("llama-3-0", "llama-3", None),
        ("vllm-mistral-serve", "vllm-mistral-serve", None),
        ("jupyter-alice", "jupyter-alice", None),
    ],
)
def test_a_pods_name_gives_its_workload(pod, workload, revision):
    assert workload_of_pod(pod) == (workload, revision)


def test_a_controllers_name_gives_its_own_owner():
    assert workload_of_controller("ReplicaSet", "chat-7d9f8b6c5d") == ("chat", "7d9f8b6c5d")
    assert workload_of_controller("ReplicaSet", "a-b-db6b6891-7d9f8b6c5d") == ("a-b", "db6b6891")
    assert workload_of_controller("RayCluster", "llm-b7kq2") == ("llm", "b7kq2")
    assert workload_of_controller("Job", "eval-29554560") == ("eval", None)
    assert workload_of_controller("Job", "eval-20270115") == ("eval-20270115", None)
    assert workload_of_controller("StatefulSet", "llama-3") == ("llama-3", None)
