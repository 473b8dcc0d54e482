"""Cuts a chat's answer into blocks of reasoning, text and tool calls, as other APIs want it."""

import uuid
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Literal

from lorafleet.cluster.params.generation import ChatBody
from lorafleet.cluster.serving.generation import Piece
from lorafleet.cluster.text.output_parser import ExpectedOutput, OutputParser, ParsedOutput

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """One run of an answer. A call's text is its arguments."""

    index: int
    kind: Kind
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Change = tuple[Literal["open", "add", "close"], Block]  # `add` is of the block's last piece


class Blocks:
    """Follows one choice. At most one block is open, and each is closed before the next opens."""

    def __init__(self, options: ChatBody, expected: ExpectedOutput) -> None:
        self.blocks: list[Block] = []
        self.last = Piece(0)  # the one that says how the answer ended
        self.reasoning_tokens = 0  # up to the piece in which the reasoning ended
        self._parser = OutputParser(expected) if expected.markers else None
        self._form, self._shows_reasoning = expected.calls, options.include_reasoning

    async def changes(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[Change]:
        tokens = 0
        async for piece in pieces:
            self.last, parsed = piece, ParsedOutput(content=piece.text)
            tokens += len(piece.tokens)
            if self._parser:
                parsed = self._parser.add(piece.text, piece.finish is not None)
            if parsed.reasoning:
                self.reasoning_tokens = tokens
            for change in self._take(parsed):
                yield change
        if not self.blocks:
            for change in self._open("text"):
                yield change
        yield "close", self.blocks[-1]

    async def read(self, pieces: AsyncIterator[Piece]) -> list[Block]:
        async for _ in self.changes(pieces):
            pass
        return self.blocks

    def _take(self, parsed: ParsedOutput) -> Iterator[Change]:
        for call in parsed.calls:
            if call.name is None:  # the rest of the open one, which came before any text
                yield from self._add("call", call.arguments)
        yield from self._add("reasoning", parsed.reasoning if self._shows_reasoning else "")
        yield from self._add("text", parsed.content)
        for call in parsed.calls:
            if call.name is not None:
                assert self._form is not None
                yield from self._open("call", call.name, self._form.new_id())
                yield from self._add("call", call.arguments)

    def _add(self, kind: Kind, text: str) -> Iterator[Change]:
        if text:
            if not self.blocks or self.blocks[-1].kind != kind:
                yield from self._open(kind)
            self.blocks[-1].pieces.append(text)
            yield "add", self.blocks[-1]

    def _open(self, kind: Kind, name: str = "", call_id: str = "") -> Iterator[Change]:
        if self.blocks:
            yield "close", self.blocks[-1]
        self.blocks.append(Block(len(self.blocks), kind, name, call_id))
        yield "open", self.blocks[-1]
