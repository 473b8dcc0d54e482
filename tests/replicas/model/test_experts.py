"""Adapters on experts in both saved layouts, and on latent attention in its other forms."""

import json

import pytest
import torch
from safetensors.torch import save_file

from support import oracle
from support.models import LAYERS, deploy, prompt
from support.pipeline import Pipeline
from support.plans import assert_refused, plan_of

PROMPT = prompt(40)
FUSED = {
    "target_modules": ["o_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
OLD_NAMES = {
    "qwen3-moe": ("mlp", ["gate_proj", "up_proj", "down_proj"]),
    "deepseek-v3": ("mlp", ["gate_proj", "up_proj", "down_proj"]),
    "mixtral": ("block_sparse_moe", ["w1", "w3", "w2"]),
}


def check(pipeline, folder, expected, base):
    oracle.assert_has_effect(expected, oracle.load_oracle(base), PROMPT)
    answer = pipeline.ask(PROMPT, pipeline.add(folder))
    oracle.assert_equals_oracle(expected, PROMPT, answer.tokens, answer.logprobs)


def per_expert(base, name, folder, chosen, router=False):
    """An adapter as transformers 4 had it, and the model with it merged in by hand.

    `chosen` maps an expert and a projection (0 gate, 1 up, 2 down) to a rank. It is rsLoRA.
    """
    (block, names), merged, modules = OLD_NAMES[name], oracle.load_base(base), {}
    for layer in (2, 3):
        mlp, at = merged.model.layers[layer].mlp, f"model.layers.{layer}.{block}"
        weights = [*mlp.experts.gate_up_proj.data.chunk(2, 1), mlp.experts.down_proj.data]
        for (e, i), rank in chosen.items():
            modules[f"{at}.experts.{e}.{names[i]}"] = weights[i][e], rank
        if router:
            modules[f"{at}.gate"] = mlp.gate.weight.data, 3
    return merge_and_save(modules, [*names, "gate"], folder), merged


def merge_and_save(modules, targets, folder):
    """Draws factors for each module's weight and rank, adds them to the weight, and saves them."""
    torch.manual_seed(0)
    tensors, ranks = {}, {module: rank for module, (_, rank) in modules.items()}
    for module, (weight, rank) in modules.items():
        a, b = torch.randn(rank, weight.shape[1]) * 0.2, torch.randn(len(weight), rank) * 0.1
        weight += 6 / rank**0.5 * b @ a
        key = f"base_model.model.{module}"
        tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "lora_alpha": 6, "use_rslora": True, "rank_pattern": ranks}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": targets}))
    return folder


def test_gpt_oss_experts_one_by_one_as_unsloth_has_them_or_with_gate_and_up_apart(model, tmp_path):
    merged, modules = oracle.load_base(base := model("gpt-oss")), {}
    for e in range(6):
        first, second = (merged.model.layers[i].mlp.experts for i in (1, 2))
        at, columns = "model.layers.{}.mlp.experts", second.gate_up_proj.data[e]
        modules[f"{at.format(1)}.gate_up_projs.{e}"] = first.gate_up_proj.data[e].T, 2 + e
        modules[f"{at.format(1)}.down_projs.{e}"] = first.down_proj.data[e].T, 3
        modules[f"{at.format(2)}.{e}.gate_proj"] = columns[:, ::2].T, 4
        modules[f"{at.format(2)}.{e}.up_proj"] = columns[:, 1::2].T, 5
    modules["model.layers.0.mlp.router.linear"] = merged.model.layers[0].mlp.router.weight.data, 2
    with Pipeline(deploy(base)) as pipeline:
        check(pipeline, merge_and_save(modules, [*modules], tmp_path / "a"), merged, base)


def test_nemotrons_experts_one_by_one_under_the_names_of_its_own_code(model, tmp_path):
    merged = oracle.load_base(base := model("nemotron-h-moe"))
    experts, names = merged.model.layers[1].mixer.experts, ["up_proj", "down_proj"]
    modules = {
        f"backbone.layers.1.mixer.experts.{e}.{name}": (getattr(experts, name).data[e], 3)
        for e in range(8)
        for name in names
    }
    with Pipeline(deploy(base)) as pipeline:
        check(pipeline, merge_and_save(modules, names, tmp_path / "a"), merged, base)


@pytest.mark.parametrize("name", OLD_NAMES)
def test_per_expert_layout_on_all_or_some_experts_or_only_gate_or_up(model, tmp_path, name):
    base, deployment = model(name), deploy(model(name), stages=2, max_rank=12)
    count = deployment.spec.traits.experts.count
    cases = [
        ({(e, i): 12 for e in range(count) for i in range(3)}, True, 6),
        ({(e, 0): 4 for e in range(count)}, False, 2),
        ({(e, 1): 3 for e in range(count)}, False, 2),
        ({(0, 0): 2, (0, 1): 7, (2, 1): 1, (1, 2): 5, (3, 2): 9}, False, 4),
    ]
    with Pipeline(deployment, max_loras=1) as pipeline:
        for i, (chosen, router, modules) in enumerate(cases):
            folder, merged = per_expert(base, name, tmp_path / str(i), chosen, router)
            assert len(plan_of(folder, deployment).applied) == modules
            check(pipeline, folder, merged, base)


@pytest.mark.parametrize("name", ["qwen3-moe", "granite"])
def test_any_rank_is_right_in_a_slot_of_64_whatever_was_there_before(model, adapter, name):
    base = model(name)
    folders = [adapter(base, **FUSED, r=rank) for rank in (64, 4, 12)]
    with Pipeline(deploy(base, max_rank=64), max_loras=1) as pipeline:
        for folder in (*folders, folders[0]):
            check(pipeline, folder, oracle.load_oracle(base, folder), base)


@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral", "deepseek-v2", "deepseek-v3"])
def test_all_linear_as_peft_converts_it(model, adapter, name):
    folder = adapter(model(name), target_modules="all-linear")
    with Pipeline(deploy(model(name), stages=2)) as pipeline:
        check(pipeline, folder, oracle.load_oracle(model(name), folder), model(name))


def test_transposed_factors_are_told_by_shape_or_else_by_version(model, adapter):
    base, rank = model("granite"), 4
    folder, deployment = adapter(base, **FUSED), deploy(base)
    peft, count = oracle.load_oracle(base, folder), deployment.spec.traits.experts.count

    def transpose(tensors):  # so that einsum("ore,eri->eio", B, A) is the same delta
        for key in [key for key in tensors if "experts" in key and "lora_A" in key]:
            a, b = (
                tensors[key].view(count, rank, -1),
                tensors[other := key.replace("lora_A", "lora_B")].view(-1, rank, count),
            )
            tensors[key], tensors[other] = (
                b.permute(2, 1, 0).flatten(0, 1).contiguous(),
                a.permute(2, 1, 0).flatten(1).contiguous(),
            )

    oracle.edit_config(oracle.edit_tensors(folder, transpose), peft_version="0.18.1")
    with Pipeline(deployment) as pipeline:
        check(pipeline, folder, peft, base)
    assert_refused(
        plan_of(oracle.edit_config(folder, peft_version=None), deployment),
        "unsupported",
        "peft_version",
    )


def test_expert_adapters_that_cannot_act_are_refused(model, adapter, tmp_path):
    base = model("qwen3-moe")
    folder, _ = per_expert(base, "qwen3-moe", tmp_path / "a", {(0, 0): 8})
    assert_refused(
        plan_of(folder, deploy(base, targets=("qkv_proj",))),
        "applies_nowhere",
        "experts.gate_up_proj",
    )
    assert plan_of(folder, deploy(base, targets=("gate_up_proj",))).is_full
    oracle.edit_tensors(
        folder, lambda ts: {key.replace("experts.0", "experts.8"): t for key, t in ts.items()}
    )
    assert_refused(plan_of(folder, deploy(base)), "unknown_module", "experts.8")
    fused = adapter(base, **FUSED)
    assert_refused(
        plan_of(oracle.edit_config(fused, target_parameters=["down_proj"]), deploy(base)),
        "unknown_module",
        "would drop",
    )


def test_overflowing_router_fails_only_its_own_request(model, adapter):
    base = model("deepseek-v3")
    bad = adapter(base, target_modules=[], target_parameters=["gate.weight", "experts.down_proj"])
    oracle.edit_tensors(bad, lambda tensors: [t.copy_(t.sign() * 1e25) for t in tensors.values()])
    with Pipeline(deploy(base), max_num_batched_tokens=200) as pipeline:
        asked = [pipeline.submit(PROMPT, ref) for ref in (pipeline.add(bad), None)]
        failed, answer = map(pipeline.answer, asked)
    assert failed.failure.code == "non_finite_logits"
    oracle.assert_equals_oracle(oracle.load_oracle(base), PROMPT, answer.tokens, answer.logprobs)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"lora_bias": True}])
def test_kv_b_proj_acts_in_prefill_and_decode_over_a_compressed_cache(model, adapter, options):
    base = model("deepseek-v3")
    folder = adapter(base, target_modules=["kv_b_proj"], r=20, **options)
    with Pipeline(deploy(base)) as pipeline:
        check(pipeline, folder, oracle.load_oracle(base, folder), base)
        caches = pipeline.engine.stage.decoder.caches
        assert [cache.shape[1:] for cache in caches.values()] == [(48 + 8,)] * LAYERS
