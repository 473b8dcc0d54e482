"""This module runs one call's choices, from their submission to their last piece of text."""

import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from msgspec import structs

from lorafleet.cluster.accounting.tally import CANCELLED, OK, UsageTally
from lorafleet.cluster.common.errors import ApiError, failure_error
from lorafleet.cluster.common.logs import note
from lorafleet.cluster.common.turns import ECHOES, pause, room
from lorafleet.cluster.dispatch.pipeline_client import Ticket
from lorafleet.cluster.params.generation import Options
from lorafleet.cluster.serving.choice import Choice, Piece
from lorafleet.cluster.serving.context import FleetContext, Target
from lorafleet.cluster.serving.structured_output import grammar_for
from lorafleet.cluster.serving.token_rules import token_rules
from lorafleet.cluster.serving.trigger import find_trigger
from lorafleet.cluster.text.images import Prompt
from lorafleet.cluster.text.output_parser import ExpectedOutput
from lorafleet.cluster.text.tokenization import Dialect
from lorafleet.replicas.messages import Output, Request

__all__ = ["Generation", "Piece", "check_prompt", "check_total"]

PROMPT_TOKENS = 1 << 20  # in all the prompts of one call
_PREDICTED, _CHARACTERS_A_TOKEN = 1 << 15, 8  # bound what is read of a prediction
_ECHOES_IN_A_SCORE = 4  # a score takes about as much memory as this many echoed tokens
_PIECE_VALUES = 512  # tokens and their alternatives, which a reply words in about a slice


class Generation:
    """A generation is all the choices of one call: `n` for each prompt, on one pipeline."""

    def __init__(
        self,
        choices: dict[str, Choice],
        ticket: Ticket,
        tally: UsageTally,
        n: int,
        size: int = 1,
        unpaused: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`choices` are by their requests' ids. A piece has about `size` tokens at most."""
        self._unpaused, self._ending = unpaused, OK
        self._choices, self._ticket, self.tally, self._size = choices, ticket, tally, size
        self._firsts = set([*choices.values()][::n])
        self._unfinished = len(choices)
        self._predicted: list[int] | None = None  # drafts from its prediction: accepted, and not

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
        if ends := target.dialect.single_tokens(expected.ends).values():
            stop_ids = target.dialect.stop_ids.union(ends)
            target = replace(target, dialect=replace(target.dialect, stop_ids=stop_ids))
        dialect, longest, count = target.dialect, fleet.pipeline_for(target).max_len, options.n
        wanted = None if options.stops_at_context_end else options.wanted_tokens
        rooms = []
        for prompt in prompts:
            _truncate(prompt, options.truncate_prompt_tokens, longest - (wanted or 1))
            rooms.append(check_prompt(prompt.tokens, wanted, dialect.vocab, longest))
            await pause()
        check_total(total := sum(len(prompt.tokens) for prompt in prompts))
        if options.echoes or options.prompt_logprobs is not None:
            name = "echo" if options.echoes else "prompt_logprobs"
            await _make_room_for_echoes(total * count, options.prompt_alternatives, name)
        grammar = await grammar_for(fleet, target, options, expected, count * len(prompts))
        allowed, banned = await token_rules(dialect, options, grammar is not None)
        processed = (options.logprobs_mode or fleet.settings.logprobs_mode) == "processed_logprobs"
        processed &= options.alternatives is not None
        salt = cache_salt(fleet, target, options.cache_salt)
        prediction = await _prediction(fleet, dialect, options, longest)
        markers = {i: text for text, i in dialect.single_tokens(expected.markers).items()}
        choices: dict[str, Choice] = {}
        requests = []
        for prompt, left in zip(prompts, rooms, strict=True):
            active_from = await find_trigger(target, prompt.tokens)
            for copy in range(count):
                sampling = options.sampling(dialect, left, copy, grammar)
                request = Request(
                    uuid.uuid4().hex,
                    target.tenant,
                    prompt.tokens,
                    structs.replace(sampling, processed=processed, allowed=allowed, banned=banned),
                    target.adapter,
                    prompt.images,
                    prompt.coordinates,
                    weight=target.weight,
                    cache_salt=salt,
                    active_from=active_from,
                    prediction=prediction,
                )
                requests.append(request)
                choices[request.id] = Choice(len(choices), prompt, dialect, options, markers)
                await pause()
        tally = UsageTally(
            target.tenant, target.name, target.version, arrived, choices=len(choices)
        )
        tally.prompt_tokens = total
        await fleet.admit(target, tally, stack)
        await fleet.pauses.hold_prepared(target.tenant, target.aborts)
        try:
            ticket = fleet.pipelines.submit(fleet.pipeline_for(target), requests)
        except ApiError as error:
            tally.outcome = error.code
            raise
        stack.callback(ticket.close)
        fleet.pauses.watch(target.tenant, ticket, stack, target.aborts)
        note(pipeline=ticket.pipeline_id, prepare_seconds=round(time.monotonic() - arrived, 4))
        size = 1 if sampling.support else _PIECE_VALUES // (1 + (options.alternatives or 0))
        unpaused = partial(fleet.pauses.wait, target.tenant, running=True)
        generation = cls(choices, ticket, tally, count, size, unpaused)
        generation._predicted = [0, 0] if options.prediction else None
        return generation

    async def pieces(self) -> AsyncIterator[Piece]:
        """Yields the choices' pieces as they come. Tokens that arrived together form one piece.

        Pieces are small and come in the tenant's turns, so the caller may word each at once.
        """
        while self._unfinished:
            pieces: dict[int, Piece] = {}
            failure = None
            outputs = await self._ticket.outputs()
            if self._unpaused:
                await self._unpaused()
            for output in outputs:
                if (choice := self._choices[output.id]).finished:
                    continue
                if failure := output.failure:
                    self.tally.outcome = failure.code
                    break
                self._count(choice, output)
                if choice.owes_echo and output.finish != "abort":
                    for part in await choice.echo(output.prompt_scores, self._size):
                        if choice.index in pieces:
                            yield pieces[choice.index]
                            await pause()
                        pieces[choice.index] = part
                piece = pieces.setdefault(choice.index, Piece(choice.index))
                choice.take(output, piece)
                if choice.finished:
                    self._unfinished -= 1
                    self._ticket.abort(output.id)  # after a stop string it still runs
                elif len(piece.tokens) >= self._size:
                    yield pieces.pop(choice.index)
                await pause()
            if not self._unfinished:
                self.tally.outcome = self._ending
            for piece in pieces.values():
                if piece.tokens or piece.finish:
                    yield piece
                    await pause()
            if failure:
                raise failure_error(failure)

    def _count(self, choice: Choice, output: Output) -> None:
        tally = self.tally
        note_waits(output, self._ticket, tally)
        if output.token is not None:
            tally.last_token = time.monotonic()
            tally.first_token = tally.first_token or tally.last_token
            tally.completion_tokens += 1
        elif output.finish == "abort":
            self._ending = CANCELLED
        if output.predicted and self._predicted:
            self._predicted = [
                sum(pair) for pair in zip(self._predicted, output.predicted, strict=True)
            ]
        if output.cached_tokens and choice in self._firsts:
            tally.cached_tokens += output.cached_tokens

    async def whole(self) -> list[Piece]:
        """Waits for the end, and returns each choice as one piece."""
        choices = [Piece(index) for index in range(len(self._choices))]
        async for piece in self.pieces():
            choices[piece.index].extend(piece)
        return choices

    @property
    def prompts(self) -> list[list[int]]:
        """The tokens of each choice's prompt."""
        return [choice.prompt.tokens for choice in self._choices.values()]

    def usage(self) -> dict[str, object]:
        if not self._predicted:
            return self.tally.usage()
        names = "accepted_prediction_tokens", "rejected_prediction_tokens"
        details = dict(zip(names, self._predicted, strict=True))
        return self.tally.usage() | {"completion_tokens_details": details}


def cache_salt(fleet: FleetContext, target: Target, own: str) -> str:
    """Returns a request's salt, which changes when its tenant resets the prefix cache."""
    return f"{fleet.mirror.known(target.tenant).cache_epoch}:{own}"


def note_waits(output: Output, ticket: Ticket, tally: UsageTally) -> None:
    """Gives the call's log line the waits of the first request to be answered."""
    if output.waits and tally.first_token is None:
        load, queue = (round(seconds, 4) for seconds in output.waits)
        note(pipeline=ticket.pipeline_id, load_seconds=load, queue_seconds=queue)


async def _prediction(
    fleet: FleetContext, dialect: Dialect, options: Options, longest: int
) -> list[int]:
    """Returns as many of the prediction's tokens as an answer could have, if drafts are on."""
    if not (options.prediction and fleet.settings.speculative_tokens):
        return []
    text = options.prediction.text[: _CHARACTERS_A_TOKEN * (most := min(longest, _PREDICTED))]
    tokens = await replace(dialect, max_len=None, truncates=False).encode(text, False)
    return [token for token in tokens[:most] if token < dialect.vocab]


async def _make_room_for_echoes(tokens: int, alternatives: int | None, name: str) -> None:
    """Refuses a call that would echo too much, or waits until the tenant's others leave room."""
    each = 1 if alternatives is None else _ECHOES_IN_A_SCORE * (1 + alternatives)
    if tokens * each > ECHOES.size:
        scored = "" if alternatives is None else f" with logprobs at {alternatives}"
        message = (
            f"{name}{scored} can repeat {ECHOES.size // each} tokens in a call, and n times the "
            f"prompts is {tokens}. Ask for fewer at once."
        )
        raise ApiError(400, "too_many_choices", message, name)
    async with room(ECHOES) as hold:
        hold(tokens * each)


def check_total(tokens: int) -> None:
    if tokens > PROMPT_TOKENS:
        message = f"The prompts of a call may have {PROMPT_TOKENS} tokens in all. Send fewer."
        raise ApiError(413, "too_large", message, "prompt")


def _truncate(prompt: Prompt, most: int | None, fits: int) -> None:
    """Cuts a prompt to its last `most` tokens, or to `fits` tokens if `most` is -1."""
    if most is not None and len(prompt.tokens) > (most := fits if most < 0 else most) and fits > 0:
        if prompt.images:
            message = "A prompt with images cannot be truncated."
            raise ApiError(400, "invalid_request", message, "truncate_prompt_tokens")
        cut = len(prompt.tokens) - most
        prompt.tokens, starts = prompt.tokens[cut:], prompt.starts[cut:]
        if prompt.text is not None and starts:
            prompt.text, prompt.starts = prompt.text[starts[0] :], [s - starts[0] for s in starts]


def check_prompt(prompt: list[int], wanted: int | None, vocab: int, max_len: int) -> int:
    """Refuses a prompt that the model cannot take, and returns how many tokens may follow it."""
    if not prompt:
        raise ApiError(400, "invalid_request", "The prompt is empty.", "prompt")
    if len(prompt) <= max_len and max(prompt) >= vocab:
        message = f"The prompt holds token {max(prompt)}, and this model has {vocab} tokens."
        raise ApiError(400, "invalid_request", message, "prompt")
    if len(prompt) + (1 if wanted is None else wanted) > max_len:
        more = "at least 1" if wanted is None else wanted
        raise ApiError(
            400,
            "context_length_exceeded",
            f"This model's maximum context length is {max_len} tokens. The prompt has "
            f"{len(prompt)}{f', and {more} more are asked for' if more else ''}.",
            "prompt",
        )
    return max_len - len(prompt)
