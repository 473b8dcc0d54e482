"""vLLM's and SGLang's routes for loading and unloading."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.client import admin, new_tenant


@pytest.fixture
def post(cluster, name):
    def call(path, source=None, **more):
        body = {"lora_name": name} | ({"lora_path": str(source)} if source else {})
        return cluster.call("POST", path, json=body | more)

    yield call
    cluster.call("DELETE", f"/v1/adapters/{name}")


def served(cluster, name):
    answer = cluster.complete(name, "the user", max_tokens=1)
    return answer.headers.get("X-Lorafleet-Adapter", answer.status_code)


def models(cluster):
    return [card.id for card in cluster.openai.models.list()]


def test_vllm_loads_replaces_in_place_and_unloads(cluster, post, name, base, adapter):
    first, second = adapter(base, seed=1), adapter(base, seed=2)
    for _ in range(2):
        loaded = post("/v1/load_lora_adapter", first)
        assert loaded.text == f"Success: LoRA adapter '{name}' added successfully."
    other = post("/v1/load_lora_adapter", second)
    assert (other.status_code, "load_inplace" in other.json()["error"]["message"]) == (400, True)
    assert served(cluster, name) == f"{name}@1"
    assert post("/v1/load_lora_adapter", second, load_inplace=True).status_code == 200
    assert (served(cluster, name), name in models(cluster)) == (f"{name}@2", True)

    unloaded = post("/v1/unload_lora_adapter")
    assert unloaded.text == f"Success: LoRA adapter '{name}' removed successfully."
    assert (served(cluster, name), name in models(cluster)) == (404, False)
    assert len(cluster.call("GET", f"/v1/adapters/{name}").json()["versions"]) == 2
    assert post("/v1/unload_lora_adapter").status_code == 404
    assert post("/v1/load_lora_adapter", first).status_code == 200
    assert served(cluster, name) == f"{name}@1"


def test_a_load_that_succeeds_is_served_even_if_it_has_no_effect(
    cluster, post, name, base, adapter
):
    assert post("/v1/load_lora_adapter", adapter(base)).ok
    assert post("/v1/load_lora_adapter", adapter(base, strength=0), load_inplace=True).ok
    assert served(cluster, name) == f"{name}@2"


def test_of_loads_at_once_with_other_content_one_wins(cluster, post, name, base, adapter):
    folders = [adapter(base, seed=seed) for seed in range(3)]
    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(lambda f: post("/v1/load_lora_adapter", f), folders))
    assert sorted(answer.status_code for answer in answers) == [200, 400, 400]
    assert served(cluster, name) == f"{name}@1"


def test_a_refused_adapter_is_400_with_its_verdict(post, base, adapter, tmp_path):
    for source, code in ((adapter(base, r=65), "rank_too_high"), (tmp_path, "invalid_adapter")):
        vllm, sglang = post("/v1/load_lora_adapter", source), post("/load_lora_adapter", source)
        assert (vllm.status_code, vllm.json()["error"]["code"]) == (400, code)
        assert (sglang.status_code, sglang.json()["success"]) == (400, False)
        assert sglang.json()["error_message"].startswith(code)


def test_sglang_loads_pins_and_unloads(cluster, post, name, base, adapter):
    loaded = post("/load_lora_adapter", adapter(base), pinned=True).json()
    assert loaded.pop("loaded_adapters")[name] == f"{name}@1"
    assert loaded == {"success": True, "error_message": ""}
    assert cluster.call("GET", f"/v1/adapters/{name}").json()["pinned"]
    assert post("/load_lora_adapter", adapter(base, seed=1)).status_code == 400
    for status in (200, 400):
        unloaded = post("/unload_lora_adapter")
        assert (unloaded.status_code, unloaded.json()["success"]) == (status, status == 200)
        assert name not in unloaded.json()["loaded_adapters"]
    wrong = post("/load_lora_adapter")
    assert (wrong.status_code, "lora_path" in wrong.json()["error_message"]) == (400, True)


@pytest.mark.parametrize("prefix", ["/v1", ""])
def test_with_keys_a_load_needs_a_manage_key_and_an_adapter_root(guarded, prefix):
    tenant, path = new_tenant(guarded), f"{prefix}/load_lora_adapter"
    body = {"lora_name": "a", "lora_path": "/outside/every/root"}
    outside = tenant.call("POST", path, json=body)
    assert (outside.status_code, "source_forbidden" in outside.text) == (403, True)
    weak = admin(guarded, "POST", f"/{tenant.name}/keys").json()["api_key"]
    for route in (path, f"{prefix}/unload_lora_adapter"):
        for key, code in ((weak, "insufficient_scope"), ("wrong", "invalid_api_key")):
            answer = tenant.call(
                "POST", route, json=body, headers={"Authorization": f"Bearer {key}"}
            )
            assert answer.json()["error"]["code"] == code
