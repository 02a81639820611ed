"""Asks the kubelet's pod-resources socket which containers hold GPUs."""

import asyncio
import os
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from h2.exceptions import H2Error

from gpu_regime.collectors.kubernetes import devices
from gpu_regime.collectors.kubernetes.objects import PodKey
from gpu_regime.collectors.kubernetes.protobuf import ProtobufError, repeated, strings, text

ANSWER_SECONDS = 5.0
# Replies of 5.8 MB occur, from plugins that offer memory as thousands of devices.
LARGEST_REPLY_BYTES = 16 << 20
# Reading a reply larger than this could hold up a tick, so a thread does it.
_LARGEST_QUICK_REPLY_BYTES = 64 << 10
_LIST = "/v1.PodResourcesLister/List"
_MAY_HOLD_GPUS = re.compile(rb"GPU-|MIG-|nvidia")

Holding: TypeAlias = dict[str, frozenset[devices.DeviceName]]  # by container


class KubeletError(Exception):
    """Its text is the same for as long as the fault is, so that it is logged once."""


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
        raise KubeletError(f"no answer within {ANSWER_SECONDS:g} s") from None
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise KubeletError(f"cannot connect: {socket_path}: {cause}") from None
    except GRPCError as error:
        raise KubeletError(f"answered {error.status.name}") from None
    # grpclib asserts that a reply is there and whole.
    except (StreamTerminatedError, ProtocolError, H2Error, AssertionError):
        raise KubeletError("the connection broke") from None
    finally:
        channel.close()
    if len(reply) > _LARGEST_QUICK_REPLY_BYTES:
        return await asyncio.to_thread(parse_holdings, reply)
    return parse_holdings(reply)


def parse_holdings(reply: bytes) -> dict[PodKey, Holding]:
    """Field numbers are those of ListPodResourcesResponse in the kubelet's podresources/v1."""
    if len(reply) > LARGEST_REPLY_BYTES:
        raise KubeletError(f"the reply is over the limit of {LARGEST_REPLY_BYTES >> 20} MiB")
    holdings: dict[PodKey, Holding] = {}
    try:
        for pod in repeated(memoryview(reply), 1):
            if not _MAY_HOLD_GPUS.search(pod):
                continue
            name, namespace = strings(pod, 1, 2)
            for container in repeated(pod, 3):
                if held := frozenset(_devices(container)):
                    holdings.setdefault((namespace, name), {})[strings(container, 1)[0]] = held
    except ProtobufError as error:
        raise KubeletError(f"the reply is damaged: {error}") from None
    return holdings


def _devices(container: memoryview) -> Iterator[devices.DeviceName]:
    for resource in repeated(container, 2):
        for device_id in repeated(resource, 2):
            if device := devices.parse_device_id(text(device_id)):
                yield device
    for claim in repeated(container, 5):
        for resource in repeated(claim, 4):
            driver, pool, name = strings(resource, 2, 3, 4)
            if driver == devices.DRA_DRIVER:
                yield devices.Claimed(pool, name)
