"""Asks the kubelet's pod-resources socket which containers hold GPUs."""

import asyncio
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from h2.exceptions import H2Error

from gpu_regime.collectors.kubernetes.objects import PodKey
from gpu_regime.system.http import FetchError, check_size

DRA_DRIVER = "gpu.nvidia.com"
ANSWER_SECONDS = 5.0
# Replies of 5.8 MB occur, from plugins that offer memory as thousands of devices.
LARGEST_REPLY_BYTES = 16 << 20
# Reading a reply larger than this could hold up a tick, so a thread does it.
_LARGEST_QUICK_REPLY_BYTES = 64 << 10
_LIST = "/v1.PodResourcesLister/List"
_MAY_HOLD_GPUS = re.compile(rb"GPU-|MIG-|nvidia")
# NVIDIA's plugin numbers the replicas of a shared device with ::N, and GKE's with /vgpuN.
_NVIDIA_ID = re.compile(r"((?:GPU|MIG)-[\w/-]{1,90})(?:::\d+)?", re.ASCII)
_GKE_ID = re.compile(r"nvidia(\d{1,4})(?:/gi(\d{1,4}))?(?:/vgpu\d+)?", re.ASCII)
_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_LONGEST_VARINT_BYTES = 10


class DeviceFile(NamedTuple):
    """GKE's name for a GPU: the N of /dev/nvidiaN, which need not be its index."""

    minor: int
    gpu_instance_id: int | None


class Claimed(NamedTuple):
    """DRA's name for a GPU, whose UUID is in a ResourceSlice."""

    pool: str
    name: str


DeviceName: TypeAlias = str | DeviceFile | Claimed
Holding: TypeAlias = dict[str, frozenset[DeviceName]]  # by container


class RawCodec(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message: bytes, message_type: Any) -> bytes:
        return message

    def decode(self, data: bytes, message_type: Any) -> bytes:
        return data


async def list_holdings(socket_path: str) -> dict[PodKey, Holding]:
    """Connects anew each time, since a kubelet that restarts makes a new socket."""
    channel = Channel(path=socket_path, codec=RawCodec())
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            reply = await UnaryUnaryMethod(channel, _LIST, bytes, bytes)(b"")
    except TimeoutError:
        raise FetchError(f"no answer within {ANSWER_SECONDS:g} s") from None
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise FetchError(f"cannot connect: {socket_path}: {cause}") from None
    except GRPCError as error:
        raise FetchError(f"answered {error.status.name}") from None
    # grpclib asserts that a reply is there and whole.
    except (StreamTerminatedError, ProtocolError, H2Error, AssertionError):
        raise FetchError("the connection broke") from None
    finally:
        channel.close()
    if len(reply) > _LARGEST_QUICK_REPLY_BYTES:
        return await asyncio.to_thread(parse_holdings, reply)
    return parse_holdings(reply)


def parse_holdings(reply: bytes) -> dict[PodKey, Holding]:
    """Field numbers are those of ListPodResourcesResponse in the kubelet's podresources/v1."""
    check_size(reply, LARGEST_REPLY_BYTES)
    holdings: dict[PodKey, Holding] = {}
    for pod in filter(_MAY_HOLD_GPUS.search, _repeated(memoryview(reply), 1)):
        name, namespace = _strings(pod, 1, 2)
        for container in _repeated(pod, 3):
            if held := frozenset(_devices(container)):
                holdings.setdefault((namespace, name), {})[_strings(container, 1)[0]] = held
    return holdings


def parse_device_id(device_id: str) -> DeviceName | None:
    """None for other devices. The resource name is no guide: nvidia.com/ has network cards too."""
    if match := _NVIDIA_ID.fullmatch(device_id):
        return match[1]
    if match := _GKE_ID.fullmatch(device_id):
        return DeviceFile(int(match[1]), int(match[2]) if match[2] else None)
    return None


def _devices(container: memoryview) -> Iterator[DeviceName]:
    for resource in _repeated(container, 2):
        for device_id in _repeated(resource, 2):
            if device := parse_device_id(str(device_id, "utf-8", "replace")):
                yield device
    for claim in _repeated(container, 5):
        for resource in _repeated(claim, 4):
            driver, pool, name = _strings(resource, 2, 3, 4)
            if driver == DRA_DRIVER:
                yield Claimed(pool, name)


def fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and content of each string or message in a protobuf. Numbers are left out."""
    position, end = 0, len(message)
    while position < end:
        tag, position = _varint(message, position)
        wire_type = tag & 7
        if wire_type == _VARINT:
            size, (_, position) = 0, _varint(message, position)
        elif wire_type == _LENGTH_DELIMITED:
            size, position = _varint(message, position)
        elif wire_type in (_FIXED64, _FIXED32):
            size = 8 if wire_type == _FIXED64 else 4
        else:
            raise FetchError("the reply is damaged: a field has an unknown wire type")
        if position + size > end:
            raise FetchError("the reply is damaged: a field runs past the end of its message")
        if wire_type == _LENGTH_DELIMITED:
            yield tag >> 3, message[position : position + size]
        position += size


def _repeated(message: memoryview, number: int) -> Iterator[memoryview]:
    return (content for found, content in fields(message) if found == number)


def _strings(message: memoryview, *numbers: int) -> list[str]:
    """Those fields as text. As in proto3, an absent one is empty and the last one counts."""
    found = dict(fields(message))
    return [str(found.get(number, b""), "utf-8", "replace") for number in numbers]


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[position : position + _LONGEST_VARINT_BYTES]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    raise FetchError("the reply is damaged: a number is cut short or too long")
