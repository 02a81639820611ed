import asyncio
import threading

import pytest

from gpu_regime.core.errors import InputError
from gpu_regime.core.scalars import HttpUrl
from gpu_regime.server.config import reload
from gpu_regime.server.config.config_file import load
from gpu_regime.server.config.reload import Reloader
from gpu_regime.system.supervision import cancel
from tests.support.files import block_reads
from tests.support.waiting import eventually


@pytest.fixture
def path(tmp_path):
    (tmp_path / "config.yaml").write_text("window: 5s\n")
    return tmp_path / "config.yaml"


async def poll(reloader):
    return reloader.has_changed() and await reloader.reload()


async def test_an_unchanged_file_is_not_loaded_again(path):
    reloader = Reloader(str(path))
    assert [await poll(reloader) for _ in range(3)] == [False] * 3


async def test_a_file_caught_empty_in_mid_write_is_not_taken_for_all_defaults(path):
    reloader = Reloader(str(path))
    path.write_text("")
    assert not await poll(reloader)
    path.write_text("window: 20s\n")
    assert [await poll(reloader) for _ in range(3)] == [False, True, False]
    assert reloader.configuration.settings.window == 20


async def test_a_swapped_link_is_followed_as_kubernetes_updates_a_configmap(tmp_path, path):
    link, other = tmp_path / "link", tmp_path / "other"
    link.symlink_to(path)
    reloader = Reloader(str(link))
    other.write_text("window: 6s\n")
    link.unlink()
    link.symlink_to(other)
    assert [await poll(reloader), await poll(reloader)] == [False, True]
    assert reloader.configuration.settings.window == 6


@pytest.mark.parametrize("spoil", [lambda path: path.write_text("windw: 1s"), lambda p: p.unlink()])
async def test_a_bad_reload_keeps_the_old_settings_until_a_good_one(path, spoil):
    reloader = Reloader(str(path))
    spoil(path)
    assert not await reloader.reload()
    assert (reloader.successful, reloader.configuration.settings.window) == (False, 5)
    path.write_text("window: 7s")
    assert await reloader.reload()
    assert (reloader.successful, reloader.configuration.settings.window) == (True, 7)


async def test_keys_that_need_a_restart_keep_their_value_while_the_rest_change(path):
    reloader = Reloader(str(path))
    path.write_text("window: 7s\nstate_dir: /elsewhere")
    assert await reloader.reload()
    settings = reloader.configuration.settings
    assert (settings.window, settings.state_dir) == (7, "/var/lib/gpu-regime")


async def test_a_file_whose_read_blocks_is_a_failed_reload(path, monkeypatch):
    monkeypatch.setattr(reload, "_LOAD_SECONDS", 0.01)
    reloader = Reloader(str(path))
    loaded_at = reloader.loaded_at
    block_reads(path)
    assert not await reloader.reload()
    assert (reloader.successful, reloader.loaded_at) == (False, loaded_at)


async def test_a_stat_that_blocks_does_not_hold_the_event_loop(path, monkeypatch):
    reloader, mounted = Reloader(str(path)), threading.Event()
    monkeypatch.setattr(reload, "_LOAD_SECONDS", 0.01)
    monkeypatch.setattr(reload, "file_version", lambda _: mounted.wait(5))
    following = asyncio.create_task(reloader.follow(lambda: None))
    reloader.request()
    await eventually(lambda: not reloader.successful, "the failed reload")
    await cancel(following)
    mounted.set()


async def test_a_change_is_applied_with_no_request(path):
    path.write_text("interval: 200ms")
    reloader, applied = Reloader(str(path)), asyncio.Event()
    following = asyncio.create_task(reloader.follow(applied.set))
    path.write_text("window: 20s")
    await eventually(applied.is_set, "the reload")
    await cancel(following)
    assert reloader.configuration.settings.window == 20


def test_an_engine_in_the_file_and_one_on_the_command_line_are_not_mixed(tmp_path):
    (tmp_path / "c").write_text("\nengines: [{url: 'http://127.0.0.1:1', gpus: [0]}]")
    with pytest.raises(InputError, match="c:2: engines: cannot be used with --engine"):
        load(str(tmp_path / "c"), HttpUrl("http://127.0.0.1:2"))
