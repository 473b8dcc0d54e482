"""Builds grammars for llguidance: a request's format, within the model's reasoning and calls.

`assemble` runs in a sandbox, so this module imports little.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from llguidance import LLMatcher, grammar_from

from lorafleet.cluster.text.tool_formats import ARGS, THINK, THOUGHT, CallFormat, Thinking
from lorafleet.registry.errors import Refusal
from lorafleet.replicas.sampling.grammar_matcher import LIMITS

GRAMMAR_BYTES = 256 << 10
GRAMMAR_SECONDS = 2.0
GRAMMAR_MEMORY = 512 << 20

_SPACE = r"[\x20\x0A\x0D\x09]{1,40}"  # bounded, or a model could write nothing else for ever


@dataclass(frozen=True)
class OutputFormat:
    """A language that an answer, or a tool's arguments, must be in."""

    kind: Literal["json", "regex", "choice", "grammar"]
    source: str
    options: dict[str, Any] = field(default_factory=dict)  # of llguidance's JSON compiler


@dataclass(frozen=True)
class Outline:
    """A grammar that is not yet compiled: our own rules, and the tenant's formats they refer to."""

    root: str  # Lark, in which @s0, @s1 … stand for the formats in `shapes`
    shapes: list[OutputFormat]


class Outliner:
    """Collects the rules and formats of one answer's grammar into an Outline."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` gives the token id of each marker that is a single token."""
        self._ids = marker_ids
        self._formats: list[OutputFormat] = []
        self._rules = [r"TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]

    def outline(self, thinking: Thinking | None, answers: Sequence[str]) -> Outline:
        """Returns the outline of any reasoning followed by one of `answers`.

        Each of them is a Lark expression from `formatted` or `calls`.
        """
        start = f"({' | '.join(answers)})"
        if thinking:
            opener, thought = self._marker(THINK), f"{self._text_until(THOUGHT)} SPACE?"
            start = (f"({opener} {thought})? " if thinking == "may" else f"{thought} ") + start
        return Outline("\n".join([f"start: {start}", *self._rules]), self._formats)

    def formatted(self, shape: OutputFormat) -> str:
        """Returns a Lark expression for text in the given format."""
        self._formats.append(shape)
        return f"@s{len(self._formats) - 1}"

    def calls(
        self, form: CallFormat, tools: Mapping[str, OutputFormat], many: bool, free: bool
    ) -> str:
        """Returns a Lark expression for a call of one of the tools, or for `many` calls.

        With `free`, the answer may be any text, and calls may follow it.
        """
        rules = [self._call(form, name, self.formatted(each)) for name, each in tools.items()]
        self._rules.append(f"call: {' | '.join(rules)}")
        opener = self._marker(form.opener)
        if form.bare:
            tag = f"{opener}? " if form.opener in self._ids else ""
            calls = tag + "call" + (' ("; " call)*' if many else "")
            return calls + r" | /[^{\s](?s:.*)/" if free else calls
        if form.closer:
            rest = rf'"\n" call "\n" {self._marker(form.closer)}'
            rest += rf' ("\n" {opener} {rest})*' if many else ""
        elif form.listed:
            rest = '" "? "[" call' + (' (", " call)*' if many else "") + ' "]"'
        else:
            rest = "call" + (f" ({opener} call)*" if many else "")
        return f"TEXT | {self._text_until(form.opener)} {rest}" if free else f"{opener} {rest}"

    def _call(self, form: CallFormat, name: str, arguments: str) -> str:
        if form.name_first:
            return f"{json.dumps(name)} {self._marker(ARGS)} {arguments}"
        head = f'{{"name": {json.dumps(name)}, "{form.key}": '
        return f'{json.dumps(head)} {arguments} "}}"'

    def _marker(self, marker: str) -> str:
        return f"<[{self._ids[marker]}]>" if marker in self._ids else json.dumps(marker)

    def _text_until(self, marker: str) -> str:
        if marker in self._ids:
            return f"TEXT {self._marker(marker)}"
        name = f"until{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: TEXT {json.dumps(marker)}")
        return name


def assemble(outline: Outline) -> str:
    """Joins an outline into one llguidance grammar, and refuses it unless it compiles."""
    grammars: list[object] = [{"lark_grammar": outline.root}]
    try:
        for i, each in enumerate(outline.shapes):
            grammars.append({"name": f"s{i}", **_grammar(each)})
        grammar = json.dumps({"grammars": grammars}, separators=(",", ":"))
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
        if failed:
            raise ValueError(messages[0])
    except ValueError as error:
        raise Refusal("unsupported", " ".join(str(error).split())[:400]) from error
    return grammar


def _grammar(asked: OutputFormat) -> dict[str, Any]:
    if asked.kind == "json":
        options: Any = asked.options or {}
        if options.get("whitespace_flexible", True):
            options = {"whitespace_pattern": _SPACE} | options
        text = LLMatcher.grammar_from_json_schema(asked.source, defaults=options)
    else:
        text = grammar_from(asked.kind, asked.source)
    if not text.startswith("{"):
        return {"lark_grammar": text}
    grammar: dict[str, Any] = json.loads(text)["grammars"][0]
    return {key: value for key, value in grammar.items() if key != "name"}
