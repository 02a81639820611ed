"""List and watch against answers that a real API server cannot be made to give on demand."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from gpu_regime.collectors.kubernetes import api_server as client
from gpu_regime.collectors.kubernetes.api_server import Api
from gpu_regime.collectors.kubernetes.mirror import LONGEST_RETRY_SECONDS, Mirror
from gpu_regime.collectors.kubernetes.objects import Object
from gpu_regime.core.cluster import KubernetesSettings
from gpu_regime.system.clock import Clock
from tests.support.waiting import eventually


class HastyClock(Clock):
    def __init__(self):
        self.sleeps = []

    def monotonic(self):
        return 0.0

    async def sleep(self, seconds):
        self.sleeps.append(seconds)


def named(name, version):
    return {"metadata": {"name": name, "resourceVersion": version}}


def listing(version, *names):
    return json.dumps(named("", version) | {"items": [named(each, "1") for each in names]})


def events(*pairs):
    return "".join(json.dumps({"type": kind, "object": each}) + "\n" for kind, each in pairs)


class Played:
    """What a mirror asked for and came to, given these answers: each a body or a status."""

    def __init__(self, tmp_path):
        self.requests, self.faults, self.clock = [], [], HastyClock()
        self._folder = tmp_path

    async def __call__(self, *answers):
        over = asyncio.Event()

        async def answer(request):
            self.requests.append(request)
            if len(self.requests) > len(answers):
                await over.wait()
            each = answers[min(len(self.requests), len(answers)) - 1]
            if isinstance(each, int):
                return web.Response(status=each, headers={"Location": "/elsewhere"})
            return web.Response(text=each)

        (self._folder / "token").write_text("secret")
        async with RawTestServer(answer, host="127.0.0.1") as server:
            address = f"http://127.0.0.1:{server.port}"
            api = Api(KubernetesSettings(api_server=address, service_account_dir=str(self._folder)))
            mirror = Mirror(
                api, self.clock, Object, ["/v2", "/v1"], "a=b", lambda: self._note(mirror)
            )
            task = asyncio.create_task(mirror.run())
            await eventually(lambda: len(self.requests) > len(answers) or task.done(), "requests")
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
            over.set()
            await api.close()
        return sorted(name for _, name in mirror.objects)

    def asked(self):
        return [
            ("watch" if "watch" in each.query else "list", each.query["resourceVersion"])
            for each in self.requests
        ]

    def _note(self, mirror):
        if mirror.fault not in self.faults[-1:]:
            self.faults.append(mirror.fault)


@pytest.fixture
def play(tmp_path):
    return Played(tmp_path)


async def test_a_watch_goes_on_from_its_last_bookmark_without_a_new_list(play):
    changes = [
        ("ADDED", named("b", "6")),
        ("DELETED", named("a", "7")),
        ("BOOKMARK", named("", "9")),
    ]
    assert await play(listing("5", "a"), events(*changes)) == ["b"]
    assert play.asked() == [("list", "0"), ("watch", "5"), ("watch", "9")]
    assert {each.query["fieldSelector"] for each in play.requests} == {"a=b"}


@pytest.mark.parametrize("gone", [410, events(("ERROR", {"code": 410}))])
async def test_lost_history_is_mended_by_a_list_and_is_no_fault(play, gone):
    assert await play(listing("5", "a"), gone, listing("20", "b")) == ["b"]
    assert play.asked() == [("list", "0"), ("watch", "5"), ("list", "5"), ("watch", "20")]
    assert play.faults == [None]


async def test_a_server_restored_to_an_earlier_version_is_listed_afresh(play):
    assert await play(listing("50", "a"), 500, 504, listing("3", "b"), "") == ["b"]
    assert play.asked()[2:5] == [("list", "50"), ("list", "0"), ("watch", "3")]
    assert play.faults[-1] is None


async def test_retries_slow_down_to_a_limit_and_log_one_fault(play):
    await play(*[listing("5"), 429] * 8)
    assert play.faults == [None, "answered HTTP 429"]
    assert play.clock.sleeps[0] <= 1
    assert LONGEST_RETRY_SECONDS / 2 <= play.clock.sleeps[-1] <= LONGEST_RETRY_SECONDS


async def test_an_older_api_version_is_used_where_the_newest_is_not_served(play):
    assert await play(404, listing("5", "a")) == ["a"]
    assert [each.path for each in play.requests] == ["/v2", "/v1", "/v1"]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("<html>\n", "not the JSON"),
        ('{"type": 1}\n', "not the JSON"),
        ("x" * 999, "over the limit"),
    ],
    ids=["html", "wrong shape", "endless"],
)
async def test_nonsense_is_a_fault_and_loses_nothing(play, monkeypatch, answer, cause):
    monkeypatch.setattr(client, "LARGEST_REPLY_BYTES", 500)
    assert await play(listing("5", "a"), answer, answer) == ["a"]
    assert cause in play.faults[-1]


async def test_no_redirect_is_followed_and_no_token_goes_out_in_the_clear(play):
    await play(302)
    assert {(each.path, each.headers.get("Authorization")) for each in play.requests} == {
        ("/v2", None)
    }
