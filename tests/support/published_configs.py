"""Published checkpoints' settings that bear on what is computed, in each one's own spelling."""

import json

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


def every(period, layers, usual="sliding_attention"):
    """Returns `layer_types` in which each `period`-th layer has full attention."""
    return [usual if (i + 1) % period else "full_attention" for i in range(layers)]


def qwen_vl(kind, text, deep=()):
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
    tower |= {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": deep}
    return {"text_config": text, "vision_config": tower | {"model_type": kind}}


def qwen3_5(kind, value_heads, text):
    rope = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
    own = {
        "head_dim": 256,
        "attn_output_gate": True,
        "layer_types": every(4, text["num_hidden_layers"], "linear_attention"),
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": rope | {"rope_type": "default", "rope_theta": 10000000},
    }
    return qwen_vl(kind, text | own)


def gemma4(text, tower, period=6, window=1024, **more):
    full = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    usual = {
        "head_dim": 256,
        "global_head_dim": 512,
        "final_logit_softcapping": 30.0,
        "hidden_size_per_layer_input": 0,
        "layer_types": every(period, text["num_hidden_layers"]),
        "sliding_window": window,
        "rope_parameters": {
            "full_attention": full,
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    }
    return {"text_config": usual | text, "vision_config": tower, "audio_config": None, **more}


def gemma4_tower(layers, hidden, inner, heads, **more):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": hidden // heads,
        **more,
    }


def nemotron_h(pattern, mamba_heads, state, *more_sizes, **more):
    mamba = {"mamba_num_heads": mamba_heads, "mamba_head_dim": 64, "ssm_state_size": state}
    own = sizes(len(pattern), *more_sizes, hybrid_override_pattern=pattern, **more)
    return own | mamba | {"n_groups": 8, "conv_kernel": 4, "mlp_hidden_act": "relu2"}


_GEMMA4_LARGE = {"attention_k_eq_v": True, "use_bidirectional_attention": "vision"}
_LARGE_TOWER = gemma4_tower(27, 1152, 4304, 16, standardize=True, use_clipped_linears=False)
_NO_LIMIT = [0.0, float("inf")]
_SUPER = "*E".join("ME" * pairs + "M" for pairs in (3, 3, 3, 4, 4, 4, 4, 3)) + "*E" + "ME" * 4

# By checkpoint: its model_type, its architecture, and the rest.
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
              rms_norm_eps=1e-5, rope_theta=1e7, tie_word_embeddings=True),
    ),
    "HuggingFaceTB/SmolLM3-3B": (
        "smollm3", "SmolLM3ForCausalLM",
        sizes(36, 2048, 11008, 16, 4, 128256, 65536, layer_types=["full_attention"] * 36,
              no_rope_layers=[1, 1, 1, 0] * 9, rope_theta=5e6, sliding_window=None,
              use_sliding_window=False, tie_word_embeddings=True),
    ),
    "allenai/OLMo-2-0425-1B-Instruct": (
        "olmo2", "Olmo2ForCausalLM",
        sizes(16, 2048, 8192, 16, 16, 100352, 4096, rms_norm_eps=1e-6, rope_theta=500000),
    ),
    "allenai/Olmo-3.1-32B-Instruct": (
        "olmo3", "Olmo3ForCausalLM",
        sizes(64, 5120, 27648, 40, 8, 100278, 65536, rms_norm_eps=1e-6, rope_theta=500000,
              sliding_window=4096, layer_types=every(4, 64),
              rope_scaling={"rope_type": "yarn", "factor": 8.0, "beta_fast": 32, "beta_slow": 1,
                            "attention_factor": 1.2079441541679836,
                            "original_max_position_embeddings": 8192}),
    ),
    "zai-org/GLM-4.7-Flash": (
        "glm4_moe_lite", "Glm4MoeLiteForCausalLM",
        sizes(47, 2048, 10240, 20, 20, 154880, 202752, n_routed_experts=64, n_shared_experts=1,
              num_experts_per_tok=4, moe_intermediate_size=1536, first_k_dense_replace=1,
              kv_lora_rank=512, q_lora_rank=768, qk_nope_head_dim=192, qk_rope_head_dim=64,
              v_head_dim=256, routed_scaling_factor=1.8, topk_method="noaux_tc", n_group=1,
              topk_group=1, norm_topk_prob=True, num_nextn_predict_layers=1, rms_norm_eps=1e-5,
              partial_rotary_factor=1.0, rope_scaling=None, rope_theta=1000000),
    ),
    "Qwen/Qwen3-VL-235B-A22B-Instruct": (
        "qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration",
        qwen_vl("qwen3_vl_moe",
                sizes(94, 4096, 12288, 64, 4, 151936, 262144, head_dim=128, num_experts=128,
                      num_experts_per_tok=8, moe_intermediate_size=1536, norm_topk_prob=True,
                      rope_theta=5000000), deep=[8, 16, 24]),
    ),
    "mistralai/Devstral-Small-2-24B-Instruct, but for its FP8": (
        "mistral3", "Mistral3ForConditionalGeneration",
        {
            "text_config": sizes(40, 5120, 32768, 32, 8, 131072, 393216, model_type="ministral3",
                                 head_dim=128, sliding_window=None, rope_parameters={
                                     "rope_type": "yarn", "type": "yarn", "rope_theta": 1e8,
                                     "factor": 48.0, "beta_fast": 32.0, "beta_slow": 1.0,
                                     "original_max_position_embeddings": 8192, "mscale": 1.0,
                                     "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}),
            "vision_config": {"model_type": "pixtral", "image_size": 1540, "patch_size": 14,
                              "hidden_act": "silu"},
            "tie_word_embeddings": False,
        },
    ),
    "Qwen/Qwen3.5-9B": (
        "qwen3_5", "Qwen3_5ForConditionalGeneration",
        qwen3_5("qwen3_5", 32, sizes(32, 4096, 12288, 16, 4, 248320, 262144)),
    ),
    "Qwen/Qwen3.5-27B": (
        "qwen3_5", "Qwen3_5ForConditionalGeneration",
        qwen3_5("qwen3_5", 48, sizes(64, 5120, 17408, 24, 4, 248320, 262144)),
    ),
    "Qwen/Qwen3.5-35B-A3B": (
        "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration",
        qwen3_5("qwen3_5_moe", 32,
                sizes(40, 2048, 0, 16, 2, 248320, 262144, num_experts=256, num_experts_per_tok=8,
                      moe_intermediate_size=512, shared_expert_intermediate_size=512)),
    ),
    "google/gemma-3-27b-it": (
        "gemma3", "Gemma3ForConditionalGeneration",
        {
            "text_config": {"model_type": "gemma3_text", "num_hidden_layers": 62,
                            "hidden_size": 5376, "intermediate_size": 21504, "head_dim": 128,
                            "num_attention_heads": 32, "num_key_value_heads": 16,
                            "query_pre_attn_scalar": 168, "sliding_window": 1024,
                            "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            "vision_config": {"model_type": "siglip_vision_model", "num_hidden_layers": 27,
                              "hidden_size": 1152, "intermediate_size": 4304, "image_size": 896,
                              "num_attention_heads": 16, "patch_size": 14,
                              "vision_use_head": False},
        },
    ),
    "google/gemma-4-E2B-it": (
        "gemma4", "Gemma4ForConditionalGeneration",
        gemma4(sizes(35, 1536, 6144, 8, 1, 262144, 131072, hidden_size_per_layer_input=256,
                     num_kv_shared_layers=20, use_double_wide_mlp=True,
                     num_global_key_value_heads=None),
               gemma4_tower(16, 768, 3072, 12, standardize=False, use_clipped_linears=True), 5, 512,
               audio_config={"num_hidden_layers": 12, "use_clipped_linears": True}),
    ),
    "google/gemma-4-26B-A4B": (
        "gemma4", "Gemma4ForConditionalGeneration",
        gemma4(sizes(30, 2816, 2112, 16, 8, 262144, 262144, num_global_key_value_heads=2,
                     enable_moe_block=True, num_experts=128, top_k_experts=8,
                     moe_intermediate_size=704, **_GEMMA4_LARGE), _LARGE_TOWER),
    ),
    "google/gemma-4-31B-it": (
        "gemma4", "Gemma4ForConditionalGeneration",
        gemma4(sizes(60, 5376, 21504, 32, 16, 262144, 262144, num_global_key_value_heads=4,
                     **_GEMMA4_LARGE), _LARGE_TOWER),
    ),
    "google/gemma-4-12B-it": (
        "gemma4_unified", "Gemma4UnifiedForConditionalGeneration",
        gemma4(sizes(48, 3840, 15360, 16, 8, 262144, 262144, num_global_key_value_heads=1,
                     **_GEMMA4_LARGE),
               {"mm_embed_dim": 3840, "mm_posemb_size": 1120, "output_proj_dims": 3840},
               audio_config={"audio_embed_dim": 640}),
    ),
    "openai/gpt-oss-20b, in bfloat16": (
        "gpt_oss", "GptOssForCausalLM",
        sizes(24, 2880, 2880, 64, 8, 201088, 131072, head_dim=64, num_local_experts=32,
              num_experts_per_tok=4, attention_bias=True, layer_types=every(2, 24),
              sliding_window=128, swiglu_limit=7.0, rope_theta=150000,
              rope_scaling={"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0,
                            "beta_slow": 1.0, "truncate": False,
                            "original_max_position_embeddings": 4096}),
    ),
    "nvidia/Nemotron-H-56B-Base-8K": (
        "nemotron_h", "NemotronHForCausalLM",
        nemotron_h("M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-" * 5, 256, 256, 8192, 32768, 64, 8, 131072,
                   8192, attention_head_dim=128, time_step_limit=_NO_LIMIT),
    ),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (
        "nemotron_h", "NemotronHForCausalLM",
        nemotron_h("MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4, 64, 128, 2688, 1856, 32, 2, 131072,
                   262144, head_dim=128, n_routed_experts=128, num_experts_per_tok=6,
                   moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712,
                   routed_scaling_factor=2.5),
    ),
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16": (
        "nemotron_h", "NemotronHForCausalLM",
        nemotron_h(_SUPER, 128, 128, 4096, 2688, 32, 2, 131072, 262144, head_dim=128,
                   n_routed_experts=512, num_experts_per_tok=22, moe_intermediate_size=2688,
                   moe_latent_size=1024, moe_shared_expert_intermediate_size=5376,
                   routed_scaling_factor=5.0, time_step_limit=_NO_LIMIT,
                   num_nextn_predict_layers=1, mtp_hybrid_override_pattern="*E"),
    ),
}  # fmt: skip


def published(name, folder, change=lambda config: None, **options):
    """Writes a checkpoint's config, after `change` has had it, and returns its deployment."""
    kind, architecture, settings = PUBLISHED[name]
    config = json.loads(
        json.dumps({"model_type": kind, "architectures": [architecture]} | settings)
    )
    change(config)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return deploy(folder, "bfloat16", **options)
