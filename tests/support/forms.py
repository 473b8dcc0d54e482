"""Every form of adapter that is served, as a base model and the options that PEFT is given."""

import torch

from support.models import VOCAB
from support.oracle import PROJECTIONS

ENDS = ["embed_tokens", "lm_head"]
TOKENS = list(range(3, VOCAB, 2))  # so many that any prompt has some


def _move(*names):
    def change(model):
        for name in names:
            weight = model.get_submodule(name).weight.data
            weight += torch.randn_like(weight) * 0.05

    return change


_ANY_BASE = {
    "plain": {"target_modules": PROJECTIONS, "r": 12, "lora_alpha": 7.5},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "both-ends": {"target_modules": [*ENDS, "o_proj"], "r": 20},
    "dora": {"target_modules": PROJECTIONS, "use_dora": True},
    "dora-ends": {"target_modules": ENDS, "use_dora": True},
    "lora-bias": {"target_modules": [*PROJECTIONS, "lm_head"], "lora_bias": True},
    "bias-all": {"bias": "all"},
    "bias-lora-only": {"bias": "lora_only", "use_dora": True},
    "tokens": {"trainable_token_indices": TOKENS},
    "tokens-many": {"trainable_token_indices": list(range(VOCAB - 1, 2, -1))},
    "tokens-head": {"trainable_token_indices": {"lm_head": TOKENS}},
    "tokens-apart": {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": [4, 6, 8]}},
    "tokens-same": {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS}},
    "tokens-lora-head": {"trainable_token_indices": TOKENS, "target_modules": ["lm_head"]},
    "saved-head": {"modules_to_save": ["lm_head"]},
    "saved-embedding": {"modules_to_save": ["embed_tokens"]},
    "saved-ends": {"modules_to_save": ENDS},
    "saved-embedding-lora-head": {
        "modules_to_save": ["embed_tokens"],
        "target_modules": ["lm_head"],
    },
    "changed-copy": {
        "target_modules": ["embed_tokens"],
        "change_base": _move("model.embed_tokens"),
    },
    "changed-copy-dora": {
        "target_modules": ["lm_head"],
        "use_dora": True,
        "change_base": _move("lm_head"),
    },
    "grown-saved": {"modules_to_save": ENDS, "vocab": VOCAB + 5},
    "grown-lora": {"target_modules": ENDS, "vocab": VOCAB + 3},
    "grown-tokens": {"trainable_token_indices": [7, VOCAB, VOCAB + 1], "vocab": VOCAB + 2},
    "shrunk": {"vocab": VOCAB - 8},
}
FORMS = {
    "llama": _ANY_BASE,  # untied, with a bias on every projection
    "qwen2": _ANY_BASE  # tied, with a bias on q, k and v
    | {
        "tied-lora": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        "tied-dora": {"target_modules": ["lm_head"], "ensure_weight_tying": True, "use_dora": True},
        "tied-saved": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        "tied-saved-head": {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
    },
    "qwen3": {
        "rslora": {"use_rslora": True, "rank_pattern": {"v_proj": 9}},
        "patterns": {  # in sorted order, in which PEFT before 0.22 writes them
            "target_modules": "all-linear",
            "rank_pattern": {r"^model\.layers\.0.*": 33, "layers.1.mlp.up_proj": 17, "up_proj": 2},
            "alpha_pattern": {r"layers\.2\..*": 1, "o_proj": 30},
        },
        "saved-norms": {
            "modules_to_save": ["norm", "input_layernorm", "post_attention_layernorm", "q_norm"]
        },
        "saved-k-norm": {"modules_to_save": ["k_norm"]},
    },
}
