"""Splits an answer into reasoning, content and tool calls, as its text arrives.

The pieces of a stream add up to the whole reply, wherever the text was cut. Models write damaged
calls too. Such a call ends where the next one begins, and what cannot be read as a call is content.
"""

from dataclasses import dataclass, field

from lorafleet.cluster.text.expected_output import ExpectedOutput
from lorafleet.cluster.text.formats.table import syntax_of

__all__ = ["ExpectedOutput", "OutputParser", "ParsedOutput", "ToolCall"]


@dataclass
class ToolCall:
    """A tool call, or the piece of it that has arrived since the last one."""

    index: int
    name: str | None  # only in a call's first piece
    arguments: str = ""


@dataclass
class ParsedOutput:
    """The reasoning, content and tool calls that one piece of text has added to an answer."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class OutputParser:
    """Parses one choice's answer piece by piece. `calls` counts the tool calls found so far."""

    def __init__(self, expected: ExpectedOutput) -> None:
        self.calls = 0
        self._parallel, self._reader = expected.parallel, syntax_of(expected.form)(expected)
        self._reading = self._reader.read()

    def add(self, text: str, last: bool) -> ParsedOutput:
        """Takes the next piece of text, and returns what is now certain. `last` ends the answer."""
        reader = self._reader
        reader.feed.add(text, last)
        next(self._reading, None)
        self.calls = reader.calls
        calls = [
            ToolCall(index, reader.names.get(index), "".join(pieces))
            for index, pieces in reader.arguments.items()
            if self._parallel or index == 0
        ]
        parsed = ParsedOutput("".join(reader.reasoning), "".join(reader.content), calls)
        for passed_on in (reader.reasoning, reader.content, reader.names, reader.arguments):
            passed_on.clear()
        return parsed
