"""Runs the commands of docs/start/tutorial.md as written, but for its two ports."""

import contextlib
import json
import math
import os
import re
import signal
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import yaml

from gpu_regime.server.node_report import Mode, NodeReport
from tests.support.components import GPU_REGIME, ROOT, program
from tests.support.daemon import Metrics
from tests.support.demo import demo_observations, snapshots
from tests.support.metrics_page import render
from tests.support.waiting import LIMIT_SECONDS, free_port, wait_until

BLOCKS = re.findall(
    r"```(sh|text)\n(.*?)```", (ROOT / "docs/start/tutorial.md").read_text(), re.DOTALL
)
SERVE, PROMETHEUS, QUERY, ALERT, STATUS, VERDICT, ROOFLINE, FLOOR = (text for _, text in BLOCKS)
_NUMBER = r"(?<![\w.])(\d+(?:\.\d+)?)(?=%| ms)"
_PAUSE_SECONDS = 2


def is_as_shown(output, shown):
    """`...` stands for anything. Shares and times may be off by the simulation's noise."""
    pieces = re.split(_NUMBER, " ".join(shown.split()))
    pattern = _NUMBER.join(re.escape(each).replace(r"\.\.\.", ".*?") for each in pieces[::2])
    found = re.search(pattern, " ".join(output.split()))
    return bool(found) and all(
        math.isclose(float(seen), float(told), rel_tol=0.1)
        for seen, told in zip(found.groups(), pieces[1::2], strict=True)
    )


class Shell:
    def __init__(self, folder):
        self._folder = folder
        self._ports = {"10940": str(free_port()), "9090": str(free_port())}
        self._env = os.environ | {
            "PATH": f"{Path(GPU_REGIME).parent}:{os.environ['PATH']}",
            "TMPDIR": str(folder),
            # For `status`, whose port is its default and so not written.
            "GPU_REGIME_LISTEN": f"127.0.0.1:{self._ports['10940']}",
        }

    def _start(self, script, output):
        script = re.sub("10940|9090", lambda port: self._ports[port[0]], script)
        return subprocess.Popen(
            ["bash", "-ec", script],
            cwd=ROOT,
            env=self._env,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    @contextlib.contextmanager
    def terminal(self, script):
        with self._start(script, None) as process:
            try:
                yield
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def run(self, script):
        """Its output, or None if it failed."""
        with self._start(script, subprocess.PIPE) as process:
            output = process.communicate(timeout=LIMIT_SECONDS)[0]
        print(output)  # noqa: T201 - pytest shows it with a failure
        return None if process.returncode else output

    def until(self, script, shown):
        def done():
            if is_as_shown(self.run(script) or "", shown):
                return True
            # Starting a process in a tight loop would starve the demo on a small machine.
            time.sleep(_PAUSE_SECONDS)
            return False

        wait_until(done, f"{script!r} to print what the tutorial shows", 2 * LIMIT_SECONDS)


def test_the_commands_lead_from_the_demo_to_latency_bound_and_no_quantising(tmp_path):
    program("prometheus")
    program("promtool")
    shell = Shell(tmp_path)
    with shell.terminal(SERVE), shell.terminal(PROMETHEUS):
        assert is_as_shown(shell.run(ROOFLINE), FLOOR)
        shell.until(STATUS, VERDICT)
        # The alert takes a quarter of an hour, so the next test has it in simulated time. Here it
        # is enough that Prometheus takes the query, and has put the demo through the rules.
        assert shell.run(QUERY) is not None
        shell.until(re.sub("ALERTS{.*}", "gpu:gpu_regime_owner:info", QUERY), 'workload="chat"')


def test_the_alert_is_pending_and_then_fires_when_the_tutorial_says(tmp_path):
    scrape_seconds, series = 30, defaultdict(dict)
    scrapes = snapshots(demo_observations(15 * 60 + 1))[::scrape_seconds]
    for number, snapshot in enumerate(scrapes):
        page, _ = render(NodeReport(Mode.DEMO, snapshot), "")
        for sample in Metrics(page.decode()).samples:
            labels = sample.labels | {"job": "gpu-regime", "instance": "demo"}
            pairs = ",".join(f"{name}={json.dumps(value)}" for name, value in labels.items())
            # promtool's clock starts at 0.
            shift = scrapes[0].wall_time if sample.name.endswith("sample_timestamp_seconds") else 0
            series[f"{sample.name}{{{pairs}}}"][number] = f"{sample.value - shift:f}"
    inputs = [
        {
            "series": name,
            "values": " ".join(
                values.get(at, "stale" if at - 1 in values else "_") for at in range(len(scrapes))
            ),
        }
        for name, values in series.items()
    ]
    query, firing = re.search("'(.+)'", QUERY)[1], re.search("{.+}", ALERT)[0]
    checks = [
        {"expr": query, "eval_time": at, "exp_samples": [{"labels": labels, "value": 1}]}
        for at, labels in (("5m", firing.replace("firing", "pending")), ("15m", firing))
    ]
    test = {"interval": f"{scrape_seconds}s", "input_series": inputs, "promql_expr_test": checks}
    rules = str(ROOT / re.search(r"\$PWD/([^\"]+)", PROMETHEUS)[1])
    suite = {"rule_files": [rules], "evaluation_interval": "30s", "tests": [test]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump(suite))
    command = [program("promtool"), "test", "rules", tmp_path / "test.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
