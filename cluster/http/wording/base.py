"""What every API's reply is made from, and what it must be able to do."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Protocol, TypeVar

import msgspec
from tokenizers import Tokenizer

from lorafleet.cluster.serving.generation import Generation, Piece
from lorafleet.cluster.text.output_parser import ExpectedOutput

SSE = "text/event-stream"
_Options = TypeVar("_Options")


class Wording(Protocol):
    """Writes one call's reply."""

    async def whole(self, generation: Generation) -> object:
        """Waits for the generation's end, and returns its reply as `json_reply` takes it."""

    def events(self, generation: Generation, pieces: AsyncIterator[Piece]) -> AsyncIterator[bytes]:
        """Yields server-sent events. The status has been sent, so a failure is an event too."""


# Takes the call's options, tokenizer and expectation, each choice's prompt, and the fingerprint.
MakeWording = Callable[[_Options, Tokenizer, ExpectedOutput, list[list[int]], str | None], Wording]


def event(body: object, name: str | None = None) -> bytes:
    """Returns a server-sent event in ASCII, since some clients also end a line at U+2028."""
    if not (data := msgspec.json.encode(body)).isascii():
        # One pass in C, since a text may have millions of runs to escape. It also escapes the
        # JSON's own backslashes and quotes, which are put back. JSON never holds a raw NUL.
        twice = json.dumps(data.decode())[1:-1].encode()
        data = twice.replace(b"\\\\", b"\0").replace(b'\\"', b'"').replace(b"\0", b"\\")
    return (f"event: {name}\n".encode() if name else b"") + b"data: %s\n\n" % data
