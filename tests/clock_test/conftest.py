import pytest

from tests.support.clock_daemon import OFF, ON
from tests.support.daemon import Daemon
from tests.support.locked_driver import busy_driver


@pytest.fixture
def driver(tmp_path, monkeypatch):
    with busy_driver(tmp_path) as driver:
        yield driver.activate(monkeypatch)


@pytest.fixture
def gpu(driver):
    return driver.gpus[0]


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def serve(tmp_path, driver):
    def daemon(config=OFF | {"perturbation": ON}, **env):
        return Daemon(tmp_path, config=config, env=env)

    return daemon
