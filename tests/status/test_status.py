import json
import os
import pty
import re
import select
import signal
import socket
import subprocess
import termios

import pytest
import trustme
import yaml
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpu_regime.cli import main
from gpu_regime.core.engines import ClientTls
from gpu_regime.core.errors import InputError
from gpu_regime.core.scalars import ListenAddress
from gpu_regime.core.settings import ServerTls, WebSettings
from gpu_regime.core.traffic import Shortage
from gpu_regime.server.web import api
from gpu_regime.status import client
from tests.standins.dcgm import FakeDcgm
from tests.support import reports
from tests.support.components import GPU_REGIME
from tests.support.queued_node import queueing
from tests.support.reports import Served
from tests.support.waiting import LIMIT_SECONDS, wait_until


def status(*arguments, **env):
    env = {"COLUMNS": "120", "GPU_REGIME_CONFIG": None, "GPU_REGIME_LISTEN": None} | env
    return CliRunner().invoke(main, ["status", *map(str, arguments)], env=env)


def shown(report, *arguments, **env):
    with Served(report) as served:
        result = status("--url", served.url, *arguments, **env)
    assert result.exit_code == 0, result.output
    return result.stdout


def prose(text):
    return " ".join(text.split())


def test_it_shows_every_gpu_and_tells_the_regressed_one_in_full():
    text = shown(reports.demo())
    assert "every figure is simulated" in text
    assert "WARNING GPU 1: Decode dram% is 18%, under its threshold of 70%." in text
    assert re.search(
        r"\n1 ! +inference/support-bot +latency +high +0.8% +18% +2\d\.\d ms +18% < 70% +M+L+\n",
        text,
    )
    assert re.search(r"\n7 +search/ranker +latency +low +- +~2% +- +- +L+\n", text)
    assert text.count("Will not help") == 1
    assert "Will not help - A GPU with twice the arithmetic rate" in prose(text)
    assert "should be memory-bound, but the counters say latency-bound" in prose(text)
    assert text.endswith("Needs attention: GPU 1.\n")
    assert "\x1b" not in text


def test_one_gpu_can_be_asked_for_by_index_or_uuid():
    text = prose(shown(reports.after_clock_test(), "--gpu", "0", TZ="UTC"))
    assert "support-bot" not in text
    for words in ("Quantise the weights", "against a ridge of 295", reports.RESULT.reason):
        assert words in text
    assert "The clock test's next window opens" in text
    node = json.loads(shown(reports.troubled(), "--json", "--gpu", "GPU-a", "--gpu", "2"))
    assert [gpu["gpu"] for gpu in node["gpus"]] == [0, 0, 0, 2]


def test_the_worst_warning_comes_first_with_its_pod_its_past_and_what_to_try():
    report = reports.demo(110)
    hot = report.snapshot.gpus[4].sample
    text = prose(shown(reports.with_gpu(report, 4, sample=replace(hot, sm_clock_mhz=300))))
    top = text.partition("WORKLOAD")[0]
    assert top.index("GPU 4: Its clock is held down to 300 of 1980") < top.index("GPU 1: Decode")
    assert "(no --enforce-eager). Pod: inference/support-bot-v2 Since " in top
    assert re.search(
        r"\(79 s\). Before, on v1: 6.* ms a token, batch 8, .* dram% 79%. Now, on v2", top
    )
    assert "NVLink 1.50 GB/s in" in text
    assert text.endswith("Needs attention: GPU 4, 1.")


def test_a_lock_and_the_reason_for_no_test_are_told():
    assert "No GPU is locked by a clock test." in shown(reports.demo())
    text = prose(shown(reports.after_clock_test()))
    assert "GPU 2 is locked at 1485 MHz by a clock test." in text.partition("WORKLOAD")[0]
    for words in ("chat-prefill paused", "Before the lock: ", "left out of the test: pod ml/chat"):
        assert words in text


def test_an_estimate_comes_with_what_was_measured_and_why_confidence_is_low():
    text = prose(shown(reports.demo(), "--gpu", "7"))
    assert "memory utilisation, which was last measured at 2%" in text
    assert "Low confidence The label rests on an estimate" in text


@pytest.mark.parametrize(
    ("ratio", "threshold", "cell"),
    [(0.798, 0.8, "79.8% < 80%"), (0.79999, 0.8, "79.9% < 80%"), (0.726, 0.727, "72.6% < 72.7%")],
)
def test_a_figure_near_its_threshold_does_not_contradict_itself(ratio, threshold, cell):
    assert cell in shown(reports.near_threshold(ratio, threshold))


def test_long_names_are_shown_to_their_end():
    rows = shown(reports.with_long_names(), COLUMNS="80").partition("WORKLOAD")[2].split("\n\n")[0]
    names = "".join(line[5:].split(" ")[0] for line in rows.splitlines())
    assert "europe-west4-canary" in names
    assert "europe-west4-stable" in names


def test_a_queue_comes_first_with_its_flag_and_the_latency_that_users_get():
    text = prose(shown(queueing(Shortage.BATCH_LIMIT), "--gpu", "0"))
    top = text.partition("WORKLOAD")[0]
    assert "WARNING GPU 0: At the batch limit" in top
    assert "Try first: Raise the batch limit (--max-num-seqs)." in top
    assert text.index("72.0 ms between tokens") < text.index("A decode-only step takes")


def test_steps_that_beat_their_floor_are_shown_beside_it():
    report = reports.demo()
    figures = {"step_seconds": 0.002, "floor_step_seconds": 0.005, "step_over_floor": None}
    roofline = replace(report.snapshot.gpus[1].roofline, **figures)
    text = prose(shown(reports.with_gpu(report, 1, roofline=roofline)))
    assert "A decode-only step takes 2.00 ms; its floor is 5.00 ms." in text


def test_that_the_clock_test_is_off_is_said_once():
    assert shown(reports.demo(), "--gpu", "1").count("The clock test is off.") == 1


def test_an_unknown_gpu_is_refused_with_those_there_are():
    with Served(reports.troubled()) as served:
        result = status("--url", served.url, "--gpu", "9")
    assert result.exit_code == 2
    assert "no such GPU; this node has 0, 0/1, 0/2, 1, 2" in result.stderr


def test_json_is_the_apis_document():
    assert json.loads(shown(reports.demo(), "--json")) == json.loads(api.render(reports.demo()))


def test_faults_come_first_and_absent_figures_are_dashes():
    text = shown(reports.troubled())
    assert text.count("FAULT") == 3
    assert re.search(r"\n0/2 ! +- +unknown +low +- +- +-", text)
    assert re.search(r"\n1 ! +- +no answer +- +- +- +-\n", text)
    assert "libnvidia-ml.so.1 was not found" in shown(reports.no_driver(), "--gpu", "0")


@pytest.mark.parametrize("width", [30, 45, 60, 80])
def test_it_fits_a_narrow_terminal_and_keeps_regime_and_decode(width):
    text = shown(reports.named("long" * 50), COLUMNS=str(width))
    assert max(map(len, text.splitlines())) <= width
    assert re.search(r"latency .*18% < 70%", text)


@pytest.mark.parametrize("arguments", [(), ("--json",)])
def test_names_cannot_act_on_the_terminal(arguments):
    text = shown(reports.named(reports.MARKUP + "\nFAULT"), *arguments)
    assert "<img src=x" in text
    assert all(line.isprintable() for line in text.split("\n"))
    assert "\nFAULT" not in text


def test_with_no_daemon_it_says_where_it_looked():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        results = [status("--url", address, "--watch"), status(GPU_REGIME_LISTEN=address)]
    for result in results:
        assert (result.exit_code, result.stdout) == (2, "")
        assert f"no answer from http://{address}/api/v1/gpus: Connection refused" in result.stderr
        assert "gpu-regime serve" in result.stderr


@pytest.mark.parametrize(
    ("code", "page", "words"),
    [
        (404, b"", "answered HTTP 404"),
        (200, b"<html>", "is not gpu-regime's"),
        (200, b'{"version": 2}', "is not gpu-regime's"),
        (200, b'{"version": 1, "gpus": [{}]}', "is not gpu-regime's"),
        (200, b'{"version": 1, "exporter_version": "0.2.0"}', "is from release 0.2.0, and this"),
        (200, b'{"mode": "\xff"}', "is not gpu-regime's"),
    ],
)
def test_another_server_is_named_as_such(code, page, words):
    with FakeDcgm() as other:
        other.status, other.page = code, page
        result = status("--url", other.url)
    assert result.exit_code == 2
    assert words in result.stderr


@pytest.mark.parametrize(
    "url", ["h:1", "http://h:1/", "http://h:1/metrics", "http://h:1/api/v1/gpus", "h:1/#gpu-1"]
)
def test_any_of_the_daemons_addresses_will_do(url):
    assert client.at_url(url, ClientTls()).url == "http://h:1/api/v1/gpus"


@given(st.text())
def test_any_url_is_taken_or_refused_cleanly(url):
    try:
        taken = client.at_url(url, ClientTls()).url
    except InputError:
        return
    assert taken.endswith("/api/v1/gpus")


def test_a_password_in_the_url_is_refused_and_not_repeated():
    with pytest.raises(InputError, match="credentials") as refusal:
        client.at_url("http://me:secret@h", ClientTls())
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("listen", "address"),
    [(":10940", "127.0.0.1:10940"), ("[::]:1", "127.0.0.1:1"), ("[::1]:2", "[::1]:2")],
)
def test_it_looks_where_the_config_listens(listen, address):
    daemon = client.on_this_node(WebSettings(ListenAddress(listen)), ClientTls())
    assert daemon.url == f"http://{address}/api/v1/gpus"


class Secret:
    """As cert-manager makes one: for a name that is not the loopback address."""

    def __init__(self, folder, name="gpu-regime", client_authority=None):
        folder.mkdir(exist_ok=True)
        self.folder, self.authority = folder, trustme.CA()
        issued = self.authority.issue_cert(name)
        issued.cert_chain_pems[0].write_to_path(folder / "crt")
        issued.private_key_pem.write_to_path(folder / "key")
        self.authority.cert_pem.write_to_path(folder / "ca")
        (client_authority or self.authority).cert_pem.write_to_path(folder / "clients")
        self.tls = ServerTls(*(str(folder / each) for each in ("crt", "key", "clients")))

    def config(self, served):
        tls = {name: getattr(self.tls, name) for name in self.tls.__struct_fields__}
        web = {"listen": f":{served.url.rpartition(':')[2]}", "tls": tls}
        (self.folder / "config.yaml").write_text(yaml.safe_dump({"web": web}))
        return str(self.folder / "config.yaml")


def test_in_the_pod_it_needs_no_flag_for_tls_with_client_certificates(tmp_path):
    secret = Secret(tmp_path)
    with Served(reports.demo(), tls=secret.tls) as served:
        assert "support-bot" in status(GPU_REGIME_CONFIG=secret.config(served)).stdout
        stranger = status(GPU_REGIME_CONFIG=Secret(tmp_path / "other").config(served))
    assert stranger.exit_code == 2
    assert "its certificate is not trusted" in stranger.stderr


def test_each_tls_failure_names_the_flag_that_mends_it(tmp_path):
    scrapers = trustme.CA()
    secret = Secret(tmp_path, "127.0.0.1", scrapers)
    scrapers.issue_cert("me").private_key_and_cert_chain_pem.write_to_path(tmp_path / "me")
    with Served(reports.demo(), tls=secret.tls) as served:
        trusting = ("--url", served.url, "--ca-file", tmp_path / "ca")
        assert "--ca-file" in status("--url", served.url).stderr
        assert "--cert-file" in status(*trusting).stderr
        assert "--cert-file" in status("--config", secret.config(served)).stderr
        assert "try https://" in status("--url", served.url.replace("https", "http")).stderr
        assert "No such file" in status(*trusting, "--cert-file", tmp_path / "none").stderr
        assert "not a usable" in status(*trusting, "--cert-file", tmp_path / "ca").stderr
        assert status(*trusting, "--cert-file", tmp_path / "me").exit_code == 0


class Terminal:
    def __init__(self, *arguments, **env):
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        inherited = {
            k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "LINES", "COLUMNS")
        }
        self.process = subprocess.Popen(
            [GPU_REGIME, "status", *arguments],
            stdout=theirs,
            env=inherited | {"TERM": "xterm"} | env,
        )
        self._theirs, self.text = theirs, ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)
        os.close(self._theirs)

    def until(self, words):
        """All that is printed from the last call up to these words."""

        def printed():
            while select.select([self._ours], [], [], 0)[0]:
                self.text += os.read(self._ours, 1 << 16).decode()
            return words in self.text

        wait_until(printed, repr(words))
        before, _, self.text = self.text.partition(words)
        return before


def test_a_watch_fits_the_screen_outlives_an_outage_and_puts_the_terminal_back():
    with Served(reports.demo()) as served, Terminal("--url", served.url, "--watch") as terminal:
        frame = terminal.until("more lines)")
        assert frame.count("\n") == 23
        assert "\x1b[35mlatency" in frame
        served.stop()
        terminal.until("NOT LIVE")
        assert "latency" not in terminal.until("NOT LIVE")
        served.start()
        terminal.until("support-bot")
        terminal.process.send_signal(signal.SIGTERM)
        terminal.until("\x1b[?1049l\x1b[?25h")
        assert terminal.process.wait(LIMIT_SECONDS) == 0


def test_no_color_is_obeyed():
    with Served(reports.demo()) as served, Terminal("--url", served.url, NO_COLOR="1") as terminal:
        assert not re.search(r"\x1b\[(\d;)?3\dm", terminal.until("Needs attention"))


def test_a_json_watch_gives_a_line_each_time_and_ends_quietly_with_its_pipe():
    with Served(reports.demo()) as served:
        command = [GPU_REGIME, "status", "--url", served.url, "--watch", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            line = process.stdout.readline()
            process.stdout.close()
            assert process.stderr.read() == b""
    assert json.loads(line)["mode"] == "demo"
