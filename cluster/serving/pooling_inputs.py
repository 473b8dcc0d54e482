"""Turns the inputs of a classifying or embedding call into tokens, as the adapter's trainer did."""

import dataclasses
from dataclasses import dataclass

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
    if most is None or body.image_urls:
        target = dataclasses.replace(target, dialect=target.dialect.within(longest))
    reader = _Reader(fleet, target, body, _instruction(target, body, prompt_name))
    inputs, total = Inputs([], await reader.pool_from(), 0), 0
    for given in [body] if body.messages else body.inputs:
        prompt = await reader.read(given)
        if most and len(prompt.tokens) > most:
            inputs.truncated += 1
            await reader.truncate(prompt, most, isinstance(given, str))
        _drop_padding(prompt, pooling.pad)
        check_prompt(prompt.tokens, 0, target.dialect.vocab, longest)
        if inputs.pool_from >= len(prompt.tokens):
            raise ApiError(400, "invalid_request", "An input has no tokens of its own.", "input")
        check_total(total := total + len(prompt.tokens))
        inputs.prompts.append(prompt)
        await pause()
    return inputs


def _instruction(target: Target, body: PoolingBody, name: str | None) -> str:
    """Returns what goes before each text: the prompt of that name, or the adapter's default."""
    pooling, are_texts = target.dialect.pooling, any(isinstance(i, str) for i in body.inputs)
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
        self._blank: list[int] | None = None

    async def read(self, given: Input | Conversation) -> Prompt:
        if isinstance(given, Conversation):
            return (await render(self._fleet, self._target, given)).prompt
        if not isinstance(given, str):
            return Prompt(given)
        pooling, instruction = self._pooling, self._instruction
        if pooling.lower_case:
            given, instruction = await in_thread(str.lower, given), instruction.lower()
        if pooling.as_message:
            turns = [("system", instruction)] * bool(instruction) + [("user", given)]
            chat = Conversation.model_validate(
                {
                    "messages": [{"role": role, "content": text} for role, text in turns],
                    "add_generation_prompt": pooling.generation_prompt,
                }
            )
            return await self.read(chat)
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
        tokens = await self._blank_tokens()
        last = self._target.dialect.tokenizer.get_added_tokens_decoder().get(tokens[-1])
        return len(tokens) - bool(last and last.special)

    async def truncate(self, prompt: Prompt, most: int, is_text: bool) -> None:
        """Keeps a prompt's start, and the tokens with which every text ends."""
        if prompt.images:
            message = f"The input has more than {most} tokens, and one with images cannot be cut."
            raise ApiError(400, "invalid_request", message, "truncate_prompt_tokens")
        tokens, closing = prompt.tokens, 0
        blank = await self._blank_tokens() if is_text else []
        while closing < min(len(blank), most - 1) and blank[-1 - closing] == tokens[-1 - closing]:
            closing += 1
        prompt.tokens = tokens[: most - closing] + tokens[len(tokens) - closing :]

    async def _blank_tokens(self) -> list[int]:
        """Returns the tokens of an empty text: only what surrounds every text."""
        if self._blank is None:
            self._blank = (await self.read("")).tokens
        return self._blank
