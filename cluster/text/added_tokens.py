"""This module gives an adapter a tokenizer with its added tokens, without copying the base's.

A copy of a real tokenizer takes a second and 100 MB, nearly all of it for the vocabulary and the
merges. An adapter's tokenizer shares those with the base's, and has only its own added tokens.
"""

from collections.abc import Sequence
from typing import Any, cast

import msgspec
import tokenizers
from tokenizers import Encoding, Tokenizer

from lorafleet.registry.models.tokenizer import AddedToken

_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


def sharing_tokenizer(base: Tokenizer, tokens: Sequence[AddedToken]) -> Tokenizer:
    """Returns a tokenizer in which each token has exactly its id, be that new or reserved."""
    added = base.get_added_tokens_decoder()
    for token in tokens:
        fields = msgspec.structs.asdict(token)
        del fields["id"]
        added[token.id] = tokenizers.AddedToken(**fields)
    own = Tokenizer(base.model)
    for step in _STEPS:
        if (value := getattr(base, step)) is not None:
            setattr(own, step, value)
    own.add_tokens([added[i] for i in sorted(added)])
    given = {i: own.token_to_id(token.content) for i, token in added.items()}
    moved = {wanted: got for wanted, got in given.items() if got is not None and got != wanted}
    return cast(Tokenizer, _Renumbered(own, moved)) if moved else own


class _Renumbered:
    """This stands in for a tokenizer whose added tokens the library has given other ids.

    The library numbers them from the vocabulary's end, whereas an adapter may leave gaps, or
    rename a reserved token inside the vocabulary.
    """

    def __init__(self, inner: Tokenizer, moved: dict[int, int]) -> None:
        self._inner = inner
        self._outward = {got: wanted for wanted, got in moved.items()}
        self._inward: dict[int, int | None] = dict.fromkeys(self._outward) | moved

    def token_to_id(self, token: str) -> int | None:
        got: int | None = self._inner.token_to_id(token)
        if got in self._outward:
            return self._outward[got]
        return None if got in self._inward else got  # an added token has taken its id

    def id_to_token(self, token: int) -> str | None:
        got = self._inward.get(token, token)
        return None if got is None else self._inner.id_to_token(got)

    def get_added_tokens_decoder(self) -> dict[int, tokenizers.AddedToken]:
        added = self._inner.get_added_tokens_decoder()
        return {self._outward.get(got, got): token for got, token in added.items()}

    def encode(self, text: str, add_special_tokens: bool = True) -> "_RenumberedEncoding":
        return self.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def encode_batch(self, *arguments: Any, **options: Any) -> list["_RenumberedEncoding"]:
        encodings = self._inner.encode_batch(*arguments, **options)
        return [_RenumberedEncoding(encoding, self._outward) for encoding in encodings]

    encode_batch_fast = encode_batch

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        text: str = self._inner.decode(self._inner_ids(ids), skip_special_tokens)
        return text

    def decode_batch(self, many: list[list[int]], skip_special_tokens: bool = True) -> list[str]:
        texts: list[str] = self._inner.decode_batch(
            [self._inner_ids(ids) for ids in many], skip_special_tokens
        )
        return texts

    def _inner_ids(self, ids: Sequence[int]) -> list[int]:
        return [got for i in ids if (got := self._inward.get(i, i)) is not None]


class _RenumberedEncoding:
    def __init__(self, inner: Encoding, outward: dict[int, int]) -> None:
        self._inner, self.ids = inner, [outward.get(i, i) for i in inner.ids]

    def __len__(self) -> int:
        return len(self.ids)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)
