"""Streams the files of a multipart upload to disk, taking room only for bytes that have come.

A length that is only announced holds no room, or a slow sender could keep the disk from others.
"""

from collections.abc import AsyncIterator
from typing import IO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.common.turns import in_thread
from lorafleet.cluster.http.middleware.body_reader import body_chunks
from lorafleet.registry import limits
from lorafleet.registry.errors import Refusal, brief
from lorafleet.registry.uploads.adapter_files import may_be_read
from lorafleet.registry.uploads.scratch import Scratch
from lorafleet.registry.uploads.sources import UploadedFiles

_RESERVE_STEP = 64 * limits.MIB  # the most that is reserved ahead
_HEADER_BYTES = 8192
_BLOCK_BYTES = 2 * limits.MIB


async def receive_parts(request: Request, space: Scratch) -> UploadedFiles:
    """Streams the files of a multipart body into `space`.

    It reads on only once a block is written, so a fast sender waits and memory stays flat.
    """
    too_large = Refusal("too_large", f"An upload may have at most {limits.UPLOAD_BYTES} bytes.")
    announced, received = int(request.headers.get("content-length", 0)), 0
    if announced > limits.UPLOAD_BYTES:
        raise too_large
    most = min(announced or limits.UPLOAD_BYTES, space.limit or limits.UPLOAD_BYTES)
    if announced:  # so that a sender hears of a full disk before it has sent gigabytes
        await in_thread(space.check_room, most)
    writer = _PartWriter(space, most)
    try:
        boundary = parse_options_header(request.headers["content-type"])[1].get(b"boundary")
        if not boundary:
            raise FormParserError("Content-Type names no boundary")
        parser = writer.parser(boundary)
        async for block in _blocks(request):
            if (received := received + sum(map(len, block))) > limits.UPLOAD_BYTES:
                raise too_large
            await in_thread(list, map(parser.write, block))
        if not writer.ended:
            raise FormParserError("it ends before its last boundary")
    except FormParserError as error:
        raise Refusal("invalid_adapter", f"The multipart body is damaged: {error}.") from error
    finally:
        writer.close_part()
    if writer.archive_lost:
        raise space.over_limit()
    return UploadedFiles(writer.names)


async def _blocks(request: Request) -> AsyncIterator[list[bytes]]:
    """Gathers the body's chunks, since each turn of a thread takes long in a busy router.

    Blocks grow with the body, so a fault near its start is still told at once.
    """
    chunks: list[bytes] = []
    held = passed = 0
    async for chunk in body_chunks(request):
        chunks.append(chunk)
        if (held := held + len(chunk)) >= min(passed // 8, _BLOCK_BYTES):
            yield chunks
            chunks, held, passed = [], 0, passed + held
    if chunks:
        yield chunks


class _PartWriter:
    """Writes each file of a multipart body to disk as the parser finds it.

    Files are numbered and their names kept apart, so a sender's name never becomes a path. One that
    nothing will read is left empty. So is the first, once it is clear that it is no lone archive.
    """

    def __init__(self, space: Scratch, most: int) -> None:
        self.names: list[str] = []
        self.ended = False
        self.archive_lost = False  # the only file so far outgrew the limit, and was emptied
        self._space, self._folder = space, space.folder("parts")
        self._most, self._held, self._reserved = most, 0, 0
        self._keeps = self._may_be_archive = False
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
        if self._may_be_archive:
            self._empty_first()
        name, first = options[b"filename"].decode(errors="replace"), not self.names
        self._keeps, self.archive_lost = first or may_be_read(name), False
        self._may_be_archive = first and not may_be_read(name)
        self._file = (self._folder / str(len(self.names))).open("wb")
        self.names.append(name)

    def _write(self, data: bytes, start: int, end: int) -> None:
        if not self._keeps:
            return
        if (needed := self._held + end - start) > self._most and self._may_be_archive:
            self.close_part()
            self._empty_first()
            self._keeps, self.archive_lost = False, True
            return
        assert self._file is not None
        if needed > self._reserved:
            ahead = min(max(needed, limits.MIB), _RESERVE_STEP)
            self._reserved = max(needed, min(self._held + ahead, self._most))
            self._space.reserve(self._reserved - self._held)
        self._held += self._file.write(memoryview(data)[start:end])

    def _empty_first(self) -> None:
        (self._folder / "0").write_bytes(b"")
        self._space.reserve(0)
        self._held = self._reserved = 0
