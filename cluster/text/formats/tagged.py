"""Calls with a pair of tags around each argument: Qwen's XML, which Nemotron shares, and GLM's.

A string stands there raw, and any other value as JSON. Only the tool's schema tells 5 from "5".
"""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, NoReturn

from lorafleet.cluster.text.formats.json_calls import JsonCalls
from lorafleet.cluster.text.formats.literals import Pythonic
from lorafleet.cluster.text.formats.rules import Rules, either, literal
from lorafleet.cluster.text.formats.schema_rules import SchemaRules
from lorafleet.cluster.text.formats.schemas import (
    NUMBER,
    WORDS,
    Schema,
    argument_types,
    declares,
    type_of,
)
from lorafleet.cluster.text.formats.syntax import NAME, Emit, quote
from lorafleet.cluster.text.text_feed import Reading
from lorafleet.cluster.text.tool_formats import (
    ARG_KEY,
    ARG_KEY_END,
    ARG_VALUE,
    ARG_VALUE_END,
    FUNCTION,
    HERMES,
    CallFormat,
)

_OPENER, _CLOSER = HERMES.opener, HERMES.closer
_KEY = r"(?P<key>[^<>\n]{1,256})"
_LONGEST_PYTHON = 8192  # characters of a list or dict in Python's notation, which is read at once
# The raw strings that would be read as another type, or that the lexer could not tell from it.
_LOOKALIKES = {
    "null": r"/(null|None)([\n<](?s:.*))?/",
    "boolean": r"/([tT]rue|[fF]alse)([\n<](?s:.*))?/",
    "number": rf"/{NUMBER}([\n<](?s:.*))?/",
    "array": r"/\[(?s:.*)/",
    "object": r"/\{(?s:.*)/",
}


class _Tagged(JsonCalls):
    """At times these models write Hermes's JSON between the same markers, which is read too."""

    json_arguments = False
    key_start: ClassVar[str]
    key: ClassVar[re.Pattern[str]]  # from `key_start` to the value
    value_end: ClassVar[str]
    padding: ClassVar[str] = ""  # on both sides of a value, and no part of it
    bare_start: ClassVar[str] = ""  # with which a call may begin if it lacks the opener
    body_end: ClassVar[str] = ""  # after the last argument

    @classmethod
    def arguments_rule(cls, schema: SchemaRules, form: CallFormat) -> str:
        def member(key: str | None, spelled: str, value: Schema) -> str:
            if key is not None and not re.fullmatch(_KEY, key):
                raise ValueError(f"This model's calls cannot have the argument {key!r}.")
            types = argument_types(schema.root, key)
            cases = [
                c for c in schema.cases(value) if c["type"].replace("integer", "number") in types
            ]
            values = [cls._value_rule(schema, case, types) for case in cases]
            return cls._member_rule(schema.rules, spelled, either(values))

        return either(schema.members(case, member) for case in schema.cases(schema.root))

    @classmethod
    def _member_rule(cls, rules: Rules, key: str, value: str) -> str:
        raise NotImplementedError

    @classmethod
    def _value_rule(cls, schema: SchemaRules, case: dict[str, Any], types: frozenset[str]) -> str:
        """Returns a Lark expression for a value and its end, which is read back as that value."""
        rules, end = schema.rules, cls.padding + cls.value_end
        if case["type"] == "string":
            text = schema.raw_string(case, cls.value_end, cls.key_start, _OPENER, _CLOSER)
            others = [_LOOKALIKES[name] for name in sorted(types - {"string"})]
            if others and "enum" not in case:
                text += f" & ~{either(others)}"
            return rules.ended(text, end)
        if case["type"] in ("boolean", "null"):
            words = [
                w
                for w in WORDS
                if type_of(value := json.loads(WORDS[w])) == case["type"]
                and case.get("const", value) is value
            ]
            return f"{either(map(literal, words))} {rules.marker(end)}"
        return f"{schema.as_json(case)} {rules.marker(end)}"

    def _content_and_calls(self) -> Reading[None]:
        yield from self._calls_after(self._tagged_call, _OPENER, self.bare_start)

    def _tagged_call(self) -> Reading[bool]:
        feed = self.feed
        if opener := (yield from feed.take(_OPENER)):
            if (yield from feed.at("{")):
                yield from self._row(opener, only_known=False)
                return True
            feed.put_back(opener)
        head = yield from feed.match(self.head)
        if not head or not (opener or head["name"] in self.expected.tools):
            return False
        feed.cut(head.end())
        yield from self._members(self._begin(head["name"]), self.expected.schemas.get(head["name"]))
        return True

    def _members(self, emit: Emit, schema: Schema | None) -> Reading[None]:
        """Passes on the arguments as a JSON object, which stays open if the call was cut short."""
        feed, seen = self.feed, set[str]()
        marks = (self.key_start, self.body_end, _CLOSER, _OPENER, self.bare_start)
        emit("{")
        while (yield from feed.skip()) or feed.window:
            if (yield from self._copy(self.content, *marks)) is None:
                return
            if end := (yield from feed.starts(self.body_end, _CLOSER)):
                feed.cut(len(end))
                emit("}")
                yield from feed.take(_CLOSER)
                return
            if not (yield from feed.starts(self.key_start)):
                return
            if not (found := (yield from feed.match(self.key))):
                self.content.append(feed.cut(1))
                continue
            feed.cut(found.end())
            feed.cut(len((yield from feed.starts(self.padding))))
            emit(f"{', ' if seen else ''}{quote(found['key'])}: ")
            seen.add(found["key"])
            types = argument_types(schema, found["key"])
            if not (yield from self._value(emit, types, partial(self._take_end, schema, seen))):
                return

    def _value(self, emit: Emit, types: frozenset[str], take_end: Any) -> Reading[bool]:
        if types == {"string"}:
            return (yield from self._string(emit, take_end))
        pieces: list[str] = []
        whole = yield from self._raw(pieces.append, take_end)
        emit(_typed("".join(pieces), types) if whole else quote("".join(pieces))[:-1])
        return whole

    def _take_end(self, schema: Schema | None, seen: set[str]) -> Reading[bool]:
        """Takes the end of a value, if that comes next.

        The closing tag is one only before another of the call's tags, since a value may be XML. If
        the model has left it out, the value ends at the call's end or at an argument still due.
        """
        feed = self.feed
        taken = feed.cut(len((yield from feed.starts(self.padding))))
        if (yield from feed.starts(self.value_end)):
            taken += feed.cut(len(self.value_end))
            taken += yield from feed.skip()
            tags = (self.key_start, self.body_end, _CLOSER, _OPENER)
            if (yield from feed.starts(*tags)) or any(tag.startswith(feed.window) for tag in tags):
                return True
        elif (yield from feed.starts(*self.endings)):
            return True
        elif (yield from feed.starts(self.key_start)):
            found = yield from feed.match(self.key)
            if found and found["key"] not in seen and declares(schema, found["key"]):
                return True
        feed.put_back(taken)
        return False


class QwenXml(_Tagged):
    """`<function=NAME>`, then `<parameter=KEY>` and a value on lines of their own."""

    head = re.compile(rf"(?:{_OPENER}\s*)?{FUNCTION}{NAME}>")
    key_start, value_end, padding = "<parameter=", "</parameter>", "\n"
    key = re.compile(rf"{key_start}{_KEY}>")
    bare_start, body_end = FUNCTION, "</function>"
    endings = (f"{body_end}\n{_CLOSER}", body_end + _CLOSER)

    @classmethod
    def calls_rule(
        cls, rules: Rules, form: CallFormat, tools: Mapping[str, str], many: bool, free: bool
    ) -> str:
        calls = either(f'{literal(name)} ">\\n" {each}' for name, each in tools.items())
        start, end = literal(f"\n{FUNCTION}"), literal(f"{cls.body_end}\n")
        call = rules.rule(f"{start} {calls} {end} {rules.marker(_CLOSER)}")
        rest = rf'{call} ("\n" {rules.marker(_OPENER)} {call})*' if many else call
        return cls._opened(rules, _OPENER, rf'{rest} "\n"?', free, FUNCTION)

    @classmethod
    def _member_rule(cls, rules: Rules, key: str, value: str) -> str:
        return rf'{literal(cls.key_start)} {key} ">\n" {value} "\n"'


class Glm(_Tagged):
    """The name, then `<arg_key>` and `<arg_value>` pairs. GLM-4.5 puts each on a line."""

    head = re.compile(rf"{_OPENER}\s*{NAME}\s*(?={ARG_KEY}|{_CLOSER})")
    key_start, value_end = ARG_KEY, ARG_VALUE_END
    key = re.compile(rf"{ARG_KEY}{_KEY}{ARG_KEY_END}\s*{ARG_VALUE}")
    endings = (f"{value_end}\n{_CLOSER}", value_end + _CLOSER)

    @classmethod
    def calls_rule(
        cls, rules: Rules, form: CallFormat, tools: Mapping[str, str], many: bool, free: bool
    ) -> str:
        calls = either(rf'{literal(name)} "\n"? {each}' for name, each in tools.items())
        call = rules.rule(f"{calls} {rules.marker(_CLOSER)}")
        rest = rf'{call} ("\n"? {rules.marker(_OPENER)} {call})*' if many else call
        return ("" if free else r'"\n"? ') + cls._opened(rules, _OPENER, rf'{rest} "\n"?', free)

    @classmethod
    def _member_rule(cls, rules: Rules, key: str, value: str) -> str:
        start, end, value_start = map(rules.marker, (ARG_KEY, ARG_KEY_END, ARG_VALUE))
        return rf'{start} {key} {end} "\n"? {value_start} {value} "\n"?'


def _typed(text: str, types: frozenset[str]) -> str:
    """Returns a raw value as JSON. What is none of the other types stays the string that it is."""
    if "string" in types:
        written = WORDS.get(text, text)
        fits = not text[:1].isspace() and _json_type(written) in types - {"string"}
        return written if fits and (text[0] in "[{" or text == text.rstrip()) else quote(text)
    written = WORDS.get(text.strip(), text.strip())
    if not _json_type(written) and written.startswith(("[", "{")) and len(text) <= _LONGEST_PYTHON:
        written = Pythonic.as_json(written)
    return written if _json_type(written) else quote(text)


def _json_type(text: str) -> str | None:
    try:
        return type_of(json.loads(text, parse_constant=_refuse))
    except (ValueError, RecursionError):
        return None


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON.")
