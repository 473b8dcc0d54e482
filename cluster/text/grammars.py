"""Builds grammars for llguidance: a request's format, within the model's reasoning and calls.

`assemble` runs in a sandbox, so this module imports little.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from llguidance import LLMatcher, grammar_from

from lorafleet.cluster.text.formats.rules import Rules, either
from lorafleet.cluster.text.formats.schema_rules import SchemaRules
from lorafleet.cluster.text.formats.table import syntax_of
from lorafleet.cluster.text.tool_formats import THINK_TAGS, CallFormat, ReasoningFormat, Thinking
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
    written_as: CallFormat | None = None  # for a tool's schema, if its arguments are not JSON


@dataclass(frozen=True)
class Outline:
    """A grammar that is not yet compiled: our own rules, and the tenant's formats they refer to."""

    root: str  # Lark, in which @s0, @s1 … stand for the formats in `shapes`
    shapes: list[OutputFormat]
    marker_ids: dict[str, int] = field(default_factory=dict)


class Outliner:
    """Collects the rules and formats of one answer's grammar into an Outline."""

    def __init__(
        self, marker_ids: Mapping[str, int], reasoning: ReasoningFormat = THINK_TAGS
    ) -> None:
        """`marker_ids` gives the token id of each marker that is a single token."""
        self._rules, self._reasoning = Rules(marker_ids), reasoning
        self._frame = syntax_of(reasoning.frame)
        self._formats: list[OutputFormat] = []

    def outline(self, thinking: Thinking | None, answers: Sequence[str]) -> Outline:
        """Returns the outline of any reasoning followed by one of `answers`.

        Each of them is a Lark expression from `formatted` or `calls`.
        """
        rules, start = self._rules, either(answers)
        if thinking and thinking != "unasked":
            start = f"{self._frame.reasoning_rule(rules, self._reasoning, thinking)} {start}"
        return Outline(rules.lark(start), self._formats, dict(rules.ids))

    def formatted(self, shape: OutputFormat) -> str:
        """Returns a Lark expression for an answer whose content is in the given format."""
        return self._frame.content_rule(self._rules, self._referred(shape))

    def calls(
        self, form: CallFormat, tools: Mapping[str, OutputFormat], many: bool, free: bool
    ) -> str:
        """Returns a Lark expression for a call of one of the tools, or for `many` calls.

        With `free`, the answer may be any text, and calls may follow it.
        """
        syntax = syntax_of(form)
        written_as = None if syntax.json_arguments else form
        arguments = {
            name: self._referred(replace(each, written_as=written_as))
            for name, each in tools.items()
        }
        return syntax.calls_rule(self._rules, form, arguments, many, free)

    def _referred(self, shape: OutputFormat) -> str:
        self._formats.append(shape)
        return f"@s{len(self._formats) - 1}"


def assemble(outline: Outline) -> str:
    """Joins an outline into one llguidance grammar, and refuses it unless it compiles."""
    grammars: list[object] = [{"lark_grammar": outline.root}]
    try:
        for i, each in enumerate(outline.shapes):
            grammar = _grammar(each)
            if each.written_as:
                _compiled([grammar])
                grammar = _arguments_grammar(each, each.written_as, outline.marker_ids)
            grammars.append({"name": f"s{i}", **grammar})
        return _compiled(grammars)
    except RecursionError as error:
        raise Refusal("unsupported", "It is too deep, or is defined by itself.") from error
    except ValueError as error:
        raise Refusal("unsupported", " ".join(str(error).split())[:400]) from error


def _compiled(grammars: list[object]) -> str:
    grammar = json.dumps({"grammars": grammars}, separators=(",", ":"))
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    if failed:
        raise ValueError(messages[0])
    return grammar


def _arguments_grammar(
    asked: OutputFormat, form: CallFormat, ids: dict[str, int]
) -> dict[str, Any]:
    schema = SchemaRules(Rules(ids), json.loads(asked.source), asked.options)
    return {"lark_grammar": schema.rules.lark(syntax_of(form).arguments_rule(schema, form))}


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
