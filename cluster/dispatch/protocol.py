"""The connection between a router and a pipeline's stage 0, and what travels on it.

It is a socket of our own. A Serve call costs milliseconds each way, may overtake another, and
cannot reach a replica that drains.
"""

import asyncio
import socket
from dataclasses import dataclass, field

import msgspec
from msgspec import Raw, Struct

from lorafleet.replicas.counters import Counters
from lorafleet.replicas.messages import Output, Residency

BEAT_SECONDS = 0.25
SILENCE_SECONDS = 15.0  # after which the other end is taken for dead
BUFFER = 1 << 20
_HEADER = 8


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    secret: bytes = field(repr=False)  # a router sends it first


class PipelineUpdate(Struct, omit_defaults=True):
    """All that happened since the last one. There is one at least every BEAT_SECONDS."""

    max_len: int
    others: int  # requests running or waiting, from the other routers
    outputs: list[Output] = []
    residency: Residency | None = None  # only when the slots have changed, and without `host`
    host: dict[str, bool] = {}  # adapters that entered or left the host cache
    counters: Counters | None = None  # with each beat
    loss: float | None = 0.0  # see SlotTable.loss
    stalled: bool = False
    draining: bool = False  # send it nothing new, and hang up when the rest is done


class Submit(Struct, tag=True, array_like=True):
    request_ids: list[str]
    requests: Raw  # decoded apart, so that a malformed one does not end the link


class Abort(Struct, tag=True, array_like=True):
    request_ids: list[str]


class Drop(Struct, tag=True, array_like=True):
    """Frees every copy of these adapters."""

    keys: list[str]


class Pin(Struct, tag=True, array_like=True):
    pinned: dict[str, bool]  # by adapter key


Command = Submit | Abort | Drop | Pin


def send(writer: asyncio.StreamWriter, message: PipelineUpdate | Command) -> None:
    body = msgspec.msgpack.encode(message)
    if not writer.is_closing():  # or else the reading side is about to learn of it
        writer.write(len(body).to_bytes(_HEADER) + body)


async def receive(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(_HEADER)))


def limit_silence(connection: socket.socket, seconds: float) -> None:
    """The kernel closes it when the peer has taken none of what waits for this long."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * seconds))
