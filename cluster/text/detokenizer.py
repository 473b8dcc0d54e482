"""From tokens back to text, as they arrive: never half a character, never part of a stop string."""

import os
import re
from collections.abc import Sequence

from tokenizers import Tokenizer

_BROKEN = "\ufffd"
_CONTEXT = 6  # tokens; how one is spelled can depend on those before it
_MOST_HELD = 16  # past this, the bytes are no character's beginning


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], skip_special: bool) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._spelled = list(before[-_CONTEXT:])
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._new_text()
        return (
            "" if text.endswith(_BROKEN) and len(self._held) < _MOST_HELD else self._release(text)
        )

    def flush(self) -> str:
        return self._release(self._new_text()) if self._held else ""

    def _new_text(self) -> str:
        old = self._tokenizer.decode(self._spelled, self._skip_special)
        new: str = self._tokenizer.decode(self._spelled + self._held, self._skip_special)
        return new[len(os.path.commonprefix([old, new])) :]  # noqa: RUF071 (text)

    def _release(self, text: str) -> str:
        # The held tokens start on a character, so alone they are sound context for the next.
        self._spelled = self._held if text else self._spelled
        self._held = []
        return text


class StopStrings:
    def __init__(self, stops: Sequence[str], keep: bool) -> None:
        self.found: str | None = None
        self._stops, self._keep = stops, keep
        self._held = ""

    def add(self, text: str) -> str:
        """The text that may be shown now. Once `found` is set, that was the last."""
        if not self._stops:
            return text
        text = self._held + text
        hits = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            end, start, self.found = min(hits)
            self._held = ""
            return text[: end if self._keep else start]
        starts = (
            i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops)
        )
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """Spelled after itself, since some tokenizers drop a space at the start of a text."""
    once: str = tokenizer.decode([token], False)
    return once if _BROKEN in once else str(tokenizer.decode([token, token], False)[len(once) :])


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """Differs from the text's own bytes where a token is only part of a character."""
    if _BROKEN not in (text := token_text(tokenizer, token)):
        return text.encode()
    if match := re.fullmatch(r"<0x(..)>", piece := tokenizer.id_to_token(token) or ""):
        return bytes.fromhex(match[1])
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    return bytes(map(byte_of.__getitem__, piece)) if set(piece) <= byte_of.keys() else text.encode()
