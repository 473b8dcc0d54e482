"""Follows one request through its grammar, and says which tokens may come next."""

import copy
import time
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from msgspec import Struct
from numpy.typing import NDArray

LIMITS = LLParserLimits(max_lexer_states=100_000, verbose_errors=False)
MASK_SECONDS = 1.0  # of processor time, for one token

Mask = NDArray[np.uint8]  # a bit for each token, the lowest bit first


class GrammarSpec(Struct, frozen=True):
    """A grammar with what the last stage needs to follow it. `Sampling.grammar` is its JSON."""

    tenant: str
    grammar: str  # as llguidance takes it
    added: dict[int, str] = {}  # the adapter's own tokens; "" for one that stands for no text


class GrammarError(Exception):
    """A grammar cannot be compiled or followed. It fails the one request."""


class GrammarMatcher:
    """One request's position in its grammar.

    All adapters use the base's token table, since building one holds the interpreter for a second.
    An adapter's own tokens are therefore checked one by one, as the text they stand for.
    """

    def __init__(
        self, matcher: LLMatcher, table: LLTokenizer, added: dict[int, str], stop_ids: Sequence[int]
    ) -> None:
        self._matcher, self._table, self._stop_ids = matcher, table, stop_ids
        self._spelled = {token: table.greedy_tokenize(text) for token, text in added.items()}

    def copy(self) -> "GrammarMatcher":
        """Returns one that goes on from here by itself. Not every grammar can be rolled back."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def advance(self, tokens: Sequence[int]) -> Mask:
        """Consumes these tokens, and returns the mask of those that may follow."""
        for token in tokens:
            spelled = self._spelled.get(token)
            self._matcher.consume_tokens(spelled if spelled and not self._named(token) else [token])
        began = time.thread_time()
        mask = np.frombuffer(bytearray(self._matcher.compute_bitmask()), np.uint8)
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error().splitlines()[0][:400])
        for token, spelled in self._spelled.items():
            named = self._table.is_special_token(token) and allows(mask, token)
            fits = bool(spelled) and self._matcher.validate_tokens(spelled) == len(spelled)
            _set(mask, token, named or fits)
        if allows(mask, self._table.eos_token):
            for token in self._stop_ids:
                _set(mask, token, True)
        if time.thread_time() - began > MASK_SECONDS:
            raise GrammarError(f"one token took it more than {MASK_SECONDS:.0f} s")
        return mask

    def _named(self, token: int) -> bool:
        """Whether the grammar asks for this token by its id."""
        return self._table.is_special_token(token) and self._matcher.validate_tokens([token]) == 1


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def _set(mask: Mask, token: int, allowed: bool) -> None:
    if allows(mask, token) != allowed:
        mask[token >> 3] ^= 1 << (token & 7)
