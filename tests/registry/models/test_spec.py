"""Which models are served, and which of their sites --lora-target-modules selects."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.targets import split_entries
from support.models import LAYERS, deploy, save_model


@pytest.mark.parametrize(
    ("given", "count"),
    [
        (["o_proj"], LAYERS),
        (["layers.0.self_attn.o_proj"], 1),
        (["layers.1-2.mlp.down_proj"], 2),
        (["qkv_proj,gate_up_proj"], 5 * LAYERS),
        (["q_proj v_proj", "lm_head"], 2 * LAYERS + 1),
        ([r"re:model\.layers\.[01]{1,2}\.mlp\..*"], 6),
        (["all"], 9 * LAYERS + 3),
    ],
)
def test_target_forms(base, given, count):
    assert len(deploy(base, targets=split_entries(given)).served) == count


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("proj", "It has embed_tokens"),
        ("dwn_proj", "Did you mean down_proj"),
        ("re:q_proj", "matches no"),
        ("re:(", "no regex"),
    ],
)
def test_entry_that_matches_nothing_stops_the_start(base, entry, words):
    with pytest.raises(SetupError, match=words):
        deploy(base, targets=("o_proj", entry))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"quantization_config": {"quant_method": "aqlm"}}, "quantised"),
        ({"model_type": "gpt2"}, "lorafleet serves"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "lorafleet serves"),
        ({"hidden_act": "gelu"}, "only silu"),
        ({"partial_rotary_factor": 0.5}, "whole heads"),
    ],
)
def test_model_that_would_be_computed_differently_is_refused(base, tmp_path, change, words):
    config = json.loads((base / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(SetupError, match=words):
        deploy(tmp_path)


@pytest.mark.parametrize(
    ("config", "what", "nearest"),
    [
        (
            {"model_type": "dbrx", "num_experts": 16, "quantization_config": {"quant_method": "x"}},
            "of no named architecture (model_type dbrx), with 16 experts, quantised as x",
            "Its family is not served. lorafleet serves nothing related, only deepseek_v2, ",
        ),
        (
            {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"]},
            "DeepseekV32ForCausalLM (model_type deepseek_v32)",
            "The nearest that lorafleet serves: deepseek_v3.",
        ),
        (
            {"model_type": "llava", "text_config": {"model_type": "llama"}, "vision_config": [1]},
            "of no named architecture (model_type llava), with a vision tower",
            "its language model alone, as LlamaForCausalLM.",
        ),
        (
            {"model_type": "qwen3", "architectures": "Qwen3Model"},
            "Qwen3Model (model_type qwen3)",
            "Of that family, lorafleet serves Qwen3ForCausalLM.",
        ),
        (
            {"model_type": "qwen3_vl", "text_config": {"quantization_config": {"bits": 4}}},
            "of no named architecture (model_type qwen3_vl), quantised",
            "bfloat16 or float16 model that it was made from",
        ),
        (
            {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_act": "relu"},
            "LlamaForCausalLM (model_type llama)",
            "hidden_act is 'relu'",
        ),
        ({}, "of no named architecture (no model_type)", "nothing related"),
    ],
)
def test_refused_base_is_told_what_it_is_and_then_what_is_nearest(tmp_path, config, what, nearest):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError) as refusal:
        deploy(tmp_path)
    first, rest = str(refusal.value).split(". ", 1)
    assert first == f"This model is {what}" and nearest in rest


def test_checkpoint_with_a_tensor_that_the_decoder_lacks_is_refused(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    save_file(
        tensors | {"model.sinks": tensors["model.norm.weight"].clone()},
        folder / "model.safetensors",
    )
    with pytest.raises(SetupError, match=r"model\.sinks"):
        deploy(folder).base.identity()


def test_fingerprint_follows_all_that_a_plan_depends_on_and_no_more(base, tmp_path):
    same = [
        deploy(base),
        deploy(base, stages=2, strict=True),
        deploy(shutil.copytree(base, tmp_path / "copy")),
    ]
    others = [
        deploy(base, "float16"),
        deploy(base, max_rank=8),
        deploy(base, targets=("o_proj",)),
        deploy(save_model("llama", tmp_path / "other", seed=1)),
    ]
    assert len({deployment.fingerprint for deployment in same}) == 1
    assert len({deployment.fingerprint for deployment in same + others}) == 1 + len(others)
