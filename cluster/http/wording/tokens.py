"""Words a generation as the replies of vLLM's and SGLang's routes that give tokens."""

from collections.abc import Iterator
from typing import Any

import msgspec

from lorafleet.cluster.http.middleware.json_reply import encoded_list
from lorafleet.cluster.http.wording.completions import LOWEST, Reply
from lorafleet.cluster.params.tokens import SglangBody
from lorafleet.cluster.serving.generation import Generation, Piece
from lorafleet.replicas.messages import Scored
from lorafleet.replicas.sampling.support import unpack_support

_Json = dict[str, Any]


class GenerateReply(Reply):
    """The reply of /inference/v1/generate."""

    id_prefix, kinds = "generate", ("generation", "generation.chunk")

    def _choice(self, body: _Json, piece: Piece, logprobs: Any) -> _Json:
        body["request_id"] = self._options.request_id or body["id"]
        masks = logprobs.pop("sampling_mask", None) if logprobs else None
        return super()._choice(body, piece, logprobs) | {"sampling_mask": masks}

    def _content(self, piece: Piece) -> _Json:
        return {"token_ids": piece.tokens}

    def _logprobs(self, piece: Piece) -> _Json:
        def entry(token: int, logprob: float) -> _Json:
            return {
                "token": f"token_id:{token}",
                "token_id": token,
                "logprob": max(logprob, LOWEST),
            }

        pairs = piece.scored_tokens
        content = [
            entry(token, scored.logprob) | {"top_logprobs": [entry(*top) for top in scored.top]}
            for token, scored in pairs
        ]
        masks = [unpack_support(scored.support) for _, scored in pairs if scored.support]
        return {"content": content} | ({"sampling_mask": masks} if masks else {})


class SglangReply(Reply):
    """The reply of /generate: an object for one answer, and a list for several."""

    id_prefix, kinds = "generate", ("", "")

    def __init__(self, body: SglangBody, is_batch: bool, *others: Any) -> None:
        super().__init__(*others)
        self._body, self._is_batch = body, is_batch

    async def whole(self, generation: Generation) -> Any:
        choices = (await super().whole(generation))["choices"]
        return choices if self._is_batch or self._options.n > 1 else next(choices)

    def _choice(self, body: _Json, piece: Piece, logprobs: Any) -> _Json:
        prompt, ending = self._prompts[piece.index], _ending(piece)
        about: _Json = {"id": self._id(body, piece.index), "finish_reason": ending}
        about |= {"prompt_tokens": len(prompt), "completion_tokens": len(piece.tokens)}
        about |= {"cached_tokens": piece.cached_tokens}
        about |= {"weight_version": body.get("system_fingerprint", "default")}
        if self._body.return_logprob:
            about |= {"output_token_logprobs": []} | (logprobs or {}) | self._inputs(piece)
        named = {name: body[name] for name in body.keys() & {"system_fingerprint"}}
        return self._content(piece) | {"meta_info": about} | named

    def _id(self, body: _Json, index: int) -> str:
        """Callers match answers by their own `rid`, if they have given each answer one."""
        own = [self._body.rid] if isinstance(self._body.rid, str) else self._body.rid or []
        return own[index] if len(own) == len(self._prompts) else f"{body['id']}-{index}"

    def _content(self, piece: Piece) -> _Json:
        return {"text": piece.text, "output_ids": piece.tokens}

    def _logprobs(self, piece: Piece) -> _Json:
        pairs = piece.scored_tokens
        own: _Json = {"output_token_logprobs": [self._triple(t, s.logprob) for t, s in pairs]}
        if self._body.top_logprobs_num:
            own["output_top_logprobs"] = [self._top(scored) for _, scored in pairs]
        return own

    def _inputs(self, piece: Piece) -> _Json:
        """As in SGLang, the first token listed has no score. By default it is the last one."""
        prompt, scores = self._prompts[piece.index], piece.prompt_scores or []
        start = min(self._body.logprob_start_len, len(prompt) - 1) if scores else len(prompt) - 1

        def scored() -> Iterator[tuple[int, Scored | None]]:
            return (
                (prompt[i], scores[i - 1] if i > start else None) for i in range(start, len(prompt))
            )

        triples = (self._triple(token, own.logprob if own else None) for token, own in scored())
        found: _Json = {"input_token_logprobs": encoded_list(triples)}
        if self._body.top_logprobs_num:
            tops = (own and self._top(own) for _, own in scored())
            found["input_top_logprobs"] = (msgspec.Raw(msgspec.json.encode(top)) for top in tops)
        return found

    def _top(self, scored: Scored) -> list[tuple[float | None, int, str | None]]:
        return [self._triple(*top) for top in scored.top]

    def _triple(self, token: int, logprob: float | None) -> tuple[float | None, int, str | None]:
        text = self._text_of(token) if self._body.return_text_in_logprobs else None
        return logprob and max(logprob, LOWEST), token, text


def _ending(piece: Piece) -> _Json:
    if piece.finish == "stop":
        matched = piece.tokens[-1] if piece.stop_reason is None else piece.stop_reason
        return {"type": "stop", "matched": matched}
    if piece.finish == "length":
        return {"type": "length", "length": len(piece.tokens)}
    return {"type": "abort", "message": "The tenant has paused with mode=abort."}
