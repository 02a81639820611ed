from hypothesis import given
from hypothesis import strategies as st

from gpu_regime.collectors.nvml import wire

MESSAGES = st.lists(st.dictionaries(st.text(), st.integers() | st.text(), max_size=3), max_size=4)


@given(MESSAGES, st.integers(1, 50))
def test_messages_arrive_whole_however_the_stream_is_cut(messages, size):
    stream = b"".join(map(wire.pack, messages))
    buffer, received = bytearray(), []
    for start in range(0, len(stream), size):
        buffer += stream[start : start + size]
        while (message := wire.unpack(buffer)) is not None:
            received.append(message)
    assert (received, buffer) == (messages, b"")
