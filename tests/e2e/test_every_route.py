"""Every route that the OpenAPI document has: with the wrong keys, and with generated input."""

import collections
import json

import hypothesis
import pytest
import schemathesis
from hypothesis import strategies

from lorafleet.cluster.http.app import document
from support.cluster import BASE
from support.tenants import ADMIN_KEY, bearer, code

ROUTES = [(method.upper(), path) for path, own in document()["paths"].items() for method in own]
OPEN = ("/", "/health", "/ready", "/ui", "/ui/{file}", "/docs", "/openapi.json")
ADAPTER = "hidden-name"
CHAT, BRIEF = [{"role": "user", "content": "a"}], {"sampling_params": {"max_tokens": 1}}
# What a key with the scope `generate` may call. Every other route must refuse it.
GENERATING = {
    ("POST", "/v1/completions"): {"model": ADAPTER, "prompt": "a"},
    ("POST", "/v1/chat/completions"): {
        "model": ADAPTER,
        "messages": [{"role": "user", "content": "a"}],
        "max_tokens": 1,
    },
    ("POST", "/v1/responses"): {"model": ADAPTER, "input": "a", "max_output_tokens": 1},
    ("POST", "/v1/messages"): {"model": ADAPTER, "messages": CHAT, "max_tokens": 1},
    ("POST", "/v1/messages/count_tokens"): {"model": ADAPTER, "messages": CHAT},
    ("POST", "/inference/v1/generate"): {"model": ADAPTER, "token_ids": [5]} | BRIEF,
    ("POST", "/generate"): {"lora_path": ADAPTER, "input_ids": [5]} | BRIEF,
    ("GET", "/v1/adapters/{name}:stats"): None,
    **{
        ("GET", path): None
        for path in ("/is_paused", "/server_info", "/version", "/get_world_size")
    },
    ("POST", "/classify"): {"model": ADAPTER, "input": "a"},
    ("POST", "/v1/embeddings"): {"model": ADAPTER, "input": "a"},
    ("POST", "/tokenize"): {"model": ADAPTER, "prompt": "a"},
    ("POST", "/detokenize"): {"model": ADAPTER, "tokens": [5]},
    ("POST", "/v1/adapters/{name}:verify"): {},
    ("GET", "/v1/models"): None,
    ("GET", "/v1/models/{model}"): None,
    ("GET", "/v1/adapters"): None,
    ("GET", "/v1/adapters/{name}"): None,
    ("GET", "/v1/deployment"): None,
}


def test_every_route_with_no_key_a_lesser_one_and_another_tenants(lines, files, root):
    line = lines[0]
    (owner, key), (_, stranger) = line.new_tenant(), line.new_tenant()
    digest = line.put(key, ADAPTER, files(1)).json()["digest"]
    lesser = line.admin("POST", f"/{owner}/keys").json()
    (folder := root / owner / "a").mkdir(parents=True)
    for file, content in files(2).items():
        (folder / file).write_bytes(content)
    load = {"lora_name": ADAPTER, "lora_path": str(folder)}
    bodies = GENERATING | {
        ("PUT", "/v1/adapters/{name}"): {"source": str(folder)},
        ("PATCH", "/v1/adapters/{name}"): {"keep_versions": 1},
        ("POST", "/v1/load_lora_adapter"): load | {"load_inplace": True},
        ("POST", "/load_lora_adapter"): load,
        ("POST", "/skyrl/v1/load_lora_adapter"): load,
        ("POST", "/v1/unload_lora_adapter"): {"lora_name": ADAPTER},
        ("POST", "/unload_lora_adapter"): {"lora_name": ADAPTER},
    }

    def ask(key, route, name=ADAPTER, **headers):
        path = route[1].format(name=name, model=name, tenant=owner, key=lesser["id"], file="x")
        body = json.dumps(bodies.get(route) or {}).replace(ADAPTER, name)
        return line.call(key, route[0], path, headers, content=body)

    trail = line.call(key, "GET", "/v1/audit").json()
    for route in ROUTES:
        if route[1] in OPEN:
            assert ask(None, route).status_code in (200, 307, 404), route
            continue
        for wrong in (None, "wrong", f"{key}x", lesser["id"]):
            assert code(ask(wrong, route)) == (401, "invalid_api_key"), route
        if route[1].startswith(("/admin/", "/metrics")):
            for tenants_key in (key, stranger, lesser["api_key"], "secret"):
                assert ask(tenants_key, route).status_code == 401, route
            continue
        assert ask("watcher", route).status_code == 401, route
        lessers = ask(lesser["api_key"], route)
        if route[1] in ("/classify", "/v1/embeddings"):  # the key reaches this generating adapter
            assert code(lessers) == (400, "wrong_task")
        else:
            assert lessers.status_code == (200 if route in GENERATING else 403)
        assert ask(stranger, route, **{"X-Lorafleet-Tenant": owner}).status_code == 403, route

        # To a stranger the name is exactly as one that nobody has.
        existing, absent = ask(stranger, route), ask(stranger, route, "absent-name")
        assert (existing.status_code, existing.text.replace(ADAPTER, "absent-name")) == (
            absent.status_code,
            absent.text,
        ), route
        assert digest not in existing.text
        assert line.call(key, "GET", "/is_paused").json() == {"is_paused": False}
        assert not existing.is_success or not (owner in existing.text or ADAPTER in existing.text)
    assert line.call(key, "GET", "/v1/audit").json() == trail
    assert line.served(key, ADAPTER) == f"{ADAPTER}@1"
    assert {*GENERATING} <= {*ROUTES}


def tame(body):
    """Keeps a valid call short."""
    body.setdefault("max_tokens", 2)
    for field in ("n", "best_of", "max_tokens", "max_completion_tokens", "min_tokens"):
        if body.get(field, 0) is None or (type(body.get(field)) is int and 3 < body[field] < 2000):
            body[field] = 2


@pytest.mark.parametrize("examples", [2, pytest.param(60, marks=pytest.mark.long)])
def test_schemathesis_finds_no_500_and_no_undescribed_answer(guarded, lines, files, examples):
    """Half of the cases get names that exist, so that they reach past the 404."""
    (_, key), (tenant, _) = lines[0].new_tenant(), lines[0].new_tenant()
    schema = schemathesis.openapi.from_dict(lines[0].call(None, "GET", "/openapi.json").json())
    checks = schemathesis.checks.CHECKS.get_by_names(
        ["not_a_server_error", "status_code_conformance", "response_schema_conformance"]
    )
    statuses, modes = collections.Counter(), list(schemathesis.GenerationMode)
    operations = [result.ok() for result in schema.get_all_operations()]
    for operation in sorted(operations, key=lambda operation: operation.method == "delete"):
        if not lines[0].call(key, "GET", "/v1/models/a").is_success:
            lines[0].put(key, "a", files(1))

        @hypothesis.settings(
            max_examples=examples,
            deadline=None,
            database=None,
            derandomize=True,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(
            strategies.one_of(operation.as_strategy(mode) for mode in modes[: 1 + (examples > 2)]),
            strategies.booleans(),
        )
        def call(case, real):
            if real:
                known = {"name": "a", "model": "a", "tenant": tenant}
                case.path_parameters = {k: known.get(k, v) for k, v in case.path_parameters.items()}
                case.headers.pop("X-Lorafleet-Tenant", None)
                if isinstance(case.body, dict) and "model" in case.body:
                    case.body["model"] = ("a", BASE)[len(case.body) % 2]
                    if "completions" in case.path:
                        tame(case.body)
            own = ADMIN_KEY if case.path.startswith(("/admin/", "/metrics")) else key
            case.headers.pop("Authorization", None)
            response = case.call(guarded.url, guarded.http, bearer(own), allow_redirects=False)
            statuses[response.status_code] += 1
            if case.path == "/pause":
                assert lines[0].call(key, "POST", "/resume").is_success
            case.validate_response(response, checks=checks)

        call()
    print(f"{len(operations)} operations, {statuses.total()} calls: {sorted(statuses.items())}")
    assert len(operations) == len(ROUTES) and statuses[200] >= 10
