"""Words a chat's answer as a message of Anthropic's Messages API."""

import uuid
from collections.abc import AsyncIterator, Iterator

import msgspec
from tokenizers import Tokenizer

from lorafleet.cluster.common.errors import as_api_error
from lorafleet.cluster.http.wording.base import event
from lorafleet.cluster.http.wording.blocks import Block, Blocks, Change, Kind
from lorafleet.cluster.params.generation import ChatBody
from lorafleet.cluster.params.translated import Json
from lorafleet.cluster.serving.generation import Generation, Piece
from lorafleet.cluster.text.output_parser import ExpectedOutput

# By a block's kind: the type of its deltas, and the field that has their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply:
    """The reply of /v1/messages."""

    def __init__(
        self,
        options: ChatBody,
        tokenizer: Tokenizer,
        expected: ExpectedOutput,
        prompts: list[list[int]],
        fingerprint: str | None,
    ) -> None:
        self._blocks, self._wanted = Blocks(options, expected), options.max_tokens
        self._head: Json = {"id": f"msg_{uuid.uuid4().hex}", "type": "message"}
        self._head |= {"role": "assistant", "model": options.model}
        self._version = {"system_fingerprint": fingerprint} if fingerprint else {}
        self._head |= self._version
        self._has_calls = False

    async def whole(self, generation: Generation) -> Json:
        content = [*map(self._content, await self._blocks.read(generation.pieces()))]
        ending = self._ending(generation)
        return self._head | {"content": iter(content), "usage": _usage(generation)} | ending

    async def events(
        self, generation: Generation, pieces: AsyncIterator[Piece]
    ) -> AsyncIterator[bytes]:
        begun: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield self._event(
            "message_start", message=self._head | begun | {"usage": _usage(generation)}
        )
        try:
            async for change in self._blocks.changes(pieces):
                yield b"".join(self._events_of(change))
        except Exception as error:  # noqa: BLE001 (the status is sent, so it becomes an event)
            yield event(as_api_error(error).anthropic_body, "error")
        else:
            yield self._event(
                "message_delta", delta=self._ending(generation), usage=_usage(generation)
            )
            yield self._event("message_stop")

    def _ending(self, generation: Generation) -> Json:
        last = self._blocks.last
        if isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        had_all = generation.tally.completion_tokens == self._wanted
        cut = "max_tokens" if had_all else "model_context_window_exceeded"
        reasons = {"length": cut, "abort": "pause_turn"}
        reason = reasons.get(last.finish or "", "tool_use" if self._has_calls else "end_turn")
        return {"stop_reason": reason, "stop_sequence": None}

    def _content(self, block: Block) -> Json:
        """Arguments that are no JSON object, as when they were cut short, are given as text."""
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        try:
            arguments = msgspec.json.decode(block.text or "{}", type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, RecursionError):
            return {"type": "text", "text": f"{block.name}({block.text}"}
        self._has_calls = True
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _events_of(self, change: Change) -> Iterator[bytes]:
        """A call is held back until it is whole, since clients would run it with what they have."""
        what, block = change
        if block.kind == "call" and what != "close":
            yield self._event("ping")
        elif what == "open":
            yield self._start(block, self._content(block))
        elif what == "add":
            yield self._delta(block, block.kind, block.pieces[-1])
        else:
            if block.kind == "call":
                yield from self._whole_call(block)
            yield self._event("content_block_stop", index=block.index)

    def _whole_call(self, block: Block) -> Iterator[bytes]:
        if (content := self._content(block))["type"] == "text":
            yield self._start(block, content | {"text": ""})
            yield self._delta(block, "text", content["text"])
        else:
            yield self._start(block, content | {"input": {}})
            yield self._delta(block, "call", block.text or "{}")

    def _start(self, block: Block, content: Json) -> bytes:
        return self._event("content_block_start", index=block.index, content_block=content)

    def _delta(self, block: Block, kind: Kind, text: str) -> bytes:
        name, field = _DELTAS[kind]
        delta = {"type": name, field: text}
        return self._event("content_block_delta", index=block.index, delta=delta)

    def _event(self, kind: str, **fields: object) -> bytes:
        return event({"type": kind} | fields | self._version, kind)


def _usage(generation: Generation) -> Json:
    tally = generation.tally
    return {
        "input_tokens": tally.prompt_tokens - tally.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": tally.cached_tokens,
        "output_tokens": tally.completion_tokens,
    }
