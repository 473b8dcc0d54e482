"""Tiny random models that transformers builds and saves, with a small real tokenizer."""

import copy
import functools
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lorafleet.registry.models.deployment import Deployment
from lorafleet.registry.models.spec import read_spec
from lorafleet.registry.models.weights import ModelFiles

VOCAB = 320
LAYERS = 4
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 2,
}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 2}
_SHORT = {"original_max_position_embeddings": 128, "rope_theta": 10000.0}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama3": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "factor": 4.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **_SHORT,
            }
        },
    ),
    "llama-linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}},
    ),
    "mistral": ("mistral", {"sliding_window": 20, "head_dim": 24}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, **_WINDOWS}),
    "qwen3": (
        "qwen3",
        {"head_dim": 32, "rope_parameters": {"rope_type": "yarn", "factor": 4.0, **_SHORT}},
    ),
}
_LATENT = {
    "q_lora_rank": 24,
    "kv_lora_rank": 48,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 20,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "n_shared_experts": 2,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 4.0,
        "mscale": 0.7,
        "mscale_all_dim": 0.9,
        **_SHORT,
    },
}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.3,
    "logits_scaling": 2.0,
}
EXPERT_MODELS = {
    "qwen3-moe": ("qwen3_moe", {**_QWEN_EXPERTS, "mlp_only_layers": [1], "norm_topk_prob": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 20}),
    # Its gate_up_proj is square, as in the real model.
    "granite": (
        "granitemoe",
        {**_GRANITE, "num_local_experts": 6, "intermediate_size": 32, "tie_word_embeddings": True},
    ),
    "deepseek-v2-lite": ("deepseek_v2", _LATENT | {"q_lora_rank": None, "topk_method": "greedy"}),
    "deepseek-v2": ("deepseek_v2", _LATENT | {"topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("deepseek_v3", _LATENT | {"attention_bias": True}),
}
_LONG_ROPE = {"short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5], "long_factor": [4.0] * 6}
_YARN = {"rope_type": "yarn", "factor": 4.0, **_SHORT}
MINISTRAL3 = {
    "head_dim": 24,
    "rope_parameters": _YARN
    | {"factor": 32.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3},
}
GEMMA3 = {
    "head_dim": 24,
    "query_pre_attn_scalar": 40,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
QWEN3_5 = {
    "head_dim": 32,
    "layer_types": ["linear_attention"] * 2 + ["full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
}
QWEN3_5_EXPERTS = QWEN3_5 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 40}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": True,
}
# As the E2B. Two stages cut before layer 4, and layers 6 and 7 read the caches of 4 and 5.
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 4,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCAB,
}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = GEMMA4_LARGE | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
NEMOTRON_H = {
    "hybrid_override_pattern": "M*M-",
    "head_dim": 24,
    "mamba_num_heads": 4,
    "mamba_head_dim": 12,
    "ssm_state_size": 20,
    "n_groups": 2,
    "chunk_size": 16,
}
NEMOTRON_H_EXPERTS = NEMOTRON_H | {
    "hybrid_override_pattern": "ME*E",
    "n_routed_experts": 8,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 40,
    "routed_scaling_factor": 2.5,
}
# Families whose slower tests are left to the long tests.
MORE_MODELS = {
    "phi3": (
        "phi3",
        {
            "pad_token_id": 0,
            "sliding_window": 20,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 256,
            "rope_parameters": {"rope_type": "longrope", **_LONG_ROPE},
        },
    ),
    "granite-dense": ("granite", _GRANITE | {"mlp_bias": True, "tie_word_embeddings": True}),
    "smollm3": (
        "smollm3",
        {
            "pad_token_id": 0,
            "no_rope_layer_interval": 2,
            "use_sliding_window": True,
            "sliding_window": 12,
        },
    ),
    "olmo2": ("olmo2", {"attention_bias": True}),
    "olmo3": ("olmo3", {"sliding_window": 12, "rope_scaling": _YARN}),
    "glm4-moe-lite": ("glm4_moe_lite", _LATENT | {"n_group": 1, "topk_group": 1}),
    "ministral3": ("ministral3", MINISTRAL3),
    "gemma3-text": (
        "gemma3_text",
        GEMMA3 | {"final_logit_softcapping": 4.0, "tie_word_embeddings": True},
    ),
    "qwen3_5-text": ("qwen3_5_text", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5-moe-text": ("qwen3_5_moe_text", QWEN3_5_EXPERTS),
    "gemma4-text": ("gemma4_text", GEMMA4_SMALL),
    "gemma4-moe-text": ("gemma4_text", GEMMA4_EXPERTS),
    "gemma4-unified-text": ("gemma4_unified_text", GEMMA4_LARGE | {"attention_bias": True}),
    # Its down_proj is square, as in the real model, and its limit is low enough to be reached.
    "gpt-oss": (
        "gpt_oss",
        {
            "intermediate_size": 64,
            "head_dim": 24,
            "sliding_window": 12,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "swiglu_limit": 1.0,
            "rope_parameters": _YARN | {"truncate": False},
        },
    ),
    "nemotron-h": ("nemotron_h", NEMOTRON_H | {"use_bias": True, "mlp_bias": True}),
    "nemotron-h-moe": ("nemotron_h", NEMOTRON_H_EXPERTS | {"use_conv_bias": False}),
    "nemotron-h-latent": ("nemotron_h", NEMOTRON_H_EXPERTS | {"moe_latent_size": 32}),
}
MODELS |= EXPERT_MODELS | MORE_MODELS


@functools.cache
def _trained_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = (
        "the user asks the assistant about adapters and the assistant answers with tokens; "
        "many tenants share one base model while every stage holds its own layers"
    )
    tokenizer.train_from_iterator([text] * 4, trainer)
    return tokenizer.to_str()


def tokenizer():
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_tokenizer()),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=TEMPLATE,
    )


def randomise(model):
    for key, weight in model.named_parameters():  # no bias is zero and no norm is one
        spread = (
            (weight.shape[-1] if weight.ndim < 4 else weight[0].numel()) ** -0.5
            if weight.ndim > 1
            else 0.1
        )
        # A norm that multiplies by 1 + its weight starts at zero.
        is_plain_norm = weight.ndim == 1 and key.endswith("weight") and bool(weight.any())
        values = torch.randn_like(weight) * spread + is_plain_norm
        if key.endswith("A_log"):  # so that some heads forget at once, and some hardly at all
            values = torch.linspace(-5, 1, len(weight))
        if key.endswith(("scale", "sinks", ".D")):
            values = 1 + 3 * values
        # Gemma 4 scales its scores through this norm alone. Unscaled, float32 errs by 1e-3.
        if key.endswith("k_norm.weight") and model.config.model_type.startswith("gemma4"):
            values /= 4
        weight.data.copy_(values.bfloat16())  # so that every serving dtype has the same base
    for key, bias in model.named_buffers():
        if key.endswith("e_score_correction_bias"):
            bias.normal_(0, 0.1)
        if key.endswith("layer_scalar"):
            bias.copy_(torch.empty(1).uniform_(0.6, 0.9).bfloat16())
    return model


def save_model(name, folder, seed=0, **changes):
    family, options = MODELS[name]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **copy.deepcopy(SIZES | options | changes))
    )
    randomise(model).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def deploy(folder, dtype="float32", **options):
    options.setdefault("names", (str(folder),))
    return Deployment(ModelFiles(str(folder)), read_spec(Path(folder)), dtype, **options)


def prompt(length, seed=0, vocab=VOCAB):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, vocab, (length,), generator=generator).tolist()
