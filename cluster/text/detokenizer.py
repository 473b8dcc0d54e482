"""This module turns tokens back into text as they arrive.

It never gives out half a character, or the beginning of a stop string.
"""

import functools
import os
import re
from collections.abc import Sequence

from tokenizers import Tokenizer

_BROKEN = "\ufffd"
_CONTEXT = 6  # tokens; the text of one can depend on those before it
_MOST_HELD = 16  # past this, the bytes are no character's beginning


class Detokenizer:
    """A detokenizer gives the text that each new token adds, after the tokens `before`.

    tokenizers' `DecodeStream` does not serve here. It cannot be flushed, so an answer that ends
    inside a character would lose its last text. And it holds back invalid bytes without limit, at a
    cost that grows with the square of their number.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], skip_special: bool) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._context = list(before[-_CONTEXT:])
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """Returns the new text, which is empty while a character is incomplete."""
        self._held.append(token)
        text = self._new_text()
        return (
            "" if text.endswith(_BROKEN) and len(self._held) < _MOST_HELD else self._release(text)
        )

    def flush(self) -> str:
        """Returns what was held back, with U+FFFD for an incomplete character."""
        return self._release(self._new_text()) if self._held else ""

    def _new_text(self) -> str:
        old = self._tokenizer.decode(self._context, self._skip_special)
        new: str = self._tokenizer.decode(self._context + self._held, self._skip_special)
        return new[len(os.path.commonprefix([old, new])) :]  # noqa: RUF071 (text)

    def _release(self, text: str) -> str:
        # The held tokens start on a character, so alone they are sound context for the next.
        self._context = self._held if text else self._context
        self._held = []
        return text


class StopStrings:
    """This filter ends streamed text at the first stop string, and holds back any start of one."""

    def __init__(self, stops: Sequence[str], keep: bool) -> None:
        self.found: str | None = None
        self._stops, self._keep = stops, keep
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self._shown: list[str] = []  # for each held character: itself, or "" if it is hidden

    def add(self, text: str, hidden: bool = False) -> str:
        """Returns the text that may be shown now. Once `found` is set, no more follows.

        Hidden text, such as a special token that is skipped, counts only towards a stop string.
        """
        if not self._stops:
            return "" if hidden else text
        self._shown += [""] * len(text) if hidden else text
        text = self._held = self._held + text
        hits = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            _, start, self.found = min(hits)
            before = self._release(start)
            self.flush()
            return before + self.found * self._keep
        last = range(max(0, len(text) - self._longest), len(text))
        starts = (i for i in last if any(stop.startswith(text[i:]) for stop in self._stops))
        return self._release(next(starts, len(text)))

    def names(self, text: str) -> bool:
        return any(text in stop for stop in self._stops)

    def flush(self) -> str:
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        shown, self._shown = self._shown[:count], self._shown[count:]
        self._held = self._held[count:]
        return "".join(shown)


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """Returns one token's text, as it reads in the middle of an answer.

    The token is decoded after itself, since some tokenizers drop a space at the start of a text.
    """
    once: str = tokenizer.decode([token], False)
    return once if _BROKEN in once else str(tokenizer.decode([token, token], False)[len(once) :])


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """Returns one token's bytes, which may be only a fragment of a character."""
    if _BROKEN not in (text := token_text(tokenizer, token)):
        return text.encode()
    if match := re.fullmatch(r"<0x(..)>", piece := tokenizer.id_to_token(token) or ""):
        return bytes.fromhex(match[1])
    byte_of = _byte_alphabet()
    return bytes(map(byte_of.__getitem__, piece)) if set(piece) <= byte_of.keys() else text.encode()


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
