"""What RL trainers ask for: the distribution that was sampled, tokens as ids, and pauses."""

import asyncio
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from accelerate import PartialState
from trl.generation.async_vllm_client import AsyncVLLMClient

from lorafleet.cluster.http.routes import trainers
from lorafleet.cluster.serving import generation
from support import oracle
from support.cluster import BASE, eventually
from support.local_router import local_router
from support.loop import tenant_on
from support.models import prompt, tokenizer
from support.tenants import code

PROMPT = prompt(40)
LONG = {"max_tokens": 400, "ignore_eos": True}


@pytest.fixture(scope="module")
def base(model):
    return model("qwen2")


@pytest.fixture(scope="module")
def folders(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    return [oracle.save_adapter(base, root / str(seed), seed=seed) for seed in range(3)]


@pytest.fixture(scope="module")
def local(base, folders, tmp_path_factory):
    flags = {"adapter_root": [str(folders[0].parent)], "delete_on_unload": True}
    with local_router(base, tmp_path_factory.mktemp("state"), flags) as running:
        yield running


@pytest.fixture
def tenant(local, folders):
    own = tenant_on(local)
    own.digest = own.add("a", folders[0])["digest"]
    return own


@pytest.fixture(scope="module")
def peft(base, folders):
    return oracle.load_oracle(base, folders[0])


def post(tenant, path, **body):
    response = tenant.call("POST", path, json=body)
    assert response.ok, response.text
    return response.json()


def sampled_from(peft, tokens, warpers):
    """The log-probabilities at each generated place, as transformers would sample."""
    logits = oracle.logprobs(peft, PROMPT + tokens)[len(PROMPT) - 1 : -1]
    return transformers.LogitsProcessorList(warpers)(None, logits).log_softmax(1)


@pytest.mark.parametrize(
    ("cut", "warper"),
    [
        ({"top_p": 0.8}, transformers.TopPLogitsWarper(0.8)),
        ({"top_k": 5}, transformers.TopKLogitsWarper(5)),
        ({"min_p": 0.3}, transformers.MinPLogitsWarper(0.3)),
    ],
)
def test_masks_and_processed_logprobs_are_those_of_transformers(tenant, peft, cut, warper):
    asked = {"temperature": 0.7, "max_tokens": 12, "logprobs": 2, "seed": 1, "n": 2} | cut
    for mode in ("raw_logprobs", "processed_logprobs"):
        params = asked | {"logprobs_mode": mode, "ignore_eos": True, "output_kind": 2}
        reply = post(
            tenant, "/inference/v1/generate", model="a", token_ids=PROMPT, sampling_params=params
        )
        assert reply["system_fingerprint"] == f"a@1+{tenant.digest[7:19]}"
        for choice in reply["choices"]:
            tokens, content = choice["token_ids"], choice["logprobs"]["content"]
            drawn = sampled_from(peft, tokens, [transformers.TemperatureLogitsWarper(0.7), warper])
            assert choice["sampling_mask"] == [
                row.isfinite().nonzero()[:, 0].tolist() for row in drawn
            ]
            expected = drawn if mode.startswith("processed") else sampled_from(peft, tokens, [])
            for row, token, entry in zip(expected, tokens, content, strict=True):
                assert entry["token_id"] == token
                assert entry["logprob"] == pytest.approx(row[token].item(), abs=oracle.TOLERANCE)
                assert entry["top_logprobs"][0]["token_id"] == row.argmax()


def test_an_uncut_draw_has_no_mask_and_a_stream_has_the_same_tokens(tenant):
    asked = {"model": "a", "token_ids": PROMPT}
    params = {"max_tokens": 9, "logprobs": 0, "seed": 3, "top_k": -1}
    (whole,) = post(tenant, "/inference/v1/generate", **asked, sampling_params=params)["choices"]
    assert whole["sampling_mask"] is None
    body = asked | {"sampling_params": params, "stream": True}
    lines = tenant.call("POST", "/inference/v1/generate", json=body).text.split("\n\n")[:-2]
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert [t for chunk in chunks for t in chunk["choices"][0]["token_ids"]] == whole["token_ids"]
    assert all(chunk["system_fingerprint"].startswith("a@1+") for chunk in chunks)


def test_prompt_logprobs_rank_each_token_though_the_prompt_is_cached(tenant, peft):
    expected = oracle.logprobs(peft, PROMPT)
    assert tenant.complete("a", PROMPT, max_tokens=1).ok
    reply = tenant.complete("a", PROMPT, max_tokens=1, prompt_logprobs=2, n=2, logprobs=True).json()
    for choice in reply["choices"]:
        first, *entries = choice["prompt_logprobs"]
        assert first is None and len(choice["token_ids"]) == 1
        for row, token, entry in zip(expected[:-1], PROMPT[1:], entries, strict=True):
            ranks = {int(other): own["rank"] for other, own in entry.items()}
            order = row.argsort(descending=True).tolist()
            assert [*ranks.items()] == [
                *{t: order.index(t) + 1 for t in (token, *order[:2])}.items()
            ]
            assert entry[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=2e-3)
    assert code(tenant.complete("a", PROMPT, prompt_logprobs=0, stream=True))[0] == 400


def test_sglangs_generate_scores_prompt_and_answer(tenant, peft):
    asked = {"lora_path": "a", "return_logprob": True, "top_logprobs_num": 1}
    params = {"max_new_tokens": 5, "temperature": 0, "ignore_eos": True}
    answer = post(
        tenant, "/generate", input_ids=PROMPT, logprob_start_len=0, sampling_params=params, **asked
    )
    about = answer["meta_info"]
    listed = about["input_token_logprobs"] + about["output_token_logprobs"]
    assert [token for _, token, _ in listed] == PROMPT + answer["output_ids"]
    oracle.assert_equals_oracle(peft, PROMPT, answer["output_ids"], [own[0] for own in listed[1:]])
    assert about["finish_reason"] == {"type": "length", "length": 5}
    assert [top[0][1] for top in about["output_top_logprobs"]] == answer["output_ids"]
    asked["rid"] = ["first", "second"]
    both = post(tenant, "/generate", input_ids=[PROMPT, [5]], sampling_params=params, **asked)
    assert [own["meta_info"]["id"] for own in both] == asked["rid"]
    assert both[0]["output_ids"] == answer["output_ids"] != both[1]["output_ids"]
    assert both[0]["meta_info"]["input_token_logprobs"] == [[None, PROMPT[-1], None]]
    assert (both[0]["meta_info"]["cached_tokens"], both[1]["meta_info"]["prompt_tokens"]) == (32, 1)


def tokens_of(response):
    assert response.ok, response.text
    return response.json()["choices"][0]["token_ids"]


def test_bad_words_and_allowed_tokens_are_as_in_transformers(tenant, peft):
    words, own = ["the", "user asks"], tokenizer()
    banned = [own.encode(space + word) for word in words for space in ("", " ")]
    allowed = sorted({token for run in banned for token in run} | {7, 8})
    assert max(map(len, banned)) > 1
    asked = {"max_tokens": 60, "ignore_eos": True, "allowed_token_ids": allowed}
    asked |= {"temperature": 50, "seed": 1, "n": 8}

    def runs_in(**more):
        answers = [
            c["token_ids"] for c in tenant.complete("a", PROMPT, **asked | more).json()["choices"]
        ]
        assert {token for tokens in answers for token in tokens} <= {*allowed}
        return {
            tuple(run)
            for run in banned
            for tokens in answers
            if any(tokens[i : i + len(run)] == run for i in range(len(tokens)))
        }

    assert any(len(run) > 1 for run in runs_in()) and not runs_in(bad_words=words)
    best = oracle.logprobs(peft, PROMPT)[-1, allowed].argmax()
    assert tokens_of(tenant.complete("a", PROMPT, allowed_token_ids=allowed))[0] == allowed[best]
    for wrong in (
        {"allowed_token_ids": [1 << 20]},
        {"allowed_token_ids": banned[0][-1:], "bad_words": words},
        {"bad_words": words, "regex": "a"},
        {"bad_words": [" "]},
    ):
        assert tenant.complete("a", PROMPT, **wrong).status_code == 400


def cached(tenant, **more):
    usage = tenant.complete("a", PROMPT, max_tokens=1, **more).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_a_salt_or_a_reset_parts_a_tenants_cache_and_no_others(local, tenant, folders):
    (other := tenant_on(local)).add("a", folders[0])
    assert [cached(other), cached(tenant), cached(tenant)] == [0, 0, 32]
    assert [cached(tenant, cache_salt=salt) for salt in ("v1", "v2", "v1")] == [0, 0, 32]
    assert post(tenant, "/reset_prefix_cache", reset_running_requests=True) == {"success": True}
    assert [cached(tenant), cached(tenant), cached(other)] == [0, 32, 32]


def running(local):
    return len(local.engine.scheduler.unfinished)


def test_a_pause_holds_its_own_tenant_and_a_held_call_gets_the_new_version(local, tenant, folders):
    other = tenant_on(local)
    with ThreadPoolExecutor() as threads:
        early = threads.submit(tenant.complete, "a", PROMPT, **LONG)
        eventually(lambda: running(local), pause=0.005)
        post(tenant, "/pause?mode=keep&clear_cache=false")
        late = threads.submit(tenant.complete, "a", PROMPT)
        assert other.complete(BASE, PROMPT).ok
        assert [own.call("GET", "/is_paused").json()["is_paused"] for own in (tenant, other)] == [
            True,
            False,
        ]
        tenant.add("a", folders[1], wait="resident")
        eventually(lambda: not running(local), 120)  # all its tokens, on a busy machine too
        assert not (early.done() or late.done())
        post(tenant, "/resume")
    assert [call.result().headers["X-Lorafleet-Adapter"] for call in (early, late)] == [
        "a@1",
        "a@2",
    ]
    assert len(tokens_of(early.result())) == 400
    trail = tenant.call("GET", "/v1/audit").json()["data"]
    assert [entry["action"] for entry in trail[-3:]] == ["pause", "register", "resume"]


@pytest.mark.parametrize(("mode", "finish"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_aborts_or_awaits_its_own_running_calls(local, tenant, mode, finish):
    with ThreadPoolExecutor() as threads:
        own = threads.submit(tenant.complete, "a", PROMPT, **LONG)
        others = threads.submit(tenant_on(local).complete, BASE, PROMPT, **LONG)
        eventually(lambda: running(local) == 2, pause=0.005)
        post(tenant, f"/pause?mode={mode}")
        assert own.result(0.5).json()["choices"][0]["finish_reason"] == finish
    assert len(tokens_of(others.result())) == 400
    eventually(lambda: not running(local))


def test_a_pause_reads_its_body_too(local, tenant):
    post(tenant, "/pause?clear_cache=false", mode="keep")
    own = local.fleet.mirror.known(tenant.name)
    assert (own.pause.keep, own.aborts, own.cache_epoch) == (True, 0, 0)
    assert code(tenant.call("POST", "/pause", json={"mode": "stop"})) == (400, "invalid_request")


def test_a_pause_ends_by_itself(tenant, monkeypatch):
    monkeypatch.setattr(trainers, "PAUSE_SECONDS", 1)
    began = time.monotonic()
    post(tenant, "/pause")
    assert tenant.complete("a", PROMPT, max_tokens=1).ok and 1 <= time.monotonic() - began < 5


def test_skyrl_replaces_in_place_and_an_unload_leaves_nothing(local, tenant, folders):
    redis = local.fleet.registry.catalogue.redis
    for number, folder in enumerate(folders[1:], 1):
        body = {"lora_name": "policy", "lora_path": str(folder)}
        assert tenant.call("POST", "/skyrl/v1/load_lora_adapter", json=body).ok
        assert (
            tenant.complete("policy", PROMPT).headers["X-Lorafleet-Adapter"] == f"policy@{number}"
        )
    assert tenant.call("PATCH", "/v1/adapters/policy@2", json={"metadata": {"step": "2"}}).ok
    eventually(lambda: local.run(redis.keys("*stats*policy")))
    assert tenant.call("POST", "/v1/unload_lora_adapter", json={"lora_name": "policy"}).ok
    assert code(tenant.complete("policy@1", PROMPT)) == (404, "model_not_found")
    assert local.run(redis.keys("*policy*")) == []
    assert local.run(redis.hgetall(f"lorafleet:metadata:{tenant.name}")) == {"": "0"}


def test_trls_client_syncs_an_adapter(base, folders, tmp_path):
    """It sends no key, so this server has none."""
    PartialState()  # its logger needs that
    with local_router(
        base, tmp_path, {"admin_key": None, "logprobs_mode": "processed_logprobs"}
    ) as local:
        client = AsyncVLLMClient(local.url, 60)
        client.wait_for_server_ready()
        info = client.get_server_info()
        assert info["lora_config"] == {"max_lora_rank": 64, "max_loras": 4096}
        assert info["model_config"]["logprobs_mode"] == "processed_logprobs"
        assert (client.get_dtype(), client.get_world_size()) == (str(torch.float32), 1)
        assert client.get_max_model_len() == local.engine.scheduler.limits.max_len
        for step, folder in enumerate(folders, 1):
            client.pause()
            client.load_lora_adapter(f"trl-policy-v{step}", str(folder))
            client.resume()
            reply = local.line.complete(
                None,
                f"trl-policy-v{step}",
                PROMPT,
                temperature=0.5,
                logprobs=0,
                return_token_ids=True,
            )
            (choice,) = reply.json()["choices"]
            warpers = [transformers.TemperatureLogitsWarper(0.5)]
            (row,) = sampled_from(oracle.load_oracle(base, folder), choice["token_ids"], warpers)
            expected = row[choice["token_ids"]].tolist()
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=2e-3)
        client.unload_lora_adapter("trl-policy-v1")
        assert local.line.complete(None, "trl-policy-v1").status_code == 404
        metrics = local.line.call(None, "GET", "/metrics").text
        pages = local.engine.scheduler.counters().pages
    assert re.findall(r'kv_cache_size_tokens="(\d+)"', metrics) == [str(16 * pages)]
    assert 'running_lora_adapters="trl-policy-v1,trl-policy-v2,trl-policy-v3"' in metrics
    assert 'vllm:num_requests_waiting{engine="only",model_name="base"} 0' in metrics


def test_a_pause_aborts_a_call_whose_prompt_is_still_being_prepared(tenant, monkeypatch):
    real = generation.token_rules

    async def pausing(*given):
        await asyncio.to_thread(post, tenant, "/pause")
        return await real(*given)

    monkeypatch.setattr(generation, "token_rules", pausing)
    (choice,) = tenant.complete("a", PROMPT).json()["choices"]
    assert (choice["finish_reason"], choice["token_ids"]) == ("abort", [])


def test_nothing_is_computed_once_a_pause_has_waited(local, tenant, monkeypatch):
    real = generation.token_rules

    async def pausing(*given):
        await asyncio.to_thread(post, tenant, "/pause?mode=wait")
        return await real(*given)

    monkeypatch.setattr(generation, "token_rules", pausing)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(tenant.complete, "a", PROMPT, max_tokens=2, ignore_eos=True)
        eventually(lambda: call.done() or tenant.name in local.fleet.pauses._changed)
        assert not call.done() and not running(local)
        post(tenant, "/resume")
    assert call.result().json()["usage"]["completion_tokens"] == 2


def test_a_held_call_does_not_outlive_its_tenant(local):
    tenant = tenant_on(local)
    post(tenant, "/pause")
    with ThreadPoolExecutor() as threads:
        held = threads.submit(tenant.complete, BASE, PROMPT)
        eventually(lambda: tenant.name in local.fleet.pauses._changed)
        assert local.line.admin("DELETE", f"/{tenant.name}").is_success
        assert code(held.result()) == (401, "invalid_api_key")
