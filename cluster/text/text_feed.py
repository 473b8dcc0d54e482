"""Text that arrives in pieces, for a parser that is written as if it had the whole string."""

import re
from collections import deque
from collections.abc import Generator
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]  # pauses until there is more text

_CHUNK = 256
_LOOKAHEAD = 320  # enough for the head of a call with the longest name that a tool may have


class TextFeed:
    """Holds the text that is not yet parsed. No result depends on where the text was cut.

    A parser sees only the short `window` at its front, so no step costs more for a long text.
    """

    def __init__(self) -> None:
        self.window = ""
        self._chunks: deque[str] = deque()
        self._ended = False

    def add(self, text: str, last: bool) -> None:
        self._chunks.extend(_chunks(text))
        self._ended = last

    def cut(self, length: int) -> str:
        """Removes text from the front of the window, and returns it."""
        cut, self.window = self.window[:length], self.window[length:]
        return cut

    def put_back(self, text: str) -> None:
        if text:
            self._chunks.extendleft(reversed(_chunks(text + self.window)))
            self.window = ""

    def more(self) -> Reading[bool]:
        """Lengthens the window, and returns False if the text has ended."""
        while not self._chunks:
            if self._ended:
                return False
            yield
        self.window += self._chunks.popleft()
        return True

    def starts(self, *markers: str) -> Reading[str]:
        """Returns the one of these markers that comes next, or an empty string."""
        for marker in markers:
            while len(self.window) < len(marker) and marker.startswith(self.window):
                if not (yield from self.more()):
                    break
            if marker and self.window.startswith(marker):
                return marker
        return ""

    def match(self, pattern: re.Pattern[str]) -> Reading[re.Match[str] | None]:
        """Matches what comes next. Further text must not be able to change the pattern's match."""
        while not (match := pattern.match(self.window, 0, _LOOKAHEAD)):
            if len(self.window) >= _LOOKAHEAD or not (yield from self.more()):
                return None
        return match

    def skip(self, also: str = "") -> Reading[str]:
        """Removes white space and these characters from the front, and returns them."""
        skipped = []
        while True:
            skipped.append(self.cut(len(self.window) - len(self.window.lstrip(" \t\r\n" + also))))
            if self.window or not (yield from self.more()):
                return "".join(skipped)

    def at(self, marker: str) -> Reading[bool]:
        """Says whether the marker comes next, after any white space."""
        taken = yield from self.take(marker)
        self.put_back(taken)
        return bool(taken)

    def take(self, marker: str) -> Reading[str]:
        """Removes and returns any white space and then the marker, if the marker comes next."""
        space = yield from self.skip()
        if (yield from self.starts(marker)):
            return space + self.cut(len(marker))
        self.put_back(space)
        return ""


def _chunks(text: str) -> list[str]:
    return [text[at : at + _CHUNK] for at in range(0, len(text), _CHUNK)]
