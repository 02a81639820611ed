"""The installed daemon beside the real vLLM. `make test-vllm` runs this, and nothing else does.

The driver is the stand-in. Its DRAM readings follow the step log, as truth.py assumes them.
"""

import contextlib
import json
import math
import os
import subprocess
import threading
import time

import pytest

from tests.standins import nvml
from tests.support.components import GPU_REGIME
from tests.support.daemon import Daemon
from tests.support.prometheus import Alertmanager, Prometheus, hurried_rules
from tests.vllm import clients, truth
from tests.vllm.real import RealVllm
from tests.vllm.scenarios import CHAT, LONG_RUNS, SCENARIOS, SERVERS, slower

pytestmark = pytest.mark.timeout(1200)

WARM_UP_SECONDS = 12
MEASURED_SECONDS = 30
# The daemon's counters trail the engine by this much, while they wait for late prompts.
LAG_SECONDS = 4
# A step is logged when it ends, so the stand-in GPU reads a second that ended this long ago.
GPU_LAG_SECONDS = 0.05
PACE = 10  # of the alert rules: five minutes become 30 s
EVER_LOW = 'max_over_time(ALERTS{alertname="GpuDecodeDramLow"}[1h])'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Gives the running server of a name. Only one runs at a time."""
    running, stack = {}, contextlib.ExitStack()

    def named(name):
        if name not in running:
            stack.close()
            running.clear()
            folder = tmp_path_factory.mktemp(name)
            running[name] = stack.enter_context(RealVllm(folder, SERVERS[name]))
        return running[name]

    with stack:
        yield named


@contextlib.contextmanager
def following(vllm, folder, reading=lambda second: second.gpu_dram):
    """The environment of a stand-in driver with one GPU for each rank, and a config for them."""
    stop = threading.Event()

    def follow(gpus):
        while not stop.wait(0.04):
            end = time.monotonic() - GPU_LAG_SECONDS
            for gpu, steps in zip(gpus, vllm.steps(end - 1.1, math.inf), strict=True):
                dram = reading(truth.between([steps], end - 1, end))
                gpu.set(**nvml.DECODE | {"dram": min(100, 100 * dram)})

    ranks = len(vllm.steps(0, 0))
    config = {"window": "30s", "engines": [{"url": vllm.url, "gpus": list(range(ranks))}]}
    with nvml.FakeDriver(folder, ranks) as driver:
        thread = threading.Thread(target=follow, args=(driver.gpus,))
        thread.start()
        try:
            yield driver.env, config
        finally:
            stop.set()
            thread.join()


@contextlib.contextmanager
def watched(vllm, folder, *reading):
    with (
        following(vllm, folder, *reading) as (env, config),
        Daemon(folder, config=config, env=env) as daemon,
    ):
        daemon.wait_for(lambda page: page.value("engine_up"), "the engine")
        yield daemon


def test_the_alert_is_silent_on_healthy_chat_and_fires_when_steps_slow_down(server, tmp_path):
    vllm = server("plain")
    vllm.set_costs({})
    slowdown = 1

    def reading(second):
        """Other work on this machine stretches the steps too, and must not count as a fault."""
        decode_seconds = second.busy_seconds - second.prefill_seconds
        return 0.75 / slowdown * decode_seconds + truth.PREFILL_DRAM_RATIO * second.prefill_seconds

    with contextlib.ExitStack() as running:
        running.enter_context(clients.running(vllm.port, CHAT))
        time.sleep(WARM_UP_SECONDS)
        daemon = running.enter_context(watched(vllm, tmp_path, reading))
        alertmanager = running.enter_context(Alertmanager(tmp_path / "alertmanager"))
        jobs, rules = {"gpus": [(daemon.url, {})]}, hurried_rules(PACE)
        prometheus = running.enter_context(
            Prometheus(tmp_path / "prometheus", jobs, rules, alertmanager=alertmanager)
        )
        time.sleep(20 * 60 / PACE)
        mean = "avg_over_time(gpu_regime_{}dram_active_ratio[1m])"
        of_gpu, of_decode = (prometheus.by("gpu", mean.format(x))["0"] for x in ("", "decode_"))
        print(f"\nhealthy: the GPU reads {of_gpu:.0%} and decode {of_decode:.0%}")
        assert of_gpu < 0.7 < of_decode
        assert not prometheus.query(EVER_LOW), "not even pending"

        slowdown = 4
        vllm.set_costs(slower(slowdown))
        slowed_at, alert = time.monotonic(), {"labels": {"alertname": None}}
        while alert["labels"]["alertname"] != "GpuDecodeDramLow":
            alert = alertmanager.received.get(timeout=30 * 60 / PACE)
            print(f"after {time.monotonic() - slowed_at:.0f} s: {alert['annotations']}")
        assert alert["status"] == "firing"
        assert not prometheus.failed_rules()


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_daemon_agrees_with_the_step_log(server, tmp_path, name):
    scenario = SCENARIOS[name]
    vllm = server(scenario.server)
    vllm.set_costs(scenario.costs)
    with clients.running(vllm.port, scenario.users):
        time.sleep(WARM_UP_SECONDS)
        with watched(vllm, tmp_path) as daemon:
            time.sleep(LAG_SECONDS + 1)
            first, start = daemon.metrics(), time.monotonic()
            time.sleep(MEASURED_SECONDS)
            last, end = daemon.metrics(), time.monotonic()
    steps = vllm.steps(start - LAG_SECONDS - 1, end + 1)

    def rise(metric):
        return (last.total(metric) - first.total(metric)) / len(steps)

    judged = rise("decode_seconds_total")
    measured = truth.Measured(
        rise("engine_busy_seconds_total"),
        judged,
        rise("engine_generated_tokens_total"),
        last.value("decode_batch_size", gpu=0),
        last.value("decode_step_duration_seconds", gpu=0),
        rise("decode_dram_active_seconds_total") / judged if judged else None,
    )
    actual = truth.between(steps, start - LAG_SECONDS, end - LAG_SECONDS)
    actual.tokens = truth.between(steps, start - 0.5, end - 0.5).tokens
    print(f"\n{truth.row(name, measured, actual)}")
    assert last.value("decode_observable", gpu=0) == 1
    truth.check(measured, actual, judged=scenario.judged)


@pytest.mark.parametrize(
    "name", [name for name in LONG_RUNS if len(LONG_RUNS[name].stretches) == 1]
)
def test_the_daemon_says_why_requests_queue(server, tmp_path, name):
    run = LONG_RUNS[name]
    vllm, ((seconds, costs),) = server(run.server), run.stretches
    vllm.set_costs(costs)
    with watched(vllm, tmp_path) as daemon, clients.running(vllm.port, [run.clients]):
        time.sleep(seconds)
        page = daemon.metrics()
    shown = [each.labels["advice"] for each in page.samples if "advice" in each.labels]
    queues = [advice.removeprefix("queue_") for advice in shown if advice.startswith("queue_")]
    assert queues == ([run.shortage] if run.shortage else [])


def recorded(vllm, path, users, costs):
    folder = path.with_suffix(".driver")
    folder.mkdir()
    # Steps of 40 ms, as of a large model, so that other work on this machine hardly moves them.
    vllm.set_costs(slower(4) | costs)
    with (
        clients.running(vllm.port, [clients.Users(users, 100, 400)]),
        following(vllm, folder, lambda second: 3.5 * second.gpu_dram) as (env, config),
    ):
        (folder / "config.yaml").write_text(json.dumps(config | {"state_dir": str(folder)}))
        time.sleep(WARM_UP_SECONDS)
        flags = ["--config", folder / "config.yaml", "--duration", f"{MEASURED_SECONDS}s"]
        subprocess.run([GPU_REGIME, "record", path, *flags], env=os.environ | env, check=True)
    return path


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "plain",
            [
                (16, {}, "same", []),
                (16, slower(4 * 1.3), "slower", ["gaps"]),
                (64, {}, "inconclusive", []),
            ],
        ),
        ("speculating", [(16, {"accept": 0.4}, "slower", ["fewer_tokens"])]),
    ],
    ids=["steps-and-users", "acceptance"],
)
def test_compare_tells_a_slowdown_from_more_users(server, tmp_path, name, changes):
    before = recorded(server(name), tmp_path / "before", 16, {})
    found = []
    for number, (users, costs, _, _) in enumerate(changes):
        after = recorded(server(name), tmp_path / f"after-{number}", users, costs)
        command = [GPU_REGIME, "compare", before, after, "--json"]
        result = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
        print(f"\n{users} users, {costs}: {result['verdict']}. {result['reason']}")
        found.append((users, costs, result["verdict"], result["causes"][:1]))
    assert found == changes
