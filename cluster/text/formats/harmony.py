"""Harmony, gpt-oss's format, in which an answer is a row of messages that each have a header."""

import re
from collections.abc import Mapping

from lorafleet.cluster.text.formats.json_calls import JsonArguments
from lorafleet.cluster.text.formats.rules import Rules, either, literal
from lorafleet.cluster.text.text_feed import Reading
from lorafleet.cluster.text.tool_formats import (
    CALL,
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    RETURN,
    START,
    CallFormat,
    ReasoningFormat,
    Thinking,
)

_FUNCTIONS = "functions."
_ENDS = (END, CALL, RETURN)
_BORDERS = (*_ENDS, START, CHANNEL)
_HEADER_STARTS = (START, CHANNEL, CONSTRAIN, MESSAGE, " to=")
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"to=([\w.-]+)")
_FIELD = re.compile(
    rf"{re.escape(START)}(?:assistant)?|{re.escape(CHANNEL)}\s*(?:analysis|commentary|final)?"
    rf"|{re.escape(CONSTRAIN)}(?:\s?[A-Za-z]+\b)?|to=[\w.-]+|\b(?:json|code)\b"
)
_FIELDS = re.compile(rf"(?:\s*(?:{_FIELD.pattern}))*+\s*")


class Harmony(JsonArguments):
    """The channel `analysis` is reasoning, a message `to=functions.NAME` is a call, and the others
    are content. The prompt has begun the first header, and a call ends the answer.
    """

    @classmethod
    def calls_rule(
        cls, rules: Rules, form: CallFormat, tools: Mapping[str, str], many: bool, free: bool
    ) -> str:
        def one(name: str, arguments: str) -> str:
            to = literal(f" to={_FUNCTIONS}{name}")
            return f"({channel} {to} | {to} {channel}) {kind} {rules.marker(MESSAGE)} {arguments}"

        channel = f'{rules.marker(CHANNEL)} "commentary"'
        # Something must come before "json", or it would be part of the channel's or tool's name.
        kind = rules.rule(f'((" " | " "? {rules.marker(CONSTRAIN)}) "json")?')
        call = either(map(one, tools, tools.values()))
        if not free:
            return call
        final = cls.content_rule(rules, rules.text_without(*_BORDERS))
        return f"{final} | {cls._message_rule(rules, 'commentary')}? {call}"

    @classmethod
    def reasoning_rule(cls, rules: Rules, form: ReasoningFormat, thinking: Thinking) -> str:
        return f"{cls._message_rule(rules, form.label)}?"

    @classmethod
    def content_rule(cls, rules: Rules, content: str) -> str:
        channel, constrain, message = map(rules.marker, (CHANNEL, CONSTRAIN, MESSAGE))
        return f'{channel} "final" (" " {constrain} "json")? {message} {content}'

    @staticmethod
    def _message_rule(rules: Rules, channel: str) -> str:
        """Returns a Lark expression for a message of free text, and the start of the next."""
        header = f"{rules.marker(CHANNEL)} {literal(channel)} {rules.marker(MESSAGE)}"
        return f'({header} {rules.text_until(END)} {rules.marker(START)} "assistant")'

    @property
    def _borders(self) -> tuple[str, ...]:
        return _BORDERS

    def read(self) -> Reading[None]:
        yield from self._content_and_calls()

    def _content_and_calls(self) -> Reading[None]:
        """Reads all messages. Text without a header, such as a continued answer, is content."""
        feed, thinking = self.feed, self.expected.thinking
        written: set[bool] = set()  # whether reasoning, and whether content, has had a message
        while feed.window or (yield from feed.more()):
            channel, recipient = "", ""
            if (yield from feed.starts(*_HEADER_STARTS)):
                channel, recipient = yield from self._header()
            name = recipient.removeprefix(_FUNCTIONS)
            if self.expected.calls and name and (name != recipient or name in self.expected.tools):
                yield from self._call(name)
                channel = ""
            if (feed.window or (yield from feed.more())) and not (
                yield from feed.starts(*_BORDERS)
            ):
                reasons = channel == "analysis" and thinking is not None
                into = self.reasoning if reasons else self.content
                into.append("\n" if reasons in written else "")
                written.add(reasons)
                space = yield from self._copy(into, *_BORDERS)
                into.append(space or "")
            if end := (yield from feed.starts(*_ENDS)):
                feed.cut(len(end))
                yield from feed.skip()

    def _header(self) -> Reading[tuple[str, str]]:
        """Reads a header, and returns its channel and recipient.

        Words that have strayed into it are kept. If it never ends, they are the message.
        """
        feed = self.feed
        pieces = [feed.cut(len((yield from feed.starts(START))))]
        space = yield from self._copy(pieces, MESSAGE, START, "{", *_ENDS)
        header = "".join(pieces) + (space or "")
        if (yield from feed.take(MESSAGE)):
            if re.search(r"\w", stray := _FIELD.sub("", header).strip()):
                (self.reasoning if self.expected.thinking else self.content).append(stray + "\n")
        elif fields := _FIELDS.match(header):
            header, rest = fields[0], header[fields.end() :]
            feed.put_back(rest.replace(CHANNEL, ""))
        channel, recipient = _CHANNEL.search(header), _RECIPIENT.search(header)
        return channel[1] if channel else "", recipient[1] if recipient else ""

    def _call(self, name: str) -> Reading[None]:
        feed, emit = self.feed, self._begin(name)
        yield from feed.skip()
        if (yield from feed.starts("{")):
            yield from self._object(emit, in_row=False)
            yield from feed.skip("}")
        else:
            pieces: list[str] = []
            yield from self._copy(pieces, *_BORDERS)
            emit("".join(pieces) or "{}")
