"""Writes Prometheus's blocks directly, since billions of samples would take it an hour to ingest.

Series that have the same samples share their chunks. Prometheus decodes them for each series all
the same, but it has little to read from the disk. The format is in its tsdb/docs/format.
"""

import json
import struct
from collections import defaultdict
from functools import reduce

import numpy as np

from benchmarks.remote_write import varint

SAMPLES_IN_A_CHUNK = 120
# The same room for a series in every block, so that the blocks share their postings.
ENTRY_BYTES = 256
CRC_TABLE = [reduce(lambda x, _: x >> 1 ^ 0x82F63B78 * (x & 1), range(8), n) for n in range(256)]
ALL_ONES = 0xFFFFFFFF


def crc32c(data, state=ALL_ONES, table=CRC_TABLE):
    """Before its last inversion. With an array for a table, `state` may be an array too."""
    for byte in data:
        state = table[(state ^ byte) & 255] ^ state >> 8
    return state


def be32(number):
    return struct.pack(">I", number)


def checked(body):
    return body + be32(crc32c(body) ^ ALL_ONES)


def section(count, body):
    return be32(4 + len(body)) + checked(be32(count) + body)


def string(text):
    return varint(len(text)) + text.encode()


def chunk(milliseconds, values):
    """In the XOR encoding. The times must be evenly spaced, and there must be two or more."""
    words = values.astype(np.float64).view(np.uint64).tolist()
    head = struct.pack(">H", len(words)) + varint(2 * milliseconds[0]) + words[0].to_bytes(8)
    bits, leading, trailing = [], 64, 64
    for word, last in zip(words[1:], words, strict=False):
        # After the first interval, a zero bit says that the interval is as it was.
        bits.append("0" if bits else "")
        if not (change := word ^ last):
            bits.append("0")
            continue
        zeros = min(64 - change.bit_length(), 31), (change & -change).bit_length() - 1
        if zeros[0] >= leading and zeros[1] >= trailing:
            bits.append("10")
        else:
            leading, trailing = zeros
            bits.append(f"11{leading:05b}{(64 - leading - trailing) % 64:06b}")
        bits.append(f"{change >> trailing:0{64 - leading - trailing}b}")
    text = "".join(bits)
    text += "0" * (-len(text) % 8)
    body = head + varint(milliseconds[1] - milliseconds[0]) + int(text, 2).to_bytes(len(text) // 8)
    return varint(len(body)) + checked(b"\x01" + body)


class Blocks:
    """`series` is a list of (labels, key), and those with one key have the same samples."""

    def __init__(self, folder, series):
        self.folder = folder
        series = sorted((sorted(labels.items()), key) for labels, key in series)
        symbols = sorted({text for labels, _ in series for pair in labels for text in pair})
        number = {text: varint(n) for n, text in enumerate(symbols)}
        self.head = b"\xba\xaa\xd7\x00\x02" + section(len(symbols), b"".join(map(string, symbols)))
        self.head += bytes(-len(self.head) % 16)
        self.labels, self.rows_of, postings = [], defaultdict(list), defaultdict(list)
        for row, (labels, key) in enumerate(series):
            pairs = b"".join(number[name] + number[value] for name, value in labels)
            self.labels.append(varint(len(labels)) + pairs)
            self.rows_of[key].append(row)
            for pair in (("", ""), *labels):
                postings[pair].append((len(self.head) + row * ENTRY_BYTES) // 16)
        self.states = np.array([*map(crc32c, self.labels)])
        self.tail = self._postings(postings, len(self.head) + len(series) * ENTRY_BYTES)

    def _postings(self, postings, start):
        lists, places = bytearray(), []
        for (name, value), ids in sorted(postings.items()):
            places.append(b"\x02" + string(name) + string(value) + varint(start + len(lists)))
            lists += section(len(ids), np.array(ids, ">u4").tobytes())
        end = start + len(lists)
        contents = checked(struct.pack(">6Q", 5, len(self.head), start, end, start, end))
        return lists + section(len(places), b"".join(places)) + contents

    def write(self, times, values):
        """One block. `times` is a range of Unix times, and `values` has an array for each key."""
        stamps = range(1000 * times.start, 1000 * times.stop, 1000 * times.step)
        chunks, entries = bytearray(b"\x85\xbd\x40\xdd\x01\0\0\0"), [b""] * len(self.labels)
        for key, rows in self.rows_of.items():
            firsts = range(0, len(stamps), SAMPLES_IN_A_CHUNK)
            places, last, place = varint(len(firsts)), 0, 0
            for first in firsts:
                some = slice(first, first + SAMPLES_IN_A_CHUNK)
                start, end = stamps[some][0], stamps[some][-1]
                # A signed number is doubled: the first chunk's time, and each later one's place.
                places += varint(start - last if first else 2 * start) + varint(end - start)
                places += varint((len(chunks) - place) * (2 if first else 1))
                last, place = end, len(chunks)
                chunks += chunk(stamps[some], values[key][some])
            sums = crc32c(places, self.states[rows], np.array(CRC_TABLE)) ^ ALL_ONES
            for row, crc in zip(rows, sums.tolist(), strict=True):
                body = self.labels[row] + places
                entries[row] = (varint(len(body)) + body + be32(crc)).ljust(ENTRY_BYTES, b"\0")
        name = f"{times.start:026}"
        (block := self.folder / name).joinpath("chunks").mkdir(parents=True)
        (block / "chunks/000001").write_bytes(chunks)
        (block / "index").write_bytes(b"".join((self.head, *entries, self.tail)))
        about = {"ulid": name, "minTime": stamps.start, "maxTime": stamps.stop, "version": 1}
        (block / "meta.json").write_text(json.dumps(about))
