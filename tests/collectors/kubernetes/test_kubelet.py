import asyncio
import contextlib

import pytest
from grpclib.const import Status
from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.collectors.kubernetes import kubelet as client
from gpu_regime.collectors.kubernetes.kubelet import Claimed, fields, list_holdings, parse_holdings
from gpu_regime.system.http import FetchError
from tests.standins.kubelet import Claim, FakeKubelet, field, list_reply, varint
from tests.support.components import recordings

names = st.text(max_size=12)
uuids = st.from_regex(r"(GPU|MIG)-[0-9a-f]{4}", fullmatch=True)
containers = st.dictionaries(names, st.frozensets(uuids, min_size=1), min_size=1, max_size=3)
holdings = st.dictionaries(st.tuples(names, names), containers, max_size=3)
numbers = st.integers(1, 2**29 - 1)
numeric_fields = st.one_of(
    st.builds(lambda n, value: varint(n << 3) + varint(value), numbers, st.integers(0, 2**64 - 1)),
    st.builds(lambda n: varint(n << 3 | 1) + b"\xff" * 8, numbers),
    st.builds(lambda n: varint(n << 3 | 5) + b"\xff" * 4, numbers),
)


@pytest.fixture
def kubelet():
    with FakeKubelet() as running:
        yield running


@given(st.lists(st.tuples(numeric_fields, numbers, st.binary(max_size=200)), max_size=5))
def test_length_delimited_fields_are_found_among_any_others(parts):
    message = b"".join(other + field(number, content) for other, number, content in parts)
    found = [(number, bytes(content)) for number, content in fields(memoryview(message))]
    assert found == [(number, content) for _, number, content in parts]


@pytest.mark.parametrize(
    "message",
    [b"\x0a\x05ab", b"\x0a", b"\x08" + b"\x80" * 11, b"\x0b", b"\x09abc", b"\x0a\xff\xff"],
)
def test_a_damaged_message_is_refused(message):
    with pytest.raises(FetchError, match="damaged"):
        list(fields(memoryview(message)))


@given(holdings)
def test_any_holdings_are_read_back(pods):
    assert parse_holdings(list_reply(pods)) == pods


@given(st.integers(0, 200), st.integers(0, 4), st.binary(max_size=4))
def test_a_mangled_reply_is_read_or_refused_and_never_crashes(start, length, junk):
    reply = list_reply({("ml", "a"): {"main": ["GPU-1", "nvidia0/gi1", Claim("node", "gpu-0")]}})
    start %= len(reply)
    with contextlib.suppress(FetchError):
        assert len(parse_holdings(reply[:start] + junk + reply[start + length :])) <= 1


def test_only_gpus_count():
    other = ["0000:3b:00.0", Claim("node", "channel-0", "compute-domain.nvidia.com")]
    pods = {("ml", "a"): {"main": [*other, Claim("node", "gpu-0")], "nic": other}, ("ml", "b"): {}}
    assert parse_holdings(list_reply(pods)) == {("ml", "a"): {"main": {Claimed("node", "gpu-0")}}}


def test_a_reply_over_the_limit_is_refused():
    with pytest.raises(FetchError, match="over the limit"):
        parse_holdings(bytes(client.LARGEST_REPLY_BYTES + 1))


async def test_a_real_kubelets_reply_is_read(kubelet):
    kubelet.reply = (recordings("kubelet") / "List.bin").read_bytes()
    assert await list_holdings(kubelet.socket) == {
        ("ml", "trainer-0"): {"main": {"GPU-fake-1", "GPU-fake-2"}}
    }


async def test_a_reply_above_grpcs_usual_limit_is_read(kubelet):
    kubelet.hold("ml", "big", {"main": ["x" * 6000] * 1000 + ["GPU-1"]})
    assert await list_holdings(kubelet.socket) == {("ml", "big"): {"main": {"GPU-1"}}}


async def test_each_fault_has_its_cause_and_a_new_socket_is_found(kubelet, monkeypatch):
    async def fails(cause):
        with pytest.raises(FetchError, match=cause):
            await list_holdings(kubelet.socket)

    kubelet.reply = b"\x0a\x7fGPU-"
    await fails("the reply is damaged")
    kubelet.refusal = Status.RESOURCE_EXHAUSTED
    await fails("answered RESOURCE_EXHAUSTED")
    kubelet.silent = True
    with monkeypatch.context() as patch:
        patch.setattr(client, "ANSWER_SECONDS", 0.1)
        await fails("no answer")
    # It waits for its connections to close, which needs this loop to run.
    await asyncio.to_thread(kubelet.stop)
    await fails("cannot connect")
    kubelet.reply, kubelet.refusal, kubelet.silent = None, None, False
    kubelet.start()
    assert await list_holdings(kubelet.socket) == {}
