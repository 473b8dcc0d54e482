"""What a tenant's large and wrong requests cost a real router, which runs here without Ray."""

import contextlib
import gc
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest
from tokenizers import Tokenizer, processors

from lorafleet.cluster.common import turns
from lorafleet.cluster.http.app import operations
from lorafleet.cluster.http.middleware import body_reader, json_body
from lorafleet.cluster.http.wording import completions, responses_api
from lorafleet.cluster.http.wording.base import event
from lorafleet.cluster.text import encoding
from support import floods
from support.cluster import BASE, eventually
from support.local_router import local_router
from support.models import prompt, save_model, tokenizer
from support.tenants import ADMIN_KEY, Line, bearer, code

MIB = 1 << 20
BOS, END = 0, 2
CHAT = [{"role": "user", "content": "the user asks"}]


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    """Its tokenizer puts a token before every text, as Llama's does."""
    folder = save_model("llama", tmp_path_factory.mktemp("bos"), max_position_embeddings=2048)
    own = tokenizer()
    own.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", BOS)]
    )
    own.save_pretrained(folder)
    sizes = {"max_num_batched_tokens": 2048, "kv_cache_tokens": 1 << 16}
    with local_router(folder, tmp_path_factory.mktemp("state"), **sizes) as running:
        running.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        yield running
    gc.unfreeze()


@pytest.fixture
def post(router):
    _, key = router.line.new_tenant()

    def send(path="/v1/completions", **body):
        return router.line.call(key, "POST", path, json={"model": BASE} | body)

    return send


@pytest.fixture
def windows(monkeypatch):
    """The size of each stretch of text that a tokenizer is given."""
    sizes, real = [], encoding._Windows._encode

    def encode(self, begin, size):
        sizes.append(min(size, len(self._text) - begin))
        return real(self, begin, size)

    monkeypatch.setattr(encoding._Windows, "_encode", encode)
    return sizes


@pytest.mark.parametrize("operation", [o for o in operations() if o.body], ids=lambda o: o.route)
def test_no_route_spends_long_on_the_event_loop_for_a_wrong_body(router, operation):
    tenant, key = router.line.new_tenant()
    for flood in floods.wrong_bodies(operation, tenant, quick=True):
        with router.watched() as rounds:
            status, _ = flood.send(router.url, ADMIN_KEY if operation.key == "admin" else key)
        assert status in (400, 404, 413, 422), flood.name
        assert max(rounds, default=0) < 0.1, flood.name


def test_wrong_items_give_one_error_in_place_of_one_each(post, monkeypatch):
    counts, real = [], json_body._invalid
    monkeypatch.setattr(
        json_body,
        "_invalid",
        lambda faults, given: counts.append(len(faults)) or real(faults, given),
    )
    refused = post(prompt=[[-100] * 1000] * 512)
    assert refused.json()["error"]["message"].startswith("prompt[0][0]: Input should be greater")
    assert post("/v1/chat/completions", messages=[{"role": "user", "content": [1] * 2000}]).is_error
    assert len(counts) == 2 and max(counts) < 10


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"messages": [*CHAT, {"content": "a"}]}, "messages[1].role: Field required"),
        ({"messages": [*CHAT, 5]}, "messages[1]: Input should be an object"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": 5}]}]},
            "messages[0].content[0].text: ",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages[0].content[0].image_url.url: Field required",
        ),
        ({"stop": ["a", ""]}, "stop[1]: "),
        ({"logit_bias": {"5": 1000}}, "logit_bias.5: "),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name: "),
        ({"stream_options": {"odd": 1}}, "(stream_options.odd)"),
    ],
)
def test_validation_error_names_its_place(post, fields, place):
    error = post("/v1/chat/completions", **{"messages": CHAT} | fields).json()["error"]
    assert place in error["message"]
    assert error["param"] == next(iter(fields))


def test_other_bodies_name_the_place_too(router, post):
    refused = router.line.admin("POST", json={"name": "t", "quota": {"bytes": -1}})
    assert refused.json()["error"]["message"].startswith("quota.bytes: ")
    assert post("/detokenize", tokens=[5, "a"]).json()["error"]["message"].startswith("tokens[1]: ")


def test_values_are_counted_outside_strings_alone(post):
    assert code(post(prompt=[5] * (MIB + 1))) == (413, "too_large")
    assert code(post(prompt=[[]] * 100_001)) == (413, "too_large")
    assert post(prompt=[5], max_tokens=1, user='{"a": [1, "\\"], ' * 300_000).is_success


@pytest.mark.parametrize("size", [2 * MIB, 15 * MIB])
def test_text_that_cannot_fit_is_refused_after_one_window(post, windows, size):
    text = "the user asks. " * (size // 15)
    chat = [{"role": "user", "content": text}]
    for refused in (post(prompt=text), post("/v1/chat/completions", messages=chat)):
        assert code(refused) == (400, "context_length_exceeded")
    assert sum(windows) == 2 * encoding.WINDOW


def test_truncating_reads_only_the_end_and_tokenize_reads_all(router, post, windows):
    text = "".join(f"the user {i} asks, " for i in range(16_000))
    tokens = router.tokenizer.encode(text).ids
    options = {"truncate_prompt_tokens": 50, "max_tokens": 0, "echo": True}
    (choice,) = post(prompt=text * 40, return_token_ids=True, **options).json()["choices"]
    assert choice["prompt_token_ids"] == tokens[-50:]
    assert choice["text"] == router.tokenizer.decode(tokens[-50:])
    assert sum(windows) <= 2 * encoding.WINDOW
    whole = post("/tokenize", prompt=text, return_token_strs=True).json()
    assert whole["tokens"] == tokens
    assert whole["token_strs"] == [*map(router.tokenizer.id_to_token, tokens)]
    assert post("/detokenize", tokens=tokens[1:]).json()["prompt"] == text


def test_an_embedding_reads_only_the_start_that_it_keeps(router, post, windows):
    text = "".join(f"the user {i} asks, " for i in range(16_000))
    first = router.tokenizer.encode(text[:1000]).ids[:50]
    cut = post("/v1/embeddings", input=text * 40, truncate_prompt_tokens=50)
    assert cut.json()["data"] == post("/v1/embeddings", input=first, cache_salt="a").json()["data"]
    chat = [{"role": "user", "content": text * 4}]
    cut = post("/v1/embeddings", messages=chat, truncate_prompt_tokens=50)
    assert (cut.json()["usage"]["total_tokens"], cut.headers["X-Lorafleet-Truncated"]) == (50, "1")
    assert sum(windows) < 2000
    too_many = post("/v1/embeddings", input=text * 4, truncate_prompt_tokens=10**9)
    assert code(too_many) == (400, "context_length_exceeded")
    assert sum(windows) < 2 * encoding.WINDOW


def test_call_over_the_quota_is_refused_before_its_body_is_read_or_its_text_tokenized(
    router, monkeypatch
):
    _, key = router.line.new_tenant(quota={"concurrent_requests": 1, "tokens_per_minute": 10**6})
    endless = {"model": BASE, "prompt": [5], "max_tokens": 2000, "ignore_eos": True, "n": 64}
    other, parsed, real = Line(router.url), [], body_reader.parse
    with other.http.stream(
        "POST", "/v1/completions", json=endless | {"stream": True}, headers=bearer(key)
    ) as running:
        assert running.is_success
        monkeypatch.setattr(body_reader, "parse", lambda *given: parsed.append(1) or real(*given))
        monkeypatch.setattr("lorafleet.cluster.text.tokenization.encode", None)
        for path in ("/v1/completions", "/tokenize"):
            for text in ("a", "a" * 2 * MIB):
                refused = router.line.call(key, "POST", path, json={"model": BASE, "prompt": text})
                assert code(refused) == (429, "concurrency_limit_exceeded")
        assert len(parsed) == 2
    other.http.close()
    eventually(lambda: router.line.complete(key, BASE).is_success)


def test_call_takes_one_place_under_both_limits(router):
    tenant, key = router.line.new_tenant(
        quota={"concurrent_requests": 2, "tokens_per_minute": 10**6}
    )
    endless = {"model": BASE, "prompt": [5], "max_tokens": 2000, "ignore_eos": True, "n": 8}
    other, quotas = Line(router.url), router.fleet.quotas
    with other.http.stream(
        "POST", "/v1/completions", json=endless | {"stream": True}, headers=bearer(key)
    ):
        quotas._unsettled[tenant].renewed = 0  # so that its places are renewed now
        router.run(quotas.settle())
        assert router.line.complete(key, BASE).is_success
    other.http.close()


def test_echo_of_many_choices_is_made_in_slices(router, post):
    tokens = prompt(1500)
    text = router.tokenizer.decode(tokens, False)
    with router.watched() as rounds:
        choices = post(prompt=tokens, echo=True, n=128, max_tokens=0).json()["choices"]
        scored = post(prompt=tokens, echo=True, n=2, max_tokens=0, logprobs=20).json()["choices"]
    assert [choice["text"] for choice in choices] == [text] * 128
    assert {len(values) for each in scored for values in each["logprobs"].values()} == {1500}
    assert max(rounds) < 0.1
    assert code(post(prompt=tokens, echo=True, n=128, logprobs=20)) == (400, "too_many_choices")


def test_no_work_goes_to_the_event_loops_default_pool(router, post, monkeypatch):
    pools, real = [], router.loop.run_in_executor
    monkeypatch.setattr(
        router.loop, "run_in_executor", lambda *job: pools.append(job[0]) or real(*job)
    )
    text = "the user asks. " * 2000
    assert post("/v1/chat/completions", messages=CHAT, max_tokens=2, logprobs=True).is_success
    tokens = post("/tokenize", prompt=text, return_token_strs=True).json()["tokens"]
    assert post("/detokenize", tokens=tokens).is_success
    assert pools and None not in pools


def test_stream_of_a_long_echo_adds_up_to_the_whole_reply(post):
    options = {"prompt": prompt(300), "echo": True, "logprobs": 5, "temperature": 0}
    (whole,) = post(**options).json()["choices"]
    lines = post(stream=True, **options).text.split("\n\n")[:-2]
    parts = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines]
    assert "".join(part["text"] for part in parts) == whole["text"]
    for name in ("tokens", "text_offset"):
        assert [x for part in parts for x in part["logprobs"][name]] == whole["logprobs"][name]
    scores = [x for part in parts for x in part["logprobs"]["token_logprobs"]]
    assert scores[0] is None
    assert scores[1:] == pytest.approx(whole["logprobs"]["token_logprobs"][1:], abs=1e-4)


def test_reply_that_is_not_streamed_has_a_limit(post, monkeypatch):
    monkeypatch.setattr(completions, "LOGPROBS", turns.Room("bytes", 5000))
    options = {"prompt": [5], "logprobs": 20, "ignore_eos": True}
    assert code(post(max_tokens=100, **options)) == (400, "reply_too_large")
    assert post(max_tokens=2, **options).is_success


def test_echo_is_the_text_that_was_sent_although_the_tokenizer_adds_a_token(post):
    text = "the user  asks é<|im_end|> about"
    (choice,) = post(prompt=text, echo=True, logprobs=0, max_tokens=2, min_tokens=2).json()[
        "choices"
    ]
    names, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert choice["text"].startswith(text)
    assert (names[0], offsets[:2], offsets[-2]) == ("<|endoftext|>", [0, 0], len(text))
    for name, offset in [*zip(names, offsets, strict=True)][1:-2]:
        assert text.startswith(name.replace("\ufffd", "é"), offset)


@pytest.mark.parametrize(
    ("options", "text", "count"),
    [
        ({"stop": ["<|im_start|>"]}, "", 1),
        ({"stop": ["<|im_start|>"], "include_stop_str_in_output": True}, "<|im_start|>", 1),
        ({"stop": ["<|im_start|>"], "skip_special_tokens": False}, "", 1),
        ({"stop": ["<|im_start|>" * 3]}, "", 3),
        ({"stop": ["<|im_start|>"], "min_tokens": 2}, "", 3),
        ({"stop": ["<|im_start|>x"]}, "", 6),  # which never comes, and the token stays hidden
    ],
)
def test_stop_string_may_hold_a_special_token(post, options, text, count):
    reply = post(prompt=[5], logit_bias={1: 100}, max_tokens=6, **options).json()
    (choice,) = reply["choices"]
    assert (choice["text"], reply["usage"]["completion_tokens"]) == (text, count)
    assert choice["stop_reason"] == (options["stop"][0] if count < 6 else None)


def test_a_tenants_large_bodies_wait_for_room_and_another_tenants_do_not(router, monkeypatch):
    monkeypatch.setattr(body_reader, "BODIES", turns.Room("bytes", MIB))
    (_, key), (_, other) = router.line.new_tenant(), router.line.new_tenant()
    flood = floods.Flood("large", "POST", "/tokenize", b'{"prompt": "a"}' + b" " * MIB)
    head = (
        f"POST /tokenize HTTP/1.1\r\nAuthorization: Bearer {key}\r\nContent-Length: {MIB}\r\n\r\n"
    )
    with ThreadPoolExecutor(1) as threads:
        with socket.create_connection(floods.address(router.url)) as slow:
            slow.sendall(head.encode())
            assert router.line.complete(key, BASE).is_success  # a small body needs no room
            waiting = threads.submit(flood.send, router.url, key)
            assert [flood.send(router.url, other)[0] for _ in range(3)] == [200] * 3
            assert not waiting.done()
        assert waiting.result()[0] == 200


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (b"GET /health HTTP/1.1\r\nA: " + b"a" * 70_000, b"65536 bytes"),
        (b"GET /health?" + b"a" * 70_000, b"65536 bytes"),
        (b"GET /health HTTP/1.1\r\n" + b"A: a\r\n" * 300, b"200 headers"),
        (
            b"POST /admin/tenants HTTP/1.1\r\nAuthorization: Bearer keeper\r\n"
            b"Transfer-Encoding: chunked\r\n\r\n" + b"1\r\n \r\n" * 5000,
            b"small chunks",
        ),
    ],
    ids=["header", "query", "headers", "chunks"],
)
def test_request_has_limits_before_it_has_a_tenant(router, sent, words):
    with socket.create_connection(floods.address(router.url), 20) as connection:
        connection.sendall(sent)
        answer = connection.recv(1000)
    assert answer.startswith(b"HTTP/1.1 400") and words in answer


def test_what_a_response_repeats_of_its_request_is_sent_in_slices(router, monkeypatch):
    sizes, real = [], responses_api.ResponsesReply.events

    async def events(*given):
        async for chunk in real(*given):
            sizes.append(len(chunk))
            yield chunk

    monkeypatch.setattr(responses_api.ResponsesReply, "events", events)
    summary, (_, key) = "é" * (MIB // 4), router.line.new_tenant()
    body = {"model": BASE, "input": "a", "max_output_tokens": 1, "stream": True}
    body["reasoning"] = {"summary": summary}
    lines = router.line.call(key, "POST", "/v1/responses", json=body).text.splitlines()
    sent = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data")]
    echoed = [each["response"]["reasoning"]["summary"] for each in sent if "response" in each]
    assert echoed == [summary] * 3 and max(sizes) <= MIB // 4


def test_a_response_is_json_although_its_request_has_a_number_out_of_range(router):
    tool = '{"type": "function", "name": "f", "parameters": {"maximum": 1e999}}'
    body = f'"model": "{BASE}", "input": "a", "max_output_tokens": 1, "tool_choice": "none"'
    reply = router.line.call(
        ADMIN_KEY, "POST", "/v1/responses", content=f'{{{body}, "tools": [{tool}]}}'
    )
    assert reply.json()["tools"][0]["parameters"] == {"maximum": None}


def test_an_event_is_made_ascii_in_a_few_calls_however_often_its_script_changes():
    text, calls = 'é\\é"\\"\\\\\u2028\0\\u00e9\x7f🙂a' * 1000, []
    sys.setprofile(lambda *call: calls.append(1))
    try:
        made = event({"é": [text, "\\"]})
    finally:
        sys.setprofile(None)
    assert made.isascii() and json.loads(made.removeprefix(b"data: ")) == {"é": [text, "\\"]}
    assert len(calls) < 1000


def test_a_body_may_be_a_file_that_windows_saved(router):
    body = '{\r\n"prompt": "é"\r\n}'
    plain, marked = (
        router.line.call(ADMIN_KEY, "POST", "/tokenize", content=body.encode(encoding))
        for encoding in ("utf-8", "utf-8-sig")
    )
    assert marked.json()["tokens"] == plain.json()["tokens"]


def test_the_first_call_of_a_burst_is_submitted_before_the_last_is_parsed(router, monkeypatch):
    _, key = router.line.new_tenant()
    body, seen = json.dumps({"model": BASE, "prompt": [5, 6], "max_tokens": 1}), []

    def record(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: seen.append(name) or real(*given))

    def send():
        for line in lines:
            line.request("POST", "/v1/completions", body, bearer(key))

    def statuses():
        return {(reply := line.getresponse()).read() and reply.status for line in lines}

    async def send_while_the_router_is_busy():
        send()

    with contextlib.ExitStack() as stack:
        address = router.url.removeprefix("http://")
        lines = [stack.enter_context(contextlib.closing(HTTPConnection(address))) for _ in range(8)]
        send()
        assert statuses() == {200}
        record(body_reader, "parse")
        record(router.fleet.pipelines, "submit")
        router.run(send_while_the_router_is_busy())
        assert statuses() == {200}
    assert seen.count("parse") == 8 and "parse" in seen[seen.index("submit") :]
