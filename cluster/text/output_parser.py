"""Splits an answer into reasoning, content and tool calls, as its text arrives.

The pieces of a stream add up to the whole reply, wherever the text was cut. Models write damaged
calls too. Such a call ends where the next one begins, and what cannot be read as a call is content.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lorafleet.cluster.text.text_feed import Reading, TextFeed
from lorafleet.cluster.text.tool_formats import ARGS, CALL_ID, THINK, THOUGHT, CallFormat, Thinking

_LABELS = ("id", "type", "index")  # keys that models add to a call, and that a reply has anew
_LABEL = rf'"(?:{"|".join(_LABELS)})"\s*:\s*(?:"[\w-]*"|\d+)\s*'
_NAME = rf'\{{\s*(?:{_LABEL},\s*)*"name"\s*:\s*"([^"\\]+)"'
_ARGUMENTS = r'"(?:arguments|parameters)"\s*:'
_START = re.compile(rf"{_NAME}|\{{\s*(?:{_LABEL},\s*)*{_ARGUMENTS}")
_HEAD = re.compile(rf"{_NAME}\s*,\s*{_ARGUMENTS}\s*(?=\{{)")
_TAIL = re.compile(rf"\s*(?:,\s*{_LABEL})*\}}")
_NAMED = re.compile(rf"\s*([\w.-]+)(?:{re.escape(CALL_ID)}\w*)?(?:{re.escape(ARGS)})?\s*(?=\{{)")
_SIGN = re.compile(r'["\\{}<\[]')  # JSON's own, and those with which a marker begins
_DEEPEST = 24  # unclosed braces after what may be the next call; it bounds how often text is reread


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
    parser of a whole string. The work is linear in the length of the text.
    """

    def __init__(self, expected: ExpectedOutput) -> None:
        self.calls = 0
        self._expected, self._feed = expected, TextFeed()
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._names: dict[int, str] = {}
        self._arguments: defaultdict[int, list[str]] = defaultdict(list)
        self._reading = self._answer()

    def add(self, text: str, last: bool) -> ParsedOutput:
        """Takes the next piece of text, and returns what is now certain. `last` ends the answer."""
        self._feed.add(text, last)
        next(self._reading, None)
        calls = [
            ToolCall(index, self._names.get(index), "".join(pieces))
            for index, pieces in self._arguments.items()
            if self._expected.parallel or index == 0
        ]
        parsed = ParsedOutput("".join(self._reasoning), "".join(self._content), calls)
        for passed_on in (self._reasoning, self._content, self._names, self._arguments):
            passed_on.clear()
        return parsed

    def _answer(self) -> Reading[None]:
        feed, thinking = self._feed, self._expected.thinking
        if thinking and ((yield from feed.take(THINK)) or thinking == "begun"):
            yield from feed.skip()
            yield from self._copy(self._reasoning, THOUGHT)
            yield from feed.take(THOUGHT)
            yield from feed.skip()
        if self._expected.calls:
            yield from self._content_and_calls(self._expected.calls)
        while feed.window or (yield from feed.more()):
            self._content.append(feed.cut(len(feed.window)))

    def _content_and_calls(self, form: CallFormat) -> Reading[None]:
        """Reads to the end of the text.

        Where calls stand in a row with no opener each, any brace after the row's start may begin
        one. In prose, a bare call is looked for only after its opener or a semicolon.
        """
        feed = self._feed
        in_row = form.bare and (yield from feed.at("{"))
        while True:
            sign = "{" if in_row else ";" if form.bare else ""
            if (space := (yield from self._copy(self._content, form.opener, sign))) is None:
                return
            if not (lead := (yield from feed.take(form.opener))):
                lead = space + (yield from feed.take(";"))
                in_row = in_row or (yield from feed.at("{"))
                yield from self._row(form, lead, only_known=True)
            elif not form.bare and not form.closer and (named := (yield from feed.match(_NAMED))):
                feed.cut(named.end())
                yield from self._object(form, self._begin(named[1]), in_row)
                yield from feed.skip("}")
            else:
                if not (yield from feed.at(form.opener)):
                    lead += yield from feed.take("[")
                yield from self._row(form, lead, only_known=form.bare)
                in_row = not form.closer

    def _row(self, form: CallFormat, lead: str, only_known: bool) -> Reading[None]:
        """Reads calls that follow one another. If there is none, `lead` was content after all."""
        feed, before = self._feed, self.calls
        while (yield from feed.at("{")):
            lead += yield from feed.skip()
            if (text := (yield from self._call(form, only_known))) is not None:
                self._content += [lead, text]
                return
            lead = ""
            yield from feed.skip(",;}")
        self._content.append(lead)
        if self.calls > before:
            yield from feed.take("]")
            yield from feed.take(form.closer)
            yield from feed.skip()

    def _call(self, form: CallFormat, only_known: bool) -> Reading[str | None]:
        """Reads {"name": …, "arguments": …}, and returns the text instead if that is no call.

        With the keys in that order, the arguments are streamed.
        """
        feed, known = self._feed, self._expected.tools
        if (head := (yield from feed.match(_HEAD))) and (head[1] in known or not only_known):
            feed.cut(head.end())
            yield from self._object(form, self._begin(head[1]), in_row=not form.closer)
            if tail := (yield from feed.match(_TAIL)):
                feed.cut(tail.end())
            return None
        pieces: list[str] = []
        yield from self._object(form, pieces.append, in_row=not form.closer)
        call = _whole_call(text := "".join(pieces))
        if not call or (only_known and call[0] not in known):
            return text
        name, arguments, others = call
        self._begin(name)(arguments)
        self._content.append(others)
        return None

    def _begin(self, name: str) -> Callable[[str], None]:
        """Counts a new call, and returns the function that adds to its arguments."""
        index, self.calls = self.calls, self.calls + 1
        self._names[index], self._arguments[index] = name, []
        return lambda text: self._arguments[index].append(text)

    def _object(self, form: CallFormat, emit: Callable[[str], None], in_row: bool) -> Reading[None]:
        """Passes on the JSON object that comes next.

        From a marker, or from what looks like the row's next call, text is held back. It belongs
        to the object if that proves valid. Otherwise the object ended there, and it is read again.
        """
        feed = self._feed
        passed: list[str] = []
        held: list[str] = []
        depth, quoted = 0, False
        while feed.window or (yield from feed.more()):
            sign = _SIGN.search(feed.window)
            border, length = False, sign.start() if sign else len(feed.window)
            if not length:
                length, char = 1, feed.window[0]
                if char == '"':
                    quoted = not quoted
                elif char == "\\":
                    length = len((yield from feed.starts('\\"', "\\\\"))) or 1
                elif char in "{}":
                    if char == "{" and in_row and passed and not held:
                        border = yield from self._at_call()
                    depth += 0 if quoted else 1 if char == "{" else -1
                else:
                    border = bool((yield from feed.starts(form.opener, form.closer)))
                    if border and not quoted:
                        break
            text = feed.cut(length)
            if held or border:
                held.append(text)
            else:
                passed.append(text)
                emit(text)
            if not depth or (held and depth > _DEEPEST):
                break
        if held and not depth and _decoded("".join(passed + held)) is not None:
            emit("".join(held))
        else:
            feed.put_back("".join(held))

    def _at_call(self) -> Reading[bool]:
        start = yield from self._feed.match(_START)
        return bool(start and (start[1] is None or start[1] in self._expected.tools))

    def _copy(self, into: list[str], *markers: str) -> Reading[str | None]:
        """Passes on the text before the next marker, and returns the white space that ends it.

        That space is not passed on. If no marker comes, all text is, and the result is None.
        """
        feed, space = self._feed, list[str]()
        firsts = re.compile("|".join(re.escape(marker[0]) for marker in markers if marker))
        while feed.window or (yield from feed.more()):
            if (yield from feed.starts(*markers)):
                return "".join(space)
            first = firsts.search(feed.window, 1)
            text = feed.cut(first.start() if first else len(feed.window))
            if shown := text.rstrip():
                into += [*space, shown]
                space.clear()
            space.append(text[len(shown) :])
        into += space
        return None


def _decoded(text: str, build: Callable[..., object] = dict) -> Any:
    try:
        return json.loads(text, strict=False, object_pairs_hook=build)  # line breaks may be raw
    except (ValueError, RecursionError):
        return None


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(built := dict(members)) < len(members):
        raise ValueError("A key is repeated, and one of its values would be lost.")
    return built


def _whole_call(text: str) -> tuple[str, str, str] | None:
    """Returns a JSON call's name, its arguments and any other members, or None if it is no call."""
    call = _decoded(text, _without_repeats)
    if not isinstance(call, dict) or not isinstance(name := call.pop("name", None), str):
        return None
    others = {k: v for k, v in call.items() if k not in _LABELS or isinstance(v, dict | list)}
    key = "arguments" if "arguments" in others else "parameters"
    if others and key not in others:  # its arguments may be under another key
        return None
    if not isinstance(arguments := others.pop(key, None), str):
        arguments = json.dumps({} if arguments is None else arguments, ensure_ascii=False)
    rest = json.dumps(others, ensure_ascii=False) if others else ""
    try:
        (name + arguments + rest).encode()
    except UnicodeEncodeError:  # an escape stood for half of a character
        return None
    return name, arguments, rest
