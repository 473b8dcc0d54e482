"""Llama, and the families that differ from it by a few settings."""

from dataclasses import replace
from typing import Any

from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.blocks import LayerSpec
from lorafleet.registry.models.families.family import (
    Family,
    full_attention,
    in_every_layer,
    only,
    same_window,
    windows_by_layer_type,
    with_norms,
)
from lorafleet.registry.models.rope import no_rope, read_rope
from lorafleet.registry.models.traits import Scales, Traits


def _llama(c: Any) -> Traits:
    return full_attention(c, mlp_bias=c.mlp_bias)


def _granite(c: Any, **more: Any) -> Traits:
    scales = Scales(
        c.embedding_multiplier, c.residual_multiplier, c.attention_multiplier, 1 / c.logits_scaling
    )
    return full_attention(c, scales=scales, **more)


def _granite_moe(c: Any) -> Traits:
    return _granite(c, experts=in_every_layer(c, block="block_sparse_moe", router="router"))


def _phi3_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    return layer.with_mixer(fused=True).with_feed_forward(fused=True)


def _smollm3(c: Any) -> Traits:
    return replace(_llama(c), windows=windows_by_layer_type(c))


def _smollm3_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    """Despite its name, `no_rope_layers` is 1 for the layers that have RoPE."""
    return layer if c.no_rope_layers[i] else layer.with_mixer(rope=no_rope(c))


def _olmo2(c: Any) -> Traits:
    return full_attention(c, qk_norm=True)


def _olmo3(c: Any) -> Traits:
    return replace(_olmo2(c), windows=windows_by_layer_type(c))


def _olmo2_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    return with_norms(layer, (None, None)).with_mixer(norm_all_heads=True)


def _olmo3_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    return _olmo2_layer(c, i, layer).with_mixer(rope=read_rope(c, i))


def _mistral(c: Any) -> Traits:
    return Traits(same_window(c))


def _mistral_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    if c.model_type != "ministral3":
        return layer
    keys = ("llama_4_scaling_beta", "original_max_position_embeddings")
    if None in (sharpening := tuple(map(c.rope_parameters.get, keys))):
        raise SetupError(f"Its rope_parameters must have {' and '.join(keys)}.")
    return layer.with_mixer(sharpening=sharpening)


FAMILIES = {
    "llama": Family(("LlamaForCausalLM",), _llama),
    "mistral": Family(("MistralForCausalLM",), _mistral),
    # What transformers calls a Mistral whose config has layer_types.
    "ministral": Family(
        ("MistralForCausalLM", "MinistralForCausalLM"), lambda c: Traits(windows_by_layer_type(c))
    ),
    "ministral3": Family(("Ministral3ForCausalLM",), _mistral, layer=_mistral_layer),
    "mistral3": Family(
        ("Mistral3ForConditionalGeneration",),
        only(_mistral, "mistral", "ministral3"),
        "model.language_model",
        ("model.vision_tower", "model.multi_modal_projector"),
        layer=_mistral_layer,
    ),
    "mixtral": Family(
        ("MixtralForCausalLM",), lambda c: Traits(same_window(c), experts=in_every_layer(c))
    ),
    "phi3": Family(
        ("Phi3ForCausalLM",),
        lambda c: Traits(same_window(c), partial_rope=True),
        layer=_phi3_layer,
    ),
    "granite": Family(("GraniteForCausalLM",), lambda c: _granite(c, mlp_bias=c.mlp_bias)),
    "granitemoe": Family(("GraniteMoeForCausalLM",), _granite_moe),
    "smollm3": Family(("SmolLM3ForCausalLM",), _smollm3, layer=_smollm3_layer),
    "olmo2": Family(("Olmo2ForCausalLM",), _olmo2, layer=_olmo2_layer),
    "olmo3": Family(("Olmo3ForCausalLM",), _olmo3, layer=_olmo3_layer),
    "idefics3": Family(
        ("Idefics3ForConditionalGeneration",),
        only(_llama, "llama"),
        "model.text_model",
        ("model.vision_model", "model.connector"),
    ),
}
