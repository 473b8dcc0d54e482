"""The most costly requests that a tenant can send to each route: wrong ones, and valid ones."""

import http.client
import json
import typing
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from lorafleet.cluster.http.connection import HEADERS
from lorafleet.cluster.http.middleware.body_reader import JSON_BYTES
from lorafleet.cluster.http.middleware.json_body import JSON_STRUCTURES, JSON_VALUES
from support.cluster import BASE
from support.tenants import bearer

ADAPTER = "a"
ROOM = JSON_BYTES - 1000
CHAT = [{"role": "user", "content": "Hello!"}]
# With these, a body's other fields are valid, so that validation reaches the one that is not.
REQUIRED = {"model": BASE, "prompt": "a", "messages": CHAT, "tokens": [5]}


def address(url):
    return urlsplit(url).hostname, urlsplit(url).port


@dataclass
class Flood:
    name: str
    method: str
    path: str
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    statuses: range = range(200, 500)

    def send(self, url, key):
        """Returns the status and the reply's size. It takes little of the test's own GIL."""
        connection = http.client.HTTPConnection(*address(url), timeout=600)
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
        yield Flood(name, *target(operation, tenant), body, statuses=range(400, 500))


def _widest_fields(fields):
    """Returns the fields' names, those first that can hold the most kinds of collections."""

    def collections(kind):
        own = typing.get_origin(kind) in (list, dict) or hasattr(kind, "model_fields")
        return own + sum(map(collections, typing.get_args(kind)))

    def rank(name):
        return name not in ("prompt", "messages"), -collections(fields[name].annotation)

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
