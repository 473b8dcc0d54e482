"""Turns the inputs of a classifying or embedding call into tokens, as the adapter's trainer did."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.common.turns import in_thread, pause
from lorafleet.cluster.params.conversation import Conversation
from lorafleet.cluster.params.pooling import Input, PoolingBody
from lorafleet.cluster.serving.chat import render
from lorafleet.cluster.serving.context import FleetContext, Target
from lorafleet.cluster.serving.generation import check_prompt, check_total
from lorafleet.cluster.text.images import Prompt
from lorafleet.registry.errors import brief, some


@dataclass
class Inputs:
    """A call's prompts, and what pooling must know of them."""

    prompts: list[Prompt]
    pool_from: int  # as in a Request
    truncated: int  # how many of them were cut short


async def read_inputs(
    fleet: FleetContext, target: Target, body: PoolingBody, prompt_name: str | None = None
) -> Inputs:
    """Returns the prompts, or raises a 400 for the first that the model cannot take."""
    pooling, longest, asked = (
        target.dialect.pooling,
        fleet.longest_request(),
        body.truncate_prompt_tokens,
    )
    bounds = [pooling.max_tokens, longest if asked == -1 else asked]
    most = min((bound for bound in bounds if bound), default=None)
    if most and most <= longest and not body.image_urls:
        dialect = target.dialect.within(most, keeps_start=True)
    else:
        dialect = target.dialect.within(longest)
    target = dataclasses.replace(target, dialect=dialect)
    reader = _Reader(fleet, target, body, _instruction(target, body, prompt_name))
    inputs, total = Inputs([], await reader.pool_from(), 0), 0
    for index, given in enumerate([body] if body.messages else body.inputs):
        with _naming(body, index):
            prompt = await reader.read(given)
            if most and len(prompt.tokens) > most:
                inputs.truncated += 1
                await reader.truncate(prompt, most, given)
            check_prompt(prompt.tokens, 0, dialect.vocab, longest)
            if inputs.pool_from >= len(prompt.tokens):
                raise ApiError(400, "invalid_request", "It has no tokens of its own.", "prompt")
        _drop_padding(prompt, pooling.pad)
        check_total(total := total + len(prompt.tokens))
        inputs.prompts.append(prompt)
        await pause()
    return inputs


@contextlib.contextmanager
def _naming(body: PoolingBody, index: int) -> Iterator[None]:
    """Says which of a call's inputs an error about a prompt means."""
    try:
        yield
    except ApiError as error:
        if error.body["error"]["param"] != "prompt":
            raise
        param = "messages" if body.messages else "input"
        place = f"{param}[{index}]" if len(body.inputs) > 1 else param
        is_long = error.code == "context_length_exceeded" and not body.image_urls
        advice = " Set truncate_prompt_tokens to -1 to have it cut." * is_long
        raise ApiError(error.status, error.code, f"{place}: {error}{advice}", param) from None


def _instruction(target: Target, body: PoolingBody, name: str | None) -> str:
    """Returns what goes before each text: the prompt of that name, or the adapter's default."""
    pooling = target.dialect.pooling
    are_texts = pooling.as_message if body.messages else isinstance(body.inputs[0], str)
    if name is None:
        return pooling.default_prompt if are_texts else ""
    if name not in pooling.prompts or not are_texts:
        known = some(map(brief, pooling.prompts)) or "none"
        message = f"prompt_name goes with texts, and names one of the model's prompts: {known}."
        raise ApiError(400, "invalid_request", message, "prompt_name")
    return pooling.prompts[name]


def _drop_padding(prompt: Prompt, pad: int | None) -> None:
    """A classifier reads the last token that is not padding, and no later one can change that."""
    end = len(prompt.tokens)
    while end > 1 and prompt.tokens[end - 1] == pad:
        end -= 1
    if end < len(prompt.tokens):
        prompt.tokens, prompt.coordinates = prompt.tokens[:end], prompt.coordinates[:end]


class _Reader:
    """Reads the inputs of one call."""

    def __init__(
        self, fleet: FleetContext, target: Target, body: PoolingBody, instruction: str
    ) -> None:
        self._fleet, self._target, self._body = fleet, target, body
        self._pooling, self._instruction = target.dialect.pooling, instruction
        self._closing: list[int] | None = None

    async def read(self, given: Input | Conversation) -> Prompt:
        pooling, instruction = self._pooling, self._instruction
        if isinstance(given, list):
            return Prompt(given)
        if isinstance(given, Conversation):
            if pooling.as_message:
                return await self._read_messages(given.chat().messages)
            return (await render(self._fleet, self._target, given)).prompt
        if pooling.lower_case:
            given, instruction = await in_thread(str.lower, given), instruction.lower()
        if pooling.as_message:
            return await self._read_messages([{"role": "user", "content": given}])
        framed = self._body.add_special_tokens
        tokens = await self._target.dialect.encode(instruction + given, framed)
        return Prompt([*tokens, *pooling.suffix] if framed and pooling.suffix else tokens)

    async def pool_from(self) -> int:
        """A mean may leave out the instruction, as sentence-transformers counts its tokens."""
        pooling = self._pooling
        if not pooling.mean:
            return -1
        if pooling.pools_prompt or pooling.as_message or not self._instruction:
            return 0
        tokens = (await self.read("")).tokens
        last = self._target.dialect.tokenizer.get_added_tokens_decoder().get(tokens[-1])
        return len(tokens) - bool(last and last.special)

    async def truncate(self, prompt: Prompt, most: int, given: Input | Conversation) -> None:
        """Keeps a prompt's start, and the tokens with which every text ends."""
        if prompt.images:
            message = f"The input has more than {most} tokens, and one with images cannot be cut."
            raise ApiError(400, "invalid_request", message, "truncate_prompt_tokens")
        closing: list[int] = []
        if isinstance(given, str) or (self._body.messages and self._pooling.as_message):
            closing = await self._closing_tokens()
            closing = closing[max(0, len(closing) - most + 1) :]
        prompt.tokens = prompt.tokens[: most - len(closing)] + closing

    async def _closing_tokens(self) -> list[int]:
        """Returns the tokens that two unlike texts both end with, which no text itself can give."""
        if self._closing is None:
            first, second = [(await self._read_filler(text)).tokens[::-1] for text in "01"]
            same = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
            self._closing = [token for token, _ in same][::-1]
        return self._closing

    async def _read_filler(self, text: str) -> Prompt:
        """Reads a text in an input's place. A conversation ends as its last speaker's turns do."""
        if not self._body.messages:
            return await self.read(text)
        roles = ["user"] + ["assistant"] * (self._body.messages[-1].role == "assistant")
        return await self._read_messages([{"role": role, "content": text} for role in roles])

    async def _read_messages(self, messages: list[dict[str, Any]]) -> Prompt:
        """Reads them as sentence-transformers does, but with any options that the call gives."""
        body, pooling = self._body, self._pooling
        instruction = self._instruction.lower() if pooling.lower_case else self._instruction
        system = [{"role": "system", "content": instruction}] * bool(instruction)
        prompted = pooling.generation_prompt and not body.continue_final_message
        fields: dict[str, Any] = {"add_generation_prompt": prompted}
        if body.messages:
            asked = body.model_fields_set & Conversation.model_fields.keys()
            fields |= {name: getattr(body, name) for name in asked} | {"tools": body.chat().tools}
        fields["messages"] = system + messages
        chat = await in_thread(Conversation.model_validate, fields, quick=not body.messages)
        return (await render(self._fleet, self._target, chat)).prompt
