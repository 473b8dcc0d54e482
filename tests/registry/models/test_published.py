"""The settings of published checkpoints are accepted, and every tensor of theirs has its place.

Each entry has the settings of that checkpoint's config.json that bear on what is computed, in its
own spelling. The tensors are those of the model that transformers builds from it.
"""

import json

import pytest
import torch
import transformers

from lorafleet.registry.models.sites import whole_module
from support.models import deploy


def sizes(layers, hidden, inner, heads, kv_heads, vocab, positions, **more):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": positions,
        **({"intermediate_size": inner} if inner else {}),
        **more,
    }


def qwen_tower(kind, outputs, deep):
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
    return tower | {
        "model_type": kind,
        "out_hidden_size": outputs,
        "deepstack_visual_indexes": deep,
    }


def qwen3_5(layers, value_heads):
    rope = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
    return {
        "head_dim": 256,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "rope_parameters": rope | {"rope_type": "default", "rope_theta": 10000000},
    }


PUBLISHED = {
    "microsoft/phi-4": (
        "phi3", "Phi3ForCausalLM",
        sizes(40, 5120, 17920, 40, 10, 100352, 16384, original_max_position_embeddings=16384,
              rope_theta=250000.0, rope_scaling=None, sliding_window=None, pad_token_id=100349),
    ),
    "ibm-granite/granite-3.3-2b-instruct": (
        "granite", "GraniteForCausalLM",
        sizes(40, 2048, 8192, 32, 8, 49159, 131072, attention_multiplier=0.015625,
              embedding_multiplier=12.0, logits_scaling=8.0, residual_multiplier=0.22,
              rope_theta=1e7, tie_word_embeddings=True),
    ),
    "HuggingFaceTB/SmolLM3-3B": (
        "smollm3", "SmolLM3ForCausalLM",
        sizes(36, 2048, 11008, 16, 4, 128256, 65536, layer_types=["full_attention"] * 36,
              no_rope_layers=[1, 1, 1, 0] * 9, rope_theta=5e6, sliding_window=None,
              use_sliding_window=False, tie_word_embeddings=True),
    ),
    "allenai/OLMo-2-0425-1B-Instruct": (
        "olmo2", "Olmo2ForCausalLM", sizes(16, 2048, 8192, 16, 16, 100352, 4096, rope_theta=500000),
    ),
    "allenai/Olmo-3.1-32B-Instruct": (
        "olmo3", "Olmo3ForCausalLM",
        sizes(64, 5120, 27648, 40, 8, 100278, 65536, rope_theta=500000, sliding_window=4096,
              layer_types=(["sliding_attention"] * 3 + ["full_attention"]) * 16,
              rope_scaling={"rope_type": "yarn", "factor": 8.0,
                            "attention_factor": 1.2079441541679836,
                            "original_max_position_embeddings": 8192}),
    ),
    "google/gemma-3-270m": (
        "gemma3_text", "Gemma3ForCausalLM",
        sizes(18, 640, 2048, 4, 1, 262144, 32768, head_dim=256, query_pre_attn_scalar=256,
              hidden_activation="gelu_pytorch_tanh", rope_local_base_freq=10000.0, rope_theta=1e6,
              sliding_window=512, attn_logit_softcapping=None, final_logit_softcapping=None),
    ),
    "zai-org/GLM-4.7-Flash": (
        "glm4_moe_lite", "Glm4MoeLiteForCausalLM",
        sizes(47, 2048, 10240, 20, 20, 154880, 202752, n_routed_experts=64, n_shared_experts=1,
              num_experts_per_tok=4, moe_intermediate_size=1536, first_k_dense_replace=1,
              kv_lora_rank=512, q_lora_rank=768, qk_nope_head_dim=192, qk_rope_head_dim=64,
              v_head_dim=256, routed_scaling_factor=1.8),
    ),
    "Qwen/Qwen3-VL-235B-A22B-Instruct": (
        "qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration",
        {
            "text_config": sizes(94, 4096, 12288, 64, 4, 151936, 262144, head_dim=128,
                                 num_experts=128, num_experts_per_tok=8, moe_intermediate_size=1536,
                                 norm_topk_prob=True, rope_theta=5000000),
            "vision_config": qwen_tower("qwen3_vl_moe", 4096, [8, 16, 24]),
            "tie_word_embeddings": False,
        },
    ),
    "mistralai/Devstral-Small-2-24B-Instruct, but for its FP8": (
        "mistral3", "Mistral3ForConditionalGeneration",
        {
            "text_config": sizes(40, 5120, 32768, 32, 8, 131072, 393216, model_type="ministral3",
                                 head_dim=128, rope_parameters={
                                     "rope_type": "yarn", "rope_theta": 1e8, "factor": 48.0,
                                     "original_max_position_embeddings": 8192, "mscale": 1.0,
                                     "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}),
            "vision_config": {"model_type": "pixtral", "image_size": 1540, "patch_size": 14},
            "tie_word_embeddings": False,
        },
    ),
    "Qwen/Qwen3.5-9B": (
        "qwen3_5", "Qwen3_5ForConditionalGeneration",
        {
            "text_config": sizes(32, 4096, 12288, 16, 4, 248320, 262144, **qwen3_5(32, 32)),
            "vision_config": qwen_tower("qwen3_5", 4096, []),
        },
    ),
    "Qwen/Qwen3.5-122B-A10B": (
        "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration",
        {
            "text_config": sizes(48, 3072, 0, 32, 2, 248320, 262144, **qwen3_5(48, 64),
                                 num_experts=256, num_experts_per_tok=8, moe_intermediate_size=1024,
                                 shared_expert_intermediate_size=1024),
            "vision_config": qwen_tower("qwen3_5_moe", 3072, []),
        },
    ),
}  # fmt: skip


def published(name, folder):
    kind, architecture, settings = PUBLISHED[name]
    config = {"model_type": kind, "architectures": [architecture], **settings}
    (folder / "config.json").write_text(json.dumps(config))
    return deploy(folder, "bfloat16")


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_tensor_of_a_published_checkpoint_is_explained(tmp_path, name):
    deployment, (_, architecture, settings) = published(name, tmp_path), PUBLISHED[name]
    with torch.device("meta"):
        model = getattr(transformers, architecture)(
            transformers.AutoConfig.from_pretrained(tmp_path)
        )
    theirs = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    if model.lm_head.weight is model.get_input_embeddings().weight:
        del theirs["lm_head.weight"]
    ours = dict(deployment.base.shapes)
    for slices in deployment.sliced.values():
        rows, inputs = zip(*(ours.pop(site.weight_name) for site in slices), strict=True)
        ours[whole_module(slices).weight_name] = (sum(rows), inputs[0])
    assert ours == theirs
    positions = settings.get("text_config", settings)["max_position_embeddings"]
    assert deployment.spec.rope.max_positions == positions
