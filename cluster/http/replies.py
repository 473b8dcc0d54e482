"""Pieces of a generation, in the shapes of OpenAI's completions and chat completions."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from tokenizers import Tokenizer

from lorafleet.cluster.generation import Piece
from lorafleet.cluster.http.schemas import Options
from lorafleet.cluster.spelling import token_bytes, token_text

_LOWEST = -9999.0  # JSON has no -inf


class Reply(ABC):
    id_prefix: str
    kinds: tuple[str, str]  # whole, and streamed

    def __init__(self, options: Options, tokenizer: Tokenizer) -> None:
        self._options, self._tokenizer = options, tokenizer
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.kinds[options.stream],
            "created": int(time.time()),
            "model": options.model,
        }

    def body(self, pieces: list[Piece], usage: dict[str, object] | None) -> dict[str, Any]:
        choices = []
        for piece in pieces:
            choice = {"index": piece.index, **self._content(piece)}
            choice["logprobs"] = (
                None if self._options.alternatives is None else self._logprobs(piece)
            )
            choice |= {"finish_reason": piece.finish, "stop_reason": piece.stop_reason}
            choices.append(
                choice | {"token_ids": piece.tokens} if self._options.return_token_ids else choice
            )
        return self._head | {"choices": choices, "usage": usage}

    def _name(self, token: int) -> str:
        if self._options.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return token_text(self._tokenizer, token)

    @abstractmethod
    def _content(self, piece: Piece) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> dict[str, Any]: ...


class CompletionReply(Reply):
    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def _content(self, piece: Piece) -> dict[str, Any]:
        return {"text": piece.text}

    def _logprobs(self, piece: Piece) -> dict[str, Any]:
        tops: list[dict[str, float] | None] = []
        for token, scored in zip(piece.tokens, piece.scores, strict=True):
            top: dict[str, float] = {}
            for candidate, logprob in [*scored.top, (token, scored.logprob)] if scored else ():
                top.setdefault(self._name(candidate), max(logprob, _LOWEST))
            tops.append(top or None)
        return {
            "tokens": [self._name(token) for token in piece.tokens],
            "token_logprobs": [scored and max(scored.logprob, _LOWEST) for scored in piece.scores],
            "top_logprobs": tops,
            "text_offset": piece.offsets,
        }


class ChatReply(Reply):
    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, options: Options, tokenizer: Tokenizer) -> None:
        super().__init__(options, tokenizer)
        self._begun: set[int] = set()

    def _content(self, piece: Piece) -> dict[str, Any]:
        role = {} if piece.index in self._begun else {"role": "assistant"}
        self._begun.add(piece.index)
        return {"delta" if self._options.stream else "message": role | {"content": piece.text}}

    def _logprobs(self, piece: Piece) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            spelled = list(token_bytes(self._tokenizer, token))
            return {"token": self._name(token), "logprob": max(logprob, _LOWEST), "bytes": spelled}

        content = [
            entry(token, scored.logprob) | {"top_logprobs": [entry(*top) for top in scored.top]}
            for token, scored in zip(piece.tokens, piece.scores, strict=True)
            if scored
        ]
        return {"content": content}
