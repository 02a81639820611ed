import pytest

from gpu_regime.daemon.reload import Reloader


@pytest.fixture
def path(tmp_path):
    (tmp_path / "config.yaml").write_text("window: 5s\n")
    return tmp_path / "config.yaml"


def test_an_unchanged_file_is_not_loaded_again(path):
    reloader = Reloader(str(path))
    assert [reloader.poll() for _ in range(3)] == [False] * 3


def test_a_file_caught_empty_in_mid_write_is_not_taken_for_all_defaults(path):
    reloader = Reloader(str(path))
    path.write_text("")
    assert not reloader.poll()
    path.write_text("window: 20s\n")
    assert [reloader.poll() for _ in range(3)] == [False, True, False]
    assert reloader.configuration.settings.window == 20


def test_a_swapped_link_is_followed_as_kubernetes_updates_a_configmap(tmp_path, path):
    link, other = tmp_path / "link", tmp_path / "other"
    link.symlink_to(path)
    reloader = Reloader(str(link))
    other.write_text("window: 6s\n")
    link.unlink()
    link.symlink_to(other)
    assert [reloader.poll(), reloader.poll()] == [False, True]
    assert reloader.configuration.settings.window == 6


@pytest.mark.parametrize("spoil", [lambda path: path.write_text("windw: 1s"), lambda p: p.unlink()])
def test_a_bad_reload_keeps_the_old_settings_until_a_good_one(path, spoil):
    reloader = Reloader(str(path))
    spoil(path)
    assert not reloader.reload()
    assert (reloader.successful, reloader.configuration.settings.window) == (False, 5)
    path.write_text("window: 7s")
    assert reloader.reload()
    assert (reloader.successful, reloader.configuration.settings.window) == (True, 7)


def test_keys_that_need_a_restart_keep_their_value_while_the_rest_change(path):
    reloader = Reloader(str(path))
    path.write_text("window: 7s\nstate_dir: /elsewhere")
    assert reloader.reload()
    settings = reloader.configuration.settings
    assert (settings.window, settings.state_dir) == (7, "/var/lib/gpu-regime")
