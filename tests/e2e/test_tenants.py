"""Keys, quotas, usage, the audit trail and versions, through both routers of a keyed cluster."""

import collections
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cluster import BASE, eventually
from support.models import prompt
from support.tenants import ADMIN_KEY, Line, bearer, code, lines_to_each


@contextlib.contextmanager
def streaming(guarded, key, model, max_tokens):
    """Yields the lines of a stream that has begun. Leaving early hangs up."""
    body = {"model": model, "prompt": [5], "max_tokens": max_tokens, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True, "temperature": 0}
    with (
        Line(guarded.url).http as http,
        http.stream("POST", "/v1/completions", json=body, headers=bearer(key)) as response,
    ):
        assert response.status_code == 200
        yield response.iter_lines()


def statuses(lines, key):
    return [line.call(key, "GET", "/v1/models").status_code for line in lines]


def test_keys_are_hashed_and_die_on_every_router_when_the_call_returns(guarded, lines):
    tenant, first = lines[0].new_tenant()
    second = lines[0].admin("POST", f"/{tenant}/keys", json={"label": "web"}).json()
    assert statuses(lines, first) == statuses(lines, second["api_key"]) == [200, 200]
    third = lines[0].admin("POST", f"/{tenant}/keys/{second['id']}:rotate").json()
    assert statuses(lines[::-1], second["api_key"]) == [401, 401]
    assert statuses(lines, third["api_key"]) == [200, 200]
    keys = lines[1].admin("GET", f"/{tenant}/keys").json()["data"]
    assert [(key["scope"], key["label"]) for key in keys] == [("manage", ""), ("generate", "web")]
    assert lines[1].admin("DELETE", f"/{tenant}/keys/{keys[0]['id']}").status_code == 204
    assert statuses(lines, first) == [401, 401]

    kept = guarded.redis.client.get(f"lorafleet:account:{tenant}") + guarded.log.read_text()
    kept += lines[0].admin("GET", f"/{tenant}/audit").text + lines[0].admin("GET").text
    assert third["id"] in kept and third["api_key"] not in kept and first not in kept


@pytest.mark.parametrize(
    "body",
    [
        {"name": "a/b"},
        {"name": "a:b"},
        {"name": "a~2"},
        {"name": "a\n"},
        {"name": "a", "weight": 0},
        {"name": "a", "quota": {"adapter": 1}},
        {"name": "a", "quota": {"bytes": -1}},
        {"name": "a", "quota": {"concurrent_requests": True}},
    ],
)
def test_bad_tenant_is_refused(guarded, body):
    response = guarded.call("POST", "/admin/tenants", json=body, headers=bearer(ADMIN_KEY))
    assert response.status_code == 400


def test_tenants_share_no_name_cache_or_past(lines, files):
    (one, key), (_, other_key), line = lines[0].new_tenant(), lines[0].new_tenant(), lines[1]
    assert code(line.admin("POST", json={"name": one})) == (409, "tenant_exists")

    def first_visit(key):
        """What a tenant finds, which has the same name, content and prompt as one before it."""
        report = line.put(key, "same", files(1))
        replies = [line.complete(key, model, prompt(40)).json() for model in ("same", BASE)]
        cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
        requests = line.call(key, "GET", "/v1/usage").json()["requests"]
        return report.status_code, report.json()["version"], cached, requests

    assert first_visit(key) == (201, 1, [0, 0], 2)
    for _ in range(4):  # so that both pipelines have the prefix
        line.complete(key, BASE, prompt(40))
    assert first_visit(other_key) == (201, 1, [0, 0], 2)
    assert lines[0].admin("DELETE", f"/{one}").status_code == 204
    assert statuses(lines[::-1], key) == [401, 401]
    assert code(line.admin("GET", f"/{one}")) == (404, "tenant_not_found")
    assert first_visit(lines[0].new_tenant(name=one)[1]) == (201, 1, [0, 0], 2)
    assert line.admin("GET", f"/{one}/usage", params={"generation": 1}).json()["requests"] == 6
    assert line.served(other_key, "same") == "same@1"


def test_only_the_admin_key_acts_for_a_tenant_and_the_trail_says_who(lines, files):
    (tenant, key), (other, _), line = lines[0].new_tenant(), lines[0].new_tenant(), lines[1]
    for number in (1, 2):
        digest = line.put(key, "a", files(number)).json()["digest"]
    line.patch(key, "a", traffic={"1": 100})

    def delete(key, named):
        return line.call(key, "DELETE", "/v1/adapters/a", {"X-Lorafleet-Tenant": named})

    assert code(delete(key, other)) == code(delete(key, "nobody")) == (403, "insufficient_scope")
    assert (
        code(delete(ADMIN_KEY, "nobody"))
        == code(delete(ADMIN_KEY, ""))
        == (404, "tenant_not_found")
    )
    assert code(delete(ADMIN_KEY, other)) == (404, "adapter_not_found")
    assert delete(ADMIN_KEY, tenant).status_code == 204

    start = line.call(key, "GET", "/v1/audit", params={"limit": 2}).json()
    rest = line.call(key, "GET", "/v1/audit", params={"after": start["data"][-1]["id"]}).json()
    assert (start["has_more"], rest["has_more"]) == (True, False)
    assert all(
        abs(entry.pop("time") - time.time()) < 300 and entry.pop("id") for entry in rest["data"]
    )
    own = {"actor": start["data"][0]["key"], "adapter": "a"}
    assert rest["data"] == [
        own | {"action": "register", "version": 2, "digest": digest, "traffic": {"2": 100}},
        own | {"action": "change", "traffic": {"1": 100}},
        own | {"actor": "admin", "action": "delete", "traffic": {}, "removed": [1, 2]},
    ]


def test_usage_is_the_sum_of_the_replies(guarded, lines, files):
    _, key = lines[0].new_tenant()
    lines[0].put(key, "a", files(1))
    told = collections.defaultdict(collections.Counter)
    for turn, model in enumerate(["a", "a", "a", BASE, BASE]):
        usage = lines[turn % 2].complete(key, model, prompt(40), max_tokens=3, n=2).json()["usage"]
        told[model].update(usage.pop("prompt_tokens_details"), requests=1, **usage)
    assert lines[0].complete(key, "a", max_tokens=10**6).status_code == 400
    usage = lines[1].call(key, "GET", "/v1/usage").json()
    counted = collections.defaultdict(collections.Counter)
    for row in usage["data"]:
        counted[row["adapter"] or BASE].update({count: row[count] for count in told["a"]})
    assert counted == told
    assert lines[1].call(key, "GET", "/v1/usage", params={"end": "2001-01-01"}).json()["data"] == []

    with streaming(guarded, key, "a", 500) as events:
        next(events)
    grown = eventually(
        lambda: (
            lines[0].call(key, "GET", "/v1/usage").json()["completion_tokens"]
            - usage["completion_tokens"]
        )
    )
    assert 0 < grown < 500


def test_concurrency_quota_holds_across_routers_and_is_freed_on_every_way_out(guarded, lines):
    tenant, key = lines[0].new_tenant(quota={"concurrent_requests": 1})
    with streaming(guarded, key, BASE, 500):
        for line in lines:
            refused = line.complete(key, BASE)
            assert code(refused) == (429, "concurrency_limit_exceeded")
            assert refused.headers["Retry-After"] == "1"
    eventually(lambda: lines[0].complete(key, BASE).is_success, 5)
    assert lines[0].complete(key, BASE, max_tokens=10**6).status_code == 400
    assert [line.complete(key, BASE).status_code for line in lines * 5] == [200] * 10
    eventually(lambda: not guarded.redis.client.exists(f"lorafleet:running:{tenant}"), 5)


def test_token_quota_holds_across_routers_until_it_is_lifted(guarded):
    with lines_to_each(guarded, 3) as lines, ThreadPoolExecutor(6) as threads:
        tenant, key = lines[0].new_tenant(quota={"tokens_per_minute": 100, "adapters": 0})
        replies = list(threads.map(lambda line: line.complete(key, BASE, prompt(40)), lines))
        assert sorted(reply.status_code for reply in replies) == [200] * 2 + [429] * 4
        refused = lines[0].complete(key, BASE, prompt(99))
        assert code(refused) == (429, "rate_limit_exceeded")
        assert 30 < int(refused.headers["Retry-After"]) <= 50
        lifted = lines[0].admin("PATCH", f"/{tenant}", json={"quota": {"tokens_per_minute": None}})
        assert lifted.json()["quota"] == {"adapters": 0}
        assert [line.complete(key, BASE, prompt(99)).status_code for line in lines[:2]] == [200] * 2


def test_canary_and_rollback(lines, files):
    _, key = lines[0].new_tenant(quota={"adapters": 1, "pinned": 0})
    for number in (1, 2):
        lines[0].put(key, "a", files(number))
    assert code(lines[1].put(key, "b", files(1))) == (403, "quota_exceeded")
    assert lines[0].patch(key, "a", traffic={"1": 80, "2": 20}).json()["traffic"] == {
        "1": 80,
        "2": 20,
    }
    served = collections.Counter(line.served(key, "a") for line in lines * 40)
    assert 1 <= served["a@2"] <= 36 and served["a@1"] == 80 - served["a@2"]
    for number, (writer, reader) in enumerate((lines, lines[::-1]), 1):
        writer.patch(key, "a", traffic={number: 100})
        assert reader.served(key, "a") == f"a@{number}"
    for body, refusal in (
        ({"traffic": {"3": 100}, "keep_versions": 1}, (400, "unknown_version")),
        ({"traffic": {"1": 0}}, (400, "invalid_request")),
        ({"traffic": {"1": -1, "2": 101}}, (400, "invalid_request")),
        ({"keep_versions": 0}, (400, "invalid_request")),
        ({"pin": True}, (400, "unsupported_parameter")),
        ({"pinned": True}, (403, "quota_exceeded")),
    ):
        assert code(lines[0].patch(key, "a", **body)) == refusal
    shown = lines[1].call(key, "GET", "/v1/adapters/a").json()
    assert (shown["traffic"], len(shown["versions"]), shown["pinned"]) == ({"2": 100}, 2, False)


def test_running_request_ends_on_its_version_though_that_is_pruned(guarded, lines, files):
    def tokens(events):
        bodies = (json.loads(event[6:]) for event in events if event.startswith("data: {"))
        return [token for body in bodies for token in body["choices"][0]["token_ids"]]

    _, key = lines[0].new_tenant()
    lines[0].put(key, "a", files(1))
    lines[0].put(key, "a", files(-1_000_000), activate=False)
    alone = []
    for model in ("a@1", "a@2"):
        with streaming(guarded, key, model, 100) as events:
            alone.append(tokens(events))
    with streaming(guarded, key, "a", 100) as events:
        changed = lines[1].patch(key, "a", traffic={"2": 100}, keep_versions=1).json()
        assert [version["version"] for version in changed["versions"]] == [2]
        assert tokens(events) == alone[0] != alone[1]
