"""Adapters as other trainers save them act as PEFT's do, and each fault names its own cause."""

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file

from lorafleet.registry import limits
from support.models import LAYERS, deploy
from support.oracle import edit_config, edit_tensors
from support.plans import assert_refused, packed, plan_of, warnings_of

PREFIX = "base_model.model."
Q = f"{PREFIX}model.layers.0.self_attn.q_proj"


def rename(folder, old, new):
    return edit_tensors(folder, lambda ts: {k.replace(old, new, 1): t for k, t in ts.items()})


def shard(folder, suffix="safetensors", size=6000):
    whole = folder / "adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(whole).items()}
    whole.unlink()
    save_torch_state_dict(
        tensors,
        folder,
        filename_pattern=f"adapter_model{{suffix}}.{suffix}",
        max_shard_size=size,
        safe_serialization=suffix == "safetensors",
    )
    return sorted(folder.glob("adapter_model-*"))


@pytest.mark.parametrize(
    "config",
    [
        {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True},
        {"peft_type": "lora"},
        {"peft_type": "PeftType.LORA"},
    ],
)
def test_config_of_another_trainer(deployment, plain, config):
    original = packed(plain, deployment)
    assert packed(edit_config(plain, **config), deployment) == original


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_shards_act_as_the_whole_with_or_without_their_index(deployment, plain, suffix):
    original = packed(plain, deployment)
    assert len(shard(plain, suffix)) == 3
    plan = plan_of(plain, deployment)
    assert (packed(plain, deployment), warnings_of(plan)) == (original, {})
    (plain / f"adapter_model.{suffix}.index.json").unlink()
    assert plan_of(plain, deployment).digest == plan.digest


def test_faults_of_shards_are_named(deployment, plain, monkeypatch):
    first, second, _ = shard(plain)
    second.unlink()
    assert_refused(plan_of(plain, deployment), "invalid_adapter", "3 shards", "missing: 2.")
    second.write_bytes(first.read_bytes()[:-9])
    assert_refused(plan_of(plain, deployment), "invalid_adapter", second.name, "cut short")
    second.write_bytes(first.read_bytes())
    assert_refused(plan_of(plain, deployment), "invalid_adapter", "in an earlier shard")
    (plain / "adapter_model-00001-of-00002.safetensors").write_bytes(first.read_bytes())
    assert_refused(plan_of(plain, deployment), "invalid_adapter", "more than one save")
    monkeypatch.setattr(limits, "SHARDS", 2)
    assert_refused(plan_of(plain, deployment), "too_large", "2 shards")


def test_weights_under_another_name_are_pointed_out(deployment, plain):
    (plain / "adapter_model.safetensors").rename(plain / "lora.safetensors")
    assert_refused(plan_of(plain, deployment), "invalid_adapter", "'lora.safetensors'", "rename")


@pytest.mark.parametrize(
    "prefix",
    [PREFIX * 2, PREFIX * 3, f"module.{PREFIX}", f"{PREFIX}module.", "module._orig_mod.module."],
)
@pytest.mark.parametrize(
    "targets", [["q_proj", "v_proj"], r"model\.layers\.\d\.self_attn\.[qv]_proj"]
)
def test_prefix_of_a_wrapped_model_is_a_rename(base, deployment, adapter, prefix, targets):
    folder = adapter(base, target_modules=targets, alpha_pattern={r"^model\.layers\.1.*": 3})
    original = packed(folder, deployment)
    assert packed(rename(folder, PREFIX, prefix), deployment) == original
    renamed = plan_of(folder, deployment).renamed
    assert len(renamed) == 4 * LAYERS
    assert all(saved == today.replace(PREFIX, prefix) for saved, today in renamed.items())


@pytest.mark.parametrize("name", ["llama", "llama-tied"])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "unembed_tokens"], None])
def test_tinkers_name_for_the_head_is_a_rename(model, adapter, name, targets):
    deployment = deploy(model(name))
    options = {"target_modules": ["q_proj", "lm_head"], "alpha_pattern": {"lm_head": 3}}
    folder = adapter(model(name), save_embedding_layers=False, **options)
    original = packed(folder, deployment)
    edit_config(folder, target_modules=targets or options["target_modules"])
    assert packed(rename(folder, "lm_head", "model.unembed_tokens"), deployment) == original
    assert plan_of(folder, deployment).renamed == {
        f"{PREFIX}model.unembed_tokens.{end}": f"{PREFIX}lm_head.{end}"
        for end in ("lora_A.weight", "lora_B.weight")
    }


def _scaled(**factors):
    def change(tensors):
        return {key: t * factors.get(key.split(".")[-2], 1) for key, t in tensors.items()}

    return lambda folder: edit_tensors(folder, change)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: edit_config(folder, lora_alpha=0), "lora_alpha is 0"),
        (lambda folder: edit_config(folder, alpha_pattern={".*": 0}), "alpha_pattern"),
        (_scaled(lora_B=0), "saved before training"),
        (_scaled(lora_A=0), "Every lora_A is zero"),
        (_scaled(lora_A=0, lora_B=0), "Both factors"),
        (_scaled(lora_B=1e-9), "rounds to zero in float16"),
    ],
)
def test_each_cause_of_no_effect_is_named(base, plain, spoil, cause):
    plan = plan_of(spoil(plain), deploy(base, "float16"))
    assert plan.verdict(strict=False) is None
    message = plan.verdict(strict=True).message
    assert cause in message
    assert ("before training" in message) == ("before training" in cause)


def test_alpha_of_zero_is_named_where_a_saved_module_still_has_an_effect(base, deployment, adapter):
    folder = edit_config(adapter(base, modules_to_save=["model.norm"]), lora_alpha=0)
    assert "lora_alpha is 0" in warnings_of(plan_of(folder, deployment))["zero_alpha"]


@pytest.mark.parametrize(
    ("key", "cause", "other_base"),
    [
        (f"{Q}.lora_A.policy.weight", "an adapter's name", False),
        (f"{Q}.lora_down.weight", "another library", False),
        (f"{Q}.base_layer.weight.absmax", "quantised", False),
        (f"{Q}.lora_embedding_A", "of this kind", False),
        ("v_head.summary.weight", "value head", False),
        ("step", "no tensor of a LoRA", False),
        (f"{PREFIX}layers.0.self_attn.q_proj.lora_A.weight", "without its head", False),
        (f"{PREFIX}model.layers.0.self_attn.qkv_proj.lora_A.weight", "fused", False),
        (f"{PREFIX}model.layers.0.mlp.experts.w1.lora_A.weight", "Tinker", False),
        (f"{PREFIX}model.layers.9.self_attn.q_proj.lora_A.weight", "layer 9", True),
        (f"{PREFIX}visual.blocks.0.attn.qkv.lora_A.weight", "vision tower", True),
        (f"{PREFIX}transformer.h.0.attn.c_attn.lora_A.weight", "names no module", True),
    ],
)
def test_each_cause_of_an_unknown_module_is_named(deployment, plain, key, cause, other_base):
    plan = plan_of(edit_tensors(plain, lambda ts: ts | {key: torch.ones(4, 64)}), deployment)
    assert_refused(plan, "unknown_module", key, cause)
    assert ("another base" in plan.refused.message) == other_base


@pytest.mark.parametrize(
    ("shape", "cause"),
    [((8, 64), "Its rank is 8"), ((64, 4), "transposed"), ((4, 96), "base model")],
)
def test_each_cause_of_a_wrong_shape_is_named(deployment, plain, shape, cause):
    edit_tensors(plain, lambda tensors: tensors | {f"{Q}.lora_A.weight": torch.ones(shape)})
    assert_refused(plan_of(plain, deployment), "shape_mismatch", cause)
