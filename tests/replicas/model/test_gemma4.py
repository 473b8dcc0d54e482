"""What is particular to Gemma 4: layers that share a cache, and embeddings for each layer."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorafleet.registry import limits
from lorafleet.registry.errors import SetupError
from lorafleet.registry.planning.report import report
from support import oracle
from support.models import VOCAB, deploy, prompt
from support.pipeline import Pipeline
from support.plans import assert_refused, packed, plan_of, warnings_of

TABLE = "embed_tokens_per_layer"


@pytest.fixture(scope="module")
def base(model):
    return model("gemma4-text")


def with_factors_on(folder, path):
    factors = {"A": torch.randn(4, 64), "B": torch.randn(32, 4)}
    added = {f"base_model.model.{path}.lora_{name}.weight": f for name, f in factors.items()}
    return oracle.edit_tensors(folder, lambda tensors: tensors | added)


def test_cut_between_layers_that_share_a_cache_stops_the_start(base):
    with pytest.raises(SetupError, match=r"Layers 4 to 7 share .*-size 3 .* can be 1, 2\.$"):
        deploy(base, stages=3)


def test_checkpoint_may_hold_k_and_v_for_layers_that_share_them(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    unread = {f"model.layers.7.self_attn.{n}.weight": torch.ones(2) for n in ("k_proj", "k_norm")}
    save_file(load_file(base / "model.safetensors") | unread, folder / "model.safetensors")
    assert deploy(folder).base_identity == deploy(base).base_identity


def test_factors_on_a_k_that_is_never_computed_are_skipped_with_the_reason(base, adapter):
    """Earlier transformers built those modules, so PEFT saved factors for them."""
    deployment, folder, path = deploy(base), adapter(base), "model.layers.6.self_attn.v_proj"
    before = packed(folder, deployment)
    plan = plan_of(with_factors_on(folder, path), deployment)
    assert "v_proj (layer 6)" in warnings_of(plan)["modules_not_used"]
    shown = report(plan, deployment, "a")
    assert shown["skipped"] == [{"module": path, "reason": "shared_kv"}]
    assert shown["coverage"] == "full" and packed(folder, deployment) == before

    oracle.edit_tensors(folder, lambda tensors: {k: t for k, t in tensors.items() if path in k})
    assert_refused(plan_of(folder, deployment), "applies_nowhere", "are never computed")


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": [TABLE], "use_dora": True},
        {"trainable_token_indices": {TABLE: prompt(9)}, "strength": 0.5},
    ],
)
def test_table_of_per_layer_inputs_takes_dora_and_trained_tokens(base, adapter, options):
    folder = adapter(base, **options)
    with Pipeline(deploy(base, stages=2)) as pipeline:
        answer = pipeline.ask(prompt(20), pipeline.add(folder))
    peft = oracle.load_oracle(base, folder)
    oracle.assert_has_effect(peft, oracle.load_oracle(base), prompt(20))
    oracle.assert_equals_oracle(peft, prompt(20), answer.tokens, answer.logprobs)


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ({"modules_to_save": [TABLE]}, "unsupported", "a whole table of per-layer inputs"),
        ({"trainable_token_indices": {TABLE: [3, 4, 5]}}, "unsupported", "more than 2 rows"),
        ({"vocab": VOCAB + 8}, "shape_mismatch", "unused tokens"),
    ],
)
def test_what_that_table_has_no_room_for_is_refused(
    base, adapter, monkeypatch, options, code, words
):
    monkeypatch.setattr(limits, "TOKEN_ROWS", 2)
    assert_refused(plan_of(adapter(base, **options), deploy(base)), code, words)
