"""A field that cannot change the answer is accepted. One that could is honoured or refused."""

import json

import pytest
from openai.types.chat import ChatCompletionMessage, completion_create_params
from pydantic import ValidationError

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.http.routes.tokenize import DetokenizeBody, TokenizeBody
from lorafleet.cluster.params import conversation
from lorafleet.cluster.params.fields import CallBody
from lorafleet.cluster.params.generation import ChatBody, CompletionBody
from lorafleet.cluster.params.messages_api import CountBody, MessagesBody
from lorafleet.cluster.params.pooling import ClassifyBody, EmbeddingBody
from lorafleet.cluster.params.responses_api import ResponsesBody
from lorafleet.cluster.params.tokens import GenerateBody, SglangBody
from lorafleet.cluster.params.translated import Translated
from lorafleet.cluster.text.tokenization import Dialect

ASK = {"role": "user", "content": "Hello."}
DIALECT = Dialect(None, 100, None, True, {}, frozenset(), {})
# What each parameter of the `openai` package may be set to and change nothing.
HARMLESS = {
    "functions": [],
    "function_call": "none",
    "tools": [],
    "metadata": {"team": "a"},
    "modalities": ["text"],
    "prediction": {"type": "content", "content": "Hello."},
    "prompt_cache_key": "k",
    "prompt_cache_options": {"ttl": "30m"},
    "prompt_cache_retention": "24h",
    "safety_identifier": "s",
    "service_tier": "flex",
    "store": True,
    "stream_options": {"include_obfuscation": True},
    "user": "u",
    "verbosity": "medium",
}
VLLM = {
    "request_id": "r",
    "session_id": "s",
    "bad_words": [],
    "logits_processors": [],
    "mm_processor_kwargs": {},
    "spaces_between_special_tokens": False,
    "return_prompt_text": False,
    "truncation_side": "left",
    "priority": 0,
}
NOT_SERVED = {
    "audio": {"voice": "a", "format": "wav"},
    "moderation": {"model": "m"},
    "web_search_options": {},
    "functions": [{"name": "f"}],
    "function_call": {"name": "f"},
    "verbosity": "low",
    "modalities": ["audio"],
    "stop_regex": "a",
    "truncation_side": "right",
    "mm_processor_kwargs": {"max_pixels": 1},
    "chat_template": "{{ messages }}",
    "chat_template_kwargs": {"chat_template": "{{ messages }}"},
    "do_sample": False,
}


def chat(**body):
    return ChatBody.model_validate_json(json.dumps({"model": "m", "messages": [ASK]} | body))


def sampling(body):
    return body.sampling(DIALECT, 9, 0, None)


def test_harmless_fields_are_accepted_and_change_nothing():
    plain, laden = chat(seed=1), chat(seed=1, **HARMLESS, **VLLM)
    assert (sampling(laden), laden.chat()) == (sampling(plain), plain.chat())
    CompletionBody(model="m", prompt="a", suffix="", store=True, **VLLM)


def test_every_parameter_of_the_openai_package_has_been_given_thought():
    offered = completion_create_params.CompletionCreateParamsBase.__annotations__.keys()
    assert offered - ChatBody.model_fields.keys() - HARMLESS.keys() - NOT_SERVED.keys() == set()


@pytest.mark.parametrize("name", NOT_SERVED)
def test_a_field_that_could_change_the_answer_is_refused(name):
    with pytest.raises(ValidationError, match=name):
        chat(**{name: NOT_SERVED[name]})


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ({"function_call": {"name": "f", "arguments": "{}"}}, "send tool_calls"),
        ({"audio": {"id": "a"}}, "audio is not supported"),
        ({"content": [{"type": "input_audio", "input_audio": {}}]}, "input_audio"),
        ({"content": [{"type": "text", "text": "a", "txet": "b"}]}, "txet"),
    ],
)
def test_what_a_message_holds_and_no_template_would_show_is_refused(message, words):
    with pytest.raises(ValidationError, match=words):
        chat(messages=[{"role": "assistant"} | message])


def test_a_reply_of_the_openai_package_can_be_sent_back():
    reply = ChatCompletionMessage(role="assistant", content="a", annotations=[]).model_dump()
    assert chat(messages=[ASK, reply]).chat().messages == [ASK, reply]


@pytest.mark.parametrize("image", ["u", *({"url": "u", "detail": d} for d in ("low", "high"))])
def test_an_image_may_come_with_any_detail(image):
    part = {"type": "image_url", "image_url": image, "uuid": "i"}
    assert chat(messages=[{"role": "user", "content": [part]}]).image_urls == ["u"]


def test_top_p_of_zero_keeps_the_likeliest_token():
    chosen = sampling(chat(top_p=0, top_k=5))
    assert (chosen.top_k, chosen.top_p) == (1, 1)


def test_counts_are_bounded_before_any_item_is_validated():
    chat(messages=[ASK] * conversation.MOST_MESSAGES)
    for messages, words in [
        ([0] * (conversation.MOST_MESSAGES + 1), "8192 messages"),
        ([{"content": [0] * 9000}, {"tool_calls": [0] * 9000}], "16384 parts and tool calls"),
    ]:
        with pytest.raises(ValidationError, match=words) as raised:
            chat(messages=messages)
        assert raised.value.error_count() == 1


def test_every_call_accepts_what_asks_for_nothing():
    idle = {"model": "m", "request_id": "r", "kv_transfer_params": {}, "mcp_servers": []}
    ResponsesBody(input="a", prompt_cache_options={"ttl": "30m"}, **idle).chat()
    MessagesBody(messages=[ASK], max_tokens=1, **idle).chat()
    GenerateBody(token_ids=[5], **idle)
    SglangBody(text="a", token_ids_logprob=[])
    ClassifyBody(input="a", tools=[], truncation_side="right", **idle)
    with pytest.raises(ValidationError, match="truncation_side"):
        ClassifyBody(model="m", input="a", truncation_side="left")


def test_a_schema_or_a_tools_name_is_never_dropped():
    with pytest.raises(ValidationError, match="json_schema"):
        ResponsesBody(model="m", input="a", text={"format": {"schema": {"type": "object"}}})
    with pytest.raises(ValidationError, match="go together"):
        MessagesBody(model="m", messages=[ASK], max_tokens=1, tool_choice={"name": "f"})


CALLS = {
    ResponsesBody: {"model": "m", "input": "a"},
    MessagesBody: {"model": "m", "messages": [ASK], "max_tokens": 1},
    CountBody: {"model": "m", "messages": [ASK]},
    ClassifyBody: {"model": "m", "input": "a"},
    EmbeddingBody: {"model": "m", "input": "a"},
    GenerateBody: {"token_ids": [5]},
    SglangBody: {"text": "a"},
    TokenizeBody: {"prompt": "a"},
    DetokenizeBody: {"tokens": [5]},
}
LABELS = {"rid": "r", "request_id": "r", "session_id": "s", "cache_control": {"type": "ephemeral"}}
LABELS |= {name: HARMLESS[name] for name in HARMLESS.keys() & CallBody.model_fields.keys()}


@pytest.mark.parametrize("kind", CALLS, ids=lambda kind: kind.__name__)
def test_a_gateways_labels_and_hints_are_accepted_on_every_route(kind):
    body = kind.model_validate(CALLS[kind] | LABELS | {"priority": 0, "stream": False})
    if isinstance(body, Translated):
        body = ChatBody.model_validate(body.chat())
    elif isinstance(body, GenerateBody | SglangBody):
        body = body.options("base")
    assert (body.user, body.session) == ("u", "k")
    with pytest.raises(ValidationError, match="priority"):
        kind.model_validate(CALLS[kind] | {"priority": 1})


@pytest.mark.parametrize("kind", [GenerateBody, SglangBody])
def test_an_option_beside_sampling_params_never_hides_one_in_there(kind):
    def salt(**more):
        return kind(**CALLS[kind], cache_salt="a", **more).options("base").cache_salt

    assert salt() == salt(sampling_params={"cache_salt": "a"}) == "a"
    with pytest.raises(ApiError, match="differ"):
        salt(sampling_params={"cache_salt": "b"})


def test_an_id_that_every_chunk_repeats_is_short():
    for place in ({"request_id": "a" * 257}, {"sampling_params": {"request_id": "a" * 257}}):
        with pytest.raises(ValidationError, match="request_id"):
            GenerateBody(token_ids=[5], **place)
