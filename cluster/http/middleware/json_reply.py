"""This module sends a JSON reply of any size, encoded a slice at a time in its tenant's turns."""

import itertools
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import dataclass

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from lorafleet.cluster.common.turns import pause

_CHUNK_BYTES = 1 << 17
_BATCH = 256  # items of a list that are encoded at once


@dataclass
class EncodedList:
    """This stands for a list whose items are JSON already, as blocks that form `A,B,C`."""

    blocks: Iterable[bytes | bytearray]


def encoded_list(items: Iterable[object]) -> EncodedList:
    """Returns a list of small items that are taken from `items` only as they are sent."""

    def blocks() -> Iterator[bytes]:
        rest, comma = iter(items), b""
        while batch := list(itertools.islice(rest, _BATCH)):
            yield comma + msgspec.json.encode(batch)[1:-1]
            comma = b","

    return EncodedList(blocks())


async def json_reply(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Returns a plain response if the body is short, and otherwise one that is sent in chunks.

    A list's items must be small. Give large ones as an iterator, which is taken item by item.
    """
    chunks = in_chunks(_encode(body))
    if len(first := await anext(chunks)) < _CHUNK_BYTES:
        await anext(chunks, None)
        return Response(first, status, headers, "application/json")

    async def whole() -> AsyncIterator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    return _Chunked(whole(), status, headers, "application/json")


class _Chunked(StreamingResponse):
    """This response is sent in the request's own task, whose steps are charged to the tenant."""

    async def __call__(self, scope: object, receive: object, send: Send) -> None:
        await self.stream_response(send)


async def in_chunks(blocks: Iterable[bytes | bytearray | memoryview]) -> AsyncIterator[bytes]:
    """Joins small blocks and cuts large ones, in the tenant's turns."""
    pending = bytearray()
    for count, block in enumerate(blocks, 1):
        if len(block) < 64 and count % 256:  # so that an ordinary reply costs little
            pending += block
            continue
        for start in range(0, len(block) + 1, _CHUNK_BYTES):
            pending += block[start : start + _CHUNK_BYTES]
            if len(pending) >= _CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
            await pause()
    yield bytes(pending)


def _encode(value: object) -> Iterator[bytes | bytearray | memoryview]:
    if isinstance(value, dict):
        yield b"{"
        for i, (name, item) in enumerate(value.items()):
            yield b"," * (i > 0) + msgspec.json.encode(str(name)) + b":"
            yield from _encode(item)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for i, item in enumerate(value):
            yield b"," * (i > 0)
            yield from _encode(item)
        yield b"]"
    elif isinstance(value, EncodedList):
        yield from itertools.chain([b"["], value.blocks, [b"]"])
    elif isinstance(value, list) and len(value) > _BATCH:
        yield from _encode(encoded_list(value))
    elif isinstance(value, msgspec.Raw):
        yield memoryview(value)
    else:
        yield msgspec.json.encode(value)
