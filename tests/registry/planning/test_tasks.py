"""What a plan makes of classifiers, embedders, activated LoRA and mixes, and what it refuses."""

import json

import pytest
import torch
from safetensors.torch import load_file

from support import oracle
from support.jobs import CLASSIFIER, EMBEDDER, TRIGGER, save_mix
from support.models import VOCAB, deploy
from support.plans import assert_refused, plan_of, warnings_of

SCORE = "base_model.model.score"


@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM", "TaskType.SEQ_CLS"])
def test_a_saved_score_makes_a_classifier_whatever_task_type_says(
    base, deployment, adapter, task_type
):
    folder = oracle.edit_config(adapter(base, **CLASSIFIER), task_type=task_type)
    assert (plan := plan_of(folder, deployment)).tasks == ("classify",) and plan.is_full


def test_the_untrained_head_that_early_peft_saved_too_is_not_the_one_served(
    base, deployment, adapter
):
    def as_early(tensors):
        tensors[f"{SCORE}.modules_to_save.weight"] = tensors.pop(f"{SCORE}.weight")
        tensors[f"{SCORE}.original_module.weight"] = torch.ones(2, 64)

    plan = plan_of(oracle.edit_tensors(adapter(base, **CLASSIFIER), as_early), deployment)
    assert len(plan.labels) == 3 and warnings_of(plan).keys() == {"training_tensors"}


@pytest.mark.parametrize(
    ("tensors", "code", "word"),
    [
        ({f"{SCORE}.weight": torch.ones(3, 65)}, "shape_mismatch", "[3, 64]"),
        ({f"{SCORE}.weight": torch.ones(())}, "shape_mismatch", "[1, 64]"),
        ({f"{SCORE}.weight": torch.ones(1025, 64)}, "too_large", "1025 labels"),
        ({f"{SCORE}.weight": torch.full((3, 64), torch.nan)}, "non_finite", "score"),
        ({f"{SCORE}.bias": torch.ones(3)}, "unsupported", "bias"),
        ({f"{SCORE}.lora_A.weight": torch.ones(4, 64)}, "unsupported", "modules_to_save"),
        ({"base_model.model.lm_head.weight": torch.ones(VOCAB, 64)}, "unknown_module", "lm_head"),
    ],
)
def test_a_head_that_cannot_be_served_is_refused(base, deployment, adapter, tensors, code, word):
    folder = oracle.edit_tensors(adapter(base, **CLASSIFIER), lambda own: own | tensors)
    assert_refused(plan_of(folder, deployment), code, word)


def test_a_head_alone_does_not_stand_for_a_classifier_whose_lora_is_left_out(base, adapter):
    folder = adapter(base, **CLASSIFIER)
    assert_refused(plan_of(folder, deploy(base, targets=("o_proj",))), "applies_nowhere", "q_proj")
    assert len(plan_of(folder, deploy(base, targets=("q_proj",))).lost) == 4


def test_an_adapter_whose_head_was_never_saved_is_told_so(deployment, plain):
    mapping = {"base_model_class": "LlamaForSequenceClassification"}
    folder = oracle.edit_config(plain, task_type=None, auto_mapping=mapping)
    assert warnings_of(plan_of(folder, deployment)).keys() == {"classifier_head_missing"}


def test_an_embedder_is_told_by_its_paths_and_not_blamed_on_another_base(base, deployment, adapter):
    folder = adapter(base, **EMBEDDER)
    assert plan_of(oracle.edit_config(folder, task_type=None), deployment).tasks == ("embed",)
    plan = plan_of(oracle.edit_config(folder, task_type="CAUSAL_LM"), deployment)
    assert_refused(plan, "unknown_module", "FEATURE_EXTRACTION")


def test_an_embedder_that_was_trained_to_look_both_ways_is_warned(base, deployment, adapter):
    folder, config = adapter(base, **EMBEDDER), json.loads((base / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"is_causal": False}))
    assert "is_causal" in warnings_of(plan_of(folder, deployment))["files_not_applied"]


def with_files(folder, files):
    for name, document in files.items():
        (folder / name).write_text(json.dumps(document))
    return folder


def test_an_embedder_is_told_of_what_is_read_otherwise_or_is_missing(base, deployment, adapter):
    routes = {"message": {"method_output_name": "last_hidden_state"}}
    reading = {"max_seq_length": 24, "do_lower_case": True, "modality_config": routes}
    folder = with_files(adapter(base, **EMBEDDER), {"sentence_bert_config.json": reading})
    assert_refused(plan_of(folder, deployment), "invalid_adapter", "1_Pooling/config.json")
    more = {"pooling_config.json": {}, "tokenizer_config.json": {"truncation_side": "left"}}
    told = warnings_of(plan_of(with_files(folder, more), deployment))["settings_not_applied"]
    assert "truncation_side" in told and "do_lower_case" in told


def test_a_mistyped_kind_of_problem_is_refused(base, deployment, adapter):
    folder = with_files(adapter(base, **CLASSIFIER), {"config.json": {"problem_type": "multi"}})
    assert_refused(plan_of(folder, deployment), "invalid_adapter", "problem_type")


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "nemotron-h"])
def test_an_embedder_on_a_model_with_other_paths_is_placed_whole(model, adapter, name):
    folder = adapter(model(name), target_modules="all-linear", **EMBEDDER)
    plan = plan_of(folder, deploy(model(name)))
    assert plan.is_full and plan.tasks == ("embed",), plan.refused
    assert 2 * len(plan.modules) == len(load_file(folder / "adapter_model.safetensors"))


@pytest.mark.parametrize(
    ("options", "code", "word"),
    [
        ({"target_modules": ["embed_tokens", "q_proj"]}, "unsupported", "embed_tokens"),
        ({"modules_to_save": ["norm"]}, "unsupported", "norm"),
        ({"bias": "all"}, "unsupported", "do not wait"),
        ({"use_dora": True}, "unsupported", "do not wait"),
        (CLASSIFIER, "unsupported", "CAUSAL_LM"),
        ({"trigger": [5, VOCAB]}, "shape_mismatch", f"token {VOCAB}"),
        ({"trigger": [5] * 257}, "too_large", "256"),
    ],
)
def test_what_would_not_wait_for_the_trigger_is_refused(
    base, deployment, adapter, options, code, word
):
    trigger = options.get("trigger", TRIGGER)
    folder = adapter(base, **{key: value for key, value in options.items() if key != "trigger"})
    oracle.edit_config(folder, alora_invocation_tokens=trigger)
    assert_refused(plan_of(folder, deployment), code, word)


def test_a_mix_of_experts_saved_one_by_one_keeps_each_ones_rank(model, adapter, tmp_path):
    base = model("qwen3-moe")

    def on_experts(experts):
        keys = (f"base_model.model.model.layers.0.mlp.experts.{i}.up_proj.lora_" for i in experts)
        shapes = {"A.weight": (4, 64), "B.weight": (24, 4)}
        tensors = {key + end: torch.randn(shape) for key in keys for end, shape in shapes.items()}
        folder = oracle.edit_config(adapter(base), target_modules=["up_proj"])
        return oracle.edit_tensors(folder, lambda _: tensors)

    parts = {on_experts([0, 1, 2]): 1.0, on_experts([2, 5]): -2.0}
    folder = save_mix(base, parts, tmp_path / "mix")
    assert warnings_of(plan_of(folder, deploy(base))) == {}

    def change(folder, expert):
        own = load_file(folder / "adapter_model.safetensors")
        key = f"base_model.model.model.layers.0.mlp.experts.{expert}.up_proj.lora_"
        return own[f"{key}B.weight"] @ own[f"{key}A.weight"] if f"{key}A.weight" in own else 0

    for expert in (0, 2, 5):  # each part has a scale of 2
        expected = sum(2 * weight * change(part, expert) for part, weight in parts.items())
        torch.testing.assert_close(change(folder, expert), expected)
