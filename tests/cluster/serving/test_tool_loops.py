"""Each family's tool loop through a real router and engine, with its markers as special tokens."""

import json
from dataclasses import replace

import jsonschema
import pytest

from lorafleet.cluster.text.prompt_writer import Chat, Template, write_prompt
from support.call_formats import FAMILIES, read, with_markers
from support.cluster import BASE
from support.local_router import local_router
from support.models import save_model

every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
ASK = {"role": "user", "content": "Hello."}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["code", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA, "strict": True}}
    for name in ("f", "g")
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": "{}"}}


class Served:
    """A tiny random model, which a test gives the template of one family."""

    def __init__(self, router, own):
        self._router, self.own, (_, self._key) = router, own, router.line.new_tenant()

    def use(self, template):
        dialects = self._router.fleet.dialects
        dialects.base = replace(dialects.base, template=template)

    def _post(self, messages, liked, body):
        bias = {self.own.convert_tokens_to_ids(token): by for token, by in (liked or {}).items()}
        body = {"model": BASE, "messages": messages, "temperature": 0, "max_tokens": 200} | body
        body |= {"logit_bias": bias, "return_token_ids": True}
        response = self._router.line.call(self._key, "POST", "/v1/chat/completions", json=body)
        assert response.status_code == 200, response.text
        return response

    def chat(self, messages=(ASK,), liked=None, **body):
        reply = self._post(messages, liked, body).json()
        return reply["choices"][0] | {"prompt": reply["prompt_token_ids"]}

    def deltas(self, liked=None, **body):
        lines = self._post([ASK], liked, body | {"stream": True}).text.splitlines()
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        return [chunk["choices"][0]["delta"] for chunk in chunks]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    own = with_markers()
    own.save_pretrained(
        save_model(
            "llama",
            folder := tmp_path_factory.mktemp("m"),
            vocab_size=len(own),
            max_position_embeddings=2048,
        )
    )
    with local_router(folder, tmp_path_factory.mktemp("state")) as router:
        yield Served(router, own)


def _brief(family):
    """Returns biases with which the model reasons for a moment, and pads no JSON with spaces."""
    liked = dict.fromkeys(["Ġ", "Ċ", "ĉ", "č"], -50)
    if form := family.reasoning:
        liked |= {form.opener: 30, form.closer: 60}
    return liked


@every_family
def test_a_forced_call_is_in_the_familys_format_and_can_be_answered(served, family):
    served.use(family.template)
    asked = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    asked |= {"liked": _brief(family), "chat_template_kwargs": {"enable_thinking": True}}
    choice = served.chat(**asked)
    (call,) = choice["message"]["tool_calls"]
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    jsonschema.validate(json.loads(arguments), SCHEMA)
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    written = served.own.decode(choice["token_ids"][:-1])
    assert family.calls.opener in written
    assert read(family.expected({name: SCHEMA}), [written])[2] == [(name, arguments)]

    pieces = [c["function"] for d in served.deltas(**asked) for c in d.get("tool_calls", [])]
    assert (pieces[0]["name"], "".join(p["arguments"] for p in pieces)) == (name, arguments)

    said = choice["message"] | {"reasoning_content": "Hm.", "reasoning": "Hm."}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "9"}
    function = {
        "name": name,
        "arguments": arguments if family.string_arguments else json.loads(arguments),
    }
    wanted = {"role": "assistant", "reasoning_content": "Hm.", "thinking": "Hm."}
    wanted["tool_calls"] = [{"function": function}]
    assert served.chat([ASK, said, result], tools=TOOLS, max_tokens=1)["prompt"] == (
        served.own.apply_chat_template(
            [ASK, wanted, result],
            TOOLS,
            chat_template=family.template,
            add_generation_prompt=True,
            return_dict=False,
        )
    )


@pytest.mark.parametrize("name", ["qwen-xml", "gemma4", "harmony", "mistral"])
def test_a_format_holds_the_content_after_the_reasoning(served, name):
    served.use(FAMILIES[name].template)
    form = FAMILIES[name].reasoning
    choice = served.chat(
        liked=_brief(FAMILIES[name]) | {"a": 40, "f": -40},  # `analysis`, and not `final`
        presence_penalty=2,
        response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        chat_template_kwargs={"enable_thinking": True},
    )
    assert form.closer in served.own.decode(choice["token_ids"])
    jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("name", "token"),
    [("harmony", "<|call|>"), ("gemma4", "<|tool_response>"), ("glm", "<|observation|>")],
)
def test_the_token_after_a_call_ends_the_turn_whatever_the_config_says(served, name, token):
    served.use(FAMILIES[name].template)
    choice = served.chat(liked={token: 100}, tools=[{"function": {"name": "f"}}], max_tokens=3)
    assert (choice["finish_reason"], choice["message"]["content"]) == ("stop", "")
    assert len(choice["token_ids"]) == 1


def _second_turn(template, content=None, tools=()):
    said = {"role": "assistant", "content": content, "reasoning": "Hm.", "tool_calls": [CALL]}
    return write_prompt(Template(template), Chat([ASK, said], [*tools])).text


def test_past_reasoning_goes_where_a_template_reads_it():
    calls = "{% for c in m.tool_calls %}({{ c.function.name }}){% endfor %}{% endfor %}"
    parts = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' "
        "else p.text }}{% endfor %}{% endif %}"
    )
    assert _second_turn(parts + calls, "So.") == "Hello.[THINK]Hm.[/THINK]So.(f)"
    one_of_them = (
        "{% for m in messages %}{% if m.tool_calls and m.content and m.thinking %}"
        "{{ raise_exception('Not both.') }}{% endif %}{{ m.content or m.thinking }}"
    )
    assert _second_turn(one_of_them + calls) == "Hello.Hm.(f)"
    assert _second_turn(one_of_them + calls, "So.") == "Hello.Hm.\nSo.(f)"


def test_a_tool_needs_no_description_even_if_the_template_does():
    tools = (
        "{% for t in tools or [] %}{{ t.function.name + ':' + t.function.description }}{% endfor %}"
    )
    assert _second_turn(tools + FAMILIES["glm"].template, tools=TOOLS).startswith("f:g:<functions>")


def test_no_effort_turns_off_a_switch_named_thinking():
    template = "{{ messages[0].content }}{{ '</think>' if thinking is false else '<think>' }}"
    written = write_prompt(Template(template), Chat([ASK], reasoning_effort="none"))
    assert written.text == "Hello.</think>"
