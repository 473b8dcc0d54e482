"""This module bounds what one connection can make uvicorn do before a request has a tenant.

uvicorn's fast parser keeps a request's head whatever its size, and runs Python code for each
header and each chunk of a body, all on the event loop.
"""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEAD_BYTES = 1 << 16  # the request line with its query, and the headers
HEADERS = 200
_FREE_CHUNKS, _LEAST_CHUNK_BYTES = 4096, 256  # past so many, they must have this size on average
_PIPELINED = 16


class BoundedConnection(HttpToolsProtocol):
    """This protocol answers 400 and hangs up when a request passes one of the limits."""

    _head_bytes = _chunks = _body_bytes = 0
    _in_body = False
    _fault: str | None = None

    def data_received(self, data: bytes) -> None:
        if self._in_body:
            before = self._body_bytes
            super().data_received(data)
            if self._in_body and self._body_bytes == before:  # such as an endless trailer
                self._head_bytes += len(data)
        else:
            head, rest = data[: (room := HEAD_BYTES - self._head_bytes)], data[room:]
            self._head_bytes += len(head)
            super().data_received(head)
            if rest and self._head_bytes < HEAD_BYTES and not self.transport.is_closing():
                return self.data_received(rest)
        if self._head_bytes >= HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"A request's URL and headers may have {HEAD_BYTES} bytes.")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._require(len(self.headers) < HEADERS, f"A request may have {HEADERS} headers.")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._require(len(self.pipeline) < _PIPELINED, "Too many requests are sent ahead.")
        self._in_body, self._head_bytes, self._chunks, self._body_bytes = True, 0, 0, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._chunks += 1
        self._body_bytes += len(body)
        self._head_bytes = 0
        enough = self._body_bytes >= (self._chunks - _FREE_CHUNKS) * _LEAST_CHUNK_BYTES
        self._require(enough, "The body comes in too many small chunks.")
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_body = False
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        super().send_400_response(self._fault or msg)

    def _require(self, condition: bool, fault: str) -> None:
        """An error in a callback stops the parser, and uvicorn then sends the 400."""
        if not condition:
            self._fault = fault
            raise ValueError(fault)
