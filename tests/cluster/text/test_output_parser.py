"""Reasoning and tool calls are read alike however the text is cut, and grammars write them so."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from lorafleet.cluster.text import tool_formats
from lorafleet.cluster.text.grammars import Outliner, OutputFormat, assemble
from lorafleet.cluster.text.output_parser import ExpectedOutput, OutputParser
from lorafleet.cluster.text.tool_formats import HERMES, LLAMA3, MISTRAL, MISTRAL_NAMED

HARD = '{"a": "} \\" </tool_call> \\\\", "b": {"c": [{}]}}'
F = '{"name": "f", "arguments": ' + HARD + "}"
LLAMA_F = F.replace("arguments", "parameters")
TWO = [["f", HARD]] * 2
WRITTEN = {
    HERMES: f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{F}\n</tool_call>",
    LLAMA3: f"{LLAMA_F}; {LLAMA_F}",
    MISTRAL: f"[TOOL_CALLS] [{F}, {F}]",
    MISTRAL_NAMED: f"[TOOL_CALLS]f[ARGS]{HARD}" * 2,
}
CASES = [
    *((None, form, text, "", "", TWO) for form, text in WRITTEN.items()),
    ("may", None, "<think>\na < b\n</think>\n\nc ", "a < b", "c ", []),
    ("may", None, " <thin air", "", " <thin air", []),
    ("may", None, "<think>cut sho", "cut sho", "", []),
    ("begun", HERMES, f"<tool_call>{F}</think>x\n<tool_call>{F}", f"<tool_call>{F}", "x", TWO[:1]),
    (None, HERMES, "a <tool_call>no</tool_call> <tool", "", "a<tool_call>no</tool_call> <tool", []),
    (None, HERMES, '<tool_call>{"name": 3}', "", '<tool_call>{"name": 3}', []),
    (None, HERMES, '<tool_call>{"arguments": {"a":1}, "name": "g"}', "", "", [["g", '{"a": 1}']]),
    (None, HERMES, '<tool_call>{"name": "g"}</tool_call> Done.', "", "Done.", [["g", "{}"]]),
    (None, HERMES, '<tool_call>{"name": "f", "arguments": {"a', "", "", [["f", '{"a']]),
    (
        None,
        LLAMA3,
        '{"name": "Ada", "parameters": {}}',
        "",
        '{"name": "Ada", "parameters": {}}',
        [],
    ),
    (None, LLAMA3, '<|python_tag|>{"type": "function", "name": "f"}', "", "", [["f", "{}"]]),
    (None, LLAMA3, "It is {warm}", "", "It is {warm}", []),
    (None, MISTRAL, f'[TOOL_CALLS][{F[:-1]}, "id": "123456789"}}]', "", "", TWO[:1]),
    (None, MISTRAL, "Well[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{}", "", "Well", [["f", "{}"]]),
    (None, MISTRAL, "[TOOL_CALLS]are fun", "", "[TOOL_CALLS]are fun", []),
]


def read(expected, pieces):
    reader, reasoning, content, calls = OutputParser(expected), "", "", []
    for i, piece in enumerate(pieces):
        parts = reader.add(piece, i == len(pieces) - 1)
        reasoning, content = reasoning + parts.reasoning, content + parts.content
        for call in parts.calls:
            calls += [] if call.name is None else [[call.name, ""]]
            calls[call.index][1] += call.arguments
    return reasoning, content, calls


@pytest.mark.parametrize(("thinking", "form", "text", "reasoning", "content", "calls"), CASES)
def test_parts_of_an_answer(thinking, form, text, reasoning, content, calls):
    expected = ExpectedOutput(thinking, form, frozenset("f"))
    for pieces in ([text], [*text, ""], *([text[:i], text[i:]] for i in range(len(text)))):
        assert read(expected, pieces) == (reasoning, content, calls)


_WORDS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", F]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(st.sampled_from([*_WORDS, F[:28], *'{}[]"\\, \n\xa0;f<']), max_size=10).map("".join),
    st.sampled_from([None, "may", "begun"]),
    st.sampled_from([None, *WRITTEN]),
)
def test_any_text_is_read_alike_whole_and_letter_by_letter(text, thinking, form):
    expected = ExpectedOutput(thinking, form, frozenset("f"))
    assert read(expected, [text]) == read(expected, [*text, ""])


def test_arguments_are_streamed_before_the_call_ends():
    reader = OutputParser(ExpectedOutput(None, HERMES))
    (call,) = reader.add('<tool_call>\n{"name": "f", "arguments": {"a', False).calls
    assert (call.name, call.arguments) == ("f", '{"a')


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("form", WRITTEN)
def test_grammar_takes_the_formats_calls_and_no_wrong_one(form, free):
    outliner, table = Outliner({}), LLTokenizer("byte")
    shape = OutputFormat(
        "json", json.dumps({"properties": {"a": {"type": "string"}}, "type": "object"})
    )
    grammar = assemble(outliner.outline("may", [outliner.calls(form, {"f": shape}, True, free)]))

    def takes(text):
        matcher = LLMatcher(table, grammar, log_level=0)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    assert takes(WRITTEN[form])
    assert takes(f"<think>\nhm\n</think>\n\n{WRITTEN[form]}")
    assert takes("Only words.") == free
    assert not takes(WRITTEN[form].replace(HARD, '{"a": 1}'))
    assert not takes(WRITTEN[form].replace("f", "g"))


@pytest.mark.parametrize(
    ("template", "flag", "own", "form"),
    [
        ("<tool_call><function=", "auto", False, tool_formats.QWEN_XML),
        ("[TOOL_CALLS]", "qwen25", False, HERMES),
        ("[TOOL_CALLS]", "hermes", True, MISTRAL),
        ("", "llama3_json", True, LLAMA3),
        ("<tool_call>", "none", True, None),
    ],
)
def test_flag_decides_unless_an_adapters_template_shows_its_format(template, flag, own, form):
    assert tool_formats.call_format(template, flag, own) == form


@pytest.mark.parametrize(
    ("template", "flag", "prompt", "state"),
    [
        ("", "auto", "a", None),
        ("", "qwen3", "a", "may"),
        ("", "deepseek_r1", "a", "begun"),
        ("</think>", "auto", "a<think>\n", "begun"),
        ("</think>", "none", "a", None),
    ],
)
def test_where_a_prompt_leaves_the_reasoning(template, flag, prompt, state):
    assert tool_formats.thinking(template, flag, prompt) == state
