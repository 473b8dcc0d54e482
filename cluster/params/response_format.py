"""The fields that ask for an answer in a given format: OpenAI's, vLLM's and SGLang's."""

from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field, model_validator

from lorafleet.cluster.params.fields import Body
from lorafleet.cluster.text.grammars import OutputFormat

Schema = dict[str, Any] | str
_Choices = Annotated[list[str], Field(min_length=1)]
_OBJECT = {"type": "object"}


def json_format(schema: Schema, **options: object) -> OutputFormat:
    """Returns the format of JSON that fits a schema. `options` go to llguidance's compiler."""
    source = schema if isinstance(schema, str) else msgspec.json.encode(schema).decode()
    return OutputFormat("json", source, options)


def _choice_format(choices: list[str]) -> OutputFormat:
    return OutputFormat("choice", msgspec.json.encode(choices).decode())


class NamedSchema(Body):
    """A JSON Schema that the answer must fit. It is enforced whatever `strict` says."""

    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(_OBJECT, alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    """OpenAI's way to ask for plain text, for any JSON object, or for JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class StructuredOutputs(Body):
    """vLLM's way to ask for a format. Give one of json, json_object, regex, choice and grammar."""

    json_: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    disable_fallback: bool = False  # there is none

    @model_validator(mode="after")
    def _one(self) -> "StructuredOutputs":
        if len(self.formats()) != 1:
            raise ValueError("give one of json, json_object, regex, choice and grammar")
        return self

    def formats(self) -> list[OutputFormat]:
        options: dict[str, object] = {}
        if self.disable_any_whitespace:
            options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        elif self.whitespace_pattern is not None:
            options = {"whitespace_pattern": self.whitespace_pattern}
        formats = [
            json_format(_OBJECT, **options) if self.json_object else None,
            None if self.json_ is None else json_format(self.json_, **options),
            None if self.regex is None else OutputFormat("regex", self.regex),
            None if self.choice is None else _choice_format(self.choice),
            None if self.grammar is None else OutputFormat("grammar", self.grammar),
        ]
        return [each for each in formats if each]


class Formats(Body):
    """All the fields that ask for an answer in a given format. A request may use one of them."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # vLLM's earlier names
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None
    # SGLang's
    json_schema: Schema | None = None
    regex: str | None = None
    ebnf: str | None = None

    def formats(self) -> dict[str, OutputFormat]:
        """Returns the formats that the request asks for, by the name of the field that asks."""
        found: dict[str, OutputFormat] = {}
        if (asked := self.response_format) and asked.type != "text":
            schema = asked.json_schema.schema_ if asked.json_schema else _OBJECT
            found["response_format"] = json_format(schema)
        if self.structured_outputs:
            (found["structured_outputs"],) = self.structured_outputs.formats()
        for name in self.model_fields_set & _SHORT_NAMES.keys():
            found[name] = _SHORT_NAMES[name](getattr(self, name))
        return found


_SHORT_NAMES: dict[str, Any] = {
    "guided_json": json_format,
    "json_schema": json_format,
    "guided_choice": _choice_format,
    "guided_regex": lambda source: OutputFormat("regex", source),
    "regex": lambda source: OutputFormat("regex", source),
    "guided_grammar": lambda source: OutputFormat("grammar", source),
    "ebnf": lambda source: OutputFormat("grammar", source),
}
