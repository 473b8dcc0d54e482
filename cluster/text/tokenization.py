"""This module turns conversations into text and text into tokens, as each model was trained to."""

import asyncio
import hashlib
import json
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec
from cachetools import LRUCache, cached
from tokenizers import Tokenizer

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.common.turns import in_thread, in_turn
from lorafleet.cluster.text.added_tokens import sharing_tokenizer
from lorafleet.cluster.text.encoding import Encoded, TooManyTokens, encode, encode_start
from lorafleet.cluster.text.grammars import GRAMMAR_MEMORY, GRAMMAR_SECONDS, Outline, assemble
from lorafleet.cluster.text.prompt_writer import Chat, Template, Unfit, Written, write_prompt
from lorafleet.registry import limits
from lorafleet.registry.adapter.generation_config import parse_generation, sampling_defaults
from lorafleet.registry.adapter.pooling import Pooling
from lorafleet.registry.adapter.tokenizer_files import GenerationConfig, TextSettings
from lorafleet.registry.errors import Refusal, SetupError
from lorafleet.registry.models.chat_template import render
from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.tokenizer import AddedToken, base_tokenizer
from lorafleet.registry.uploads.sandbox import Sandbox, SandboxPool

_T = TypeVar("_T")
MOST_TOKENS = 1 << 22  # of a text that need not fit a context
_CACHED_TOKENS = 1 << 19  # added tokens in the adapters' tokenizers, at about 300 bytes each
_CACHED_GRAMMAR_BYTES = 16 * limits.MIB
_FEW_MESSAGES = 256
_SECONDS_PER_MESSAGE = 0.0005  # beside TEMPLATE_SECONDS; thrice what most real templates take


@dataclass(frozen=True)
class Dialect:
    """A dialect is one model's tokenizer, chat template, stop tokens and sampling defaults.

    An adapter has its own, because it may bring any of these with it.
    """

    tokenizer: Tokenizer
    vocab: int
    template: str | None
    trusted: bool  # whether the template is the operator's
    special: dict[str, str]
    stop_ids: frozenset[int]
    defaults: dict[str, Any]
    tool_template: str | None = None
    added: tuple[AddedToken, ...] = ()  # by an adapter
    prefix: tuple[int, ...] | None = None  # what an adapter adds in place of the base's BOS
    max_len: int | None = None  # see `within`
    truncates: bool = False
    pooling: Pooling = field(default_factory=Pooling)
    keeps_start: bool = False

    def single_tokens(self, texts: Iterable[str]) -> dict[str, int]:
        """Returns the ids of those of `texts` that are a single token."""
        ids = {text: self.tokenizer.token_to_id(text) for text in texts}
        return {text: i for text, i in ids.items() if i is not None and i < self.vocab}

    def within(self, max_len: int, truncates: bool = False, keeps_start: bool = False) -> "Dialect":
        """Returns the dialect for a prompt that must fit a context, or be cut to its end or start.

        A text that is to be cut gives more than `max_len` tokens, but perhaps not all of them.
        """
        return replace(self, max_len=max_len, truncates=truncates, keeps_start=keeps_start)

    async def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Returns the text's tokens, in the tenant's turn. One that is far too long is a 400."""
        return (await self.encoded(text, add_special_tokens)).ids

    async def encoded(self, text: str, add_special_tokens: bool, starts: bool = False) -> Encoded:
        if add_special_tokens and self.prefix is not None:
            found = await self.encoded(text, False, starts)
            return Encoded(
                [*self.prefix, *found.ids], [0] * len(self.prefix) * starts + found.starts
            )
        most = self.max_len or MOST_TOKENS
        if self.keeps_start:
            return await encode_start(self.tokenizer, text, add_special_tokens, most)
        try:
            return await encode(
                self.tokenizer, text, add_special_tokens, most, self.truncates, starts
            )
        except TooManyTokens:
            if self.max_len is None:
                message = f"A text may have {most} tokens. Send it in pieces."
                raise ApiError(413, "too_large", message, "prompt") from None
            message = f"This model's maximum context length is {most} tokens. The prompt has more."
            raise ApiError(400, "context_length_exceeded", message, "prompt") from None


class Dialects:
    """This class makes the base's and the adapters' dialects, and runs templates and grammars.

    A tenant's template or grammar can take any time and memory, so it runs in a sandbox.
    """

    def __init__(self, deployment: Deployment, template: str | None) -> None:
        loaded, generation = base_tokenizer(deployment), read_generation(deployment)
        self._generation = generation
        self.base = Dialect(
            loaded.tokenizer,
            deployment.spec.vocab,
            template or loaded.templates.get("default"),
            True,
            loaded.special,
            _stop_ids(loaded.tokenizer, loaded.special, generation),
            sampling_defaults(generation),
            None if template else loaded.templates.get("tool_use"),
        )
        self._grammars: LRUCache[tuple[str, bytes], str] = LRUCache(_CACHED_GRAMMAR_BYTES, len)
        self._tokenizers: LRUCache[Any, Tokenizer] = LRUCache(_CACHED_TOKENS, _added_count)
        self._with_tokens = cached(self._tokenizers, lambda added: added, threading.Lock())(
            lambda added: sharing_tokenizer(loaded.tokenizer, added)
        )
        self._sandboxes = SandboxPool(4)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def close(self) -> None:
        self._sandboxes.close()

    def is_quick(self, text: TextSettings) -> bool:
        """Says whether `of_adapter` has no tokenizer to build."""
        return not text.added or text.added in self._tokenizers

    def of_adapter(self, text: TextSettings, vocab: int) -> Dialect:
        """Returns the base's dialect, overridden by what the adapter's own files say."""
        base = self.base
        tokenizer = self._with_tokens(text.added) if text.added else base.tokenizer
        stop_ids = base.stop_ids | _stop_ids(tokenizer, text.special, text.generation)
        return Dialect(
            tokenizer,
            vocab,
            text.template or base.template,
            text.template is None and text.tool_template is None,
            base.special | text.special,
            frozenset(token for token in stop_ids if token < vocab),
            sampling_defaults(self._generation, text.generation),
            text.tool_template or (None if text.template else base.tool_template),
            text.added,
            text.prefix,
            pooling=text.pooling,
        )

    async def render(
        self, tenant: str, dialect: Dialect, template: str, variables: dict[str, Any]
    ) -> str:
        """Renders a chat template, in a sandbox unless it is the operator's."""
        variables = dialect.special | variables
        try:
            if dialect.trusted:
                return await in_thread(render, template, variables)
            return await self._confined(tenant, _render_confined, template, variables)
        except Refusal as refusal:
            raise ApiError(400, "chat_template_failed", refusal.message, "messages") from None

    async def write(self, tenant: str, template: Template, chat: Chat) -> Written | Unfit:
        """Writes a conversation's prompt, in a sandbox if its cost has no bound.

        That holds for a tenant's template, and for many messages with any template, since some
        real ones take time that grows with the square of their number.
        """
        if not template.own and len(chat.messages) <= _FEW_MESSAGES:
            return await in_thread(write_prompt, template, chat)
        try:
            return await self._confined(tenant, _write_confined, template, chat)
        except Refusal as refusal:
            return Unfit(refusal.message)

    async def compile(self, tenant: str, outline: Outline, param: str) -> str:
        """Compiles a grammar in a sandbox, so that no stage sees one that breaks the limits."""
        key = tenant, hashlib.sha256(msgspec.json.encode(outline)).digest()
        if (grammar := self._grammars.get(key)) is None:
            try:
                grammar = await self._confined(tenant, _assemble_confined, outline)
            except Refusal as refusal:
                crashed = refusal.code == "invalid_adapter"
                cause = "It is too large or too deep to compile." if crashed else refusal.message
                message = f"The grammar of {param} cannot be used. {cause}"
                raise ApiError(400, "invalid_grammar", message, param) from None
            if len(grammar) <= _CACHED_GRAMMAR_BYTES:
                self._grammars[key] = grammar
        return grammar

    async def _confined(self, tenant: str, job: Callable[..., _T], *arguments: object) -> _T:
        """Runs a job in a sandbox, one at a time for each tenant."""
        turn = self._turns.setdefault(tenant, asyncio.Lock())
        return await in_turn(turn, self._sandboxes.run, job, *arguments)


def read_generation(deployment: Deployment) -> GenerationConfig:
    """Reads the base's generation_config.json, or else the stop tokens in its config.json."""
    folder = deployment.files.folder()
    path = folder / "generation_config.json"
    try:
        if path.exists():
            return parse_generation(dict(json.loads(path.read_bytes())))
        path = folder / "config.json"
        return msgspec.convert(
            {"eos_token_id": json.loads(path.read_bytes()).get("eos_token_id")}, GenerationConfig
        )
    except (TypeError, ValueError, msgspec.ValidationError) as error:
        raise SetupError(f"Cannot read {path}: {error}") from error


def _render_confined(sandbox: Sandbox, template: str, variables: dict[str, Any]) -> str:
    return sandbox.call(
        str,
        render,
        template,
        variables,
        what="The adapter's chat template",
        seconds=limits.TEMPLATE_SECONDS,
        memory=limits.TEMPLATE_MEMORY,
    )


def _write_confined(sandbox: Sandbox, template: Template, chat: Chat) -> Written | Unfit:
    outcome: Any = Written | Unfit
    return sandbox.call(  # type: ignore[no-any-return]
        outcome,
        write_prompt,
        template,
        chat,
        what="The chat template",
        seconds=limits.TEMPLATE_SECONDS + _SECONDS_PER_MESSAGE * len(chat.messages),
        memory=limits.TEMPLATE_MEMORY,
    )


def _assemble_confined(sandbox: Sandbox, outline: Outline) -> str:
    return sandbox.call(
        str, assemble, outline, what="Compiling it", seconds=GRAMMAR_SECONDS, memory=GRAMMAR_MEMORY
    )


def _added_count(tokenizer: Tokenizer) -> int:
    return 32 + len(tokenizer.get_added_tokens_decoder())


def _stop_ids(
    tokenizer: Tokenizer, special: dict[str, str], generation: GenerationConfig
) -> frozenset[int]:
    eos = tokenizer.token_to_id(special["eos_token"]) if "eos_token" in special else None
    return frozenset(generation.stop_ids + (() if eos is None else (eos,)))
