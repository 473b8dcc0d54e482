"""A conversation gives the tokens that transformers gives, or a 400 that names what it loses."""

import asyncio
import json
import random
import re
import shutil
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import jinja2
import pytest
import transformers

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.params.generation import ChatBody
from lorafleet.cluster.serving.chat import expectation, render
from lorafleet.cluster.serving.context import Target
from lorafleet.cluster.text.prompt_writer import Chat, Template, write_prompt
from lorafleet.cluster.text.tokenization import Dialects
from lorafleet.cluster.text.tool_formats import HERMES, LLAMA3, QWEN_XML
from lorafleet.registry import limits
from lorafleet.registry.adapter.tokenizer_files import read_text_files
from support.chat_templates import KINDS, Drawing, as_wanted
from support.models import TEMPLATE, VOCAB, deploy, tokenizer

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
TAGGED, JOINED, _, SINGLE, _, PARTS, EITHER, FIRST = (k.source for k in [*KINDS.values()][1:])
ASK = {"role": "user", "content": "Hello."}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
CALLED = {"role": "assistant", "content": None, "tool_calls": [CALL]}


class Router:
    """Takes a body as far as its prompt, as a router does."""

    def __init__(self, deployment, runner):
        self.deployment, self.dialects, self._run = (
            deployment,
            Dialects(deployment, None),
            runner.run,
        )
        self.settings = SimpleNamespace(tool_call_parser="auto", reasoning_parser="auto")
        self.images, self.pipelines = None, SimpleNamespace(max_len=1 << 20)

    def pipeline_for(self, target):
        return self.pipelines

    def render(self, dialect, **body):
        if isinstance(dialect, str):
            dialect = replace(self.dialects.base, template=dialect)
        valid = ChatBody.model_validate_json(json.dumps(body))
        return self._run(render(self, Target("t", None, dialect, {}), valid))

    def text(self, dialect, *messages, **body):
        return tokenizer().decode(self.render(dialect, messages=messages, **body).prompt.tokens)

    def refusal(self, dialect, *messages, **body):
        with pytest.raises(ApiError) as raised:
            self.render(dialect, **{"messages": messages} | body)
        assert raised.value.status == 400
        return raised.value.body["error"]["message"]


@pytest.fixture(scope="module")
def router(model):
    with asyncio.Runner() as runner:
        yield (made := Router(deploy(model("llama")), runner))
        made.dialects.close()


def oracle(own, kind, body):
    """Returns the tokens that transformers gives, or None if it raises."""
    given = {key: value for key, value in body.items() if key != "messages"}
    conversation = [as_wanted(message, kind) for message in body["messages"]]
    opened = not body.get("continue_final_message")
    try:
        return own.apply_chat_template(
            conversation, **given, add_generation_prompt=opened, return_dict=False
        )
    except (jinja2.TemplateError, ValueError):
        return None


def with_template(source):
    own = tokenizer()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own.backend_tokenizer, chat_template=source, **own.special_tokens_map
    )


@every_kind
@pytest.mark.parametrize("count", [80, pytest.param(3000, marks=pytest.mark.long)])
def test_a_conversation_is_refused_only_if_transformers_fails_or_loses_some(router, kind, count):
    own, outcomes = with_template(kind.source), Counter()
    for seed in range(count):
        drawn = Drawing(random.Random(seed))
        expected = oracle(own, kind, drawn.body)
        text = own.decode(expected or [])
        if expected and all(word in text for word in drawn.words):
            assert router.render(kind.source, **drawn.body).prompt.tokens == expected, seed
            outcomes["same"] += 1
        else:
            cause = r"(messages|documents)\[\d+\]|the tools" if expected else "template failed: "
            assert re.search(cause, router.refusal(kind.source, **drawn.body)), seed
            outcomes["refused"] += 1
    assert min(outcomes["same"], outcomes["refused"]) > count / 20


@every_kind
def test_no_ordinary_conversation_is_refused(router, kind):
    own = with_template(kind.source)
    for seed in range(30):
        body = Drawing(random.Random(seed), ordinary_for=kind).body
        assert router.render(kind.source, **body).prompt.tokens == oracle(own, kind, body), seed


def test_an_adapters_own_files_give_the_same_from_the_sandbox(router, tmp_path):
    default, for_tools = KINDS["parts alone"], KINDS["listed roles, reasoning and tagged calls"]
    own = with_template({"default": default.source, "tool_use": for_tools.source})
    own.eos_token = "<|endoftext|>"
    own.save_pretrained(tmp_path)
    for saved in tmp_path.glob("*/tool_use.jinja"):  # as an upload is unpacked
        (tmp_path / saved.name).write_text(saved.read_text())
    dialect = router.dialects.of_adapter(read_text_files(tmp_path, router.deployment), VOCAB)
    own = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for seed in range(20):
        kind = [default, for_tools][seed % 2]
        body = Drawing(random.Random(seed), kind).body | ({"tools": TOOLS} if seed % 2 else {})
        assert router.render(dialect, **body).prompt.tokens == oracle(own, kind, body), seed
    human = {"role": "human", "content": "Hello."}
    assert "messages[0], whose role is 'human'" in router.refusal(dialect, human, tools=TOOLS)


def test_an_adapter_does_not_inherit_a_token_or_a_template_that_its_files_lack(
    router, model, tmp_path
):
    default = "{{ pad_token is defined }}{{ pad_token }}{{ tools }}" + TEMPLATE
    shutil.copytree(model("llama"), base := tmp_path / "base")
    with_template({"default": default, "tool_use": TAGGED}).save_pretrained(base)
    with_template(default).save_pretrained(upload := tmp_path / "upload")
    config = json.loads((upload / "tokenizer_config.json").read_text())
    unset = config | {"pad_token": None, "sanitize_control_tokens": True}
    (upload / "tokenizer_config.json").write_text(json.dumps(unset))
    text = read_text_files(upload, deploy(base))
    assert text.unapplied == ("sanitize_control_tokens",)
    dialect = Dialects(deploy(base), None).of_adapter(text, VOCAB)
    expected = transformers.AutoTokenizer.from_pretrained(upload).apply_chat_template(
        [ASK], TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert router.text(dialect, ASK, tools=TOOLS) == expected


def test_many_messages_are_rendered_outside_the_router_and_within_a_time(router, monkeypatch):
    assert router.text(TEMPLATE, *[ASK] * 300).count("Hello.") == 300
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.1)
    cubic = "{% for a in messages %}{% for b in messages %}{% for c in messages %}{{ c.name }}"
    assert "took more than" in router.refusal(cubic + "{% endfor %}" * 3, *[ASK] * 300)


def test_a_template_that_joins_arguments_gets_the_string_that_was_sent(router):
    assert router.text(JOINED, ASK, CALLED, {"role": "tool", "content": "9"}) == (
        '<user>Hello.<assistant><call>function:f```{"a":1}```<tool>9<assistant>'
    )


def test_a_template_that_writes_calls_only_for_null_content_gets_that(router):
    template = (
        "{% for m in messages %}{% if m.content is none %}{{ m.tool_calls[0].function.name }}"
        "{% else %}{{ m.content + '.' }}{% endif %}{% endfor %}"
    )
    for content in (None, ""):
        assert router.text(template, ASK, CALLED | {"content": content}) == "Hello..f"


def test_a_lost_message_is_named_even_if_another_says_the_same(router):
    assert router.refusal(TAGGED, ASK, ASK | {"role": "human"}) == (
        "The chat template leaves out messages[1], whose role is 'human'. "
        "It takes the roles system, user, assistant, tool."
    )


def test_a_lost_call_tool_or_document_is_named(router):
    twice = CALLED | {"tool_calls": [CALL, CALL]}
    assert "messages[1].tool_calls[1]" in router.refusal(FIRST, ASK, twice)
    assert "messages[1].tool_calls[0]" in router.refusal(TEMPLATE, ASK, CALLED)
    first_tool = "{{ tools[0] if tools }}" + TEMPLATE
    assert "tools[1]" in router.refusal(first_tool, ASK, tools=TOOLS, tool_choice="required")
    assert "documents[0]" in router.refusal(FIRST, ASK, documents=[{"body": "It is warm."}])
    replaced = {"documents": [{"text": "a"}], "chat_template_kwargs": {"documents": []}}
    assert "documents[0]" in router.refusal(FIRST, ASK, **replaced)
    cut_off = TEMPLATE + "{{ documents }}"
    begun = {"role": "assistant", "content": "It is"}
    continued = {"documents": [{"text": "a"}], "continue_final_message": True}
    assert "documents[0]" in router.refusal(cut_off, ASK, begun, **continued)


def test_a_template_without_a_place_for_tools_serves_only_forced_calls(router):
    assert "does not show it the tools" in router.refusal(TEMPLATE, ASK, tools=TOOLS)
    assert router.text(TEMPLATE, ASK, tools=TOOLS, tool_choice="required") == router.text(
        TEMPLATE, ASK
    )


def test_a_template_that_insists_on_its_own_words_is_still_checked(router):
    template = (
        "{% for m in messages if m.role == 'user' %}{{ m.content | tojson }}"
        "{{ raise_exception('Say hello.') if not m.content.startswith('Hello') }}{% endfor %}"
    )
    assert router.text(template, {"role": "user", "content": "Hello\nyou"}) == '"Hello\\nyou"'
    assert "messages[1]" in router.refusal(template, ASK, {"role": "system", "content": "No."})


def test_a_template_that_needs_tools_and_a_system_message_is_learned_too(router):
    needs = "{{ tools | length }}{{ raise_exception('No.') if messages[0].role != 'system' }}"
    messages = [{"role": "system", "content": "Help."}, ASK, CALLED]
    assert router.text(needs + JOINED, *messages, tools=TOOLS, tool_choice="none") == (
        "2" + router.text(JOINED, *messages)
    )


def test_a_huge_text_is_written_whole_and_missed_if_it_is_left_out():
    huge = {"role": "user", "content": "a" * 100_000 + "the middle" + "b" * 100_000}
    last_only, chat = Template("{{ messages[-1].content }}"), Chat([huge])
    assert write_prompt(last_only, chat).text == huge["content"]
    assert "messages[0]" in write_prompt(last_only, Chat([huge, ASK])).message


def test_images_reach_only_a_template_that_reads_parts():
    image = {"type": "image_url", "image_url": {"url": "data:"}}
    chat = Chat([{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}])
    assert write_prompt(Template(PARTS), chat).text == "User:<image>What?|<assistant>"
    assert write_prompt(Template(EITHER), chat).text == "<user><image>What?|<assistant>"
    assert "only text in messages[0]" in write_prompt(Template(TEMPLATE), chat).message


def test_abilities_come_from_what_a_template_does_and_not_from_its_words(router):
    assert [router.render(t, messages=[ASK]).calls for t in (TAGGED, SINGLE, EITHER, FIRST)] == [
        *(HERMES, LLAMA3, QWEN_XML, None)
    ]
    assert "reasoning_effort" in router.refusal(FIRST, ASK, reasoning_effort="low")
    assert (
        router.text("{{ reasoning_effort }}" + TEMPLATE, ASK, reasoning_effort="max")[:3] == "max"
    )
    assert router.text(TAGGED, ASK, reasoning_effort="none").endswith("<think></think>")
    strips = TEMPLATE.replace("m.content", "m.content.split('</' + 'think>')[-1]")
    assert router.render(strips, messages=[ASK]).thinking == "may"
    assert router.render("{# </think> #}" + TEMPLATE, messages=[ASK]).thinking is None
    developer = {"role": "developer", "content": "Help."}
    assert router.text("{# developer #}" + TAGGED, developer).startswith("<system>Help.")
    body = ChatBody(messages=[ASK], tools=TOOLS)
    with pytest.raises(ApiError, match="--tool-call-parser"):
        expectation(body, router.render(FIRST, messages=[ASK], tools=TOOLS))


def test_what_a_client_adds_to_a_reply_that_it_sends_back_changes_nothing(router):
    prints = "{{ tools }}{% for m in messages %}{{ m.content + '' }}{{ m.tool_calls }}{% endfor %}"
    hint = {"cache_control": {"type": "ephemeral"}}
    call = CALL | {"index": 0, "function": CALL["function"] | {"parsed_arguments": {"a": 1}}}
    nothing = dict.fromkeys(["refusal", "audio", "function_call", "parsed"]) | {"annotations": []}
    echoed = [
        {"role": "user", "content": [{"type": "text", "text": "Hello.", "id": "p", **hint}]},
        CALLED | nothing | {"tool_calls": [call]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "tool_calls": []},
        {"role": "assistant", "content": None, "refusal": "No."},
    ]
    plain = [ASK, CALLED, *[{"role": "assistant", "content": "No."}] * 2]
    assert router.text(prints, *echoed, tools=[TOOLS[0] | hint]) == (
        router.text(prints, *plain, tools=TOOLS[:1])
    )
