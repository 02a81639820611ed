"""`serve` beside one engine, with no config file, and what it loads to do so."""

import re
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

from tests.standins.nvml import DECODE, FakeDriver
from tests.standins.vllm import FakeVllm, steady
from tests.support.components import GPU_REGIME
from tests.support.daemon import Daemon
from tests.support.waiting import LIMIT_SECONDS

ONLY_FOR_OTHER_COMMANDS = {"rich", "pygments", "numpy", "jinja2"}


def test_the_engine_is_on_every_gpu_and_no_other_command_s_library_is_loaded(tmp_path):
    with FakeDriver(tmp_path, 2) as driver, FakeVllm(steady()) as engine:
        for gpu in driver.gpus:
            gpu.set(**DECODE)
        env = driver.env | {"PYTHONVERBOSE": "1"}
        with Daemon(tmp_path, "--engine", f"127.0.0.1:{engine.port}", env=env) as daemon:
            daemon.wait_for(
                lambda each: len(each.series("decode_dram_active_ratio")) == 2, "decode"
            )
            assert [daemon.status(path) for path in ("/", "/api/v1/gpus")] == [200, 200]
    assert_loads_only_its_own(daemon)


@pytest.mark.parametrize("mode", ["--demo", "--replay"])
def test_nor_is_one_loaded_without_a_gpu(tmp_path, mode):
    (tmp_path / "gpus.csv").write_text("gpu,gpu_util,mem_util\n" + "0,98,95\n" * 5)
    arguments = [mode, str(tmp_path / "gpus.csv")] if mode == "--replay" else [mode]
    with Daemon(tmp_path, *arguments, env={"PYTHONVERBOSE": "1"}) as daemon:
        daemon.wait_for(lambda each: each.total("gpu_up"), "a sample")
    assert_loads_only_its_own(daemon)


def test_an_engine_is_trusted_through_the_systems_cas_which_are_not_loaded_at_start(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    asked = threading.Event()

    class Engine(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.set()

    with FakeDriver(tmp_path) as driver, HTTPServer(("127.0.0.1", 0), Engine) as engine:
        engine.socket = context.wrap_socket(engine.socket, server_side=True)
        threading.Thread(target=engine.handle_request, daemon=True).start()
        env = driver.env | {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
        url = f"https://127.0.0.1:{engine.server_port}/metrics"
        with Daemon(tmp_path, "--engine", url, env=env):
            assert asked.wait(LIMIT_SECONDS)


def assert_loads_only_its_own(daemon):
    loaded = set(re.findall(r"^import '(\w+)", daemon.log_path.read_text(), re.MULTILINE))
    assert loaded & {"structlog", *ONLY_FOR_OTHER_COMMANDS} == {"structlog"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--engine", "ftp://127.0.0.1"], "is not a URL"),
        (["--engine", "user:secret@127.0.0.1:1"], "must not hold credentials"),
        (["--engine", "127.0.0.1:1", "--demo"], "cannot be used with --demo"),
    ],
)
def test_bad_usage_is_refused(tmp_path, arguments, message):
    (tmp_path / "config").write_text(f"state_dir: {tmp_path}")
    command = [GPU_REGIME, "serve", "--config", tmp_path / "config", *arguments]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=LIMIT_SECONDS, check=False
    )
    assert (done.returncode, message in done.stderr) == (2, True)
    assert "secret" not in done.stdout + done.stderr
