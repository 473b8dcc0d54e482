"""This module defines the link between a router and a pipeline's stage 0, and its messages.

The link is a socket of our own, because a Serve call costs milliseconds each way, may overtake
another, and cannot reach a replica that drains.
"""

import asyncio
import socket
from dataclasses import dataclass, field

import msgspec
from msgspec import Raw, Struct

from lorafleet.replicas.counters import Counters
from lorafleet.replicas.messages import Output, Residency, SlotChange

BEAT_SECONDS = 0.25
SILENCE_SECONDS = 15.0  # after which the other end is taken for dead
BUFFER = 1 << 20
FRAGMENT_BYTES = 1 << 18
_HEADER = 8


@dataclass(frozen=True)
class Address:
    """An address says where a pipeline's stage 0 listens."""

    host: str
    port: int
    secret: bytes = field(repr=False)  # a router sends it first


class PipelineUpdate(Struct, omit_defaults=True):
    """An update tells a router all that is new. One is sent at least every BEAT_SECONDS."""

    max_len: int
    others: int  # requests running or waiting, from the other routers
    outputs: list[Output] = []
    residency: Residency | None = None  # only in the first update, and without `host`
    host: dict[str, bool] = {}  # adapters that entered or left the host cache
    counters: Counters | None = None  # with each beat
    loss: float | None = 0.0  # see SlotTable.loss
    stalled: bool = False
    draining: bool = False  # send it nothing new, and hang up when the rest is done
    busy: set[str] | None = None  # with each beat: the tenants that have unfinished requests
    slots: list[SlotChange] = []  # since the last update, in order


class Submit(Struct, tag=True, array_like=True):
    """This command starts the requests of one call."""

    request_ids: list[str]
    requests: Raw  # decoded apart, so that a malformed one does not end the link
    repeated: list[list[str]] = []  # see submission.py
    upload: int | None = None  # whose blobs hold the requests instead, and then the pixels


class Fragment(Struct, tag=True, array_like=True):
    """This command adds to one blob of a large call, which comes in fragments before its Submit.

    Other calls' commands pass between the fragments, and so do not wait for all of it.
    """

    upload: int
    blob: int
    data: memoryview


class Discard(Struct, tag=True, array_like=True):
    """This command drops the fragments of a call that was aborted while they were sent."""

    upload: int


class Abort(Struct, tag=True, array_like=True):
    """This command ends requests that nobody waits for any more."""

    request_ids: list[str]


class Drop(Struct, tag=True, array_like=True):
    """This command frees every copy of the adapters with these adapter keys."""

    keys: list[str]


class Pin(Struct, tag=True, array_like=True):
    """This command says which adapters keep their slots while idle."""

    pinned: dict[str, bool]  # by adapter key


class Demote(Struct, tag=True, array_like=True):
    """This command names adapters that have lost their traffic, whose slots go first."""

    keys: list[str]


Command = Submit | Fragment | Discard | Abort | Drop | Pin | Demote


def send(writer: asyncio.StreamWriter, message: PipelineUpdate | Command) -> None:
    """Writes a message as its length and its MessagePack form, without waiting."""
    body = msgspec.msgpack.encode(message)
    if not writer.is_closing():  # or else the reading side is about to learn of it
        writer.write(len(body).to_bytes(_HEADER) + body)


async def receive(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(_HEADER)))


def limit_silence(connection: socket.socket, seconds: float) -> None:
    """Has the kernel close a connection whose peer takes none of its data for `seconds`."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * seconds))
