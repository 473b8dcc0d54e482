"""Classifiers, activated LoRA and mixes, from their registration to their answers."""

import json

import pytest
import torch

from lorafleet.cluster.client import Client
from lorafleet.cluster.common.errors import ApiError
from support import oracle
from support.client import command
from support.cluster import BASE, eventually
from support.jobs import CLASSIFIER, EMBEDDER, TRIGGER
from support.local_router import local_router
from support.loop import tenant_on
from support.models import TEMPLATE, prompt, tokenizer
from support.tenants import ADMIN_KEY, code

TEXTS = ["the user asks", "many tenants share one base model " * 8]
LABELS = {"0": "safe", "1": "<b>rude</b>", "2": "gefährlich"}
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "the answer"}]
TOKENS = prompt(40)


@pytest.fixture(scope="module")
def base(model):
    return model("qwen2")


@pytest.fixture(scope="module")
def local(base, tmp_path_factory):
    with local_router(base, tmp_path_factory.mktemp("state"), {"max_lora_rank": 16}) as running:
        yield running


@pytest.fixture
def tenant(local):
    return tenant_on(local)


def with_config(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def classify(tenant, model="c", **body):
    answer = tenant.call("POST", "/classify", json={"model": model} | body)
    assert answer.ok, answer.text
    return answer.json()["data"]


def assert_close(found, expected):
    torch.testing.assert_close(torch.tensor(found), expected, atol=oracle.TOLERANCE, rtol=0)


def test_a_classifier_gives_pefts_logits_under_its_own_labels(tenant, base, adapter):
    folder = with_config(adapter(base, **CLASSIFIER), id2label=LABELS)
    report, peft = tenant.add("c", folder), oracle.load_oracle(base, folder, **CLASSIFIER)
    assert (report["task"], report["labels"]) == ("classify", [*LABELS.values()])
    assert (report["wrapped_modules"], report["warnings"]) == (9, [])
    written = tokenizer().apply_chat_template(CHAT, tokenize=False)
    found = classify(tenant, input=TEXTS) + classify(tenant, messages=CHAT)
    for text, own in zip([*TEXTS, written], found, strict=True):
        logits = oracle.pooled(peft, tokenizer().encode(text))
        assert_close(own["logits"], logits)
        assert_close(own["probs"], logits.softmax(0))
        assert (own["label"], own["num_classes"]) == (LABELS[str(int(logits.argmax()))], 3)
    assert tenant.call("POST", "/v1/adapters/c:verify").json()["applied"]


def test_a_classifier_in_memory_is_pushed_with_its_labels_and_its_pad_token(tenant, base):
    peft = oracle.train(base, **CLASSIFIER)
    peft.add_adapter("own", peft.peft_config["default"])
    peft.set_adapter("own")
    own = {"problem_type": "multi_label_classification", "pad_token_id": 7}
    peft.config.update(own | {"id2label": dict(enumerate(LABELS.values()))})
    report = Client(tenant.url, tenant.key).push("c", peft)
    assert (report.labels, report.warnings) == ([*LABELS.values()], [])
    (found,) = classify(tenant, input=[5, 6, 7])
    assert_close(found["probs"], oracle.pooled(peft, [5, 6, 7]).sigmoid())


def test_labels_are_part_of_a_version(tenant, base, adapter, tmp_path):
    folder = adapter(base, **CLASSIFIER)
    assert tenant.add("c", folder)["labels"] == ["LABEL_0", "LABEL_1", "LABEL_2"]
    named = tenant.add("c", with_config(folder, id2label=LABELS))
    assert named["version"] == 2 and classify(tenant, input="a")[0]["label"] in LABELS.values()
    client = Client(tenant.url, tenant.key)
    client.pull("c", tmp_path / "back")
    assert client.push("again", tmp_path / "back").digest == named["digest"]
    too_few = tenant.put("c", with_config(folder, id2label={"0": "no", "1": "yes"}))
    assert code(too_few) == (422, "shape_mismatch") and "id2label" in too_few.text


@pytest.mark.parametrize(
    ("labels", "problem", "activation"),
    [
        (1, None, torch.sigmoid),
        (3, "multi_label_classification", torch.sigmoid),
        (2, "regression", torch.clone),
    ],
)
def test_probs_follow_the_kind_of_problem(tenant, base, adapter, labels, problem, activation):
    tenant.add("c", with_config(adapter(base, labels=labels, **CLASSIFIER), problem_type=problem))
    (own,) = classify(tenant, input="a")
    assert_close(own["probs"], activation(torch.tensor(own["logits"])))
    assert classify(tenant, input="a", use_activation=False)[0]["probs"] == own["logits"]


@pytest.mark.parametrize("pad", [None, 0, 7])
def test_the_last_token_that_is_not_padding_is_scored(tenant, base, adapter, pad):
    folder = adapter(base, **CLASSIFIER)
    if pad is not None:
        tokenizer().save_pretrained(folder)  # whose pad token is 0
    tenant.add("c", with_config(folder, pad_token_id=pad) if pad else folder)
    peft = oracle.load_oracle(base, folder, **CLASSIFIER)
    peft.config.pad_token_id = pad
    inputs = [[5, 0, 6, 0, 0], [5, 0, 7, 7], [0, 0], [7]]
    for tokens, own in zip(inputs, classify(tenant, input=inputs), strict=True):
        assert_close(own["logits"], oracle.pooled(peft, tokens))


def test_a_classifier_that_trained_only_its_head_is_applied(tenant, base, adapter):
    folder = adapter(base, **CLASSIFIER)
    oracle.edit_tensors(folder, lambda ts: [t.zero_() for k, t in ts.items() if "lora_B" in k])
    assert tenant.add("c", folder, strict="true")["coverage"] == "full"
    verified = tenant.call("POST", "/v1/adapters/c:verify").json()
    assert verified == {"applied": True, "max_logit_difference": 0}


def test_a_call_to_the_wrong_route_is_told_the_right_one(tenant, base, adapter):
    for name, task in {"g": {}, "c": CLASSIFIER, "e": EMBEDDER}.items():
        tenant.add(name, adapter(base, **task))
    routes = {
        "/v1/completions": ("g", {"prompt": "a"}),
        "/v1/chat/completions": ("g", {"messages": CHAT}),
        "/v1/responses": ("g", {"input": "a"}),
        "/v1/messages": ("g", {"messages": CHAT, "max_tokens": 1}),
        "/inference/v1/generate": ("g", {"token_ids": [5]}),
        "/classify": ("c", {"input": "a"}),
        "/v1/embeddings": ("e", {"input": "a"}),
    }
    right = {"g": "/v1/chat/completions", "c": "/classify", "e": "/v1/embeddings"}
    for path, (own, body) in routes.items():
        for name in right.keys() - {own}:
            answer = tenant.call("POST", path, json=body | {"model": name})
            assert code(answer) == (400, "wrong_task") and right[name] in answer.text
    of_base = tenant.call("POST", "/classify", json={"model": BASE, "input": "a"})
    assert code(of_base) == (400, "wrong_task")


def test_a_canary_is_between_versions_of_one_task(tenant, base, adapter):
    for options in ({}, CLASSIFIER, CLASSIFIER | {"seed": 1}):
        tenant.add("c", adapter(base, **options))
    refused = tenant.call("PATCH", "/v1/adapters/c", json={"traffic": {"1": 10, "3": 90}})
    assert code(refused) == (400, "wrong_task") and "c@1 is to generate" in refused.text
    assert tenant.call("PATCH", "/v1/adapters/c", json={"traffic": {"2": 50, "3": 50}}).ok
    drawn = {tuple(classify(tenant, input="a", user=str(i))[0]["logits"]) for i in range(16)}
    assert drawn == {tuple(classify(tenant, f"c@{n}", input="a")[0]["logits"]) for n in (2, 3)}


def test_a_classifiers_calls_come_under_quotas_and_are_counted(local, base, adapter):
    tenant = tenant_on(local, quota={"tokens_per_minute": 100})
    tenant.add("c", adapter(base, **CLASSIFIER))
    answer = tenant.call("POST", "/classify", json={"model": "c", "input": [TOKENS] * 2})
    assert answer.json()["system_fingerprint"].startswith("c@1+")
    assert answer.json()["usage"]["total_tokens"] == 80
    statuses = [
        code(again)
        for _ in range(3)
        if not (
            again := tenant.call("POST", "/classify", json={"model": "c", "input": [TOKENS] * 2})
        ).ok
    ]
    assert statuses[-1] == (429, "rate_limit_exceeded")

    def counted():
        (own,) = tenant.call("GET", "/v1/adapters/c:stats").json()["data"]
        return own["requests"] == 4 and own

    stats = eventually(counted)
    assert stats["errors"] == len(statuses) and stats["first_token_seconds"]["p50"] > 0
    metrics = local.line.call(ADMIN_KEY, "GET", "/metrics").text.splitlines()
    own = [
        line
        for line in metrics
        if line.startswith("lorafleet_requests_total") and tenant.name in line
    ]
    assert any('"ok"' in line and line.endswith(f" {4 - len(statuses)}.0") for line in own), own


def test_an_activated_adapter_acts_from_its_last_trigger_and_never_without_one(
    tenant, base, adapter
):
    folder = adapter(base, alora_invocation_tokens=TRIGGER, strength=0.2)
    report, peft = tenant.add("a", folder), oracle.load_oracle(base, folder)
    assert (report["task"], report["trigger"]) == ("generate", TRIGGER)
    tokens = [*TOKENS, *TRIGGER, *TOKENS, *TRIGGER, 9, 10]
    oracle.assert_has_effect(peft, oracle.load_oracle(base), tokens)
    assert tenant.complete(BASE, tokens).ok
    usage = tenant.complete("a", tokens, n=2).json()["usage"]
    assert usage["prompt_tokens_details"] == {"cached_tokens": 80}
    oracle.assert_equals_oracle(peft, tokens, *tenant.score("a", tokens))
    for lacking in ([TOKENS], [tokens, TOKENS + TRIGGER[:2]]):
        assert code(tenant.complete("a", lacking)) == (400, "missing_trigger")
    cut = tenant.complete("a", TRIGGER + TOKENS, truncate_prompt_tokens=41)
    assert code(cut) == (400, "missing_trigger") and str(TRIGGER) in cut.text
    assert tenant.call("POST", "/v1/adapters/a:verify").json()["applied"]
    oracle.edit_tensors(folder, lambda ts: [t.zero_() for k, t in ts.items() if "lora_B" in k])
    tenant.add("idle", folder)
    assert not tenant.call("POST", "/v1/adapters/idle:verify").json()["applied"]


def put_mix(tenant, weights, name="m", **query):
    return tenant.call("PUT", f"/v1/adapters/{name}", json={"mix": weights}, params=query)


def test_a_mix_is_pefts_cat_and_outlives_its_parts(tenant, base, adapter, tmp_path):
    first, second = (
        adapter(base, seed=1),
        adapter(base, seed=2, target_modules=["q_proj", "up_proj"]),
    )
    tenant.add("a", first)
    tenant.add("a", adapter(base, seed=3))
    tenant.add("b", second)
    weights = {"a@1": 0.7, "b": -0.3}
    assert put_mix(tenant, weights, dry_run="true").json()["version"] is None
    made = put_mix(tenant, weights)
    report = made.json()
    assert (made.status_code, report["rank"], report["warnings"]) == (201, 8, [])
    assert report["mix"] == {"a@1": 0.7, "b@1": -0.3}
    assert put_mix(tenant, weights).status_code == 200
    for name in "ab":
        assert tenant.call("DELETE", f"/v1/adapters/{name}").ok
    peft = oracle.mixed(base, {first: 0.7, second: -0.3})
    oracle.assert_has_effect(peft, oracle.load_oracle(base, first), TOKENS)
    oracle.assert_equals_oracle(peft, TOKENS, *tenant.score("m", TOKENS))
    client = Client(tenant.url, tenant.key)
    client.pull("m", tmp_path / "back")
    assert client.push("again", tmp_path / "back").digest == report["digest"]
    assert (client.show("m").mix, client.show("again").mix) == (report["mix"], {})
    assert client.mix("twice", {"m": torch.tensor(2.0)}).mix == {"m@1": 2}
    halved, doubled = (oracle.mixed(base, {tmp_path / "back": weight}) for weight in (0.5, 2))
    oracle.assert_has_effect(doubled, halved, TOKENS)
    oracle.assert_equals_oracle(doubled, TOKENS, *tenant.score("twice", TOKENS))


def test_what_cannot_be_mixed_is_refused_by_name(local, tenant, base, adapter):
    for name, options in {
        "plain": {"r": 12},
        "more": {"r": 5},
        "dora": {"use_dora": True},
        "saved": {"modules_to_save": ["lm_head"]},
        "activated": {"alora_invocation_tokens": TRIGGER},
        "classifier": CLASSIFIER,
        "embedder": EMBEDDER,
    }.items():
        tenant.add(name, adapter(base, **options))
        if name not in ("plain", "more"):
            refused = put_mix(tenant, {"more": 1, name: 1})
            assert code(refused) == (422, "unsupported") and f"{name}@1" in refused.text
    too_high = put_mix(tenant, {"plain": 1, "more": 1})
    assert code(too_high) == (422, "rank_too_high") and "12 + 5" in too_high.text
    idle = put_mix(tenant, {"plain": 0}, strict="true")
    assert code(idle) == (422, "no_effect") and "a weight of about 0" in idle.text
    for wrong in ({}, {"plain": "1"}, {"plain": 1, "plain@1": 1}, dict.fromkeys("abcdefghi", 1)):
        assert put_mix(tenant, wrong).status_code == 400, wrong
    for caller, reference in ((tenant, "plain@2"), (tenant_on(local), "plain")):
        assert code(put_mix(caller, {reference: 1})) == (404, "adapter_not_found")
    assert tenant.call("GET", "/v1/adapters/m").status_code == 404


def test_no_part_of_a_mix_hides_anothers_base(tenant, base, adapter):
    for name, trained_on in (("local", "/models/own"), ("foreign", "Qwen/Qwen3-8B")):
        tenant.add(name, oracle.edit_config(adapter(base), base_model_name_or_path=trained_on))
    refused = put_mix(tenant, {"local": 1, "foreign": 1}, require_base="true")
    assert code(refused) == (422, "other_base")


def test_the_command_mixes_and_says_whose_template_applies(
    tenant, base, adapter, capsys, monkeypatch
):
    own = adapter(base, seed=1)
    (own / "chat_template.jinja").write_text(f"the user{TEMPLATE}")
    tenant.add("a", own)
    tenant.add("b", adapter(base, seed=2))
    monkeypatch.setenv("LORAFLEET_API_KEY", tenant.key)

    def mix(*weights):
        return command(capsys, "adapters", "mix", "m", *weights, "--url", tenant.url)

    said = " ".join((ran := mix("a=0.5", "b@1=-1e-1")).lines)
    assert ran.status == 0 and "0.5 x a@1, -0.1 x b@1" in said and "Registered m@1" in said
    assert "sampling defaults of a@1, and not those of b@1" in said
    mixed, first = (
        tenant.call("POST", "/tokenize", json={"model": name, "messages": CHAT}).json()["tokens"]
        for name in "ma"
    )
    assert mixed == first and tokenizer().decode(mixed).startswith("the user")
    assert [mix(*wrong).status for wrong in (["a"], ["a=nan"], ["a=1", "a=2"])] == [2] * 3


def test_a_mix_warns_of_the_files_that_were_left_out_of_its_parts(tenant, base, adapter):
    folder, client = adapter(base, seed=1), Client(tenant.url, tenant.key)
    (folder / "non_lora_trainables.bin").write_bytes(b"trained")
    client.push("whole", adapter(base))
    client.push("lacking", with_config(folder, model_type="other"))
    (warning,) = client.mix("m", {"whole": 1, "lacking": 1}).warnings
    assert warning.code == "files_not_applied"
    assert "'non_lora_trainables.bin' of lacking@1" in warning.message
    assert "differs from the base's in model_type" in warning.message


def test_a_call_that_fails_halfway_pays_only_for_the_inputs_that_were_sent(
    local, tenant, monkeypatch
):
    sent, real = [], local.fleet.pipelines.submit

    def submit(pipeline, requests):
        if len(sent) == 2:
            raise ApiError(503, "no_pipeline", "It has gone.")
        sent.append(len(requests))
        return real(pipeline, requests)

    monkeypatch.setattr(local.fleet.pipelines, "submit", submit)
    body = {"model": BASE, "input": [[5, 6]] * 2048}
    assert code(tenant.call("POST", "/v1/embeddings", json=body)) == (503, "no_pipeline")
    assert tenant.call("GET", "/v1/usage").json()["prompt_tokens"] == 2 * sum(sent)
