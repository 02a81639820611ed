"""The installed daemon beside clients that misbehave. benchmarks/listener.py measures the same."""

import resource
import signal
import ssl
import time

import pytest
import trustme

from benchmarks import processes
from tests.standins.nvml import FakeDriver
from tests.standins.vllm import FakeVllm, steady
from tests.support.crowd import UNFINISHED_HEAD, Crowd
from tests.support.daemon import Daemon
from tests.support.files import block_reads
from tests.support.waiting import free_port, wait_until


def port(daemon):
    return int(daemon.url.rpartition(":")[2])


@pytest.fixture
def secure(tmp_path):
    """The demo behind TLS."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    pem = tmp_path / "pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(context)
    config = {"web": {"tls": {"cert_file": str(pem), "key_file": str(pem)}}}
    with Daemon(tmp_path, "--demo", config=config, ssl_context=context) as daemon:
        yield daemon


def test_unfinished_headers_are_not_kept(tmp_path):
    with Daemon(tmp_path, "--demo") as daemon, Crowd(port(daemon), 80, UNFINISHED_HEAD):
        assert daemon.status("/metrics") == 200
        assert processes.mebibytes([daemon.process.pid], "Rss") < 100


def test_silent_tls_clients_leave_most_descriptors_free(secure):
    pid = secure.process.pid
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (512, 512))
    lines = len(secure.logs())
    with Crowd(port(secure), 600):
        assert processes.descriptors(pid) < 256
        assert secure.status("/healthz") == 200
    assert [each for each in secure.logs()[lines:] if each["level"] == "error"] == []


def test_a_certificate_whose_read_blocks_holds_up_no_probe_and_no_stop(secure, tmp_path):
    block_reads(tmp_path / "pem")
    assert secure.status("/healthz") == 200
    assert secure.stop() == 0


@pytest.mark.parametrize("user", ["engine", "engine's CA", "cluster"])
def test_a_secret_whose_read_blocks_holds_up_no_probe_and_no_stop(tmp_path, user):
    token, url = tmp_path / "token", f"https://127.0.0.1:{free_port()}"
    block_reads(token)
    engine = {"url": url, "gpus": [0]}
    cluster = {"enabled": True, "node_name": "n", "namespace": "n", "api_server": url}
    cluster |= {"service_account_dir": str(tmp_path), "pod_resources_socket": None}
    config = {
        "engine": {"engines": [engine | {"bearer_token_file": str(token)}]},
        "engine's CA": {"engines": [engine | {"tls": {"ca_file": str(token)}}]},
        "cluster": {"kubernetes": cluster},
    }[user]
    with FakeDriver(tmp_path) as driver, Daemon(tmp_path, config=config, env=driver.env) as daemon:
        wait_until(lambda: "no answer within 3 s" in daemon.log_path.read_text(), "the cause")
        assert daemon.status("/healthz") == 200
        assert daemon.stop() == 0


def test_the_daemon_times_its_ticks_its_sources_and_its_reloads(tmp_path):
    def took(metrics, source):
        return metrics.value("source_read_duration_seconds", source=source) or 0

    with FakeDriver(tmp_path) as driver, FakeVllm(steady()) as engine:
        config = {"engines": [{"url": engine.url, "gpus": [0]}]}
        with Daemon(tmp_path, config=config, env=driver.env) as daemon:
            first = daemon.wait_for(lambda each: took(each, "engines"), "a scrape")
            driver.delay(0.2, "nvmlDeviceGetPowerUsage")
            daemon.process.send_signal(signal.SIGHUP)
            daemon.wait_for_log("config reloaded")
            slow = daemon.wait_for(lambda each: took(each, "nvml") >= 0.2, "a slow read")
    assert slow.value("tick_duration_seconds") >= 0.2
    assert not slow.series("source_read_duration_seconds", source="dcgm")
    loaded = "config_last_reload_success_timestamp_seconds"
    assert first.value(loaded) < slow.value(loaded) <= time.time()


def test_the_daemon_reports_its_own_process(tmp_path):
    with Daemon(tmp_path, "--demo") as daemon:
        values = {each.name: each.value for each in daemon.metrics().samples}
        resident_mib = processes.mebibytes([daemon.process.pid], "Rss")
    assert values["process_resident_memory_bytes"] / 2**20 == pytest.approx(resident_mib, rel=0.2)
    assert values["process_cpu_seconds_total"] > 0
    assert 0 < values["process_open_fds"] < values["process_max_fds"]
