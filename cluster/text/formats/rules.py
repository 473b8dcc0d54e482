"""Collects the rules of a grammar in llguidance's dialect of Lark.

Its lexer takes the longest match and never goes back. Free text that ends at a marker is therefore
one terminal together with that marker, unless the marker is a token of its own.
"""

import json
from collections.abc import Iterable, Mapping


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(expressions: Iterable[str]) -> str:
    if not (joined := " | ".join(expressions)):
        raise ValueError("No value that fits the schema can be written in this model's calls.")
    return f"({joined})"


class Rules:
    """The rules of one grammar. Each method returns a Lark expression that may refer to them."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` gives the token id of each marker that is a single token."""
        self.ids = marker_ids
        self._lines = [r"TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]
        self._names: dict[tuple[str, str], str] = {}

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def _named(self, prefix: str, body: str, options: str = "") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = f"{prefix}{len(self._names)}"
            self.define(name + options, body)
        return self._names[prefix, body]

    def marker(self, marker: str) -> str:
        return f"<[{self.ids[marker]}]>" if marker in self.ids else literal(marker)

    def text_without(self, *markers: str) -> str:
        """Any text in which none of the markers is spelled out."""
        return self.terminal(f"TEXT & ~(TEXT {either(map(literal, markers))} TEXT)")

    def ended(self, text: str, marker: str) -> str:
        """A terminal's text, which must not hold the marker, and then the marker."""
        if marker in self.ids:
            return f"{self.terminal(text)} {self.marker(marker)}"
        return self.terminal(f"({text}) {literal(marker)}")

    def text_until(self, marker: str) -> str:
        """Any text, and then the marker."""
        if marker in self.ids:
            return f"TEXT {self.marker(marker)}"
        return self._named("until", f"TEXT {literal(marker)}", "[lazy]")
