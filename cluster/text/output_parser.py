"""Splits an answer into reasoning, content and tool calls, as its text arrives.

The pieces of a stream add up to the whole reply, wherever the text was cut.
"""

import json
import re
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from lorafleet.cluster.text.tool_formats import ARGS, CALL_ID, THINK, THOUGHT, CallFormat, Thinking

_T = TypeVar("_T")
_Reading = Generator[None, None, _T]  # pauses until there is more text

_STRUCTURE = re.compile(r'["\\{}]')
_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{', re.ASCII
)
_NAME = re.compile(rf"([\w.-]+)(?:{re.escape(CALL_ID)}\w*)?(?:{re.escape(ARGS)})?\s*")


@dataclass(frozen=True)
class ExpectedOutput:
    """Says what an answer may hold beside its content: reasoning, and calls of which tools."""

    thinking: Thinking | None = None
    calls: CallFormat | None = None
    tools: frozenset[str] = frozenset()
    parallel: bool = True
    named: bool = False  # the request named the one tool to call

    @property
    def markers(self) -> list[str]:
        """The strings that open or close reasoning and calls in such an answer."""
        markers = [THINK, THOUGHT] if self.thinking else []
        if calls := self.calls:
            markers += [calls.opener, calls.closer, *(() if calls.bare else (ARGS, CALL_ID))]
        return [marker for marker in markers if marker]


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
    """Parses one choice's answer piece by piece. `calls` counts the tool calls found so far.

    Its private methods are generators that pause when they need more text, so each reads like a
    parser of a whole string.
    """

    def __init__(self, expected: ExpectedOutput) -> None:
        self.calls = 0
        self._expected, self._parsed = expected, ParsedOutput()
        self._text, self._ended = "", False
        self._reading = self._answer()

    def add(self, text: str, last: bool) -> ParsedOutput:
        """Takes the next piece of text, and returns what is now certain. `last` ends the answer."""
        self._text, self._ended, self._parsed = self._text + text, last, ParsedOutput()
        next(self._reading, None)
        return self._parsed

    def _answer(self) -> _Reading[None]:
        thinking, calls = self._expected.thinking, self._expected.calls
        if thinking and ((yield from self._take(THINK)) or thinking == "begun"):
            yield from self._skip()
            yield from self._copy("reasoning", THOUGHT)
            yield from self._skip()
        if calls and calls.bare:
            yield from self._take(calls.opener)
            while (yield from self._at("{")) and (yield from self._call(only_known=True)):
                yield from self._skip(";,")
        while calls and not calls.bare and (yield from self._copy("content", calls.opener)):
            if not (yield from self._marked_calls(calls)):
                self._parsed.content += calls.opener
        while True:
            self._parsed.content += self._cut(len(self._text))
            yield

    def _marked_calls(self, calls: CallFormat) -> _Reading[bool]:
        """Reads the calls after an opener. Text that is no call is left to be read as content."""
        if calls.closer:
            found = (yield from self._at("{")) and (yield from self._call())
            if found:
                yield from self._take(calls.closer)
        elif (yield from self._take("[")):
            found = False
            while (yield from self._at("{")) and (yield from self._call()):
                found = True
                yield from self._skip(",")
            if found:
                yield from self._take("]")
            else:
                self._text = "[" + self._text
        else:
            found = yield from self._named_call()
        if found:
            yield from self._skip()
        return found

    def _named_call(self) -> _Reading[bool]:
        """Reads NAME[ARGS]{…}, as Mistral's later models write a call."""
        while (brace := self._text.find("{", 0, 256)) < 0 and len(self._text) < 256:
            if self._ended:
                return False
            yield
        if brace < 0 or not (match := _NAME.fullmatch(self._text[:brace].lstrip())):
            return False
        self._cut(brace)
        self._begin(match[1])
        yield from self._object(0, arguments=True)
        return True

    def _call(self, only_known: bool = False) -> _Reading[bool]:
        """Reads {"name": …, "arguments": …}. In that order, the arguments are streamed."""
        braces, known = _Braces(), self._expected.tools
        while (end := braces.scan(self._text, until=(0, 2))) is None:
            if self._ended:
                return False
            yield
        if (head := _HEAD.fullmatch(self._text, self._text.index("{"), end)) and (
            head[1] in known or not only_known
        ):
            self._cut(end - 1)
            self._begin(head[1])
            yield from self._object(0, arguments=True)
            yield from self._object(1, arguments=False)
            return True
        while braces.depth and (end := braces.scan(self._text, until=(0,))) is None:
            if self._ended:
                return False
            yield
        assert end is not None
        if not (call := _whole_call(self._text[:end])) or (only_known and call[0] not in known):
            return False
        self._cut(end)
        self._begin(call[0])
        self._add_arguments(call[1])
        return True

    def _object(self, depth: int, arguments: bool) -> _Reading[None]:
        """Reads to the end of an object that is `depth` braces open."""
        braces = _Braces(depth)
        while True:
            end = braces.scan(self._text, until=(0,))
            text = self._cut(len(self._text) if end is None else end)
            braces.at -= len(text)
            if arguments and text:
                self._add_arguments(text)
            if end is not None or self._ended:
                return
            yield

    def _begin(self, name: str) -> None:
        self.calls += 1
        if self._expected.parallel or self.calls == 1:
            self._parsed.calls.append(ToolCall(self.calls - 1, name))

    def _add_arguments(self, text: str) -> None:
        if self._expected.parallel or self.calls == 1:
            if not self._parsed.calls:
                self._parsed.calls.append(ToolCall(self.calls - 1, None))
            self._parsed.calls[-1].arguments += text

    def _copy(self, into: Literal["reasoning", "content"], marker: str) -> _Reading[bool]:
        """Passes on the text before the marker, less trailing space. False if no marker comes."""
        while True:
            text = self._text
            if (at := text.find(marker)) >= 0:
                shown, self._text = text[:at].rstrip(), text[at + len(marker) :]
            elif self._ended:
                shown = self._cut(len(text))
            else:
                held = next(n for n in range(len(marker), -1, -1) if text.endswith(marker[:n]))
                shown = self._cut(len(text[: len(text) - held].rstrip()))
            setattr(self._parsed, into, getattr(self._parsed, into) + shown)
            if at >= 0 or self._ended:
                return at >= 0
            yield

    def _at(self, marker: str) -> _Reading[bool]:
        """Says whether the marker is next, after any space."""
        while marker.startswith(rest := self._text.lstrip()) and rest != marker and not self._ended:
            yield
        return rest.startswith(marker)

    def _take(self, marker: str) -> _Reading[bool]:
        if found := (yield from self._at(marker)):
            self._text = self._text.lstrip()[len(marker) :]
        return found

    def _skip(self, also: str = "") -> _Reading[None]:
        while not (rest := self._text.lstrip(" \t\r\n" + also)) and not self._ended:
            yield
        self._text = rest

    def _cut(self, length: int) -> str:
        cut, self._text = self._text[:length], self._text[length:]
        return cut


class _Braces:
    """Counts the braces of JSON text that grows, leaving out those in strings."""

    def __init__(self, depth: int = 0) -> None:
        self.depth, self.at, self._quoted = depth, 0, False

    def scan(self, text: str, until: tuple[int, ...]) -> int | None:
        """Returns the offset after the next brace that brings the depth to one in `until`."""
        while match := _STRUCTURE.search(text, self.at):
            self.at, sign = match.end(), match[0]
            if sign == '"':
                self._quoted = not self._quoted
            elif self._quoted:
                self.at += sign == "\\"
            elif sign != "\\":
                self.depth += 1 if sign == "{" else -1
                if self.depth in until:
                    return self.at
        self.at = max(self.at, len(text))
        return None


def _whole_call(text: str) -> tuple[str, str] | None:
    """Returns the name and arguments of a complete JSON call, or None if it is not one."""
    try:
        call = json.loads(text)
        name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return (name.encode().decode(), arguments.encode().decode())  # no lone surrogates
    except (ValueError, KeyError, AttributeError, RecursionError):
        return None
