"""The families of models that are served, each with a function that reads its config."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.blocks import DeltaNet, GatedMlp, LayerSpec
from lorafleet.registry.models.rope import Rope, read_rope
from lorafleet.registry.models.sites import NormStyle
from lorafleet.registry.models.traits import Experts, Latent, Scales, Traits

_NORMS_AFTER = ("post_attention_layernorm", "post_feedforward_layernorm")


@dataclass(frozen=True)
class Family:
    """One row of the table of families, which is keyed by the config's `model_type`."""

    architectures: tuple[str, ...]
    traits: Callable[[Any], Traits]  # of the language model's config
    prefix: str = "model"  # the language model's path
    towers: tuple[str, ...] = ()  # the modules that turn an image into embeddings
    # How the names of a checkpoint's tensors start, if they play no part in its answers.
    unused: tuple[str, ...] = ()
    # Given the config, a layer's index and the standard layer, returns the family's own.
    layer: Callable[[Any, int, LayerSpec], LayerSpec] | None = None


def _same_window(c: Any) -> tuple[int, ...]:
    return (getattr(c, "sliding_window", None) or 0,) * int(c.num_hidden_layers)


def _windows_by_layer_type(c: Any) -> tuple[int, ...]:
    sizes = {"full_attention": 0, "sliding_attention": c.sliding_window}
    for kind in c.layer_types:
        if sizes.get(kind) is None:
            raise SetupError(
                f"layer_types holds {kind!r}; lorafleet computes full_attention, and "
                "sliding_attention where a sliding_window is in use."
            )
    return tuple(sizes[kind] for kind in c.layer_types)


def _full(c: Any, **more: Any) -> Traits:
    """Returns the traits of a model without sliding windows."""
    return Traits((0,) * c.num_hidden_layers, c.attention_bias, c.attention_bias, **more)


def _llama(c: Any) -> Traits:
    return _full(c, mlp_bias=c.mlp_bias)


def _qwen2(c: Any) -> Traits:
    return Traits(_windows_by_layer_type(c), qkv_bias=True)


def _qwen3(c: Any) -> Traits:
    return replace(_full(c, qk_norm=True), windows=_windows_by_layer_type(c))


def _qwen3_moe(c: Any) -> Traits:
    step = c.decoder_sparse_step
    layers = tuple(
        i for i in range(step - 1, c.num_hidden_layers, step) if i not in c.mlp_only_layers
    )
    normalise = c.model_type == "qwen3_vl_moe_text" or c.norm_topk_prob
    experts = Experts(
        layers, c.num_experts, c.num_experts_per_tok, c.moe_intermediate_size, normalise
    )
    return replace(_full(c, qk_norm=True, experts=experts), windows=_same_window(c))


def _in_every_layer(c: Any, **names: Any) -> Experts:
    layers = tuple(range(c.num_hidden_layers))
    return Experts(
        layers, c.num_local_experts, c.num_experts_per_tok, c.intermediate_size, True, **names
    )


def _granite(c: Any, **more: Any) -> Traits:
    scales = Scales(
        c.embedding_multiplier, c.residual_multiplier, c.attention_multiplier, 1 / c.logits_scaling
    )
    return _full(c, scales=scales, **more)


def _granite_moe(c: Any) -> Traits:
    return _granite(c, experts=_in_every_layer(c, block="block_sparse_moe", router="router"))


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
    return _full(
        c, mlp_bias=mlp_bias, experts=experts, latent=latent, scales=Scales(attention=scale)
    )


def _phi3_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    return layer.with_mixer(fused=True).with_feed_forward(fused=True)


def _smollm3(c: Any) -> Traits:
    return replace(_llama(c), windows=_windows_by_layer_type(c))


def _smollm3_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    """Despite its name, `no_rope_layers` is 1 for the layers that have RoPE."""
    unturned = Rope((), 1.0, c.max_position_embeddings)
    return layer if c.no_rope_layers[i] else layer.with_mixer(rope=unturned)


def _olmo2_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    return replace(layer, before=(None, None), after=_NORMS_AFTER).with_mixer(norm_all_heads=True)


def _olmo3_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    return _olmo2_layer(c, i, layer).with_mixer(rope=read_rope(c, c.layer_types[i]))


def _gemma3(c: Any) -> Traits:
    if c.attn_logit_softcapping or c.use_bidirectional_attention:
        raise SetupError(
            "lorafleet computes neither attn_logit_softcapping nor use_bidirectional_attention."
        )
    return replace(
        _qwen3(c),
        scales=Scales(embedding=c.hidden_size**0.5, attention=c.query_pre_attn_scalar**-0.5),
        norm_offset=1.0,
        activation="gelu",
        soft_cap=c.final_logit_softcapping or 0.0,
    )


def _gemma3_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    before = ("input_layernorm", "pre_feedforward_layernorm")
    rope = read_rope(c, c.layer_types[i])
    return replace(layer, before=before, after=_NORMS_AFTER).with_mixer(rope=rope)


def _mistral(c: Any) -> Traits:
    return Traits(_same_window(c))


def _mistral_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    if c.model_type != "ministral3":
        return layer
    keys = ("llama_4_scaling_beta", "original_max_position_embeddings")
    if None in (sharpening := tuple(map(c.rope_parameters.get, keys))):
        raise SetupError(f"Its rope_parameters must have {' and '.join(keys)}.")
    return layer.with_mixer(sharpening=sharpening)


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
    return _full(c, qk_norm=True, experts=experts, partial_rope=True, norm_offset=1.0)


def _qwen3_5_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    if c.model_type == "qwen3_5_moe_text":
        shared = GatedMlp(name="shared_expert", inner=c.shared_expert_intermediate_size)
        layer = layer.with_feed_forward(shared=shared, shared_gate="shared_expert_gate")
    if c.layer_types[i] == "full_attention":
        return layer.with_mixer(gated=True)
    delta_net = DeltaNet(
        key_heads=c.linear_num_key_heads,
        value_heads=c.linear_num_value_heads,
        key_dim=c.linear_key_head_dim,
        value_dim=c.linear_value_head_dim,
        conv_width=c.linear_conv_kernel_dim,
        norm=NormStyle(c.rms_norm_eps),
    )
    return replace(layer, mixer=delta_net)


def _only(traits: Callable[[Any], Traits], *model_types: str) -> Callable[[Any], Traits]:
    """Wraps `traits` for a vision model whose config could hold any language model."""

    def read(c: Any) -> Traits:
        if c.model_type not in model_types:
            raise SetupError(
                f"Its language model is a {c.model_type}; in this family, lorafleet serves "
                f"{' and '.join(model_types)}."
            )
        return traits(c)

    return read


_DRAFT_LAYER = ("model.layers.{layers}.",)  # after the last one, for speculative decoding
_IDEFICS3 = (_only(_llama, "llama"), "model.text_model", ("model.vision_model", "model.connector"))
_QWEN_VL = ("model.language_model", ("model.visual",))
_QWEN3_5: dict[str, Any] = {"layer": _qwen3_5_layer, "unused": ("mtp.",)}
_QWEN3_5_TEXT: dict[str, Any] = _QWEN3_5 | {"unused": ("mtp.", "model.visual.")}
FAMILIES = {
    "llama": Family(("LlamaForCausalLM",), _llama),
    "mistral": Family(("MistralForCausalLM",), _mistral),
    # What transformers calls a Mistral whose config has layer_types.
    "ministral": Family(
        ("MistralForCausalLM", "MinistralForCausalLM"), lambda c: Traits(_windows_by_layer_type(c))
    ),
    "ministral3": Family(("Ministral3ForCausalLM",), _mistral, layer=_mistral_layer),
    "qwen2": Family(("Qwen2ForCausalLM",), _qwen2),
    "qwen3": Family(("Qwen3ForCausalLM",), _qwen3),
    "phi3": Family(
        ("Phi3ForCausalLM",),
        lambda c: Traits(_same_window(c), partial_rope=True),
        layer=_phi3_layer,
    ),
    "granite": Family(("GraniteForCausalLM",), lambda c: _granite(c, mlp_bias=c.mlp_bias)),
    "smollm3": Family(("SmolLM3ForCausalLM",), _smollm3, layer=_smollm3_layer),
    "olmo2": Family(("Olmo2ForCausalLM",), lambda c: _full(c, qk_norm=True), layer=_olmo2_layer),
    "olmo3": Family(("Olmo3ForCausalLM",), _qwen3, layer=_olmo3_layer),
    "gemma3_text": Family(("Gemma3ForCausalLM",), _gemma3, layer=_gemma3_layer),
    "qwen3_moe": Family(("Qwen3MoeForCausalLM",), _qwen3_moe),
    "mixtral": Family(
        ("MixtralForCausalLM",), lambda c: Traits(_same_window(c), experts=_in_every_layer(c))
    ),
    "granitemoe": Family(("GraniteMoeForCausalLM",), _granite_moe),
    "deepseek_v2": Family(("DeepseekV2ForCausalLM",), _deepseek),
    "deepseek_v3": Family(("DeepseekV3ForCausalLM",), _deepseek, unused=_DRAFT_LAYER),
    "glm4_moe_lite": Family(("Glm4MoeLiteForCausalLM",), _deepseek, unused=_DRAFT_LAYER),
    "idefics3": Family(("Idefics3ForConditionalGeneration",), *_IDEFICS3),
    "qwen2_5_vl": Family(("Qwen2_5_VLForConditionalGeneration",), _qwen2, *_QWEN_VL),
    "qwen3_vl": Family(
        ("Qwen3VLForConditionalGeneration",), lambda c: _full(c, qk_norm=True), *_QWEN_VL
    ),
    "qwen3_vl_moe": Family(("Qwen3VLMoeForConditionalGeneration",), _qwen3_moe, *_QWEN_VL),
    "mistral3": Family(
        ("Mistral3ForConditionalGeneration",),
        _only(_mistral, "mistral", "ministral3"),
        "model.language_model",
        ("model.vision_tower", "model.multi_modal_projector"),
        layer=_mistral_layer,
    ),
    "qwen3_5": Family(("Qwen3_5ForConditionalGeneration",), _qwen3_5, *_QWEN_VL, **_QWEN3_5),
    "qwen3_5_text": Family(("Qwen3_5ForCausalLM",), _qwen3_5, **_QWEN3_5_TEXT),
    "qwen3_5_moe": Family(("Qwen3_5MoeForConditionalGeneration",), _qwen3_5, *_QWEN_VL, **_QWEN3_5),
    "qwen3_5_moe_text": Family(("Qwen3_5MoeForCausalLM",), _qwen3_5, **_QWEN3_5_TEXT),
}
