"""/v1/embeddings, through the openai package, against sentence-transformers."""

import base64
import json

import numpy as np
import pytest
import torch
from peft import LoraConfig
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

from lorafleet.cluster.client import Client
from support import oracle
from support.cluster import BASE, eventually
from support.jobs import EMBEDDER
from support.local_router import local_router
from support.loop import tenant_on
from support.models import prompt, tokenizer
from support.tenants import code

TEXTS = ["the user asks", " Many Tenants share one base model. " * 6, "é ✓\n", "Z"]
PROMPTS = {"query": "the query: ", "document": "a "}


@pytest.fixture(scope="module")
def base(model):
    return model("qwen3")


@pytest.fixture(scope="module")
def local(base, tmp_path_factory):
    with local_router(base, tmp_path_factory.mktemp("state")) as running:
        yield running


@pytest.fixture
def tenant(local):
    own = tenant_on(local)
    own.client = Client(own.url, own.key)
    return own


def save_embedder(base, folder, mode="lasttoken", chat=False, last=(), edit=None, **options):
    """Has sentence-transformers save an adapter, and returns that as it loads it again."""
    first = modules.Transformer(str(base))
    if not chat:
        del first.modality_config["message"]
    pooling = modules.Pooling(64, mode, options.pop("include_prompt", True))
    model = SentenceTransformer(modules=[first, pooling, *last], device="cpu", **options)
    torch.manual_seed(0)
    model.add_adapter(
        LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **EMBEDDER)
    )
    if edit:
        edit(model)
    model.save_pretrained(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")


def embed(tenant, model, texts, **options):
    answer = tenant.openai.embeddings.create(model=model, input=texts, **options)
    assert [entry.index for entry in answer.data] == list(range(len(answer.data)))
    return np.array([entry.embedding for entry in answer.data])


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=oracle.TOLERANCE, rtol=0)


def _append_eos(model):
    ending = processors.TemplateProcessing("$A <|im_end|>", special_tokens=[("<|im_end|>", 2)])
    model.tokenizer.backend_tokenizer.post_processor = ending


def _shorten(model):
    _append_eos(model)
    model.max_seq_length = 24


_ASKED = {"prompts": PROMPTS, "default_prompt_name": "query"}
SAVED = {
    "last token": {},
    "mean, normalised": {"mode": "mean", "last": [modules.Normalize()]},
    "through the chat template": {"chat": True, "mode": "mean"},
    "a prompt as the system's message": {"chat": True} | _ASKED,
    "a prompt outside the mean": {"mode": "mean", "include_prompt": False} | _ASKED,
    "that, with an end token": {"mode": "mean", "include_prompt": False, "edit": _append_eos}
    | _ASKED,
    "cut short, before its end token": {"edit": _shorten},
    "cut short, inside the template": {"edit": _shorten, "chat": True},
    "fewer dimensions": {"truncate_dim": 20, "last": [modules.Normalize()]},
}


@pytest.mark.parametrize("name", SAVED)
def test_embeddings_equal_those_of_sentence_transformers(tenant, base, tmp_path, name):
    theirs = save_embedder(base, tmp_path, **SAVED[name])
    report = tenant.client.push("e", tmp_path)
    assert (report.task, report.coverage, report.warnings, report.renamed) == (
        "embed",
        "full",
        [],
        [],
    )
    assert_close(embed(tenant, "e", TEXTS), theirs.encode(TEXTS))
    if "prompts" in SAVED[name]:
        named = {"prompt_name": "document"}
        assert_close(embed(tenant, "e", TEXTS, extra_body=named), theirs.encode(TEXTS, **named))
    answer = tenant.call("POST", "/v1/embeddings", json={"model": "e", "input": TEXTS})
    assert answer.headers.get("X-Lorafleet-Truncated") == ("1" if "short" in name else None)
    theirs.disable_adapters()
    assert np.abs(embed(tenant, "e", TEXTS) - theirs.encode(TEXTS)).max() > 0.02


def test_a_cut_text_keeps_none_of_its_own_end(tenant, base, tmp_path):
    theirs = save_embedder(base, tmp_path, edit=_shorten, **_ASKED)
    tenant.client.push("e", tmp_path)
    texts = [f"{TEXTS[1]}{ending}" for ending in ("", PROMPTS["query"], "\n")]
    assert_close(embed(tenant, "e", texts), theirs.encode(texts))


def test_a_conversation_is_read_as_sentence_transformers_reads_it(tenant, base, tmp_path):
    def edit(model):
        model.max_seq_length = 60
        model[0].processing_kwargs.update(chat_template={"add_generation_prompt": True})

    theirs = save_embedder(base, tmp_path, "mean", chat=True, edit=edit, **_ASKED)
    tenant.client.push("e", tmp_path)
    for texts, named in ((TEXTS[:1], {}), (TEXTS[:2], {"prompt_name": "document"})):
        turns = zip(("user", "assistant"), texts, strict=False)
        chat = [{"role": role, "content": text} for role, text in turns]
        answer = tenant.call(
            "POST", "/v1/embeddings", json={"model": "e", "messages": chat} | named
        )
        assert_close([answer.json()["data"][0]["embedding"]], theirs.encode([chat], **named))
    assert answer.headers["X-Lorafleet-Truncated"] == "1"


def test_the_files_of_earlier_versions_give_the_same(tenant, base, tmp_path):
    save_embedder(base, tmp_path, "mean")
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}
    for name, document in {
        "1_Pooling/config.json": {"word_embedding_dimension": 64} | switches,
        "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": True},
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling")])
        ],
    }.items():
        (tmp_path / name).write_text(json.dumps(document))
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    for path in tmp_path.rglob("*.json"):  # as an editor on Windows leaves them
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    tenant.client.push("e", tmp_path)
    assert_close(embed(tenant, "e", TEXTS), expected)


def test_pooling_is_part_of_a_version_and_comes_back_with_it(tenant, base, tmp_path):
    theirs = save_embedder(base, tmp_path / "mean", "mean")
    save_embedder(base, tmp_path / "last")
    first, second = (tenant.client.push("e", tmp_path / name) for name in ("mean", "last"))
    assert second.created and first.digest != second.digest
    tenant.client.pull("e@1", tmp_path / "back")
    assert tenant.client.push("again", tmp_path / "back").digest == first.digest
    assert_close(SentenceTransformer(str(tmp_path / "back")).encode(TEXTS), theirs.encode(TEXTS))
    lacking = tenant.put("flat", tmp_path / "mean")  # only the folder's own files
    assert code(lacking) == (422, "invalid_adapter") and "1_Pooling/config.json" in lacking.text


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"mode": "cls"}, "cls"),
        ({"mode": ("mean", "max")}, "max"),
        ({"last": [modules.Dense(64, 8)]}, "Dense"),
        ({"edit": lambda m: m[0].processing_kwargs.update(text={"max_length": 9})}, "processing"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(tenant, base, tmp_path, options, word):
    save_embedder(base, tmp_path, **options)
    with pytest.raises(Exception, match=word) as refused:
        tenant.client.push("e", tmp_path)
    assert refused.value.body["error"]["code"] == "unsupported"


def test_the_base_and_a_plain_peft_embedder_give_the_last_state_normalised(tenant, base, adapter):
    folder, ids = adapter(base, **EMBEDDER), [tokenizer().encode(text) for text in TEXTS]
    tenant.add("e", folder)
    for name, own in ((BASE, None), ("e", folder)):
        peft = oracle.load_oracle(base, own, **EMBEDDER)
        states = torch.stack([oracle.pooled(peft, tokens) for tokens in ids])
        unit, short = (torch.nn.functional.normalize(states[:, :n]) for n in (64, 10))
        assert_close(embed(tenant, name, TEXTS), unit)
        assert_close(embed(tenant, name, ids, encoding_format="float"), unit)
        assert_close(embed(tenant, name, ids[0]), unit[:1])
        assert_close(embed(tenant, name, TEXTS, dimensions=10), short)
        [encoded] = embed(tenant, name, TEXTS[0], encoding_format="base64")
        assert_close(np.frombuffer(base64.b64decode(encoded), "<f4"), unit[0])


def test_an_adapter_that_was_trained_with_the_head_on_still_generates(tenant, base, adapter):
    folder = oracle.edit_config(adapter(base), **EMBEDDER)
    assert tenant.add("both", folder)["task"] == "embed"
    peft = oracle.load_oracle(base, folder)
    oracle.assert_equals_oracle(peft, prompt(9), *tenant.score("both", prompt(9)))
    state = oracle.pooled(peft.base_model.model.model, prompt(9))
    assert_close(embed(tenant, "both", prompt(9))[0], state / state.norm())


def test_the_most_inputs_come_back_in_order_and_are_billed_once(tenant):
    inputs = [[5 + i % 300, 7] for i in range(2048)]
    found = embed(tenant, BASE, inputs)
    assert_close(found[300:], found[:-300])
    assert np.abs(found[0] - found[1]).max() > 0.01
    (day,) = eventually(lambda: tenant.call("GET", "/v1/usage").json()["data"])
    assert (day["requests"], day["prompt_tokens"], day["completion_tokens"]) == (1, 4096, 0)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": []}, "empty"),
        ({"input": ["a", ""]}, "input[1]: The prompt is empty"),
        ({}, "either input or messages"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": [999]}, "token 999"),
        ({"input": [[5], [5] * 513]}, "input[1]: This model's maximum context length is 512"),
        ({"input": "a " * 50_000}, "512"),
        ({"input": "a", "dimensions": 65}, "at most 64"),
        ({"input": "a", "prompt_name": "query"}, "prompt_name"),
        ({"input": "a", "temperature": 0}, "temperature"),
    ],
)
def test_bad_input_is_a_400_that_names_its_cause(tenant, body, cause):
    answer = tenant.call("POST", "/v1/embeddings", json={"model": BASE} | body)
    assert answer.status_code == 400 and cause in answer.json()["error"]["message"], answer.text


def test_a_text_is_cut_only_when_asked_and_keeps_its_start(tenant):
    tokens = prompt(600)
    for asked, kept in ((-1, 512), (30, 30)):
        cut = embed(tenant, BASE, tokens, extra_body={"truncate_prompt_tokens": asked})
        assert_close(cut, embed(tenant, BASE, tokens[:kept]))
