"""What applications use, through the `openai` package: sync and async, whole and streamed."""

import json
import re
import time
from typing import Literal

import openai
import pydantic
import pytest

from support import oracle
from support.calling import TEMPLATES, WAYS, Caller, save_scripted
from support.cluster import BASE
from support.models import VOCAB, prompt, tokenizer

CHAT = [{"role": "user", "content": "the user asks"}]
OSLO, LIMA = '{"city": "Oslo"}', '{"city": "Lima"}'
SCRIPTS = {
    "hermes": [
        *("<think>", "\nIt asks", " twice.\n", "</think>", "\n\nOne moment.\n", "<tool_call>"),
        *('\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "Oslo"}}\n', "</tool_call>"),
        *("\n<tool_", 'call>\n{"name": "weather", "arguments": {"city": "Lima"}}\n</tool_call>'),
    ],
    "llama3": [
        *("<|python_tag|>", '{"name": "weather", "parameters": {"ci', 'ty": "Oslo"}}; '),
        '{"name": "weather", "parameters": {"city": "Lima"}}',
    ],
    "mistral": [
        *("[TOOL_CALLS]", ' [{"name": "weather", "arguments": {"ci', 'ty": "Oslo"}}, '),
        '{"name": "weather", "arguments": {"city": "Lima"}}]',
    ],
    "mistral-named": [
        *("[TOOL_CALLS]", "weather", "[ARGS]", '{"ci', 'ty": "Oslo"}'),
        '[TOOL_CALLS]weather[ARGS]{"city": "Lima"}',
    ],
}
SPECIAL = ("<|python_tag|>", "[TOOL_CALLS]", "[ARGS]")


class Place(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo", "Lima"]


class Report(pydantic.BaseModel, extra="forbid"):
    at: Place
    n: str = pydantic.Field(min_length=2, max_length=3)


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("weather", Place.model_json_schema()), tool("clock")]
REPORT = {"type": "json_schema", "json_schema": {"name": "r", "schema": Report.model_json_schema()}}
DEEP = {
    "$defs": {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(7000)},
    "$ref": "#/$defs/d0",
}
# Random weights would spend most of their tokens on white space, or never close what they open.
BRISK = (
    {tokenizer().encode(space)[0]: -100 for space in "\n\t\r"}
    | {tokenizer().encode(sign)[0]: bias for sign, bias in {" ": -9, "}": 20, "]": 20}.items()}
    | {tokenizer().eos_token_id: 20}
)


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]


@pytest.fixture(
    scope="module",
    params=[
        way if way in ("sync", "async-stream") else pytest.param(way, marks=pytest.mark.long)
        for way in WAYS
    ],
)
def caller(request, cluster):
    yield (made := Caller(cluster, request.param))
    made.close()


@pytest.fixture(scope="module")
def served(cluster, base, tmp_path_factory):
    """Registers an adapter for each script, and `plain` ones for each template."""
    for name, script in SCRIPTS.items():
        folder = tmp_path_factory.mktemp("scripted")
        cluster.add(f"says/{name}", save_scripted(base, folder, TEMPLATES[name], script, SPECIAL))
    folder = oracle.save_adapter(base, tmp_path_factory.mktemp("plain"))
    cluster.add("plain/lora", folder)
    for name, template in TEMPLATES.items():
        (folder / "chat_template.jinja").write_text(template)
        cluster.add(f"plain/{name}", folder)
    (folder / "chat_template.jinja").unlink()
    (folder / "generation_config.json").write_text('{"top_k": 1}')
    cluster.add("plain/greedy", folder)
    yield
    for card in cluster.openai.models.list():
        if card.id.startswith(("says/", "plain/")):
            cluster.call("DELETE", f"/v1/adapters/{card.id}")


pytestmark = pytest.mark.usefixtures("served")


def test_json_schema_and_json_object(caller):
    reply = caller.chat("plain/lora", response_format=REPORT, n=3, seed=1, logit_bias=BRISK)
    reports = [Report.model_validate_json(choice.message.content) for choice in reply.choices]
    assert len({report.n for report in reports}) == 3
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}
    reply = caller.chat(BASE, response_format={"type": "json_object"}, logit_bias=BRISK, seed=1)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_parse_helper_gives_a_model(caller):
    parse = caller.client.chat.completions.parse
    reply = caller.wait(
        parse(model="plain/lora", messages=CHAT, response_format=Place, logit_bias=BRISK)
    )
    assert isinstance(reply.choices[0].message.parsed, Place)


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ({"structured_outputs": {"regex": "[é日]{3}/[0-9]"}}, "[é日]{3}/[0-9]"),
        ({"structured_outputs": {"choice": ['a "b"', "ü"]}}, 'a "b"|ü'),
        ({"structured_outputs": {"grammar": 'start: "x" ("1" | "2")'}}, "x[12]"),
        (
            {
                "structured_outputs": {
                    "json": Place.model_json_schema(),
                    "disable_any_whitespace": 1,
                }
            },
            '{"city": "(Oslo|Lima)"}',
        ),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"ebnf": 'root ::= "y" [a-c]'}, "y[a-c]"),
    ],
)
def test_structured_outputs_of_vllm_and_sglang(caller, body, pattern):
    (choice,) = caller.complete("plain/lora", "the", max_tokens=40, extra_body=body).choices
    assert re.fullmatch(pattern, choice.text)
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize("form", SCRIPTS)
def test_calls_that_the_model_chooses_to_make(caller, form):
    (choice,) = caller.chat(f"says/{form}", tools=TOOLS, temperature=0).choices
    assert calls_of(choice) == [("weather", OSLO), ("weather", LIMA)]
    assert choice.finish_reason == "tool_calls"
    assert choice.message.content == ("One moment." if form == "hermes" else None)
    ids = {call.id for call in choice.message.tool_calls}
    assert len(ids) == 2
    assert all(re.fullmatch(r"\w{9}" if "mistral" in form else r"call_\w+", i) for i in ids)


@pytest.mark.parametrize(
    ("caller", "form"), [*zip(WAYS, TEMPLATES, strict=True)], indirect=["caller"]
)
def test_calls_forced_on_an_adapter_that_never_learned_them(caller, form):
    options = {"tools": TOOLS, "seed": 3, "logit_bias": BRISK, "n": 3}
    options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}
    for choice in caller.chat(f"plain/{form}", tool_choice="required", **options).choices:
        ((name, arguments),) = calls_of(choice)
        assert Place.model_validate_json(arguments) if name == "weather" else name == "clock"
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    named = {"type": "function", "function": {"name": "clock"}}
    for choice in caller.chat(f"plain/{form}", tool_choice=named, **options).choices:
        assert [(name, json.loads(given)) for name, given in calls_of(choice)] == [("clock", {})]
        assert choice.finish_reason == "stop"


@pytest.mark.parametrize("form", ["llama3", "mistral", "mistral-named"])
def test_forcing_lets_an_adapter_use_its_own_tokens(cluster, form):
    reply = Caller(cluster, "sync").chat(
        f"says/{form}",
        tools=TOOLS,
        tool_choice="required",
        parallel_tool_calls=True,
        temperature=0,
        max_tokens=3,
        extra_body={"return_token_ids": True},
    )
    assert reply.choices[0].token_ids == [VOCAB, VOCAB + 1, VOCAB + 2]
    assert reply.choices[0].finish_reason == "length"


def test_strict_tool_holds_a_call_that_the_model_chooses_to_its_schema(cluster):
    only_lima = {"properties": {"city": {"const": "Lima"}}, "additionalProperties": False}
    tools = [tool("weather", only_lima | {"required": ["city"]}, strict=True)]
    options = {"tools": tools, "parallel_tool_calls": False, "seed": 1}
    bias = {token: bias for token, bias in BRISK.items() if bias < 0}
    (choice,) = Caller(cluster, "sync").chat("says/mistral", logit_bias=bias, **options).choices
    assert [json.loads(given) for _, given in calls_of(choice)] == [{"city": "Lima"}]


def test_one_call_or_none_on_request(caller):
    options = {"tools": TOOLS, "temperature": 0}
    (one,) = caller.chat("says/mistral", parallel_tool_calls=False, **options).choices
    assert calls_of(one) == [("weather", OSLO)]
    (none,) = caller.chat("says/llama3", tool_choice="none", **options).choices
    assert (none.message.tool_calls, none.finish_reason) == (None, "stop")
    assert none.message.content == "".join(SCRIPTS["llama3"][1:])


def test_reasoning_is_split_out_unless_the_template_turns_it_off(caller):
    message = caller.chat("says/hermes", tools=TOOLS, temperature=0).choices[0].message
    assert message.reasoning_content == message.reasoning == "It asks twice."
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    message = caller.chat("says/hermes", temperature=0, extra_body=off).choices[0].message
    assert message.content == "".join(SCRIPTS["hermes"])


def test_a_schema_waits_for_the_reasoning_to_end(caller):
    schema = {"type": "json_schema", "json_schema": {"schema": Place.model_json_schema()}}
    message = (
        caller.chat(
            "says/hermes",
            response_format=schema,
            seed=1,
            logit_bias={k: -100 for k, v in BRISK.items() if v < 0},
        )
        .choices[0]
        .message
    )
    assert message.reasoning_content == "It asks twice."
    Place.model_validate_json(message.content)


def test_past_calls_reach_the_template_as_it_wants_them(cluster):
    def shown(model, messages, **more):
        body = {"model": model, "messages": messages, **more}
        tokens = cluster.call("POST", "/tokenize", json=body).json()["tokens"]
        return cluster.call("POST", "/detokenize", json={"model": model, "tokens": tokens}).json()

    made = Caller(cluster, "sync-stream").chat("says/llama3", tools=TOOLS, temperature=0)
    said = made.choices[0].message.model_dump(warnings=False)
    answer = {"role": "tool", "tool_call_id": said["tool_calls"][1]["id"], "content": "9"}
    assert shown("says/llama3", [said, answer], tools=TOOLS) == {
        "prompt": f"weather;clock;assistant:parameters={OSLO}parameters={LIMA}ipython:9 "
    }
    assert re.search(r"CALLS\](\w{9})tool:9\1 $", shown("says/mistral", [said, answer])["prompt"])
    begun = [{"role": "developer", "content": "a"}, {"role": "assistant", "content": "It is"}]
    assert shown(BASE, begun, continue_final_message=True) == {
        "prompt": "<|im_start|>system\na<|im_end|>\n<|im_start|>assistant\nIt is"
    }


def test_ordinary_extras_are_served_and_a_message_that_would_vanish_is_not(cluster):
    def chat(model, messages, **more):
        body = {"model": model, "messages": messages, "max_tokens": 4, **more}
        return cluster.call("POST", "/v1/chat/completions", json=body).json()

    part = {"type": "text", "text": "the user asks", "cache_control": {"type": "ephemeral"}}
    extras = {"top_p": 0, "store": True, "request_id": "r", "functions": []}
    laden = chat("plain/lora", [{"role": "user", "content": [part]}], **extras)
    assert laden["choices"] == chat("plain/lora", CHAT, temperature=0)["choices"]
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "clock"}}]}
    error = chat("plain/lora", [*CHAT, called])["error"]
    assert error["code"] == "chat_template_failed"
    assert "messages[1].tool_calls[0]" in error["message"]


def test_tokenize_uses_the_adapters_tokens(cluster):
    def tokenize(**body):
        return cluster.call("POST", "/tokenize", json={"prompt": "the<think>"} | body)

    assert tokenize(model="says/hermes", return_token_strs=True).json() == {
        "count": 2,
        "max_model_len": 512,
        "tokens": [*tokenizer().encode("the"), VOCAB],
        "token_strs": ["the", "<think>"],
    }
    assert tokenize().json()["tokens"] == tokenizer().encode("the<think>")
    assert tokenize(model="nobody").status_code == 404
    assert tokenize(messages=CHAT).status_code == 400
    assert cluster.call("POST", "/detokenize", json={"tokens": [VOCAB]}).status_code == 400


def test_sampling_parameters(caller):
    def text(model="plain/lora", **options):
        return caller.chat(model, max_completion_tokens=4, **options).choices[0].message.content

    a, end = tokenizer().convert_tokens_to_ids("a"), tokenizer().eos_token_id
    assert text(seed=1) == text(seed=1) != text(seed=2)
    greedy = text(temperature=0)
    assert greedy == text(extra_body={"top_k": 1}) == text(extra_body={"min_p": 1})
    assert greedy == text(top_p=1e-6) == text("plain/greedy") != text(seed=1)
    assert text(logit_bias={a: 100}) == "aaaa"
    assert text(logit_bias={a: 100}, stop="aaa") == ""
    assert text(logit_bias={a: 100}, extra_body={"stop_token_ids": [a]}) == ""
    fond = {"logit_bias": {a: 100, a + 1: 96}, "temperature": 0}
    assert text(**fond) == "aaaa" != text(frequency_penalty=2, presence_penalty=2, **fond)
    assert text(extra_body={"repetition_penalty": 50}, **fond) != "aaaa"
    for extra, count in [({}, 1), ({"min_tokens": 2}, 3), ({"ignore_eos": True}, 4)]:
        reply = caller.chat(BASE, logit_bias={end: 100}, max_tokens=4, extra_body=extra)
        assert reply.usage.completion_tokens == count


def test_top_logprobs(caller):
    reply = caller.chat("plain/lora", logprobs=True, top_logprobs=3, max_tokens=5, temperature=0)
    entries = reply.choices[0].logprobs.content
    assert len(entries) >= 5
    assert all(e.logprob == e.top_logprobs[0].logprob > e.top_logprobs[2].logprob for e in entries)


def test_lists_of_prompts_and_cached_tokens(caller):
    prompts = [prompt(40, seed=time.monotonic_ns()), prompt(5)]
    options = {"max_tokens": 4, "temperature": 0, "extra_body": {"ignore_eos": True}}
    alone = [caller.complete("plain/lora", each, **options) for each in prompts]
    both = caller.complete("plain/lora", prompts, n=2, **options)
    assert [c.text for c in both.choices] == [r.choices[0].text for r in alone for _ in range(2)]
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (45, 16)
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in (alone[0], both)]
    assert cached == [0, 32]


def test_long_prompt_is_refused_with_both_numbers_or_cut_on_request(caller):
    with pytest.raises(openai.BadRequestError, match=r"512 tokens.*600"):
        caller.complete(BASE, prompt(600))
    cut = caller.complete(BASE, prompt(600), max_tokens=1, extra_body={"truncate_prompt_tokens": 7})
    assert cut.usage.prompt_tokens == 7


def test_lora_path_and_model_cards(caller):
    def text(model, **body):
        return caller.complete(model, "the", temperature=0, extra_body=body).choices[0].text

    own = text("says/llama3")
    assert own == text(BASE, lora_path="says/llama3") == text("default", lora_path="says/llama3")
    assert own != text(BASE)
    for unknown in ("nobody", BASE):
        with pytest.raises(openai.NotFoundError):
            text(BASE, lora_path=unknown)
    card = caller.wait(caller.client.models.retrieve("plain/lora"))
    assert (card.id, card.root, card.parent) == ("plain/lora", "plain/lora", BASE)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"$ref": "other.json"}}, "guided_json cannot be used"),
        ({"guided_json": "{"}, "guided_json cannot be used"),
        ({"guided_json": {"const": "x" * 300_000}}, "262144 bytes"),
        ({"guided_json": {"title": "x" * 200_000}, "n": 128}, "fewer choices"),
        ({"guided_json": DEEP}, "too large or too deep"),
        ({"guided_regex": "("}, "guided_regex cannot be used"),
        ({"guided_grammar": "start: <|nothing|>"}, "cannot be followed"),
        ({"guided_grammar": 'start: "a"{100000}'}, "cannot be followed"),
        ({"guided_regex": "a", "response_format": REPORT}, "Give one"),
        ({"structured_outputs": {}}, "give one of"),
        ({"response_format": REPORT, "ignore_eos": True}, "ignore_eos cannot"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": TOOLS}, "does not show it the tools"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
    ],
)
def test_what_cannot_be_honoured_is_400(cluster, body, words):
    body = {"model": BASE, "messages": CHAT} | body
    response = cluster.call("POST", "/v1/chat/completions", json=body)
    assert response.status_code == 400, response.text
    assert words in response.json()["error"]["message"]
