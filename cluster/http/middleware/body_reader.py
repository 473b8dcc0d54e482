"""Reads what a request sends, within limits: a JSON body, or a query."""

import asyncio
from collections.abc import AsyncIterator
from typing import TypeVar

from pydantic import BaseModel
from starlette.requests import Request

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.common.turns import BODIES, in_thread, pause, room
from lorafleet.cluster.http.middleware.auth import Caller, fleet_of
from lorafleet.cluster.http.middleware.json_body import parse, validate
from lorafleet.registry import limits

JSON_BYTES = 16 * limits.MIB
_SMALL_BYTES = 16 << 10  # of a body that is validated faster than a thread wakes
_QUERY_FIELDS = 64
_IDLE_SECONDS = 60

_Model = TypeVar("_Model", bound=BaseModel)


async def body_chunks(request: Request) -> AsyncIterator[bytes]:
    """Yields the body as it arrives, and gives up on a sender that has gone quiet."""
    stream = request.stream()
    while True:
        try:
            async with asyncio.timeout(_IDLE_SECONDS):
                chunk = await anext(stream, None)
        except TimeoutError:
            raise ApiError(
                408, "request_timeout", f"Nothing arrived for {_IDLE_SECONDS} s."
            ) from None
        if chunk is None:
            return
        yield chunk


async def read_json(request: Request, model: type[_Model]) -> _Model:
    """Returns the body as `model`, or raises a 4xx. An empty body stands for `{}`.

    A large body is not read until the call is admitted under its tenant's quota, and the tenant's
    other bodies have left room for it.
    """
    announced = int(request.headers.get("content-length", 0))
    if announced > JSON_BYTES:
        raise _too_large()
    chunks, body = body_chunks(request), bytearray()
    if announced <= _SMALL_BYTES and await _read(chunks, body, _SMALL_BYTES):
        return await in_thread(parse, bytes(body) or b"{}", model, quick=True)
    if isinstance(caller := request.scope.get("caller"), Caller):
        await fleet_of(request).enter(caller.tenant.id)
    async with room(BODIES) as hold:
        if not announced and not await _read(chunks, body, JSON_BYTES):
            raise _too_large()
        hold(announced or len(body))
    await _read(chunks, body, JSON_BYTES)
    return await in_thread(parse, body, model)


async def _read(chunks: AsyncIterator[bytes], body: bytearray, most: int) -> bool:
    """Adds to `body` until the request ends, or returns False once it has over `most` bytes."""
    async for chunk in chunks:
        body += chunk
        if len(body) > most:
            return False
        await pause()
    return True


def _too_large() -> ApiError:
    return ApiError(413, "too_large", f"A JSON body may have at most {JSON_BYTES} bytes.")


def read_query(request: Request, model: type[_Model]) -> _Model:
    """Returns the query as `model`, or raises a 400."""
    if request.scope["query_string"].count(b"&") >= _QUERY_FIELDS:
        raise ApiError(400, "invalid_request", f"A query may have {_QUERY_FIELDS} parameters.")
    if len(request.query_params.multi_items()) > len(request.query_params):
        raise ApiError(400, "invalid_request", "The query gives a parameter twice.")
    return validate(dict(request.query_params), model)
