"""Sends series to Prometheus by its remote-write protocol, quickly enough for a large fleet."""

import struct
from typing import NamedTuple

import numpy as np

SERIES_IN_A_REQUEST = 2000
STALE_NAN_BITS = 0x7FF0000000000002
NOISE = np.random.default_rng(0)


class Series(NamedTuple):
    labels: bytes  # as protobuf
    value: float
    rate: float


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, body):
    return bytes([number << 3 | 2]) + varint(len(body)) + body


def as_snappy(body):
    """Snappy's form for "all of this is one literal"."""
    return varint(len(body)) + b"\xfc" + struct.pack("<I", len(body) - 1) + body


def series(labels, value, rate=0.0):
    pairs = (field(1, k.encode()) + field(2, v.encode()) for k, v in sorted(labels.items()) if v)
    return Series(b"".join(field(1, pair) for pair in pairs), value, rate)


def stale_marker(labels, at):
    sample = b"\x09" + struct.pack("<Q", STALE_NAN_BITS) + b"\x10" + varint(1000 * at)
    return field(1, series(labels, 0).labels + field(2, sample))


def write(prometheus, some, times, origin):
    """Measurements get 1% of noise, since constants would compress and decode too well."""
    cells = np.zeros((SERIES_IN_A_REQUEST, len(times)), [("a", "S3"), ("v", "<f8"), ("t", "V7")])
    cells["a"] = b"\x12\x10\x09"
    cells["t"] = [b"\x10" + varint(int(each) * 1000) for each in times]
    for start in range(0, len(some), SERIES_IN_A_REQUEST):
        batch = some[start : start + SERIES_IN_A_REQUEST]
        value = np.array([each.value for each in batch])[:, None]
        rate = np.array([each.rate for each in batch])[:, None]
        noise = 0.01 * NOISE.random((len(batch), len(times)))
        gauge = value * (1 - noise * ((value % 1 != 0) & (value != 0.7) & (value < 1e9)))
        counter = value + rate * (times - origin + noise)
        cells["v"][: len(batch)] = np.where(rate > 0, counter, gauge).round(6)
        body = b"".join(field(1, one.labels + cells[n].tobytes()) for n, one in enumerate(batch))
        prometheus.post("api/v1/write", as_snappy(body))
