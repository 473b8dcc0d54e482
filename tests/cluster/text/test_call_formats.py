"""Each family's calls and reasoning are read as its template writes them, and as its models do."""

import json
from dataclasses import replace
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet.cluster.config.settings import Settings
from lorafleet.cluster.text import tool_formats
from lorafleet.cluster.text.output_parser import OutputParser
from lorafleet.cluster.text.template_traits import learn
from lorafleet.cluster.text.tool_formats import CALL_BEGIN, CALL_END, TOOL_SEP
from support.call_formats import FAMILIES, read

every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
SCHEMA = {
    "properties": {
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "b": {"type": "boolean"},
        "o": {"$ref": "#/$defs/o"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unit": {"enum": ["1", "2"]},
    },
    "$defs": {"o": {"type": "object"}},
}
ARGUMENTS = {
    "s": '\n  <a href="x">é</a>, {b: \\n}\n',
    "n": -12345678901234567890,
    "b": False,
    "o": {"k": [1.5, None, "true", {}], "two words": []},
    "maybe": None,
    "unit": "1",
}


def read_however_cut(expected, text):
    whole = read(expected, [text])
    for pieces in ([*text, ""], *([text[:i], text[i:]] for i in range(0, len(text), 3))):
        assert read(expected, pieces) == whole
    return whole


@every_family
def test_a_template_shows_its_formats(family):
    signs = learn(family.template, ()).signs
    assert tool_formats.call_format(signs, "auto", False) == family.calls
    assert tool_formats.reasoning_format(signs) == family.reasoning


@every_family
def test_what_a_template_writes_is_read_back(family):
    calls = [("get.it-2", ARGUMENTS), ("get.it-2", {}), ("get.it-2", {"s": "007", "maybe": "5"})]
    text = family.write(calls, "Let me see.", "Is 1 < 2?\nYes.")
    reasoning, content, found = read_however_cut(family.expected({"get.it-2": SCHEMA}), text)
    assert (reasoning, content) == ("Is 1 < 2?\nYes." if family.reasoning else "", "Let me see.")
    assert [(name, json.loads(arguments)) for name, arguments in found] == calls


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "olmo3"])
def test_a_long_string_is_streamed_before_it_ends(name):
    text = FAMILIES[name].write([("f", {"s": "many words"})])
    parser = OutputParser(FAMILIES[name].expected({"f": SCHEMA}))
    (call,) = parser.add(text[: text.index("words")], False).calls
    assert (call.name, call.arguments) == ("f", '{"s": "many ')


def _xml(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def _gemma(body):
    return f"<|tool_call>call:f{{{body}}}<tool_call|>"


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("qwen-xml", _xml("<parameter=s>x\n<parameter=n>1\n"), {"s": "x", "n": 1}),
        ("qwen-xml", _xml("<parameter=s></parameter>"), {"s": ""}),
        (
            "qwen-xml",
            _xml("<parameter=s><p></parameter></p></parameter>"),
            {"s": "<p></parameter></p>"},
        ),
        ("qwen-xml", _xml("<parameter=s>null</parameter>"), {"s": "null"}),
        ("qwen-xml", _xml("<parameter=n>2026-01-15</parameter>"), {"n": "2026-01-15"}),
        ("qwen-xml", _xml("<parameter=n>NaN</parameter>"), {"n": "NaN"}),
        ("qwen-xml", _xml("<parameter=b> True </parameter>"), {"b": True}),
        (
            "qwen-xml",
            _xml("<parameter=o>{'a': [None, 'b']}</parameter>"),
            {"o": {"a": [None, "b"]}},
        ),
        ("qwen-xml", _xml("<parameter=o>{'a': 1} or so</parameter>"), {"o": "{'a': 1} or so"}),
        ("qwen-xml", "<function=f><parameter=n>1</parameter></function></tool_call>", {"n": 1}),
        ("qwen-xml", "<tool_call><function=f><parameter=n>1</parameter></tool_call>", {"n": 1}),
        ("qwen-xml", '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>', {"n": 1}),
        (
            "glm",
            "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
            {"s": "1"},
        ),
        ("glm", "<tool_call>f\n</tool_call>", {}),
        ("gemma4", _gemma("""o:{"a": ['x\\'"', "y\\n"]}"""), {"o": {"a": ["x'\"", "y\n"]}}),
        ("gemma4", _gemma("s='a,b', n=1,"), {"s": "a,b", "n": 1}),
        ("gemma4", _gemma("s:http://a b,o:[bug,None]"), {"s": "http://a b", "o": ["bug", None]}),
        ("gemma4", _gemma('<|"|>a:b<|"|>:{c:1'), {"a:b": {"c": 1}}),
        ("olmo3", "<function_calls>f(s='(', b=True)\n</function_calls>", {"s": "(", "b": True}),
        ("deepseek-v3", f"{CALL_BEGIN}f{TOOL_SEP}{CALL_END}", {}),
        (
            "harmony",
            "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>",
            {},
        ),
        ("harmony", "<|channel|>analysis to=functions.f code<|message|> {}", {}),
        ("harmony", "<|channel|>commentary to=functions.f<|channel|>commentary?<|message|>{}", {}),
        ("harmony", '<|channel|>commentary to=f json{"n": 1}<|call|>', {"n": 1}),
    ],
)
def test_the_slips_that_models_make_cost_nothing(name, text, arguments):
    reasoning, content, calls = read_however_cut(FAMILIES[name].expected({"f": SCHEMA}), text)
    assert (reasoning, content) == ("", "")
    assert [(called, json.loads(given)) for called, given in calls] == [("f", arguments)]


@every_family
def test_a_call_that_was_cut_short_does_not_pass_for_a_whole_one(family):
    text = family.write([("f", {"n": 123456, "s": "rm -r old"})])
    for cut in ("456", " old"):
        ((_, arguments),) = read(family.expected({"f": SCHEMA}), [text[: text.index(cut)]])[2]
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)


_ANALYSIS, _NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
_FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("name", "thinking", "text", "reasoning", "content", "calls"),
    [
        ("qwen-xml", "begun", f"So:\n{_xml('')}\n", "So:", "", 1),
        ("qwen-xml", "begun", f"Try {_xml('')}</think>No.", f"Try {_xml('')}", "No.", 0),
        ("qwen-xml", "begun", f"Try {_xml('')} or", f"Try {_xml('')} or", "", 0),
        (
            "qwen-xml",
            None,
            "Use <function=g> or <tool_call>",
            "",
            "Use <function=g> or <tool_call>",
            0,
        ),
        ("gemma4", "begun", f"Hm.<channel|>{_gemma('')}", "Hm.", "", 1),
        ("gemma4", "unasked", "<|channel>thought\n<channel|>Yes.", "", "Yes.", 0),
        ("gemma4", "may", "A <|channel>thought\nHm.<channel|>B", "Hm.", "A B", 0),
        ("gemma4", "may", f"<|channel>thought\nHm.{_gemma('')}", "Hm.", "", 1),
        (
            "harmony",
            "may",
            f"{_ANALYSIS}A{_NEXT}{_ANALYSIS}B{_NEXT}{_FINAL} C\n<|return|>",
            "A\nB",
            " C\n",
            0,
        ),
        ("harmony", None, f"{_ANALYSIS}A{_NEXT}{_FINAL}B", "", "A\nB", 0),
        ("harmony", "may", f"{_ANALYSIS}A{_FINAL}B", "A", "B", 0),
        ("harmony", "may", "<|channel|>final <|constrain|>JSON<|message|>{}", "", "{}", 0),
        ("harmony", "may", "<|channel|>final Use json, {a}.", "", "Use json, {a}.", 0),
        ("harmony", "may", "<|channel|>final A {b} c", "", "A {b} c", 0),
        ("harmony", "may", "<|channel|>analysis to=python<|message|>1 + 1<|call|>", "1 + 1", "", 0),
        ("harmony", "may", "<|channel|>commentary", "", "", 0),
        ("harmony", None, " is continued.", "", " is continued.", 0),
    ],
)
def test_reasoning_and_content_are_told_apart(name, thinking, text, reasoning, content, calls):
    found = read_however_cut(FAMILIES[name].expected({"f": SCHEMA}, thinking), text)
    assert (*found[:2], len(found[2])) == (reasoning, content, calls)


def test_harmony_is_unwrapped_when_no_tools_are_offered():
    expected = replace(FAMILIES["harmony"].expected({}), calls=None)
    assert read(expected, [FAMILIES["harmony"].write([], "Yes.", "Hm.")]) == ("Hm.", "Yes.", [])


@pytest.mark.parametrize(
    "schema",
    [
        None,
        {"$ref": "#"},
        {"properties": []},
        {"properties": {"a": {"$ref": "#/properties/a"}}},
        {"properties": {"a": {"$ref": "#/x/9"}}, "x": []},
        {"properties": {"a": {"type": [{}], "enum": 1, "anyOf": 2}}},
    ],
)
def test_a_schema_that_says_nothing_leaves_a_value_as_it_looks(schema):
    family = FAMILIES["glm"]
    for value in (5, "five"):
        ((_, found),) = read(family.expected({"f": schema}), [family.write([("f", {"a": value})])])[
            2
        ]
        assert json.loads(found) == {"a": value}


@every_family
@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.data())
def test_any_text_is_read_alike_whole_and_letter_by_letter(family, data):
    expected = family.expected({"f": SCHEMA}, data.draw(st.sampled_from([None, "may", "begun"])))
    sound = family.write([("f", {"s": "x", "n": 1})], reasoning="r")
    ends = st.integers(0, len(sound))
    words = st.sampled_from([*expected.markers, *"{}[]\"'\\,:= \n\xa0f<"])
    stretches = st.tuples(ends, ends).map(lambda pair: sound[min(pair) : max(pair)])
    text = "".join(
        data.draw(st.lists(words | stretches | ends.map(lambda n: sound[:n]), max_size=8))
    )
    assert read(expected, [text]) == read(expected, [*text, ""])


@pytest.mark.parametrize(
    ("signs", "flag", "prompt", "state"),
    [
        ("<channel|>", "auto", "<|think|>a", "may"),
        ("<channel|>", "auto", "<|think|>a<|channel>thought\n", "begun"),
        ("<channel|>", "auto", "a", "unasked"),
        ("", "gemma4", "a<|channel>thought\n<channel|>", "unasked"),
        ("", "openai_gptoss", "a<|end|>", "may"),
        ("", "mistral", "a", "may"),
        ("", "deepseek_v3", "a", "may"),
        ("", "deepseek_v3", "a</think>", None),
    ],
)
def test_where_a_prompt_leaves_the_reasoning(signs, flag, prompt, state):
    assert tool_formats.thinking(signs, flag, prompt) == state


@pytest.mark.parametrize(
    ("flag", "table"),
    [
        ("tool_call_parser", tool_formats.CALL_PARSERS),
        ("reasoning_parser", tool_formats.REASONING_PARSERS),
    ],
)
def test_a_flag_takes_the_names_that_have_a_format(flag, table):
    assert set(get_args(Settings.model_fields[flag].annotation)) == {"auto", "none", *table}
