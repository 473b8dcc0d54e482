"""This module runs one call's choices, from their submission to their last piece of text."""

import time
import uuid
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from lorafleet.cluster.accounting.tally import OK, UsageTally
from lorafleet.cluster.common.errors import ApiError, failure_error
from lorafleet.cluster.dispatch.pipeline_client import Ticket
from lorafleet.cluster.params.generation import Options
from lorafleet.cluster.serving.context import FleetContext, Target
from lorafleet.cluster.serving.structured_output import grammar_for
from lorafleet.cluster.text.detokenizer import Detokenizer, StopStrings
from lorafleet.cluster.text.images import Prompt
from lorafleet.cluster.text.output_parser import ExpectedOutput
from lorafleet.replicas.messages import Output, Request, Scored


@dataclass
class Piece:
    """A piece is what one choice has added since its last piece: text, tokens and scores."""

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
    """A choice turns the outputs of one engine request into text, and ends it at a stop string."""

    def __init__(
        self,
        index: int,
        request: Request,
        target: Target,
        options: Options,
        markers: dict[int, str],
    ) -> None:
        self._markers = markers
        self.index, self.request = index, request
        self.generated = self._length = 0
        self.finished = False
        self._dialect, self._options, self._echo = target.dialect, options, options.echoes
        self._prompt_scores: list[Scored | None] = [None]  # nothing predicts the first token
        self._detokenizer = Detokenizer(
            target.dialect.tokenizer, request.prompt, options.skip_special_tokens
        )
        self._stops = StopStrings(options.stops, options.include_stop_str_in_output)

    def take(self, output: Output, piece: Piece) -> None:
        """Adds one output of the engine to `piece`."""
        self._prompt_scores += output.prompt_scores
        if self._echo and (output.token is not None or output.finish):
            self._echo_prompt(piece)
        text = ""
        if (token := output.token) is not None:
            self.generated += 1
            piece.tokens.append(token)
            piece.scores.append(output.scored)
            piece.offsets.append(self._length)
            if token in self._markers:  # the output parser needs it, even if it is a special token
                text = self._detokenizer.flush() + self._markers[token]
            elif output.finish != "stop" or self._options.include_stop_str_in_output:
                text = self._detokenizer.add(token)
            if output.finish == "stop" and token not in self._dialect.stop_ids:
                piece.stop_reason = token
        if output.finish:
            text += self._detokenizer.flush()
        self._length += len(text)
        piece.text += self._stops.add(text) if self.generated > self._options.min_tokens else text
        if self._stops.found is not None:
            piece.finish, piece.stop_reason = "stop", self._stops.found
        elif output.finish:
            piece.finish = output.finish
            piece.text += self._stops.flush()
        self.finished = piece.finish is not None

    def _echo_prompt(self, piece: Piece) -> None:
        self._echo, prompt = False, self.request.prompt
        detokenizer = Detokenizer(self._dialect.tokenizer, [], skip_special=False)
        for token in prompt:
            piece.offsets.append(len(piece.text))
            piece.text += detokenizer.add(token)
        piece.text += detokenizer.flush()
        piece.tokens += prompt
        piece.scores += self._prompt_scores
        self._length = len(piece.text)


class Generation:
    """A generation is all the choices of one call: `n` for each prompt, on one pipeline."""

    def __init__(self, choices: list[_Choice], ticket: Ticket, tally: UsageTally, n: int) -> None:
        self._choices = {choice.request.id: choice for choice in choices}
        self._ticket, self._tally, self._firsts = ticket, tally, set(choices[::n])
        self._unfinished = len(choices)

    @classmethod
    async def start(
        cls,
        fleet: FleetContext,
        target: Target,
        prompts: list[Prompt],
        options: Options,
        expected: ExpectedOutput,
        arrived: float,
        stack: ExitStack,
    ) -> "Generation":
        """Checks the prompts, admits the call and submits its choices.

        Choices that are unfinished when `stack` closes are aborted.
        """
        dialect, longest, count = target.dialect, fleet.pipeline_for(target).max_len, options.n
        wanted = options.wanted_tokens
        for prompt in prompts:
            _truncate(prompt, options.truncate_prompt_tokens, longest - (wanted or 1))
        rooms = [check_prompt(p.tokens, wanted, dialect.vocab, longest) for p in prompts]
        grammar = await grammar_for(fleet, target, options, expected, count * len(prompts))
        markers = {i: text for text, i in dialect.single_tokens(expected.markers).items()}
        choices: list[_Choice] = []
        for prompt, room in zip(prompts, rooms, strict=True):
            for copy in range(count):
                request = Request(
                    uuid.uuid4().hex,
                    target.tenant,
                    prompt.tokens,
                    options.sampling(dialect, room, copy, grammar),
                    target.adapter,
                    prompt.images,
                    prompt.coordinates,
                    weight=target.weight,
                )
                choices.append(_Choice(len(choices), request, target, options, markers))
        tally = UsageTally(
            target.tenant, target.name, target.version, arrived, choices=len(choices)
        )
        tally.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        await fleet.admit(target, tally, stack)
        try:
            ticket = fleet.pipelines.submit(
                fleet.pipeline_for(target), [c.request for c in choices]
            )
        except ApiError as error:
            tally.outcome = error.code
            raise
        stack.callback(ticket.close)
        return cls(choices, ticket, tally, count)

    async def pieces(self) -> AsyncIterator[Piece]:
        """Yields the choices' pieces as they come. Tokens that arrived together form one piece."""
        tally = self._tally
        while self._unfinished:
            pieces: dict[int, Piece] = {}
            failure, before = None, tally.completion_tokens
            for output in await self._ticket.outputs():
                if (choice := self._choices[output.id]).finished:
                    continue
                if failure := output.failure:
                    tally.outcome = failure.code
                    break
                choice.take(output, pieces.setdefault(choice.index, Piece(choice.index)))
                tally.completion_tokens += output.token is not None
                if output.cached_tokens and choice in self._firsts:
                    tally.cached_tokens += output.cached_tokens
                if choice.finished:
                    self._unfinished -= 1
                    self._ticket.abort(output.id)  # after a stop string it still runs
            if tally.completion_tokens > before:
                tally.last_token = time.monotonic()
                tally.first_token = tally.first_token or tally.last_token
            if not self._unfinished:
                tally.outcome = OK
            for piece in pieces.values():
                if piece.tokens or piece.finish:
                    yield piece
            if failure:
                raise failure_error(failure)

    async def whole(self) -> list[Piece]:
        """Waits for the end, and returns each choice as one piece."""
        choices = [Piece(index) for index in range(len(self._choices))]
        async for piece in self.pieces():
            choices[piece.index].extend(piece)
        return choices

    @property
    def prompts(self) -> list[list[int]]:
        """The tokens of each choice's prompt."""
        return [choice.request.prompt for choice in self._choices.values()]

    def usage(self) -> dict[str, object]:
        tally = self._tally
        return {
            "prompt_tokens": tally.prompt_tokens,
            "completion_tokens": tally.completion_tokens,
            "total_tokens": tally.prompt_tokens + tally.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": tally.cached_tokens},
        }


def _truncate(prompt: Prompt, most: int | None, room: int) -> None:
    """Cuts a prompt to its last `most` tokens, or to `room` tokens if `most` is -1."""
    if most is not None and len(prompt.tokens) > (most := room if most < 0 else most) and room > 0:
        if prompt.images:
            message = "A prompt with images cannot be truncated."
            raise ApiError(400, "invalid_request", message, "truncate_prompt_tokens")
        prompt.tokens = prompt.tokens[len(prompt.tokens) - most :]


def check_prompt(prompt: list[int], wanted: int | None, vocab: int, max_len: int) -> int:
    """Refuses a prompt that the model cannot take, and returns how many tokens may follow it."""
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
