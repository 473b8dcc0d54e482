"""Each verdict, and the order in which they win."""

import json
import shutil

import pytest
import torch

from lorafleet.registry import limits
from lorafleet.registry.planning.report import report
from support.models import LAYERS, VOCAB, deploy
from support.oracle import edit_config, edit_tensors
from support.plans import assert_refused, plan_of

Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


def zero_b(name):
    return lambda tensors: [t.zero_() for k, t in tensors.items() if name in k and "lora_B" in k]


def test_full_coverage_counts_q_and_v_apart_and_by_stage(base, plain):
    deployment = deploy(base, stages=3, targets=("qkv_proj",))
    body = report(plan_of(plain, deployment), deployment, "name")
    assert (body["coverage"], body["wrapped_modules"], body["warnings"]) == ("full", 2 * LAYERS, [])
    assert [stage["wrapped_modules"] for stage in body["stages"]] == [4, 2, 2]


def test_adapter_outside_the_targets_applies_nowhere(base, adapter):
    plan = plan_of(adapter(base, target_modules=["down_proj"]), deploy(base, targets=("qkv_proj",)))
    assert_refused(plan, "applies_nowhere", "down_proj (layers 0-3)", "k_proj")


def test_file_without_tensors_applies_nowhere(deployment, plain):
    assert_refused(plan_of(edit_tensors(plain, lambda _: {}), deployment), "applies_nowhere")


def test_applies_nowhere_when_all_that_has_an_effect_is_outside(base, plain):
    plan = plan_of(edit_tensors(plain, zero_b("q_proj")), deploy(base, targets=("q_proj",)))
    assert_refused(plan, "applies_nowhere", "It changes v_proj")


def test_partial_coverage_lists_each_module_and_is_refused_when_strict(base, plain):
    deployment = deploy(base, targets=("q_proj", "layers.1-3.self_attn.v_proj"))
    plan = plan_of(plain, deployment)
    body = report(plan, deployment, "name")
    assert body["coverage"] == "partial"
    assert body["skipped"] == [
        {"module": "model.layers.0.self_attn.v_proj", "reason": "not_in_target_modules"}
    ]
    assert [warning["code"] for warning in body["warnings"]] == ["partial_coverage"]
    assert plan.verdict(strict=False) is None
    assert plan.verdict(strict=True).code == "partial_coverage"


def test_skipping_only_untrained_modules_keeps_full_coverage(base, plain):
    deployment = deploy(base, targets=("q_proj",))
    plan = plan_of(edit_tensors(plain, zero_b("v_proj")), deployment)
    body = report(plan, deployment, "name")
    assert (body["coverage"], len(body["skipped"])) == ("full", LAYERS)
    assert plan.verdict(strict=True) is None


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True, "target_modules": ["q_proj", "embed_tokens"]},
        {"bias": "all", "lora_bias": True},
        {"modules_to_save": ["norm", "lm_head"], "trainable_token_indices": [4, 5]},
    ],
)
def test_untrained_adapter_has_no_effect(base, deployment, adapter, options):
    plan = plan_of(adapter(base, strength=0, **options), deployment)
    assert plan.verdict(strict=False) is None
    assert plan.verdict(strict=True).code == "no_effect"
    assert [warning["code"] for warning in report(plan, deployment, "n")["warnings"]] == [
        "no_effect"
    ]


def test_replaced_norm_counts_and_must_be_named_by_an_explicit_list(base, adapter):
    folder = adapter(base, modules_to_save=["model.norm"])
    assert plan_of(folder, deploy(base, targets=("qkv_proj",))).lost == ["model.norm"]
    assert (
        len(plan_of(folder, deploy(base, targets=("qkv_proj", "norm"))).applied) == 2 * LAYERS + 1
    )


@pytest.mark.parametrize("wrong", ["mlp.q_proj", "attention.q_proj", "self_attn.xq_proj"])
def test_good_pair_under_a_wrong_parent_is_refused_by_its_key(deployment, plain, wrong):
    edit_tensors(
        plain, lambda ts: {k.replace("0.self_attn.q_proj", f"0.{wrong}"): t for k, t in ts.items()}
    )
    assert_refused(plan_of(plain, deployment), "unknown_module", f"layers.0.{wrong}.lora_A.weight")


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": "q_proj|v_proj"},
        {"layers_to_transform": 0},
        {"layers_to_transform": [0, 1, 2, 3], "layers_pattern": "blocks"},
        {"exclude_modules": ["layers.2.self_attn.v_proj"]},
    ],
)
def test_tensor_that_peft_would_drop_is_refused(deployment, plain, config):
    assert_refused(
        plan_of(edit_config(plain, **config), deployment), "unknown_module", "would drop"
    )


@pytest.mark.parametrize(
    ("key", "shape"),
    [
        (f"{Q}.lora_magnitude_vector", [64]),
        (f"{Q}.lora_B.bias", [64]),
        (f"{Q}.base_layer.bias", [64]),
        (f"{Q}.lora_embedding_A", [4, 64]),
        (f"{Q}.lora_A.other_name.weight", [4, 64]),
        ("base_model.model.model.norm.weight", [64]),
        ("base_model.model.model.layers.9.self_attn.q_proj.lora_A.weight", [4, 64]),
        ("step", [1]),
    ],
)
def test_no_stray_tensor_is_dropped(deployment, plain, key, shape):
    edit_tensors(plain, lambda tensors: tensors | {key: torch.ones(shape)})
    assert_refused(plan_of(plain, deployment), "unknown_module", key)


def test_shapes_must_fit_the_model_and_the_config(model, deployment, plain):
    assert_refused(plan_of(plain, deploy(model("qwen3"))), "shape_mismatch", "[128, 4]")
    assert_refused(plan_of(edit_config(plain, r=8), deployment), "shape_mismatch", "[8, 64]")


def test_first_matching_pattern_in_file_order_wins_and_changes_the_digest(deployment, plain):
    first = plan_of(
        edit_config(plain, rank_pattern={"v_proj": 4, ".*_proj": 4, "q_proj": 9}), deployment
    )
    assert first.refused is None
    second = plan_of(
        edit_config(plain, rank_pattern={"q_proj": 9, "v_proj": 4, ".*_proj": 4}), deployment
    )
    assert_refused(second, "shape_mismatch", "[9, 64]")
    assert first.digest != second.digest


def test_rank_limit(base, plain):
    assert plan_of(plain, deploy(base, max_rank=4)).refused is None
    assert_refused(plan_of(plain, deploy(base, max_rank=3)), "rank_too_high", "rank 4", "up to 3")


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_is_refused_even_in_a_skipped_module(base, plain, value):
    edit_tensors(plain, lambda tensors: tensors[A][1, 2].fill_(value))
    assert_refused(plan_of(plain, deploy(base, targets=("v_proj",))), "non_finite", A)


def test_overflow_in_the_serving_dtype_is_non_finite(base, plain):
    edit_tensors(plain, lambda tensors: tensors[B][0, 0].fill_(40_000))  # and the scale is 2
    assert plan_of(plain, deploy(base, "bfloat16")).refused is None
    assert_refused(plan_of(plain, deploy(base, "float16")), "non_finite", B, "float16")


@pytest.mark.parametrize(
    ("config", "word"),
    [
        *(
            ({"init_lora_weights": init}, init)
            for init in ("loftq", "corda", "astra", "lora_ga", "new")
        ),
        ({"init_lora_weights": "pissa_niter_4"}, "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "olora"}, "path_initial_model_for_weight_conversion"),
        ({"kasa_config": {"beta": 1}}, "KaSA"),
        ({"alora_invocation_tokens": [5, 6], "task_type": None}, "trigger"),
        ({"layer_replication": [[0, 2], [1, 4]]}, "adds layers"),
        ({"arrow_config": {"top_k": 3}}, "Arrow"),
        ({"use_bdlora": {"nblocks": 2}}, "block-diagonal"),
        ({"task_type": "SEQ_CLS"}, "classifier"),
        ({"peft_type": "ADALORA"}, "ADALORA"),
        ({"alpha": 32}, "If lora_alpha was meant"),
        ({"mystery": 0}, "mystery"),
    ],
)
def test_option_that_cannot_be_served_exactly_is_unsupported(deployment, plain, config, word):
    assert_refused(plan_of(edit_config(plain, **config), deployment), "unsupported", word)


def test_mlx_is_named(deployment, plain):
    (plain / "adapter_model.safetensors").rename(plain / "adapters.safetensors")
    (plain / "adapter_config.json").write_text(json.dumps({"lora_parameters": {"rank": 4}}))
    assert_refused(plan_of(plain, deployment), "unsupported", "MLX")


def test_classifier_head_and_saved_projection_are_unsupported(base, deployment, plain, adapter):
    edit_tensors(
        plain, lambda tensors: tensors | {"base_model.model.score.weight": torch.ones(2, 64)}
    )
    assert_refused(plan_of(plain, deployment), "unsupported", "classifier")
    assert_refused(
        plan_of(adapter(base, modules_to_save=["o_proj"]), deployment),
        "unsupported",
        "whole projection",
    )


def test_saved_head_needs_a_saved_module_slot(base, adapter):
    folder = adapter(base, modules_to_save=["lm_head"])
    assert_refused(
        plan_of(folder, deploy(base, saved_module_slots=0)), "unsupported", "--saved-module-slots"
    )


def test_vocabulary_must_fit(base, adapter):
    grown = adapter(base, vocab=VOCAB + 9)
    assert plan_of(grown, deploy(base, extra_vocab=9)).vocab == VOCAB + 9
    assert_refused(
        plan_of(grown, deploy(base, extra_vocab=8)), "shape_mismatch", "--lora-extra-vocab-size"
    )
    assert_refused(
        plan_of(grown, deploy(base, targets=("q_proj", "lm_head"))),
        "shape_mismatch",
        "embed_tokens",
    )
    edit_tensors(grown, lambda tensors: {k: t for k, t in tensors.items() if "lm_head" not in k})
    assert_refused(plan_of(grown, deploy(base)), "shape_mismatch", "save_embedding_layers")


@pytest.mark.parametrize(
    ("name", "content", "word"),
    [
        ("adapter_model.safetensors", None, "There is no adapter_model"),
        ("adapter_model.safetensors", b"", "is empty"),
        ("adapter_model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("adapter_model.safetensors", slice(-10), "cut short"),
        ("adapter_config.json", None, "There is no adapter_config.json"),
        ("adapter_config.json", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("adapter_config.json", slice(-10), "not valid JSON"),
        ("adapter_config.json", b'{"peft_type": "LORA", "r": 4, "r": 8}', "twice"),
        ("adapter_config.json", b'{"peft_type": "LORA", "r": "4"}', "r = '4'"),
        ("adapter_config.json", b'{"peft_type": "LORA", "target_modules": "(q"}', "no regex"),
        ("adapter_config.json", b"[]", "JSON object"),
        ("adapter_config.json", b'{"r": 4, "alpha": 16}', "'alpha' = 16"),
    ],
)
def test_broken_file_is_invalid_and_the_cause_is_named(deployment, plain, name, content, word):
    original = (plain / name).read_bytes()
    (plain / name).unlink()
    if content is not None:
        (plain / name).write_bytes(original[content] if isinstance(content, slice) else content)
    assert_refused(plan_of(plain, deployment), "invalid_adapter", word)


def test_half_a_pair_is_invalid(deployment, plain):
    assert_refused(
        plan_of(edit_tensors(plain, lambda ts: ts.pop(B)), deployment),
        "invalid_adapter",
        "lacks lora_B",
    )


def test_merged_model_is_named(base, deployment, plain):
    assert_refused(plan_of(base, deployment), "invalid_adapter", "merged")
    shutil.copy(base / "model.safetensors", plain / "adapter_model.safetensors")
    assert_refused(plan_of(plain, deployment), "invalid_adapter", "merged")


@pytest.mark.parametrize("shard", [lambda t: t.new_empty(0), lambda t: t.flatten()[:100].clone()])
def test_ungathered_shards_are_named(deployment, plain, shard):
    edit_tensors(plain, lambda tensors: {key: shard(t) for key, t in tensors.items()})
    assert_refused(plan_of(plain, deployment), "invalid_adapter", "ZeRO or FSDP")


def test_limits_of_config_size_nesting_and_regex_time(deployment, plain, monkeypatch):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.2)
    slow = edit_config(plain, rank_pattern={r"(?:(.|..|.?)+\3?)+(?<=\d{3})": 4})
    assert_refused(plan_of(slow, deployment), "too_large", "patterns take")
    nested = edit_config(plain, auto_mapping=json.loads("[" * 20 + "]" * 20))
    assert_refused(plan_of(nested, deployment), "too_large", "nests")
    long = edit_config(plain, auto_mapping="x" * limits.CONFIG_BYTES)
    assert_refused(plan_of(long, deployment), "too_large", "bytes")


def test_where_several_fit_the_earlier_code_wins(base, plain):
    steps = [
        ("applies_nowhere", 64, lambda: None),
        ("non_finite", 64, lambda: edit_tensors(plain, lambda ts: ts[A].fill_(torch.nan))),
        ("rank_too_high", 2, lambda: None),
        ("shape_mismatch", 2, lambda: edit_tensors(plain, lambda ts: ts | {B: torch.ones(9, 4)})),
        ("unknown_module", 2, lambda: edit_tensors(plain, lambda ts: ts | {"x": torch.ones(1)})),
        ("unsupported", 2, lambda: edit_config(plain, init_lora_weights="pissa")),
        ("invalid_adapter", 2, lambda: (plain / "adapter_model.safetensors").write_bytes(b"")),
        ("too_large", 2, lambda: (plain / "chat_template.jinja").write_text("x" * (1 << 20))),
    ]
    for code, max_rank, spoil in steps:
        spoil()
        assert_refused(plan_of(plain, deploy(base, targets=("o_proj",), max_rank=max_rank)), code)
