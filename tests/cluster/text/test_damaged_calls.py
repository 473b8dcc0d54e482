"""Tool calls that a model cut short or damaged lose no text, and hide no sound call."""

import json
import random
import re
import time

import pytest

from lorafleet.cluster.text.output_parser import ExpectedOutput
from lorafleet.cluster.text.tool_formats import (
    CALL_BEGIN,
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    GEMMA4,
    GLM,
    GRANITE,
    HARMONY,
    HERMES,
    LLAMA3,
    MISTRAL,
    MISTRAL_NAMED,
    NEMOTRON_JSON,
    OLMO3,
    QWEN_XML,
    TOOL_SEP,
)
from support.call_formats import FAMILIES, read

FORMS = {"hermes": HERMES, "llama3": LLAMA3, "mistral": MISTRAL, "mistral-named": MISTRAL_NAMED}
FORMS |= {name: family.calls for name, family in FAMILIES.items() if name != "mistral"}
WRITERS = {family.calls: family for family in FAMILIES.values() if family.calls.syntax != "json"}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
IN_BLOCK = (DEEPSEEK_V3, DEEPSEEK_V31, OLMO3)  # one opener and one closer stand around all calls
SOUND = '{"name": "g", "arguments": {"b": 2}}'
AWKWARD = ["}", "{", '"', "\\", "]", "; ", "\n", "é", "</tool_call>", "<tool_call>", "[TOOL_CALLS]"]


def parse(form, pieces):
    return read(ExpectedOutput(None, form, frozenset("fg")), pieces)[1:]


def draw_arguments(rng, form, words):
    awkward = AWKWARD
    if form in WRITERS:  # Gemma's strings have no way to hold their own quote
        markers = [form.opener, form.closer, *(() if form is GEMMA4 else form.inner)]
        awkward = [*AWKWARD, *markers, "</parameter>", "</function>", "'", ")", ",", ":"]

    def value(depth):
        kind = rng.randrange(5 if depth < 3 else 2)
        if kind == 0:
            return next(words)
        if kind == 1:
            return rng.choice(awkward) + next(words) + rng.choice(awkward)
        if kind == 2:
            return [value(depth + 1) for _ in range(rng.randrange(3))]
        return {"name": next(words)} if kind == 3 else members(depth + 1)

    def members(depth):
        return {next(words): value(depth) for _ in range(rng.randrange(3))}

    return members(0)


def write_call(rng, form, name, arguments):
    if form in WRITERS:
        call = WRITERS[form].write([(name, arguments)])
        if form is HARMONY:
            return f"<|start|>assistant{call}<|call|>"
        return (
            call.removeprefix(form.opener).removesuffix(form.closer) if form in IN_BLOCK else call
        )
    style = rng.choice([{}, {}, {"indent": 2}, {"separators": (",", ":")}])
    if form.name_first:
        return f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments, **style)}"
    members = [("name", name), (form.key, arguments), *rng.choice([[], [], [("id", "abc")]])]
    if rng.random() < 0.3:
        rng.shuffle(members)
    call = json.dumps(dict(members), ensure_ascii=False, **style)
    return f"<tool_call>\n{call}\n</tool_call>" if form is HERMES else call


def damage(rng, call):
    signs = [match.start() for match in re.finditer(r'[][{}()",:<>\\]', call)]
    at, later = sorted(rng.choices(signs, k=2))
    return rng.choice(
        [
            call[: rng.randrange(1, len(call))],
            call[:at] + call[at + 1 :],
            call[:at] + call[later:],
            call[:at] + rng.choice('{}[]",\\') + call[at:],
            call.replace('"', "'"),
            "".join(call.rsplit("}", 1)),
        ]
    )


def draw_answer(rng, form):
    """Returns an answer with one or two damaged calls, and its sound calls."""
    words, written, sound = (f"w{i}w" for i in range(10_000)), [], []
    count = rng.randint(2, 5)
    damaged = rng.choices(range(count), k=rng.randint(1, 2))
    for i in range(count):
        name, arguments = rng.choice("fg"), draw_arguments(rng, form, words)
        call = write_call(rng, form, name, arguments)
        # Were a second damaged call to lose its opener, it could end a raw string that the first
        # began. All between would then be that string, in a call that nothing shows to be damaged.
        kept = len(form.opener) if form in (QWEN_XML, GLM, GEMMA4) and i > min(damaged) else 0
        written.append(call[:kept] + damage(rng, call[kept:]) if i in damaged else call)
        sound += [] if i in damaged else [(name, arguments)]
    before, after = (rng.choice(["", f"Well {next(words)}.\n"]) for _ in range(2))
    if form.bare:
        return rng.choice(["", before + form.opener]) + "; ".join(written) + after, sound
    if form.listed:
        return f"{before}{form.opener} [{', '.join(written)}]{form.closer}{after}", sound
    if form in IN_BLOCK:
        return before + form.opener + "\n".join(written) + form.closer + after, sound
    return before + rng.choice(["", "\n"]).join(written) + after, sound


def decoded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None


@every_form
@pytest.mark.parametrize("count", [120, pytest.param(10_000, marks=pytest.mark.long)])
def test_no_text_is_lost_and_no_sound_call_is_missed(form, count):
    for seed in range(count):
        text, sound = draw_answer(rng := random.Random(seed), form)
        content, calls = parse(form, [text])
        found = iter([(name, decoded(arguments)) for name, arguments in calls])
        assert all(call in found for call in sound), (seed, text)
        kept = content + "".join(name + arguments for name, arguments in calls)
        assert sorted(re.findall(r"w\d+w", kept)) == sorted(re.findall(r"w\d+w", text)), seed
        cuts = sorted(rng.choices(range(len(text)), k=rng.choice([1, 8, len(text)])))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parse(form, pieces) == (content, calls), (seed, text)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, '<tool_call>\n{"name": "f", "arguments": {"a": 1}\n</tool_call>\n<tool_call>\nG'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1}}}</tool_call><tool_call>G'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1}}<tool_call>G</tool_call>'),
        (HERMES, '<tool_call>[{"name": "f", "arguments": {"a": 1}}, G]</tool_call>'),
        (LLAMA3, '{"name": "f", "parameters": {"a": 1}; G'),
        (LLAMA3, '<|python_tag|>{"name": "f", "parameters": {"a": 1}}<|python_tag|>G'),
        (MISTRAL, '[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, G]'),
        (MISTRAL, '[TOOL_CALLS]{"name": "f", "arguments": {"a": 1}}\nG'),
        (MISTRAL_NAMED, '[TOOL_CALLS]f[ARGS]{"a": 1}}[TOOL_CALLS]g[ARGS]{"b": 2}'),
    ],
)
def test_a_slip_in_the_punctuation_around_a_call_costs_nothing(form, text):
    text, calls = text.replace(" G", " " + SOUND), [("f", '{"a": 1}'), ("g", '{"b": 2}')]
    text = re.sub(r"(?<!AR)G", SOUND, text)
    assert parse(form, [text]) == parse(form, [*text, ""]) == ("", calls)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, '<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>'),
        (LLAMA3, f"You could write {SOUND} for that; or {{not}}. "),
        (LLAMA3, f'{{"examples": [{SOUND}]}}'),
        (LLAMA3, "<|python_tag|>print({1: 2})"),
    ],
)
def test_what_only_resembles_a_call_is_content(form, text):
    assert parse(form, [text]) == parse(form, [*text, ""]) == (text, [])


@every_form
def test_a_call_among_a_sound_calls_arguments_stays_there(form):
    arguments = {"steps": [json.loads(SOUND)], "text": "[TOOL_CALLS]g[ARGS]{}<tool_call>" + SOUND}
    call = write_call(random.Random(0), form, "f", arguments)
    if form in WRITERS:
        quoted = WRITERS[form].write([("g", {"b": 2}), ("g", {})])
        call = WRITERS[form].write([("f", arguments := arguments | {"text": f"Say {quoted}."})])
    content, calls = parse(form, [f"{form.opener}[{call}]" if form.listed else call])
    assert (content, [(name, json.loads(given)) for name, given in calls]) == (
        "",
        [("f", arguments)],
    )


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("form", "start", "unit"),
    [
        (HERMES, "", '<tool_call>{"a": '),
        (HERMES, "", '<tool_call>{"name": "f", "arguments": {"a": "\\'),
        (HERMES, "", f"<tool_call>{SOUND}</tool_call>"),
        (HERMES, '<tool_call>{"arguments": {"a": "', "x" * 40),
        (HERMES, "<tool_call>", " " * 40),
        (LLAMA3, "", '{"name": "f", "parameters": {"a": ['),
        (LLAMA3, "a", " " * 40),
        (MISTRAL, "", '[TOOL_CALLS][{"a": "'),
        (MISTRAL_NAMED, "", '[TOOL_CALLS]f[ARGS]{"'),
        (GRANITE, "", '<|tool_call|>[{"a": "'),
        (NEMOTRON_JSON, "", '<TOOLCALL>[{"name": "f", "arguments": {"'),
        (QWEN_XML, "", "<tool_call><function=f><parameter=a>"),
        (QWEN_XML, "<function=f><parameter=a>", "</parameter>" + "\n" * 9),
        (QWEN_XML, "<function=f><parameter=a></parameter>", "\n" * 20),
        (GLM, "", "<tool_call>f<arg_key>a</arg_key><arg_value></tool_call>"),
        (GEMMA4, "", '<|tool_call>call:f{a:"}<tool_call|>'),
        (GEMMA4, "<|tool_call>call:f{a:", "[" * 20),
        (DEEPSEEK_V31, "", f'{CALL_BEGIN}f{TOOL_SEP}{{"'),
        (HARMONY, "", "<|channel|>final "),
        (HARMONY, "<|channel|>", " " * 40),
        (HARMONY, "", '<|start|> to=f<|message|>{"'),
        (OLMO3, "<function_calls>", '\nf(a="'),
        (OLMO3, "<function_calls>", "\n" * 20),
    ],
)
def test_parsing_is_linear_in_the_length_of_the_text(form, start, unit, streamed):
    def seconds(count):
        text = start + unit * count
        pieces = re.findall(r"(?s).{1,8}", text) if streamed else [text]
        began = time.process_time()
        parse(form, pieces)
        return time.process_time() - began

    short = max(seconds(60), seconds(60), 0.002)
    assert any(seconds(960) < 3 * 16 * short for _ in range(3))
