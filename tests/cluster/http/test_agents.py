"""Agent SDKs with their defaults, and the two APIs that they call, against a scripted adapter."""

import asyncio
import json

import agents
import anthropic
import openai
import pydantic
import pydantic_ai
import pytest

from support.calling import TEMPLATES, save_scripted
from support.local_router import local_router
from support.loop import tenant_on

# Offered tools, it thinks, speaks and calls. With their results, or with none, it answers.
CALL = [
    *("<think>", "It asks", " twice.", "</think>", "One moment.", "<tool_call>"),
    *('\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "Oslo"}}\n', "</tool_call>"),
]
# A strict tool's grammar would bar this, since it wants each marker as a token of its own.
SECOND_CALL = ['<tool_call>{"name": "weather", "arguments": {"city": "Lima"}}</tool_call>']
REPLY = ["<answer>", "It rains", "\u2028in both."]
ANSWER = "It rains\u2028in both."
TEMPLATE = TEMPLATES["hermes"] + (
    "{% if not tools or messages[-1].role == 'tool' %}<answer>{% else %}:{% endif -%}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
HELLO = [{"role": "user", "content": "the user asks"}]


@pytest.fixture(scope="module")
def tenant(model, tmp_path_factory):
    with local_router(model("qwen2"), tmp_path_factory.mktemp("state")) as local:
        own = tenant_on(local)
        for name, calls in (("broken", CALL[:-2]), ("once", CALL), ("a", CALL + SECOND_CALL)):
            script = tmp_path_factory.mktemp(name), TEMPLATE, calls + REPLY, (), REPLY[:1]
            report = own.add(name, save_scripted(model("qwen2"), *script))
        own.fingerprint = f"a@1+{report['digest'][7:19]}"
        yield own


@pytest.fixture(autouse=True)
def environment(tenant, monkeypatch):
    """All that a user sets: the address and the key. Telemetry is off."""
    for maker, url in (("OPENAI", f"{tenant.url}/v1"), ("ANTHROPIC", tenant.url)):
        monkeypatch.setenv(f"{maker}_BASE_URL", url)
        monkeypatch.setenv(f"{maker}_API_KEY", tenant.key)
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
    agents.set_tracing_disabled(True)


@pytest.fixture
def weather():
    def weather(city: str) -> str:
        """Tells the weather."""
        weather.asked.append(city)
        return f"rain in {city}"

    weather.asked = []
    return weather


def test_the_agents_sdk_chats_streams_and_finishes_a_tool_loop(weather):
    async def run():
        plain = agents.Agent("plain", instructions="the system", model="once")
        assert (await agents.Runner.run(plain, "the user asks")).final_output == ANSWER
        agent = plain.clone(tools=[agents.function_tool(weather)])
        assert (await agents.Runner.run(agent, "the user asks")).final_output == ANSWER
        result = agents.Runner.run_streamed(agent, "the user asks")
        raw = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
        deltas = [e.delta for e in raw if e.type == "response.output_text.delta"]
        assert (result.final_output, "".join(deltas)) == (ANSWER, f"One moment.{ANSWER}")

    asyncio.run(run())
    assert weather.asked == ["Oslo", "Oslo"]


@pytest.mark.parametrize("maker", ["openai", "anthropic"])
def test_pydantic_ai_chats_streams_and_finishes_a_tool_loop(weather, maker):
    async def run():
        plain = pydantic_ai.Agent(f"{maker}:once", instructions="the system")
        assert (await plain.run("the user asks")).output == ANSWER
        async with plain.run_stream("the user asks") as result:
            assert "".join([text async for text in result.stream_text(delta=True)]) == ANSWER
        agent = pydantic_ai.Agent(f"{maker}:once", tools=[weather])
        assert (await agent.run("the user asks")).output == ANSWER

    asyncio.run(run())
    assert weather.asked == ["Oslo"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_anthropic_sdk_chats_streams_and_finishes_a_tool_loop(tenant, weather, stream):
    client, asked = anthropic.Anthropic(), {"model": "a", "max_tokens": 50, "messages": HELLO}
    tools = [{"name": "weather", "input_schema": CITY}]

    def create(**more):
        if not stream:
            return client.messages.create(**asked | more)
        with client.messages.stream(**asked | more) as events:
            return events.get_final_message()

    said, called = create(system="the system"), create(tools=tools)
    assert (said.content[0].text, said.stop_reason) == (ANSWER, "end_turn")
    assert (said.system_fingerprint, said.usage.output_tokens) == (tenant.fingerprint, 3)
    thought, text, *calls = called.content
    assert (thought.thinking, text.text) == ("It asks twice.", "One moment.")
    assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    assert called.stop_reason == "tool_use"
    counted = client.messages.count_tokens(model="a", messages=HELLO, tools=tools).input_tokens
    assert counted == called.usage.input_tokens + called.usage.cache_read_input_tokens
    stopped = create(stop_sequences=["both"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "both")

    runner = client.beta.messages.tool_runner(
        **asked, tools=[anthropic.beta_tool(weather)], stream=stream
    )
    assert runner.until_done().content[0].text == ANSWER
    assert weather.asked == ["Oslo", "Lima"]


def test_a_message_stops_at_the_contexts_end():
    more = {"max_tokens": 2000, "extra_body": {"ignore_eos": True}}
    ended = anthropic.Anthropic().messages.create(
        model="a", system="a" * 450, messages=HELLO, **more
    )
    assert ended.stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize(
    ("name", "most", "reason"), [("a", 8, "max_tokens"), ("broken", 50, "end_turn")]
)
def test_a_call_that_is_cut_short_is_text_that_no_client_would_run(name, most, reason):
    tools, client = [{"name": "weather", "input_schema": CITY}], anthropic.Anthropic()
    asked = {"model": name, "max_tokens": most, "messages": HELLO, "tools": tools}
    with client.messages.stream(**asked) as events:
        streamed = events.get_final_message()
    for cut in (client.messages.create(**asked), streamed):
        assert (cut.stop_reason, cut.content[-1].text) == (reason, 'weather({"ci')


def test_every_event_of_a_stream_names_the_version(tenant):
    bodies = {"responses": {"input": "a"}, "messages": {"messages": HELLO, "max_tokens": 5}}
    for api, body in bodies.items():
        sent = tenant.call("POST", f"/v1/{api}", json=body | {"model": "a", "stream": True}).text
        events = [json.loads(line[6:]) for line in sent.split("\n") if line.startswith("data: ")]
        assert {event["system_fingerprint"] for event in events} == {tenant.fingerprint}


def test_a_streamed_response_adds_up_to_the_whole_one(tenant):
    tools = [{"type": "function", "name": "weather", "parameters": CITY}]
    asked = {"model": "a", "input": "the user asks", "tools": tools}
    whole = tenant.openai.responses.create(**asked)
    with tenant.openai.responses.stream(**asked) as stream:
        numbers = [event.sequence_number for event in stream]
        streamed = stream.get_final_response()
    assert numbers == list(range(len(numbers)))
    for response in (whole, streamed):
        thought, text, *calls = response.output
        assert (thought.content[0].text, text.content[0].text) == ("It asks twice.", "One moment.")
        assert [json.loads(call.arguments)["city"] for call in calls] == ["Oslo", "Lima"]
        assert (response.status, response.system_fingerprint) == ("completed", tenant.fingerprint)
        assert response.usage.output_tokens == 12
    cut = tenant.openai.responses.create(model="a", input="a", max_output_tokens=1)
    assert (cut.incomplete_details.reason, cut.output_text) == ("max_output_tokens", "It rains")


def test_formats_are_enforced_through_both_apis(tenant):
    class Verdict(pydantic.BaseModel):
        fine: bool

    brisk = {"model": "base", "extra_body": {"temperature": 0, "frequency_penalty": 2}}
    response = tenant.openai.responses.parse(input="a", text_format=Verdict, **brisk)
    message = anthropic.Anthropic().messages.parse(
        messages=HELLO, max_tokens=200, output_format=Verdict, **brisk
    )
    assert type(response.output_parsed) is type(message.parsed_output) is Verdict


def test_both_apis_give_a_prompt_as_long_as_the_same_chats(tenant):
    call = {"id": "c1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    chat = [
        *({"role": "system", "content": "be"}, *HELLO),
        {"role": "assistant", "content": "So.", "tool_calls": [call | {"type": "function"}]},
        {"role": "tool", "tool_call_id": "c1", "content": "rain"},
    ]
    items = [
        *(*HELLO, {"role": "assistant", "content": [{"type": "output_text", "text": "So."}]}),
        {"type": "function_call", "call_id": "c1", **call["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "rain"},
    ]
    used = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
    turns = [
        *(*HELLO, {"role": "assistant", "content": [{"type": "text", "text": "So."}, used]}),
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "rain"}],
        },
    ]
    counted = tenant.call("POST", "/tokenize", json={"model": "a", "messages": chat}).json()[
        "count"
    ]
    response = tenant.openai.responses.create(model="a", instructions="be", input=items)
    message = anthropic.Anthropic().messages.count_tokens(model="a", system="be", messages=turns)
    assert response.usage.input_tokens == message.input_tokens == counted


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"previous_response_id": "resp_1"}, "no response is stored"),
        ({"background": True}, "no response is stored"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "no response is stored"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type"),
        ({"truncation": "auto"}, "truncation"),
        ({"temperature": -1}, "temperature"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}]},
            "no images",
        ),
    ],
)
def test_what_a_response_cannot_have_is_a_400_that_says_so(tenant, more, words):
    with pytest.raises(openai.BadRequestError, match=words):
        tenant.openai.responses.create(**{"model": "a", "input": "a"} | more)


def test_messages_have_anthropics_errors():
    asked = {"model": "a", "max_tokens": 5, "messages": HELLO}
    for key, more, kind in (
        ("wrong", {}, "authentication_error"),
        (None, {"model": "absent"}, "not_found_error"),
        (None, {"system": "long " * 1000}, "invalid_request_error"),
        (None, {"extra_body": {"mcp_servers": [{}]}}, "invalid_request_error"),
    ):
        with pytest.raises(anthropic.APIStatusError) as raised:
            anthropic.Anthropic(api_key=key, timeout=60).messages.create(**asked | more)
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", kind)
