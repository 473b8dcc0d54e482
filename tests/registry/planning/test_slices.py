"""Qwen3.5's in_proj_qkv, as PEFT trains it in one piece and as Tinker trains it in three."""

import json

import pytest
import torch
from safetensors.torch import save_file

from support import oracle
from support.models import deploy, prompt
from support.pipeline import Pipeline
from support.plans import assert_refused, plan_of

ROWS = {"in_proj_q": slice(0, 24), "in_proj_k": slice(24, 48), "in_proj_v": slice(48, 128)}


def separate_factors(base, folder, rank, rows=ROWS):
    """Returns an adapter under Tinker's keys, and the model with it merged in."""
    merged, tensors = oracle.load_base(base), {}
    torch.manual_seed(0)
    for layer in (0, 3):
        weight = merged.get_decoder().layers[layer].linear_attn.in_proj_qkv.weight.data
        for name, own in rows.items():
            a, b = torch.randn(rank, 64) * 0.1, torch.randn(len(weight[own]), rank) * 0.1
            weight[own] += 6 / rank * b @ a
            key = f"base_model.model.model.layers.{layer}.linear_attn.{name}"
            tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 6, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder, merged


def test_separate_factors_are_served_at_their_own_rank_inside_the_vision_model(model, tmp_path):
    base, tokens = model("qwen3_5"), prompt(20)
    folder, merged = separate_factors(base, tmp_path, rank=8)
    oracle.assert_has_effect(merged, oracle.load_oracle(base), tokens)
    with Pipeline(deploy(base, max_rank=8)) as pipeline:
        answer = pipeline.ask(tokens, pipeline.add(folder), max_tokens=2)
    oracle.assert_equals_oracle(merged, tokens, answer.tokens, answer.logprobs)


def test_one_module_is_reported_as_its_three_sites(model, adapter):
    base = model("qwen3_5-text")
    folder = adapter(base, target_modules=["in_proj_qkv"], layers_to_transform=[1])
    paths = [f"model.layers.1.linear_attn.{name}" for name in ROWS]
    plan = plan_of(folder, deploy(base, targets=("in_proj_qkv",)))
    assert [module.path for module in plan.applied] == paths and not plan.warnings
    assert plan_of(folder, deploy(base, targets=("in_proj_q",))).lost == paths[1:]
    oracle.edit_config(folder, layers_to_transform=[0, 1])
    assert [notice.code for notice in plan_of(folder, deploy(base)).warnings] == ["missing_tensors"]


def test_both_layouts_in_one_file_are_refused(model, tmp_path):
    base = model("qwen3_5-text")
    folder, _ = separate_factors(base, tmp_path, 2, ROWS | {"in_proj_qkv": slice(0, 128)})
    assert_refused(plan_of(folder, deploy(base)), "invalid_adapter", "in the file twice")


@pytest.mark.parametrize("name", ["dt_bias", "conv1d.weight"])
def test_trained_constant_of_a_delta_net_is_refused_by_name(model, adapter, name):
    base, key = model("qwen3_5-text"), f"base_model.model.model.layers.0.linear_attn.{name}"
    folder = oracle.edit_tensors(adapter(base), lambda tensors: tensors | {key: torch.ones(4)})
    assert_refused(plan_of(folder, deploy(base)), "unknown_module", "Train with it frozen")
