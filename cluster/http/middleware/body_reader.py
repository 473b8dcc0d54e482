"""Reads what a request sends, within limits: JSON, a query, or files streamed to disk."""

import asyncio
from collections.abc import AsyncIterator
from typing import IO, TypeVar

from pydantic import BaseModel
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.common.turns import BODIES, in_thread, pause, room
from lorafleet.cluster.http.middleware.auth import Caller, fleet_of
from lorafleet.cluster.http.middleware.json_body import parse, validate
from lorafleet.registry import limits
from lorafleet.registry.errors import Refusal, brief
from lorafleet.registry.uploads.scratch import Scratch
from lorafleet.registry.uploads.sources import UploadedFiles

JSON_BYTES = 16 * limits.MIB
_SMALL_BYTES = 16 << 10  # of a body that is validated faster than a thread wakes
_QUERY_FIELDS = 64
_IDLE_SECONDS = 60
_RESERVE_STEP = 64 * limits.MIB  # when the length is not known beforehand
_HEADER_BYTES = 8192

_Model = TypeVar("_Model", bound=BaseModel)


async def _chunks(request: Request) -> AsyncIterator[bytes]:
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
    chunks, body = _chunks(request), bytearray()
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


async def receive_parts(request: Request, space: Scratch) -> UploadedFiles:
    """Streams the files of a multipart body into `space`.

    It reads on only once a chunk is written, so a fast sender waits and memory stays flat.
    """
    too_large = Refusal("too_large", f"An upload may have at most {limits.UPLOAD_BYTES} bytes.")
    reserved, received = int(request.headers.get("content-length", 0)), 0
    if reserved > limits.UPLOAD_BYTES:
        raise too_large
    await asyncio.to_thread(space.reserve, reserved)
    writer = _PartWriter(space)
    try:
        boundary = parse_options_header(request.headers["content-type"])[1].get(b"boundary")
        if not boundary:
            raise FormParserError("Content-Type names no boundary")
        parser = writer.parser(boundary)
        async for chunk in _chunks(request):
            if (received := received + len(chunk)) > limits.UPLOAD_BYTES:
                raise too_large
            if received > reserved:
                await asyncio.to_thread(space.reserve, _RESERVE_STEP)
                reserved += _RESERVE_STEP
            await in_thread(parser.write, chunk)
        if not writer.ended:
            raise FormParserError("it ends before its last boundary")
    except FormParserError as error:
        raise Refusal("invalid_adapter", f"The multipart body is damaged: {error}.") from error
    finally:
        writer.close_part()
    return UploadedFiles(writer.names)


class _PartWriter:
    """Writes each file of a multipart body to disk as the parser finds it.

    Files are numbered and their names kept apart, so a sender's name never becomes a path.
    """

    def __init__(self, space: Scratch) -> None:
        self.names: list[str] = []
        self.ended = False
        self._folder = space.folder("parts")
        self._headers = bytearray()
        self._file: IO[bytes] | None = None

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._add_header,
                "on_header_value": self._add_header,
                "on_header_end": lambda: self._add_header(b"\n", 0, 1),
                "on_headers_finished": self._open_part,
                "on_part_data": self._write,
                "on_part_end": self.close_part,
                "on_end": lambda: setattr(self, "ended", True),
            },
        )

    def close_part(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _add_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > _HEADER_BYTES:
            raise Refusal("too_large", f"A part's headers are over {_HEADER_BYTES} bytes long.")

    def _open_part(self) -> None:
        lines, self._headers = bytes(self._headers).split(b"\n"), bytearray()
        field = b"content-disposition"
        disposition = next((line for line in lines if line.lower().startswith(field)), field)
        options = parse_options_header(disposition[len(field) :])[1]
        if options.get(b"name") != b"files" or not options.get(b"filename"):
            name = brief(options.get(b"name", b"").decode(errors="replace"))
            message = f"The part {name} is not a file named `files`. Send each as -F files=@FILE."
            raise ApiError(400, "invalid_request", message)
        if len(self.names) >= limits.FILES:
            raise Refusal("too_large", f"More than {limits.FILES} files. Send only the adapter's.")
        self._file = (self._folder / str(len(self.names))).open("wb")
        self.names.append(options[b"filename"].decode(errors="replace"))

    def _write(self, data: bytes, start: int, end: int) -> None:
        assert self._file is not None
        self._file.write(memoryview(data)[start:end])
