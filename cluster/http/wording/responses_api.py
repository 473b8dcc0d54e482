"""Words a chat's answer as a response of OpenAI's Responses API."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator, Iterator

import msgspec
from pydantic_core import to_json
from tokenizers import Tokenizer

from lorafleet.cluster.common.errors import as_api_error
from lorafleet.cluster.http.middleware.json_reply import in_chunks
from lorafleet.cluster.http.wording.base import event
from lorafleet.cluster.http.wording.blocks import Block, Blocks, Change
from lorafleet.cluster.params.generation import ChatBody
from lorafleet.cluster.params.responses_api import ResponsesBody
from lorafleet.cluster.params.translated import Json
from lorafleet.cluster.serving.generation import Generation, Piece
from lorafleet.cluster.text.output_parser import ExpectedOutput

_ECHOED = {
    *("model", "instructions", "max_output_tokens", "temperature", "top_p", "tools", "tool_choice"),
    *("parallel_tool_calls", "text", "reasoning", "truncation", "metadata"),
}
# By a block's kind: its item's id prefix, and the name of the events about its text.
_NAMES = {
    "reasoning": ("rs", "reasoning_text"),
    "text": ("msg", "output_text"),
    "call": ("fc", "function_call_arguments"),
}


def echo_of(body: ResponsesBody) -> dict[str, msgspec.Raw]:
    """Returns what a response repeats of its request, encoded once, since that may be large."""
    fields = body.model_dump(include=_ECHOED, by_alias=True)
    return {
        name: msgspec.Raw(to_json(value, ensure_ascii=True, inf_nan_mode="null"))
        for name, value in fields.items()
    }


class ResponsesReply:
    """The reply of /v1/responses."""

    def __init__(
        self,
        echo: dict[str, msgspec.Raw],
        options: ChatBody,
        tokenizer: Tokenizer,
        expected: ExpectedOutput,
        prompts: list[list[int]],
        fingerprint: str | None,
    ) -> None:
        self._echo = echo
        self._blocks, self._numbers = Blocks(options, expected), itertools.count()
        self._head: Json = {"id": f"resp_{uuid.uuid4().hex}", "object": "response"}
        self._head |= {"created_at": int(time.time()), "store": False, "error": None}
        self._version = {"system_fingerprint": fingerprint} if fingerprint else {}
        self._head |= self._version

    async def whole(self, generation: Generation) -> Json:
        await self._blocks.read(generation.pieces())
        return self._ended(generation) | self._echo

    async def events(
        self, generation: Generation, pieces: AsyncIterator[Piece]
    ) -> AsyncIterator[bytes]:
        begun: Json = self._head | {"status": "in_progress", "output": [], "usage": None}
        for name in ("created", "in_progress"):
            async for chunk in self._event_with_echo(name, begun):
                yield chunk
        try:
            async for change in self._blocks.changes(pieces):
                yield b"".join(self._events_of(change))
            response = self._ended(generation)
        except Exception as error:  # noqa: BLE001 (the status is sent, so it becomes an event)
            found = as_api_error(error)
            cause = {"code": found.code, "message": str(found)}
            response = begun | {"status": "failed", "error": cause}
        async for chunk in self._event_with_echo(response["status"], response):
            yield chunk

    def _event_with_echo(self, name: str, response: Json) -> AsyncIterator[bytes]:
        """The echo may be many megabytes, so it is put into the event only as that is sent."""
        before, brace, after = self._event(name, response=response).partition(b'"response":{')
        blocks: list[bytes | memoryview] = [before, brace]
        for field, value in self._echo.items():
            blocks += f'"{field}":'.encode(), memoryview(value), b","
        return in_chunks([*blocks, after])

    def _ended(self, generation: Generation) -> Json:
        tally, finish = generation.tally, self._blocks.last.finish
        reason = "max_output_tokens" if finish == "length" else None
        return self._head | {
            "status": "completed" if finish == "stop" else "incomplete",
            "incomplete_details": None if finish == "stop" else {"reason": reason},
            "output": [self._item(block) for block in self._blocks.blocks],
            "usage": {
                "input_tokens": tally.prompt_tokens,
                "input_tokens_details": {"cached_tokens": tally.cached_tokens},
                "output_tokens": tally.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._blocks.reasoning_tokens},
                "total_tokens": tally.prompt_tokens + tally.completion_tokens,
            },
        }

    def _item(self, block: Block, done: bool = True) -> Json:
        cut = block is self._blocks.blocks[-1] and self._blocks.last.finish not in (None, "stop")
        status = "in_progress" if not done else "incomplete" if cut else "completed"
        item = {"id": f"{_NAMES[block.kind][0]}_{block.id}", "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        content = [_part(block)] * done
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _events_of(self, change: Change) -> Iterator[bytes]:
        what, block = change
        prefix, name = _NAMES[block.kind]
        place: Json = {"output_index": block.index, "item_id": f"{prefix}_{block.id}"}
        has_parts, whole = block.kind != "call", "arguments" if block.kind == "call" else "text"
        place |= {"content_index": 0} if has_parts else {}
        scores: Json = {"logprobs": []} if block.kind == "text" else {}
        if what == "open":
            item = self._item(block, done=False)
            yield self._event("output_item.added", output_index=block.index, item=item)
            if has_parts:
                yield self._event("content_part.added", **place, part=_part(block))
        elif what == "add":
            yield self._event(f"{name}.delta", **place, **scores, delta=block.pieces[-1])
        else:
            named = {} if has_parts else {"name": block.name}
            yield self._event(f"{name}.done", **place, **scores, **named, **{whole: block.text})
            if has_parts:
                yield self._event("content_part.done", **place, part=_part(block))
            yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _event(self, name: str, /, **fields: object) -> bytes:
        kind = f"response.{name}"
        head = {"type": kind, "sequence_number": next(self._numbers)}
        return event(head | fields | self._version, kind)


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
