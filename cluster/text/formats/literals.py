"""Calls whose arguments are nested values, but not JSON: Gemma 4's, and OLMo 3's Python calls.

They are turned into JSON as they arrive. Models mix the notations, so one reader takes all of them:
strings in any quotes or none, `:` or `=` after a key, and Python's True, False and None.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from lorafleet.cluster.text.expected_output import ExpectedOutput
from lorafleet.cluster.text.formats.rules import Rules, either, literal
from lorafleet.cluster.text.formats.schema_rules import SchemaRules
from lorafleet.cluster.text.formats.schemas import NUMBER, WORDS, Schema
from lorafleet.cluster.text.formats.syntax import NAME, Emit, Syntax, quote
from lorafleet.cluster.text.text_feed import Reading
from lorafleet.cluster.text.tool_formats import GEMMA4, OLMO3, QUOTE, CallFormat

_ESCAPED = re.compile(r"""(\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])|\\(')|(["\\\x00-\x1f])""")
_PLAIN_KEY = re.compile(r"[\w$@.-]+(?: [\w$@.-]+)*")


class _Literals(Syntax):
    json_arguments = False
    closing: ClassVar[str]  # the brackets that end a value

    def _nested(self, emit: Emit, bracket: str = "{") -> Reading[None]:
        """Passes on, as JSON, the object or list whose opening bracket has just been read."""
        feed, form = self.feed, self.form
        unclosed, at_key, comma = ["}" if bracket == "{" else "]"], bracket == "{", ""
        emit(bracket)
        while unclosed and (feed.window or (yield from feed.more())):
            char = feed.window[0]
            if (yield from feed.starts(form.closer)):
                emit("".join(reversed(unclosed)))
                return
            if (yield from feed.starts(form.opener)) or (yield from self._at_border()):
                return
            if char.isspace() or char in ",:=" + self.closing:
                feed.cut(1)
                if char == ",":
                    at_key, comma = unclosed[-1] == "}", ", "
                elif char in ":=":
                    at_key = False
                    emit(": ")
                elif char in self.closing:
                    at_key, comma = False, ""
                    emit(unclosed.pop())
                continue
            emit(comma)
            comma = ""
            if char in "{[":
                emit(feed.cut(1))
                unclosed.append("}" if char == "{" else "]")
                at_key = char == "{"
            elif not (yield from self._scalar(emit, at_key)):
                return

    def _scalar(self, emit: Emit, is_key: bool) -> Reading[bool]:
        """Passes on a string, a number or a word, and returns False if it was cut short."""
        feed, form = self.feed, self.form
        if mark := (yield from self._take(*form.inner, '"', "'")):
            if mark == QUOTE:
                return (yield from self._string(emit, partial(self._take, mark)))
            pieces: list[str] = []
            whole = yield from self._raw(pieces.append, partial(self._take, mark), escapes=True)
            text = _ESCAPED.sub(lambda m: m[1] or m[2] or quote(m[3])[1:-1], "".join(pieces))
            emit('"' + text + '"' * whole)
            return whole
        pieces, stops = [feed.cut(1)], ",\n" + self.closing + (":={[" if is_key else "")
        yield from self._copy(pieces, *stops, form.opener, form.closer, *form.inner)
        word = "".join(pieces)
        is_text = is_key or not (word in WORDS or re.fullmatch(NUMBER, word))
        emit(quote(word) if is_text else WORDS.get(word, word))
        return True

    def _take(self, *markers: str) -> Reading[str]:
        length = len((yield from self.feed.starts(*markers)))
        return self.feed.cut(length)


class Gemma4(_Literals):
    """`call:NAME{key:value}` between markers, with sorted bare keys and strings between QUOTEs."""

    head = re.compile(rf"{re.escape(GEMMA4.opener)}\s*call:\s*{NAME}\s*\{{")
    endings = ("}" + GEMMA4.closer,)
    closing = "}]"

    @classmethod
    def calls_rule(
        cls, rules: Rules, form: CallFormat, tools: Mapping[str, str], many: bool, free: bool
    ) -> str:
        calls = either(f"{literal(f'call:{name}')} {each}" for name, each in tools.items())
        call = rules.rule(f"{calls} {rules.marker(form.closer)}")
        rest = f"{call} ({rules.marker(form.opener)} {call})*" if many else call
        return cls._opened(rules, form.opener, rest, free)

    @classmethod
    def arguments_rule(cls, schema: SchemaRules, form: CallFormat) -> str:
        return _GemmaValues(schema).value(schema.root)

    def _content_and_calls(self) -> Reading[None]:
        yield from self._calls_after(self._call, self.form.opener)

    def _call(self) -> Reading[bool]:
        if not (head := (yield from self.feed.match(self.head))):
            return False
        self.feed.cut(head.end())
        yield from self._nested(self._begin(head["name"]))
        yield from self.feed.skip("}")
        yield from self.feed.take(self.form.closer)
        return True


class _GemmaValues:
    """Makes the rules of values in Gemma's notation, one for each schema, which may be its own."""

    def __init__(self, schema: SchemaRules) -> None:
        self._schema, self._rules = schema, schema.rules
        self._names: dict[str, str] = {}

    def value(self, schema: Schema) -> str:
        if (key := repr(schema)) not in self._names:
            self._names[key] = name = f"value{len(self._names)}"
            self._rules.define(name, either(map(self._case, self._schema.cases(schema))))
        return self._names[key]

    def _case(self, case: dict[str, Any]) -> str:
        if "const" in case:
            return self._constant(case["const"])
        if case["type"] == "string":
            return self._quoted(self._schema.raw_string(case, QUOTE, GEMMA4.opener))
        if case["type"] == "array":
            return f'"[" {self._schema.items(case, self.value, ",")} "]"'
        if case["type"] == "object":
            return f'"{{" {self._schema.members(case, self._member, ",", str.lower)} "}}"'
        return self._schema.as_json(case)

    def _quoted(self, text: str) -> str:
        return f"{self._rules.marker(QUOTE)} {self._rules.ended(text, QUOTE)}"

    def _key(self, key: str) -> str:
        return literal(key) if _PLAIN_KEY.fullmatch(key) else self._constant(key)

    def _member(self, key: str | None, spelled: str, schema: Schema) -> str:
        return f'{spelled if key is None else self._key(key)} ":" {self.value(schema)}'

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self._quoted(self._schema.raw_string({"enum": [value]}, QUOTE, GEMMA4.opener))
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            keys = sorted(value, key=str.lower)
            members = (f'{self._key(key)} ":" {self._constant(value[key])}' for key in keys)
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return literal(quote(value))


class Pythonic(_Literals):
    """`NAME(key=value, …)` with JSON values, one call on each line between the markers."""

    head = re.compile(rf"(?:{OLMO3.opener}|\n)\s*{NAME}\(")
    closing = "}])"

    @classmethod
    def calls_rule(
        cls, rules: Rules, form: CallFormat, tools: Mapping[str, str], many: bool, free: bool
    ) -> str:
        call = rules.rule(either(f"{literal(name)} {each}" for name, each in tools.items()))
        rest = rf'{call} ("\n" {call})*' if many else call
        return cls._opened(rules, form.opener, f"{rest} {rules.marker(form.closer)}", free)

    @classmethod
    def arguments_rule(cls, schema: SchemaRules, form: CallFormat) -> str:
        def member(key: str | None, spelled: str, value: Schema) -> str:
            if key is not None and not _PLAIN_KEY.fullmatch(key):
                spelled = literal(quote(key))
            return f'{spelled} "=" {schema.as_json(value)}'

        cases = schema.cases(schema.root)
        return f'"(" {either(schema.members(case, member, ", ") for case in cases)} ")"'

    @classmethod
    def as_json(cls, text: str) -> str:
        """Returns a Python list or dict as JSON, which is invalid if the text was neither."""
        reader, pieces = cls(ExpectedOutput(calls=OLMO3)), list[str]()
        reader.feed.add(text[1:], last=True)
        next(reader._nested(pieces.append, text[0]), None)
        next(reader._copy(pieces), None)
        return "".join(pieces)

    def _at_border(self) -> Reading[re.Match[str] | None]:
        if not (yield from self.feed.starts("\n")):
            return None
        head = yield from self.feed.match(self.head)
        return head if head and head["name"] in self.expected.tools else None

    def _content_and_calls(self) -> Reading[None]:
        yield from self._calls_after(self._lines, self.form.opener)

    def _lines(self) -> Reading[bool]:
        """Reads to the end of the text. A line that is no call is content.

        A damaged call may hold the closer, so calls of offered tools are read after it too.
        """
        feed, form, closed = self.feed, self.form, False
        space: str | None = ""
        while space is not None:
            head = yield from feed.match(self.head)
            if head and (not closed or head["name"] in self.expected.tools):
                feed.cut(head.end())
                yield from self._nested(self._begin(head["name"]))
            elif closer := (yield from feed.take(form.closer)):
                self.content.append("" if self.calls else space + closer)
                closed = True
            else:
                self.content += [space, (yield from feed.skip()) or feed.cut(1)]
            space = yield from self._copy(self.content, "\n", form.opener, form.closer)
        return True
