"""A forced call is in the model's own format, and is read back as arguments that fit the schema."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLTokenizer

from lorafleet.registry.errors import Refusal
from support.call_formats import FAMILIES, matcher, read, with_markers
from support.models import tokenizer

NOT_JSON = ["qwen-xml", "glm", "gemma4", "olmo3"]
STRING = {"type": "string"}


def _closed(**properties):
    return {"properties": properties, "required": [*properties], "additionalProperties": False}


# Each schema, with arguments that fit it and arguments that do not. Keys are sorted, for Gemma.
CASES = {
    "no arguments": ({"additionalProperties": False}, [{}], [{"a": "x"}]),
    "any arguments": ({}, [{}, {"a": "x y", "b": [1, {"c": None}], "c": 2}], []),
    "optional": (
        {"properties": {"a": STRING, "ab": {"type": "integer"}, "c": STRING}, "required": ["ab"]},
        [{"ab": 1}, {"a": "", "ab": -20}, {"ab": 0, "c": '\n "5" <é\\}\n'}, {"a": "7", "ab": 7}],
        [{}, {"a": "x"}, {"ab": "x"}, {"ab": 1.5}],
    ),
    "bounds": (
        _closed(
            a={"type": "number", "minimum": 0, "maximum": 1},
            b={"type": "string", "minLength": 2, "maxLength": 3},
            c={"type": "string", "pattern": r"^\d+/[a|b]$|^x"},
            d={"type": "string", "format": "date"},
        ),
        [{"a": 0.5, "b": "é<", "c": c, "d": "2024-02-29"} for c in ("12/|", "xyz")],
        [
            {"a": 0.5, "b": "ab", "c": "x", "d": "2024-01-31"} | wrong
            for wrong in ({"a": 2}, {"b": "a"}, {"b": "abcd"}, {"c": "1/ab"}, {"d": "2024-02-30"})
        ],
    ),
    "choices": (
        _closed(
            a={"enum": ["on", "once", "5", None]},
            b={"type": ["string", "integer", "null"], "minimum": 100, "maxLength": 4},
            c={"anyOf": [{"type": "boolean"}, {"const": [1, {"k": "v"}]}]},
        ),
        [
            {"a": "on", "b": "12 x", "c": True},
            {"a": "5", "b": 123456, "c": [1, {"k": "v"}]},
            {"a": None, "b": None, "c": False},
        ],
        [{"a": "on", "b": "x", "c": True} | w for w in ({"a": "off"}, {"b": 12}, {"c": [1]})],
    ),
    "references": (
        _closed(a={"$ref": "#/$defs/tree"}, b={"allOf": [{"$ref": "#/$defs/id"}, {"maxLength": 2}]})
        | {
            "$defs": {
                "id": STRING,
                "tree": {"type": "object"}
                | _closed(kids={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}),
            }
        },
        [{"a": {"kids": [{"kids": []}, {"kids": []}]}, "b": "12"}],
        [{"a": {"kids": [{}]}, "b": ""}, {"a": {"kids": [{"kids": []}] * 3}, "b": ""}],
    ),
    "tuples and maps": (
        {
            "properties": {
                "a": {"type": "array", "prefixItems": [STRING], "items": False, "minItems": 1}
            },
            "additionalProperties": {"type": "integer"},
        },
        [{"a": ["x"], "aa": 1, "b": 2}, {"b": 2}],
        [{"a": []}, {"a": 1}, {"a": ["x", "y"]}, {"b": "x"}],
    ),
}


@functools.cache
def _vocabulary(markers):
    own = tokenizer() if markers == "text" else with_markers(markers == "special")
    return own, LLTokenizer(own.backend_tokenizer.to_str(), eos_token=own.eos_token_id)


class Forced:
    """One family's grammar for a schema, with its markers as special tokens, plain ones or text."""

    def __init__(self, name, schema, markers="special", thinking=None, **options):
        self.family = FAMILIES[name]
        self.expected = self.family.expected({"f": schema, "f2": schema}, thinking)
        self.own, self.table = _vocabulary(markers)
        added = self.own.get_added_vocab()
        ids = {marker: added[marker] for marker in self.expected.markers if marker in added}
        self.start = matcher(self.table, self.expected, ids, **options)

    def takes(self, text):
        state, tokens = self.start.deep_copy(), self.own.encode(text)
        return state.try_consume_tokens(tokens) == len(tokens) and state.is_accepting()

    def draw(self, rng):
        """Returns an answer drawn at random, with a liking for what ends a string or a call."""
        state, tokens = self.start.deep_copy(), []
        words = [*self.expected.markers, "\n</parameter>", "</function>", "null", "12", *'"}])\n,<']
        liked = [self.own.encode(word) for word in words]
        for _ in range(600):
            if state.is_accepting() and (state.is_stopped() or rng.random() < 0.8):
                return self.own.decode(tokens)
            step = rng.choice(liked)
            if not (step := step[: state.validate_tokens(step)]) or rng.random() < 0.4:
                mask = np.unpackbits(
                    np.frombuffer(state.compute_bitmask(), np.uint8), bitorder="little"
                )
                mask[self.own.eos_token_id] = 0
                assert mask.any(), self.own.decode(tokens)
                step = [int(rng.choice(np.flatnonzero(mask)))]
            assert state.consume_tokens(step), state.get_error()
            tokens += step
        return None


@pytest.mark.parametrize("markers", ["special", "plain", "text"])
@pytest.mark.parametrize("name", NOT_JSON)
def test_the_grammar_takes_what_the_template_writes_if_it_fits_the_schema(name, markers):
    for schema, fitting, wrong in CASES.values():
        forced = Forced(name, schema, markers)
        for arguments in fitting:
            text = forced.family.write([("f", arguments), ("f2", arguments)])
            assert forced.takes(text), text
            calls = read(forced.expected, [text])[2]
            assert [json.loads(given) for _, given in calls] == [arguments] * 2
        for arguments in wrong:
            assert not forced.takes(forced.family.write([("f", arguments)])), arguments


@pytest.mark.parametrize("kind", ["", " json", "<|constrain|>json", " <|constrain|>json", "json"])
def test_harmonys_kind_of_arguments_never_joins_a_tools_name(kind):
    text = f"<|channel|>commentary to=functions.f{kind}<|message|>{{}}"
    assert Forced("harmony", {"type": "object"}, "special").takes(text) == (kind != "json")


@pytest.mark.parametrize("markers", ["special", "plain", "text"])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("count", [2, pytest.param(60, marks=pytest.mark.long)])
def test_whatever_the_grammar_allows_is_read_as_valid_calls(name, markers, count):
    rng, finished = random.Random(0), 0
    cases = [*CASES.values()] if name in NOT_JSON else [CASES["optional"], CASES["choices"]]
    for schema, *_ in cases:
        forced = Forced(name, schema, markers)
        for text in filter(None, (forced.draw(rng) for _ in range(count))):
            _, content, calls = read(forced.expected, [text])
            assert (content.strip(), bool(calls)) == ("", True), text
            for called, arguments in calls:
                assert called in ("f", "f2")
                jsonschema.validate(
                    json.loads(arguments), schema, format_checker=jsonschema.FormatChecker()
                )
            finished += 1
    assert finished >= count * len(cases) / 2


@pytest.mark.parametrize("markers", ["special", "plain", "text"])
@pytest.mark.parametrize("name", FAMILIES)
def test_reasoning_and_free_text_come_before_calls_only_where_they_may(name, markers):
    schema, call = _closed(a={"type": "integer"}), ("f", {"a": 1})
    write = FAMILIES[name].write
    forced = Forced(name, schema, markers, "may")
    assert forced.takes(write([call], reasoning="a < b"))
    assert forced.takes(write([call, call])) == (name != "harmony")  # a call ends its answers
    assert not forced.takes(write([], "Only words."))
    assert not forced.takes(write([("g", {"a": 1})]))
    free = Forced(name, schema, markers, "may", free=True)
    assert free.takes(write([], "Only words.", "Hm."))
    assert free.takes(write([call], "One moment.", "Hm."))
    assert not free.takes(write([("f", {"a": "x"})], "One moment."))
    if FAMILIES[name].reasoning:
        unasked = Forced(name, schema, markers, "unasked")
        assert not unasked.takes(write([call], reasoning="Hm."))


@pytest.mark.parametrize("name", ["qwen-xml", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (_closed(a={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (_closed(a={"type": "string", "format": "ipv6"}), "format 'ipv6' cannot be enforced"),
        ({"minProperties": 1}, "minProperties cannot be enforced"),
    ],
)
def test_what_cannot_be_enforced_refuses_only_a_strict_tool(name, schema, cause):
    with pytest.raises(Refusal, match=cause):
        Forced(name, schema)
    assert not Forced(name, schema, lenient=True).start.is_error()
