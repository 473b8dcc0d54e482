"""The most costly requests that a tenant can send to each route: wrong ones, and valid ones."""

import http.client
import json
import random
import time
import typing
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import pytest

from lorafleet.cluster.common.errors import ApiError
from lorafleet.cluster.http.connection import HEADERS
from lorafleet.cluster.http.middleware.body_reader import JSON_BYTES
from lorafleet.cluster.http.middleware.json_body import JSON_STRUCTURES, JSON_VALUES, parse
from lorafleet.cluster.params.conversation import MOST_MESSAGES
from support.cluster import BASE
from support.tenants import bearer

ADAPTER, CLASSIFIER = "a", "c"
NAMES, VERSIONS = 10_000, 2000  # in the tenant's catalogue, and of ADAPTER
ROOM = JSON_BYTES - 1000
CHAT = [{"role": "user", "content": "Hello!"}]
# With these, a body's other fields are valid, so that validation reaches the one that is not.
REQUIRED = {"model": BASE, "prompt": "a", "messages": CHAT, "tokens": [5]}
REQUIRED |= {"input": "a", "token_ids": [5], "max_tokens": 1}


def address(url):
    return urlsplit(url).hostname, urlsplit(url).port


@dataclass
class Flood:
    name: str
    method: str
    path: str
    body: bytes = b""
    headers: dict = field(default_factory=dict)

    def send(self, url, key, seconds=120):
        """Returns the status and the reply's size. It takes little of the test's own GIL."""
        connection = http.client.HTTPConnection(*address(url), timeout=seconds)
        try:
            connection.request(self.method, self.path, self.body, self.headers | bearer(key))
            response, size = connection.getresponse(), 0
            while block := response.read(1 << 20):
                size += len(block)
            return response.status, size
        finally:
            connection.close()


def target(operation, tenant):
    method, path = operation.route.split()
    names = {"name": ADAPTER, "model": ADAPTER, "tenant": tenant, "key": "k", "file": "main.js"}
    return method, path.format(**names)


def encoded(body):
    return json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()


def many(item, count):
    return b"[" + (item + b",") * (count - 1) + item + b"]"


def wrong_bodies(operation, tenant, quick=False):
    """Yields bodies at each limit that no route accepts, for the fields of the route's model."""
    fields = operation.body.model_fields
    valid = encoded({name: value for name, value in REQUIRED.items() if name in fields} | {"?": 0})
    names = JSON_STRUCTURES - 100
    members = b"{" + b",".join(b'"%d":[]' % i for i in range(names // 2)) + b"}"
    unknown = b"{" + b",".join(b'"%d":0' % i for i in range(names)) + b"}"
    numbers = many(b"-100", JSON_VALUES - 100)
    bodies = {"unknown names": unknown} if "prompt" in fields or not quick else {}
    values = {"wrong numbers": numbers}
    if not quick:
        bodies["too many values"] = many(b"0", ROOM // 2)
        values |= {
            "wrong objects": many(b"{}", names),
            "wrong members": members,
            "unknown names inside": many(unknown, 1),
            "long decimals": many(b"0.123456789e-30", JSON_VALUES - 100),
            "escapes": b'"' + b"\\n" * (ROOM // 2) + b'\\ud83d\\ude00"',
        }
    for name in _widest_fields(fields)[: 1 if quick else 3]:
        for kind, value in values.items():
            bodies[f"{kind} in {name}"] = valid[:-1] + b',"%s":%s}' % (name.encode(), value)
    for name, body in bodies.items():
        yield Flood(name, *target(operation, tenant), body)


def _widest_fields(fields):
    """Returns the fields' names, those first that can hold the most kinds of collections."""

    def collections(kind):
        own = typing.get_origin(kind) in (list, dict) or hasattr(kind, "model_fields")
        return own + sum(map(collections, typing.get_args(kind)))

    def rank(name):
        return name not in ("prompt", "messages", "input", "token_ids", "input_ids"), -collections(
            fields[name].annotation
        )

    return sorted(fields, key=rank) or ["any"]


def wrong_heads(operation, tenant):
    """Yields requests whose query, path or headers are at their limits, or with an unasked body."""
    method, path = target(operation, tenant + "-absent")
    path = path.replace(f"/{ADAPTER}", "/absent") if path.endswith(f"/{ADAPTER}") else path
    yield Flood("many parameters", method, path + "?" + "a=&" * 20_000)
    yield Flood("long parameter", method, path + "?after=" + "%41" * 20_000)
    yield Flood("long path", method, path + "/%41" * 15_000)
    headers = {f"x-{i}": "a" * 300 for i in range(HEADERS - 10)}
    yield Flood("many headers", method, path, headers=headers)
    if not operation.body:
        yield Flood("unasked body", method, path, bytes(ROOM))


def costliest(operation, wrong):
    """Returns the wrong body that takes the longest to refuse."""

    def seconds(flood):
        began = time.thread_time()
        with pytest.raises(ApiError):
            parse(flood.body, operation.body)
        return time.thread_time() - began

    return max(wrong, key=seconds)


def prose(size):
    sentence = "the tide comes in, and 12 small boats (or more) lie at anchor off the pier."
    words = sentence.split()
    return (" ".join(random.Random(0).choices(words, k=50_000)) * (1 + size // 200_000))[:size]


def valid(operation, tenant, context):
    """Yields the route's costliest well-formed requests. The tenant has a large catalogue."""
    method, path = target(operation, tenant)
    for name, body in _BODIES.get(operation.route, lambda context: {})(context).items():
        yield Flood(name, method, path, encoded(body))
    if method == "GET":
        yield Flood("read", method, path + "?limit=1000" * ("limit" in _query_fields(operation)))
    if operation.takes_files:
        head = b'--b\r\nContent-Disposition: form-data; name="files"; filename="f"\r\n\r\n'
        kind = {"Content-Type": "multipart/form-data; boundary=b"}
        yield Flood("many files", method, path, (head + b"a\r\n") * 10_001 + b"--b--", kind)
        yield Flood("near boundaries", method, path, head + b"\r\n--bx" * (ROOM // 6), kind)
    if operation.route == "GET /ui/{file}":
        yield Flood("largest file", method, "/ui/swagger-ui-bundle.js")


def _query_fields(operation):
    return operation.query.model_fields if operation.query else {}


def _completions(context):
    stops = [f"{i}" + "a" * 250 for i in range(32)]
    bias = dict.fromkeys(range(1024), 1)
    cases = {
        "echo, n 128": {"prompt": [500] * 12_000, "echo": True, "n": 128, "max_tokens": 1},
        "echo with scores": {"prompt": prose(2 * context), "echo": True, "logprobs": 20},
        "prompt_logprobs": {"prompt": prose(2 * context), "prompt_logprobs": 20},
        "bad words": {
            "prompt": "a",
            "n": 16,
            "bad_words": [f"{i} " + prose(60) for i in range(64)],
        },
        "allowed tokens": {"prompt": "a", "n": 16, "allowed_token_ids": [*range(1024)]},
        "512 prompts of -100": {"prompt": [[-100] * 1000] * 512},
        "2 MiB": {"prompt": prose(2 << 20)},
        "15 MiB": {"prompt": prose(15 << 20)},
        "15 MiB of spaces": {"prompt": " " * (15 << 20)},
        "15 MiB, truncated": {"prompt": prose(15 << 20), "truncate_prompt_tokens": -1},
        "1024 texts": {"prompt": [prose(15_000)] * 1024},
        "1024 lists": {"prompt": [[500] * 1000] * 1024, "logit_bias": bias, "max_tokens": 1},
        "stream of scores": {"prompt": "a", "n": 16, "logprobs": 20, "stream": True, "stop": stops},
    }
    return {name: {"model": BASE} | case for name, case in cases.items()}


def _conversations():
    tool = {"name": "f", "parameters": {"properties": {f"p{i}": {} for i in range(300)}}}
    tools = [{"function": tool | {"name": f"f{i}"}} for i in range(128)]
    return {
        "15 MiB": {"messages": [{"role": "user", "content": prose(15 << 20) + "🙂"}]},
        "most messages": {"messages": CHAT * MOST_MESSAGES},
        "most tools": {"messages": CHAT, "tools": tools},
        "most numbers": {"messages": CHAT, "chat_template_kwargs": {"a": [0.5] * 1_000_000}},
    }


def _chats(context):
    scores = {"n": 16, "logprobs": True, "top_logprobs": 20, "max_tokens": 64, "ignore_eos": True}
    schema = {"enum": [0.123456789] * 1_000_000}
    cases = _conversations() | {
        "scores": {"messages": CHAT, **scores},
        "largest schema": {"messages": CHAT, "guided_json": schema},
    }
    cases["most tools"] |= {"tool_choice": "required"}
    return {name: {"model": BASE, "max_tokens": 1} | case for name, case in cases.items()}


def _functions(key):
    schema = {"properties": {f"p{i}": {} for i in range(300)}}
    return [{"name": f"f{i}", key: schema} for i in range(128)]


def _responses(context):
    tools = [tool | {"type": "function"} for tool in _functions("parameters")]
    cases = {
        "15 MiB": {"input": prose(15 << 20) + "🙂"},
        "most items": {"input": CHAT * MOST_MESSAGES},
        "longest echo": {"input": "a", "reasoning": {"summary": "é" * (7 << 20)}, "stream": True},
        "most tools": {"input": "a", "tools": tools, "tool_choice": "required", "stream": True},
    }
    return {name: {"model": BASE, "max_output_tokens": 1} | case for name, case in cases.items()}


def _messages(context, **more):
    blocks = [{"type": "tool_result", "tool_use_id": "a"}] * 19_000
    tools = {"tools": _functions("input_schema"), "tool_choice": {"type": "any"}}
    cases = _conversations() | {
        "most tools": {"messages": CHAT} | tools,
        "most blocks": {"messages": [{"role": "user", "content": blocks}]},
    }
    return {name: {"model": BASE} | more | case for name, case in cases.items()}


def _tokens(context):
    masks = {"n": 8, "top_p": 0.999, "logprobs": 20, "max_tokens": 8, "ignore_eos": True}
    return {
        "widest masks": {"token_ids": [5], "sampling_params": masks},
        "most tokens": {"token_ids": [500] * (JSON_VALUES - 10)},
    }


def _sglang(context):
    scores = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20}
    once = {"sampling_params": {"max_new_tokens": 1}}
    return {
        "scored prompt": {"text": prose(2 * context), "return_text_in_logprobs": True}
        | scores
        | once,
        "1024 lists": {"input_ids": [[500] * 1000] * 1024} | once,
    }


def _pooled(context, model):
    cases = _conversations() | {
        "15 MiB of text": {"input": prose(15 << 20)},
        "15 MiB, truncated": {"input": prose(15 << 20), "truncate_prompt_tokens": -1},
        "2048 texts": {"input": [prose(7000)] * 2048},
        "2048 tokens": {"input": [[500]] * 2048},
        "2048 lists": {"input": [[500] * 500] * 2048},
    }
    return {name: {"model": model} | case for name, case in cases.items()}


def _names(context):
    return {"longest name": {"lora_name": "a/" * (ROOM // 2)}, "absent": {"lora_name": "absent"}}


def _loads(context):
    longest = {"longest path": {"lora_name": "new", "lora_path": "/a" * (ROOM // 2)}}
    return {name: body | {"lora_path": "/a"} for name, body in _names(context).items()} | longest


_BODIES = {
    "POST /v1/completions": _completions,
    "POST /v1/chat/completions": _chats,
    "POST /v1/responses": _responses,
    "POST /v1/messages": lambda context: _messages(context, max_tokens=1),
    "POST /v1/messages/count_tokens": _messages,
    "POST /inference/v1/generate": _tokens,
    "POST /generate": _sglang,
    "POST /classify": lambda context: _pooled(context, CLASSIFIER),
    "POST /v1/embeddings": lambda context: _pooled(context, BASE),
    **{
        f"POST /{path}": lambda context: {"again": {}}
        for path in ("pause", "resume", "reset_prefix_cache")
    },
    "POST /skyrl/v1/load_lora_adapter": _loads,
    "POST /tokenize": lambda context: (
        _conversations() | {"with names": {"prompt": prose(200_000), "return_token_strs": True}}
    ),
    "POST /detokenize": lambda context: {"most tokens": {"tokens": [500] * (JSON_VALUES - 10)}},
    "POST /v1/adapters/{name}:verify": lambda context: {"15 MiB": {"prompt": prose(15 << 20)}},
    "POST /v1/adapters/{name}:rollback": lambda context: {"many versions": {}},
    "PUT /v1/adapters/{name}": lambda context: {
        "longest source": {"source": "/a" * (ROOM // 2)},
        "mix": {"mix": {f"{ADAPTER}@1": 0.5}},
    },
    "PATCH /v1/adapters/{name}": lambda context: {
        "all versions": {"traffic": dict.fromkeys(range(1, VERSIONS + 1), 1)},
        "most versions": {"traffic": dict.fromkeys(range(1, JSON_STRUCTURES - 10), 1)},
    },
    "POST /v1/load_lora_adapter": _loads,
    "POST /load_lora_adapter": _loads,
    "POST /v1/unload_lora_adapter": _names,
    "POST /unload_lora_adapter": _names,
}
