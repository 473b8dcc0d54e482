"""Writes the pieces of a generation as OpenAI's completions and chat completions."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import msgspec
from tokenizers import Tokenizer

from lorafleet.cluster.common.errors import ApiError, as_api_error
from lorafleet.cluster.common.turns import LOGPROBS, current_call, in_thread, pause
from lorafleet.cluster.http.middleware.json_reply import EncodedList
from lorafleet.cluster.http.wording.base import event
from lorafleet.cluster.params.generation import ChatBody, Options
from lorafleet.cluster.serving.generation import Generation, Piece
from lorafleet.cluster.text.detokenizer import token_bytes, token_text
from lorafleet.cluster.text.output_parser import ExpectedOutput, OutputParser, ToolCall
from lorafleet.cluster.text.tool_formats import CallFormat
from lorafleet.replicas.messages import Scored

LOWEST = -9999.0  # JSON has no -inf
_QUICK = 2000  # characters of an answer that are parsed faster than a thread wakes


class Reply(ABC):
    """Writes one call's reply: once if it is whole, or chunk by chunk if it is streamed.

    It remembers which choices have begun, because some fields go only into a choice's first chunk.
    """

    id_prefix: str
    kinds: tuple[str, str]  # whole, and streamed

    def __init__(
        self,
        options: Options,
        tokenizer: Tokenizer,
        expected: ExpectedOutput,
        prompts: list[list[int]],
        fingerprint: str | None = None,
    ) -> None:
        self._options, self._expected, self._prompts = options, expected, prompts
        self._text_of = cache(partial(token_text, tokenizer))
        self._bytes_of = cache(lambda token: list(token_bytes(tokenizer, token)))
        self._begun: set[int] = set()
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.kinds[options.stream],
            "created": int(time.time()),
            "model": options.model or options.lora_path,
        } | ({"system_fingerprint": fingerprint} if fingerprint else {})

    def body(self, pieces: list[Piece], usage: dict[str, object] | None) -> dict[str, Any]:
        """Returns a reply, or a stream's chunk, that has one choice for each piece."""
        body, scored = self._head | {"choices": [], "usage": usage}, self._options.alternatives
        body["choices"] = [
            self._choice(body, piece, None if scored is None else self._logprobs(piece))
            for piece in pieces
        ]
        return body

    async def whole(self, generation: Generation) -> dict[str, Any]:
        """Waits for the generation's end, and returns its reply as `json_reply` takes it.

        Scores are encoded as they come: as Python objects, millions would stall the collector.
        """
        wholes = [Piece(index) for index in range(len(self._prompts))]
        scores: defaultdict[int, dict[str, bytearray]] = defaultdict(dict)
        async for piece in generation.pieces():
            if self._options.alternatives is not None:
                self._keep_scores(piece, scores[piece.index], generation)
            piece.scores, piece.offsets = [], []
            wholes[piece.index].extend(piece)
        body, choices = self._head | {"choices": [], "usage": generation.usage()}, []
        for piece in wholes:
            own = {name: EncodedList([items]) for name, items in scores[piece.index].items()}
            quick = len(piece.text) < _QUICK
            choices.append(await in_thread(self._choice, body, piece, own or None, quick=quick))
        return body | {"choices": iter(choices)}

    async def events(
        self, generation: Generation, pieces: AsyncIterator[Piece]
    ) -> AsyncIterator[bytes]:
        """Yields a generation as server-sent events, ending with `[DONE]` even after a failure."""
        options, wanted = self._options, self._options.stream_options
        try:
            if isinstance(options, ChatBody) and options.n > 1:
                for index in range(options.n):  # the `openai` package needs them to begin in order
                    yield event(self.body([Piece(index)], None))
                    await pause()
            async for piece in pieces:
                usage = generation.usage() if wanted.continuous_usage_stats else None
                yield event(self.body([piece], usage))
            if wanted.include_usage:
                yield event(self.body([], generation.usage()))
        except Exception as error:  # noqa: BLE001 (the status is sent, so it becomes an event)
            yield event(as_api_error(error).body)
        yield b"data: [DONE]\n\n"

    def _keep_scores(
        self, piece: Piece, kept: dict[str, bytearray], generation: Generation
    ) -> None:
        call = current_call()
        for name, values in self._logprobs(piece).items():
            items, encoded = kept.setdefault(name, bytearray()), msgspec.json.encode(values)[1:-1]
            items += b"," + encoded if items and encoded else encoded
            call.hold(LOGPROBS, len(encoded))
        if call.tenant.held[LOGPROBS] > LOGPROBS.size:
            generation.tally.outcome = "reply_too_large"
            message = f"A tenant's calls may hold {LOGPROBS.size} {LOGPROBS.name}. Set stream."
            raise ApiError(400, "reply_too_large", message, "logprobs")

    def _choice(self, body: dict[str, Any], piece: Piece, logprobs: object) -> dict[str, Any]:
        choice = {
            "index": piece.index,
            "logprobs": logprobs,
            "finish_reason": piece.finish,
            "stop_reason": piece.stop_reason,
            **self._content(piece),
        }
        if self._options.return_token_ids:
            choice["token_ids"] = piece.tokens
            if piece.index not in self._begun:
                self._about_prompt(body, choice)["prompt_token_ids"] = self._prompts[piece.index]
        if piece.prompt_scores is not None:
            scores = self._prompt_logprobs(self._prompts[piece.index], piece.prompt_scores)
            self._about_prompt(body, choice)["prompt_logprobs"] = scores
        self._begun.add(piece.index)
        return choice

    def _about_prompt(self, body: dict[str, Any], choice: dict[str, Any]) -> dict[str, Any]:
        """Returns where the fields about a choice's prompt go. Most calls have only one prompt."""
        return body

    def _prompt_logprobs(self, prompt: list[int], scores: list[Scored]) -> Iterator[object]:
        """Yields vLLM's entry for each token: its own score first, and then the likeliest."""
        yield None
        for token, scored in zip(prompt[1:], scores, strict=True):
            top = scored.top[: self._options.prompt_logprobs]
            ranked = {token: (scored.logprob, scored.rank)}
            ranked |= {other: (logprob, rank) for rank, (other, logprob) in enumerate(top, 1)}
            entry = {
                own: {"logprob": max(lp, LOWEST), "rank": rank, "decoded_token": self._name(own)}
                for own, (lp, rank) in ranked.items()
            }
            yield msgspec.Raw(msgspec.json.encode(entry))

    def _name(self, token: int) -> str:
        if self._options.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._text_of(token)

    @abstractmethod
    def _content(self, piece: Piece) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> dict[str, Any]: ...


class CompletionReply(Reply):
    """The reply of /v1/completions."""

    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def _about_prompt(self, body: dict[str, Any], choice: dict[str, Any]) -> dict[str, Any]:
        return choice

    def _content(self, piece: Piece) -> dict[str, Any]:
        return {"text": piece.text}

    def _logprobs(self, piece: Piece) -> dict[str, Any]:
        tops: list[dict[str, float] | None] = []
        for token, scored in zip(piece.tokens, piece.scores, strict=True):
            top: dict[str, float] = {}
            likeliest = scored.top[: self._options.alternatives] if scored else []
            for candidate, logprob in [*likeliest, (token, scored.logprob)] if scored else ():
                top.setdefault(self._name(candidate), max(logprob, LOWEST))
            tops.append(top or None)
        return {
            "tokens": [self._name(token) for token in piece.tokens],
            "token_logprobs": [scored and max(scored.logprob, LOWEST) for scored in piece.scores],
            "top_logprobs": tops,
            "text_offset": piece.offsets,
        }


class ChatReply(Reply):
    """The reply of /v1/chat/completions, with reasoning and tool calls parsed out of the text."""

    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    _options: ChatBody

    @cached_property
    def _parsers(self) -> defaultdict[int, OutputParser] | None:
        """An output parser for each choice, or None if the text can hold nothing but content."""
        expected = self._expected
        if not self._options.separate_reasoning:
            expected = replace(expected, thinking=None)
        return defaultdict(lambda: OutputParser(expected)) if expected.markers else None

    def _content(self, piece: Piece) -> dict[str, Any]:
        message: dict[str, Any] = {} if piece.index in self._begun else {"role": "assistant"}
        content: dict[str, Any] = {"delta" if self._options.stream else "message": message}
        if self._parsers is None:
            message["content"] = piece.text
            return content
        parser, expected = self._parsers[piece.index], self._expected
        parsed = parser.add(piece.text, piece.finish is not None)
        may_call = expected.calls and piece.finish is None
        if parsed.content or not (parsed.reasoning or parser.calls or may_call):
            message["content"] = parsed.content
        elif not self._options.stream:
            message["content"] = None
        if parsed.reasoning and self._options.include_reasoning:
            message["reasoning_content"] = message["reasoning"] = parsed.reasoning
        if parsed.calls and expected.calls:
            message["tool_calls"] = [self._call(call, expected.calls) for call in parsed.calls]
        if parser.calls and piece.finish == "stop" and not expected.named:  # as OpenAI does
            content["finish_reason"] = "tool_calls"
        return content

    def _call(self, call: ToolCall, form: CallFormat) -> dict[str, Any]:
        """Returns a tool call's JSON. One without a name continues an earlier chunk's call."""
        place = {"index": call.index} if self._options.stream else {}
        if call.name is None:
            return {**place, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": form.new_id(), "type": "function", "function": function}

    def _logprobs(self, piece: Piece) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            encoded = self._bytes_of(token)
            return {"token": self._name(token), "logprob": max(logprob, LOWEST), "bytes": encoded}

        content = [
            entry(token, scored.logprob) | {"top_logprobs": [entry(*top) for top in scored.top]}
            for token, scored in piece.scored_tokens
        ]
        return {"content": content}
