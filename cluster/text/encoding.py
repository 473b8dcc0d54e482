"""This module turns text of any length into tokens, a window at a time.

A tokenizer takes about a second and 100 MB for each MiB, and cannot be interrupted. In windows, a
long text takes turns with other tenants' work, and is given up as soon as it has too many tokens.
Two windows are joined only where both give the same tokens, so the result is that of the whole.
"""

import re
from dataclasses import dataclass, field

from tokenizers import Encoding, Tokenizer

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.common.turns import in_thread
from lorafleet.registry.models.tokenizer import frame

WINDOW = 1 << 16  # characters
WIDEST = 1 << 20  # to which a window grows while it has no place for a seam
_QUICK = 2000  # characters that are encoded faster than a thread wakes
_MARGIN = 2048  # characters between a seam and its window's end, which changes the last tokens
_LEAD = 32  # tokens between a window's start, which changes the first tokens, and its seam
_AGREED = 8  # tokens on each side of a seam

# How white space is split can depend on where a run of it ends, so no seam lies inside one.
_VISIBLE = re.compile(r"\S")
_WORD_START = re.compile(r"\s\S")


@dataclass
class Encoded:
    """These are a text's tokens and, if they were asked for, the characters at which they start."""

    ids: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)


class TooManyTokens(Exception):
    """The text has more tokens than the caller can use. The rest of it was not read."""


async def encode(
    tokenizer: Tokenizer, text: str, special: bool, most: int, keep_end: bool, starts: bool
) -> Encoded:
    """Returns the text's tokens, with the tokenizer's own around them if `special`.

    Once there are more than `most` and text is left, it raises TooManyTokens. With `keep_end` it
    returns more than the last `most` instead, and reads only as much of the text as those need.
    """
    if len(text) < _QUICK and not starts:
        return Encoded(tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids)
    span = max(WINDOW, 6 * most) if keep_end else len(text)
    while True:
        begin = await in_thread(_word_start, text, len(text) - span, quick=span >= len(text))
        found = await _encode_from(tokenizer, text, begin, most, keep_end, starts)
        if not begin or len(found.ids) > most + _LEAD:
            break
        span = 2 * (len(text) - begin + span)
    if begin:
        del found.ids[:_LEAD], found.starts[:_LEAD]
    if special:
        before, after = frame(tokenizer)
        found.ids[:0], found.starts[:0] = before, [0] * len(before) * starts
        found.ids += after
        found.starts += [len(text)] * len(after) * starts
    return found


async def encode_start(tokenizer: Tokenizer, text: str, special: bool, most: int) -> Encoded:
    """Returns all of the text's tokens, or more than the first `most` and little of the rest.

    A call may have thousands of texts, so it first tries the few words that are usually enough.
    """
    word = _word_start(text, 6 * (most + _LEAD))
    ids = await _first_ids(tokenizer, text[: word + 2], most + _LEAD) if word else []
    if len(ids) > most + _LEAD:
        del ids[most + 1 :]  # the cut changes the last ones
    else:
        ids = await _first_ids(tokenizer, text, most)
    before, after = frame(tokenizer) if special else ((), ())
    return Encoded([*before, *ids, *after])


async def _first_ids(tokenizer: Tokenizer, text: str, most: int) -> list[int]:
    windows, quick = _Windows(tokenizer, text, 0, False), len(text) < _QUICK
    while len(windows.found.ids) <= most and not await in_thread(windows.advance, quick=quick):
        pass
    return windows.found.ids


def _word_start(text: str, at: int) -> int:
    """Returns the start of a word near `at`, where the text can be entered, or else 0."""
    match = _WORD_START.search(text, at, at + WINDOW // 2) if at > 0 else None
    return match.start() if match else 0


async def _encode_from(
    tokenizer: Tokenizer, text: str, begin: int, most: int, keep_end: bool, starts: bool
) -> Encoded:
    windows = _Windows(tokenizer, text, begin, starts)
    found = windows.found
    while not await in_thread(windows.advance, quick=len(text) < _QUICK):
        if keep_end:
            del found.ids[: -most - 2 * _LEAD], found.starts[: -most - 2 * _LEAD]
        elif len(found.ids) + windows.waiting > most:
            raise TooManyTokens
    return found


class _Windows:
    """This is the state of one pass over a text. Each `advance` encodes one window."""

    def __init__(self, tokenizer: Tokenizer, text: str, begin: int, starts: bool) -> None:
        self.found = Encoded()
        self._tokenizer, self._text, self._starts = tokenizer, text, starts
        self._begin, self._size = begin, WINDOW
        self._window: Encoding | None = None
        self._first = 0  # the window's first token that is not in `found`
        self._end_of_last = begin

    @property
    def waiting(self) -> int:
        """How many more tokens the text has at least. A token is a byte or more."""
        return max(0, len(self._window or ()) - self._first - 4 * _MARGIN)

    def advance(self) -> bool:
        """Returns True once the text's last token is in `found`."""
        if self._window is None:
            self._window = self._encode(self._begin, self._size)
        elif not self._join(self._window):
            if self._size >= WIDEST:
                message = (
                    f"The text repeats itself or is white space for about {WIDEST} characters "
                    f"after character {self._begin}, which is too long to tokenize at once."
                )
                raise ApiError(400, "invalid_request", message, "prompt")
            self._size *= 2
            self._window = self._encode(self._begin, self._size)
        if ended := self._begin + self._size >= len(self._text):
            self._take(self._window, len(self._window))
        return ended

    def _encode(self, begin: int, size: int) -> Encoding:
        # Unlike `encode`, this lets go of the GIL.
        return self._tokenizer.encode_batch([self._text[begin : begin + size]], False, False)[0]

    def _join(self, window: Encoding) -> bool:
        """Moves on to a window that starts near this one's end, if the two agree at a seam."""
        end = self._begin + self._size
        visible = _VISIBLE.search(self._text, end - 2 * _MARGIN, end - _MARGIN)
        seam = window.char_to_token(visible.start() - self._begin) if visible else None
        if not visible or seam is None or seam - _LEAD <= self._first:
            return False
        begin = self._begin + _span(window, seam - _LEAD)[0]
        following = self._encode(begin, WINDOW)
        first = following.char_to_token(visible.start() - begin)
        if first is None or (
            _around(window, seam, self._begin) != _around(following, first, begin)
        ):
            return False
        self._take(window, seam)
        self._window, self._first, self._begin, self._size = following, first, begin, WINDOW
        return True

    def _take(self, window: Encoding, until: int) -> None:
        self.found.ids += window.ids[self._first : until]
        for start, end in window.offsets[self._first : until] if self._starts else ():
            # Some tokenizers leave a token's leading space out of its offsets.
            self.found.starts.append(min(self._begin + start, self._end_of_last))
            self._end_of_last = self._begin + end


def _around(window: Encoding, token: int, begin: int) -> tuple[list[int], int]:
    """Returns the tokens on both sides of one, and the place in the whole text where it ends."""
    ids = window.ids[max(0, token - _AGREED) : token + _AGREED]
    return ids, begin + _span(window, token)[1]


def _span(window: Encoding, token: int) -> tuple[int, int]:
    span = window.token_to_chars(token)
    assert span is not None  # only the tokenizer's own framing tokens have none
    return span
