"""DeepSeek-V2 and V3, and GLM-4.7-Flash: latent attention, and routed and shared experts."""

import copy
from typing import Any

import torch

from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.families.family import Family, full_attention
from lorafleet.registry.models.traits import Experts, Latent, Scales, Traits


def _sparse_layers(c: Any) -> tuple[int, ...]:
    if c.model_type == "glm4_moe_lite":
        return tuple(i for i, kind in enumerate(c.mlp_layer_types) if kind == "sparse")
    return tuple(range(c.first_k_dense_replace, c.num_hidden_layers))


def _deepseek(c: Any) -> Traits:
    from transformers import AutoModel

    v3 = c.model_type != "deepseek_v2"
    if not v3 and (c.topk_method not in ("greedy", "group_limited_greedy") or c.norm_topk_prob):
        raise SetupError(
            "For DeepSeek-V2, topk_method must be greedy or group_limited_greedy, and "
            "norm_topk_prob false."
        )
    if c.num_key_value_heads != c.num_attention_heads:
        raise SetupError("Latent attention needs as many KV heads as heads.")
    grouped = v3 or c.topk_method != "greedy"
    experts = Experts(
        _sparse_layers(c),
        c.n_routed_experts,
        c.num_experts_per_tok,
        c.moe_intermediate_size,
        normalise=v3 and c.norm_topk_prob,
        shared_inner=c.moe_intermediate_size * c.n_shared_experts,
        scale=c.routed_scaling_factor,
        groups=c.n_group if grouped else 1,
        groups_chosen=c.topk_group if grouped else 1,
        sigmoid=v3,
    )
    latent = Latent(
        c.q_lora_rank or 0,
        c.kv_lora_rank,
        c.qk_nope_head_dim,
        c.v_head_dim,
        not v3 or c.rope_interleave,
    )
    one_layer = copy.copy(c)
    one_layer.num_hidden_layers = 1
    with torch.device("meta"):  # YaRN also changes the scale, by rules that transformers knows
        scale = AutoModel.from_config(one_layer).layers[0].self_attn.scaling
    mlp_bias = not v3 and c.mlp_bias
    return full_attention(
        c, mlp_bias=mlp_bias, experts=experts, latent=latent, scales=Scales(attention=scale)
    )


_DRAFT_LAYER = ("model.layers.{layers}.",)  # after the last one, for speculative decoding
FAMILIES = {
    "deepseek_v2": Family(("DeepseekV2ForCausalLM",), _deepseek),
    "deepseek_v3": Family(("DeepseekV3ForCausalLM",), _deepseek, unused=_DRAFT_LAYER),
    "glm4_moe_lite": Family(("Glm4MoeLiteForCausalLM",), _deepseek, unused=_DRAFT_LAYER),
}
