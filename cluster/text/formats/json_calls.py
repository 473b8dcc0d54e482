"""Calls that are JSON objects: those of Hermes, Llama 3, Mistral and Granite."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from lorafleet.cluster.text.formats.rules import Rules, either, literal
from lorafleet.cluster.text.formats.syntax import Emit, Syntax
from lorafleet.cluster.text.text_feed import Reading
from lorafleet.cluster.text.tool_formats import ARGS, CALL_ID, CallFormat

_LABELS = ("id", "type", "index")  # keys that models add to a call, and that a reply has anew
_LABEL = rf'"(?:{"|".join(_LABELS)})"\s*:\s*(?:"[\w-]*"|\d+)\s*'
_NAME = rf'\{{\s*(?:{_LABEL},\s*)*"name"\s*:\s*"(?P<name>[^"\\]+)"'
_ARGUMENTS = r'"(?:arguments|parameters)"\s*:'
_START = re.compile(rf"{_NAME}|\{{\s*(?:{_LABEL},\s*)*{_ARGUMENTS}")
_HEAD = re.compile(rf"{_NAME}\s*,\s*{_ARGUMENTS}\s*(?=\{{)")
_TAIL = re.compile(rf"\s*(?:,\s*{_LABEL})*\}}")
_NAMED = re.compile(rf"\s*([\w.-]+)(?:{re.escape(CALL_ID)}\w*)?(?:{re.escape(ARGS)})?\s*(?=\{{)")
_SIGN = re.compile(r'["\\{}<\[]')  # JSON's own, and those with which a marker begins
_DEEPEST = 24  # unclosed braces after what may be the next call; it bounds how often text is reread


class JsonArguments(Syntax):
    """A syntax in which a call's arguments are a JSON object."""

    @property
    def _borders(self) -> tuple[str, ...]:
        """The markers at which a damaged object ends."""
        return self.form.opener, self.form.closer

    def _object(self, emit: Emit, in_row: bool) -> Reading[None]:
        """Passes on the JSON object that comes next.

        From a marker, or from what looks like the row's next call, text is held back. It belongs
        to the object if that proves valid. Otherwise the object ended there, and it is read again.
        """
        feed = self.feed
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
                        border = yield from self._at_next()
                    depth += 0 if quoted else 1 if char == "{" else -1
                else:
                    border = bool((yield from feed.starts(*self._borders)))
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

    def _at_next(self) -> Reading[bool]:
        start = yield from self.feed.match(_START)
        return bool(start and (start[1] is None or start[1] in self.expected.tools))


class JsonCalls(JsonArguments):
    """{"name": …, "arguments": …} after a marker or bare, or Mistral's NAME[ARGS]{…}."""

    head = re.compile(rf"[^{{\s]*\s*{_NAME}")

    @classmethod
    def calls_rule(
        cls, rules: Rules, form: CallFormat, tools: Mapping[str, str], many: bool, free: bool
    ) -> str:
        def one(name: str, arguments: str) -> str:
            if form.name_first:
                return f"{literal(name)} {rules.marker(ARGS)} {arguments}"
            head = f'{{"name": {json.dumps(name)}, "{form.key}": '
            return f'{literal(head)} {arguments} "}}"'

        call, opener = (
            rules.rule(either(map(one, tools, tools.values()))),
            rules.marker(form.opener),
        )
        if form.bare:
            tag = f"{opener}? " if form.opener in rules.ids else ""
            calls = tag + call + (f' ("; " {call})*' if many else "")
            return calls + r" | /[^{\s](?s:.*)/" if free else calls
        if form.listed:
            rest = f'" "? "[" {call}' + (f' (", " {call})*' if many else "") + ' "]"'
            rest += f" {rules.marker(form.closer)}" if form.closer else ""
        elif form.closer:
            rest = rf'"\n" {call} "\n" {rules.marker(form.closer)}'
            rest += rf' ("\n" {opener} {rest})*' if many else ""
        else:
            rest = call + (f" ({opener} {call})*" if many else "")
        return f"TEXT | {rules.text_until(form.opener)} {rest}" if free else f"{opener} {rest}"

    def _content_and_calls(self) -> Reading[None]:
        """Reads to the end of the text.

        Where calls stand in a row with no opener each, any brace after the row's start may begin
        one. In prose, a bare call is looked for only after its opener or a semicolon.
        """
        feed, form = self.feed, self.form
        in_row = form.bare and (yield from feed.at("{"))
        while True:
            sign = "{" if in_row else ";" if form.bare else ""
            if (space := (yield from self._content(form.opener, sign))) is None:
                return
            if not (lead := (yield from feed.take(form.opener))):
                lead = space + (yield from feed.take(";"))
                in_row = in_row or (yield from feed.at("{"))
                yield from self._row(lead, only_known=True)
            elif not form.bare and not form.closer and (named := (yield from self._named())):
                feed.cut(named.end())
                yield from self._object(self._begin(named[1]), in_row)
                yield from feed.skip("}")
            else:
                yield from self._opened_row(lead)
                in_row = form.listed or not form.closer

    def _named(self) -> Reading[re.Match[str] | None]:
        """A list is ruled out at once, since a match that fails holds up the stream."""
        return None if (yield from self.feed.at("[")) else (yield from self.feed.match(_NAMED))

    def _opened_row(self, lead: str) -> Reading[None]:
        if not (yield from self.feed.at(self.form.opener)):
            lead += yield from self.feed.take("[")
        yield from self._row(lead, only_known=self.form.bare)

    def _row(self, lead: str, only_known: bool) -> Reading[None]:
        """Reads calls that follow one another. If there is none, `lead` was content after all."""
        feed, form, before = self.feed, self.form, self.calls
        while (yield from feed.at("{")):
            lead += yield from feed.skip()
            if (text := (yield from self._call(only_known))) is not None:
                self.content += [lead, text]
                return
            lead = ""
            yield from feed.skip(",;}")
        self.content.append(lead)
        if self.calls > before:
            yield from feed.take("]")
            yield from feed.take(form.closer)
            yield from feed.skip()

    def _call(self, only_known: bool) -> Reading[str | None]:
        """Reads {"name": …, "arguments": …}, and returns the text instead if that is no call.

        With the keys in that order, the arguments are streamed.
        """
        feed, form, known = self.feed, self.form, self.expected.tools
        if (head := (yield from feed.match(_HEAD))) and (head[1] in known or not only_known):
            feed.cut(head.end())
            yield from self._object(self._begin(head[1]), in_row=form.listed or not form.closer)
            if tail := (yield from feed.match(_TAIL)):
                feed.cut(tail.end())
            return None
        pieces: list[str] = []
        yield from self._object(pieces.append, in_row=form.listed or not form.closer)
        call = _whole_call(text := "".join(pieces))
        if not call or (only_known and call[0] not in known):
            return text
        name, arguments, others = call
        self._begin(name)(arguments)
        self.content.append(others)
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
