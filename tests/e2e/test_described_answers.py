"""Real answers against their description: none lacks a field, and none has one undescribed."""

from lorafleet.cluster.http.app import operations
from lorafleet.cluster.http.spec.responses import Error
from support.client import new_tenant
from support.cluster import BASE, eventually
from support.tenants import ADMIN_KEY, bearer

DESCRIBED = {one.route: one for one in operations()}


def test_each_json_answer_is_as_described(guarded, base, adapter, s3):
    tenant, seen = new_tenant(guarded, quota={"adapters": 5}), set()
    places = {"name": "a", "model": "a", "tenant": tenant.name}
    source = f"s3://bucket/open/{tenant.name}"
    s3.put(str(adapter(base, target_modules=["q_proj", "down_proj"])), source, recursive=True)

    def call(route, **body):
        (method, path), operation = route.split(), DESCRIBED[route]
        headers = bearer(ADMIN_KEY) if operation.key == "admin" else {}
        answer = tenant.call(method, path.format(**places), json=body or None, headers=headers)
        shape = operation.answers.get(answer.status_code, Error)
        shape = shape[0] if isinstance(shape, list) else shape
        assert shape is not Error or answer.status_code in operation.errors, answer.text
        read = shape.model_validate_json(answer.text, strict=True)
        assert read.model_dump(by_alias=True, exclude_unset=True) == answer.json()
        seen.add((route, answer.ok))
        return answer.json()

    assert call("PUT /v1/adapters/{name}", source=f"{source}/absent")["error"]["report"]
    assert call("PUT /v1/adapters/{name}", source=source)["skipped"]
    call("PATCH /v1/adapters/{name}", keep_versions=3)
    tenant.add("a", adapter(base, seed=1), activate="true")
    call("POST /v1/adapters/{name}:rollback")
    call("POST /v1/adapters/{name}:verify")
    asked = {"model": "a", "max_tokens": 2, "return_token_ids": True}
    call("POST /v1/completions", prompt="the user", echo=True, logprobs=1, **asked)
    messages = [{"role": "user", "content": "Hi"}]
    call("POST /v1/chat/completions", messages=messages, logprobs=True, top_logprobs=1, **asked)
    call("POST /v1/responses", model="a", input="Hi", max_output_tokens=2)
    call("POST /v1/messages", model="a", messages=messages, max_tokens=2)
    call("POST /v1/messages/count_tokens", model="a", messages=messages)
    scored = {"max_tokens": 2, "top_k": 3, "logprobs": 1, "prompt_logprobs": 1}
    call("POST /inference/v1/generate", model="a", token_ids=[5, 6], sampling_params=scored)
    call("POST /generate", lora_path="a", text="Hi", return_logprob=True)
    for path in ("pause", "resume", "reset_prefix_cache"):
        call(f"POST /{path}")
    assert tenant.call("PATCH", "/v1/adapters/a@1", json={"metadata": {"step": "1"}}).ok
    tenant.add("c", adapter(base, task_type="SEQ_CLS"))
    call("POST /classify", model="c", input=["Hi", "the user"])
    call("POST /v1/embeddings", model=BASE, input="Hi")
    call("POST /tokenize", prompt="the user", return_token_strs=True)
    call("POST /detokenize", tokens=[5])
    call("POST /admin/tenants", name=f"{tenant.name}-2")
    call("PATCH /admin/tenants/{tenant}", weight=2.5)
    places["key"] = call("POST /admin/tenants/{tenant}/keys")["id"]
    call("POST /admin/tenants/{tenant}/keys/{key}:rotate")
    eventually(lambda: call("GET /v1/usage")["data"])
    in_json = [
        route
        for route, one in DESCRIBED.items()
        if any(isinstance(shape, type | list) for shape in one.answers.values())
    ]
    for route in (route for route in in_json if route.startswith("GET")):
        call(route)
    call("POST /load_lora_adapter", lora_name="a", lora_path=source)
    call("POST /unload_lora_adapter", lora_name="a")
    assert {route for route, ok in seen if ok} == set(in_json)
