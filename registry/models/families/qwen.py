"""Qwen2, Qwen3 and Qwen3.5, dense and with experts, and their vision models."""

from dataclasses import replace
from typing import Any

from lorafleet.kernels.layout import Qkv
from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.blocks import DeltaNet, GatedMlp, LayerSpec
from lorafleet.registry.models.families.family import (
    Family,
    full_attention,
    same_window,
    windows_by_layer_type,
)
from lorafleet.registry.models.sites import NormStyle
from lorafleet.registry.models.traits import Experts, Traits


def _qwen2(c: Any) -> Traits:
    return Traits(windows_by_layer_type(c), qkv_bias=True)


def _qwen3(c: Any) -> Traits:
    return replace(full_attention(c, qk_norm=True), windows=windows_by_layer_type(c))


def _qwen3_moe(c: Any) -> Traits:
    step = c.decoder_sparse_step
    layers = tuple(
        i for i in range(step - 1, c.num_hidden_layers, step) if i not in c.mlp_only_layers
    )
    # That class reads neither norm_topk_prob nor sliding_window.
    in_vision_model = c.model_type == "qwen3_vl_moe_text"
    normalise = in_vision_model or c.norm_topk_prob
    experts = Experts(
        layers, c.num_experts, c.num_experts_per_tok, c.moe_intermediate_size, normalise
    )
    traits = full_attention(c, qk_norm=True, experts=experts)
    return traits if in_vision_model else replace(traits, windows=same_window(c))


def _qwen3_5(c: Any) -> Traits:
    kinds = set(c.layer_types)
    if kinds - {"linear_attention"} != {"full_attention"}:
        raise SetupError(
            f"layer_types holds {', '.join(sorted(kinds))}; lorafleet computes full_attention, "
            "alone or with linear_attention."
        )
    if c.linear_num_value_heads % c.linear_num_key_heads or c.linear_conv_kernel_dim < 2:
        raise SetupError(
            "The delta-net's value heads must be a multiple of its key heads, and its convolution "
            "at least 2 wide."
        )
    experts = None
    if c.model_type == "qwen3_5_moe_text":
        layers = tuple(range(c.num_hidden_layers))
        experts = Experts(
            layers, c.num_experts, c.num_experts_per_tok, c.moe_intermediate_size, True
        )
    return full_attention(c, qk_norm=True, experts=experts, partial_rope=True, norm_offset=1.0)


def _qwen3_5_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    if c.model_type == "qwen3_5_moe_text":
        shared = GatedMlp(name="shared_expert", inner=c.shared_expert_intermediate_size)
        layer = layer.with_feed_forward(shared=shared, shared_gate="shared_expert_gate")
    if c.layer_types[i] == "full_attention":
        return layer.with_mixer(qkv=Qkv(gated=True))
    delta_net = DeltaNet(
        key_heads=c.linear_num_key_heads,
        value_heads=c.linear_num_value_heads,
        key_dim=c.linear_key_head_dim,
        value_dim=c.linear_value_head_dim,
        conv_width=c.linear_conv_kernel_dim,
        norm=NormStyle(c.rms_norm_eps),
    )
    return layer.with_sublayer(0, block=delta_net)


_QWEN_VL = ("model.language_model", ("model.visual",))
_QWEN3_5: dict[str, Any] = {"layer": _qwen3_5_layer, "unused": ("mtp.",)}
_QWEN3_5_TEXT: dict[str, Any] = _QWEN3_5 | {"unused": ("mtp.", "model.visual.")}
FAMILIES = {
    "qwen2": Family(("Qwen2ForCausalLM",), _qwen2),
    "qwen3": Family(("Qwen3ForCausalLM",), _qwen3),
    "qwen3_moe": Family(("Qwen3MoeForCausalLM",), _qwen3_moe),
    "qwen2_5_vl": Family(("Qwen2_5_VLForConditionalGeneration",), _qwen2, *_QWEN_VL),
    "qwen3_vl": Family(
        ("Qwen3VLForConditionalGeneration",), lambda c: full_attention(c, qk_norm=True), *_QWEN_VL
    ),
    "qwen3_vl_moe": Family(("Qwen3VLMoeForConditionalGeneration",), _qwen3_moe, *_QWEN_VL),
    "qwen3_5": Family(("Qwen3_5ForConditionalGeneration",), _qwen3_5, *_QWEN_VL, **_QWEN3_5),
    "qwen3_5_text": Family(
        ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"), _qwen3_5, **_QWEN3_5_TEXT
    ),
    "qwen3_5_moe": Family(("Qwen3_5MoeForConditionalGeneration",), _qwen3_5, *_QWEN_VL, **_QWEN3_5),
    "qwen3_5_moe_text": Family(
        ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"), _qwen3_5, **_QWEN3_5_TEXT
    ),
}
