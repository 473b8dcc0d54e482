"""One call's choices, from submission to their last piece of text."""

import uuid
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from lorafleet.cluster.fleet import Fleet, Target
from lorafleet.cluster.http.errors import ApiError, failure_error
from lorafleet.cluster.http.schemas import Options
from lorafleet.cluster.images import Prompt
from lorafleet.cluster.spelling import Speller, StopStrings
from lorafleet.replicas.messages import Output, Request, Scored


@dataclass
class Piece:
    """What is new in one choice."""

    index: int
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    scores: list[Scored | None] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # of each token, in the choice's whole text
    finish: str | None = None
    stop_reason: str | int | None = None

    def extend(self, other: "Piece") -> None:
        self.text += other.text
        self.tokens += other.tokens
        self.scores += other.scores
        self.offsets += other.offsets
        self.finish, self.stop_reason = other.finish, other.stop_reason


class _Choice:
    def __init__(self, index: int, request: Request, target: Target, options: Options) -> None:
        self.index, self.request = index, request
        self.generated = self.cached = self._length = 0
        self.finished = False
        self._dialect, self._options, self._echo = target.dialect, options, options.echoes
        self._prompt_scores: list[Scored | None] = [None]  # nothing predicts the first token
        self._speller = Speller(
            target.dialect.tokenizer, request.prompt, options.skip_special_tokens
        )
        self._stops = StopStrings(options.stops, options.include_stop_str_in_output)

    def take(self, output: Output, piece: Piece) -> None:
        self._prompt_scores += output.prompt_scores
        self.cached += output.cached_tokens
        if self._echo and (output.token is not None or output.finish):
            self._repeat_prompt(piece)
        text = ""
        if (token := output.token) is not None:
            self.generated += 1
            piece.tokens.append(token)
            piece.scores.append(output.scored)
            piece.offsets.append(self._length)
            if output.finish != "stop" or self._options.include_stop_str_in_output:
                text = self._speller.add(token)
            if output.finish == "stop" and token not in self._dialect.stop_ids:
                piece.stop_reason = token
        if output.finish:
            text += self._speller.flush()
        self._length += len(text)
        piece.text += self._stops.add(text) if self.generated > self._options.min_tokens else text
        if self._stops.found is not None:
            piece.finish, piece.stop_reason = "stop", self._stops.found
        elif output.finish:
            piece.finish = output.finish
            piece.text += self._stops.flush()
        self.finished = piece.finish is not None

    def _repeat_prompt(self, piece: Piece) -> None:
        self._echo, prompt = False, self.request.prompt
        speller = Speller(self._dialect.tokenizer, [], skip_special=False)
        for token in prompt:
            piece.offsets.append(len(piece.text))
            piece.text += speller.add(token)
        piece.text += speller.flush()
        piece.tokens += prompt
        piece.scores += self._prompt_scores
        self._length = len(piece.text)


class Generation:
    """Submits at once. Whatever is unfinished when `stack` closes is aborted."""

    def __init__(
        self,
        fleet: Fleet,
        target: Target,
        prompts: list[Prompt],
        options: Options,
        stack: ExitStack,
    ) -> None:
        pipeline, self._options = fleet.pipeline_for(target), options
        self._choices: dict[str, _Choice] = {}
        for prompt in prompts:
            room = check_prompt(
                prompt.tokens, options.wanted_tokens, target.dialect.vocab, pipeline.max_len
            )
            for copy in range(options.n):
                sampling = options.sampling(target.dialect, room, copy)
                request = Request(
                    uuid.uuid4().hex,
                    target.tenant,
                    prompt.tokens,
                    sampling,
                    target.adapter,
                    prompt.images,
                    prompt.coordinates,
                )
                self._choices[request.id] = _Choice(len(self._choices), request, target, options)
        self._ticket = fleet.pipelines.submit(pipeline, [c.request for c in self._choices.values()])
        stack.callback(self._ticket.close)

    async def pieces(self) -> AsyncIterator[Piece]:
        """Tokens that arrived together come as one piece."""
        while not all(choice.finished for choice in self._choices.values()):
            pieces: dict[int, Piece] = {}
            failure = None
            for output in await self._ticket.outputs():
                if not (choice := self._choices[output.id]).finished:
                    if failure := output.failure:
                        break
                    choice.take(output, pieces.setdefault(choice.index, Piece(choice.index)))
                    if choice.finished:
                        self._ticket.abort(output.id)  # after a stop string it still runs
            for piece in pieces.values():
                if piece.tokens or piece.finish:
                    yield piece
            if failure:
                raise failure_error(failure)

    async def whole(self) -> list[Piece]:
        choices = [Piece(index) for index in range(len(self._choices))]
        async for piece in self.pieces():
            choices[piece.index].extend(piece)
        return choices

    def usage(self) -> dict[str, object]:
        choices = list(self._choices.values())
        firsts = choices[:: self._options.n]
        prompt, completion = (
            sum(len(c.request.prompt) for c in firsts),
            sum(c.generated for c in choices),
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached for choice in firsts)},
        }


def check_prompt(prompt: list[int], wanted: int | None, vocab: int, max_len: int) -> int:
    """Returns how many tokens may follow it."""
    if not prompt:
        raise ApiError(400, "invalid_request", "The prompt is empty.", "prompt")
    if max(prompt) >= vocab:
        message = f"The prompt holds token {max(prompt)}, and this model has {vocab} tokens."
        raise ApiError(400, "invalid_request", message, "prompt")
    if len(prompt) + (1 if wanted is None else wanted) > max_len:
        raise ApiError(
            400,
            "context_length_exceeded",
            f"This model's maximum context length is {max_len} tokens. The prompt has "
            f"{len(prompt)}, and {'at least 1' if wanted is None else wanted} more are asked for.",
            "prompt",
        )
    return max_len - len(prompt)
