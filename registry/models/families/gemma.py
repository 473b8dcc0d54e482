"""Gemma 3 and Gemma 4, as text models and inside their vision models."""

from dataclasses import replace
from functools import partial
from typing import Any

from lorafleet.kernels.layout import Qkv
from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.blocks import (
    GatedMlp,
    LayerSpec,
    MlpBesideExperts,
    PerLayerInput,
    Sublayer,
)
from lorafleet.registry.models.families.family import (
    Family,
    full_attention,
    windows_by_layer_type,
    with_norms,
)
from lorafleet.registry.models.rope import layer_config, read_rope
from lorafleet.registry.models.sites import NormStyle
from lorafleet.registry.models.traits import Experts, Scales, Traits


def _gemma(c: Any, attention: float, **more: Any) -> Traits:
    traits = full_attention(
        c,
        qk_norm=True,
        scales=Scales(embedding=c.hidden_size**0.5, attention=attention),
        activation="gelu",
        soft_cap=c.final_logit_softcapping or 0.0,
        **more,
    )
    return replace(traits, windows=windows_by_layer_type(c))


def _gemma_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    layer = with_norms(layer, ("input_layernorm", "pre_feedforward_layernorm"))
    return layer.with_mixer(rope=read_rope(c, i))


def _gemma3(c: Any) -> Traits:
    if c.attn_logit_softcapping or c.use_bidirectional_attention:
        raise SetupError(
            "lorafleet computes neither attn_logit_softcapping nor use_bidirectional_attention."
        )
    return _gemma(c, c.query_pre_attn_scalar**-0.5, norm_offset=1.0)


def _gemma3_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    return _gemma_layer(c, i, layer).with_mixer(whole_images=True)


def _gemma4(c: Any) -> Traits:
    if c.use_bidirectional_attention == "all":
        raise SetupError("use_bidirectional_attention is 'all'; lorafleet's attention is causal.")
    width = getattr(c, "hidden_size_per_layer_input", 0) or 0
    if width and c.vocab_size_per_layer_input != c.vocab_size:
        raise SetupError("vocab_size_per_layer_input must equal vocab_size.")
    experts = None
    if getattr(c, "enable_moe_block", False):
        layers, sizes = tuple(range(c.num_hidden_layers)), (c.num_experts, c.top_k_experts)
        experts = Experts(layers, *sizes, c.moe_intermediate_size, True, activation="gelu")
    return _gemma(c, 1.0, experts=experts, per_layer_width=width)


def _kv_source(c: Any, i: int) -> int | None:
    """Returns the layer whose keys and values layer `i` reads, unless it computes its own."""
    own = c.layer_types[: c.num_hidden_layers - c.num_kv_shared_layers]
    if i < len(own):
        return None
    if c.layer_types[i] not in own:
        raise SetupError(f"Layer {i} shares keys and values, but no layer of its kind has any.")
    return max(j for j, kind in enumerate(own) if kind == c.layer_types[i])


def _gemma4_layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    own, source, sliding = (
        layer_config(c, i),
        _kv_source(c, i),
        c.layer_types[i] != "full_attention",
    )
    parts = 1 if source is not None else 2 if c.attention_k_eq_v and not sliding else 3
    # In the forward pass that trains the unified form, its global layers see whole images too.
    whole_images = sliding or c.model_type == "gemma4_unified_text"
    layer = _gemma_layer(c, i, layer).with_mixer(
        head_dim=own.head_dim,
        kv_heads=own.num_key_value_heads,
        kv_from=source,
        qkv=Qkv(parts, normed_values=True),
        whole_images=whole_images and c.use_bidirectional_attention == "vision",
    )
    traits, doubled = _gemma4(c), c.use_double_wide_mlp and source is not None
    dense = GatedMlp(inner=c.intermediate_size * (1 + doubled), activation="gelu")
    if traits.experts:
        both = MlpBesideExperts(
            dense=dense,
            experts=traits.experts,
            norm=NormStyle(c.rms_norm_eps),
            hidden=c.hidden_size,
        )
        layer = layer.with_sublayer(1, before=None, block=both)
    else:
        layer = layer.with_sublayer(1, block=dense)
    sublayers = layer.sublayers
    if width := traits.per_layer_width:
        block = PerLayerInput(layer=i, width=width, activation="gelu")
        sublayers += (Sublayer(None, block, "post_per_layer_input_norm"),)
    return LayerSpec(sublayers, scalar="layer_scalar")


_gemma4_text = partial(Family, traits=_gemma4, layer=_gemma4_layer)
_gemma4_whole = partial(
    _gemma4_text,
    prefix="model.language_model",
    audio=("model.audio_tower", "model.embed_audio"),
    placeholders=("image_token_id", "video_token_id", "audio_token_id"),
)
FAMILIES = {
    "gemma3_text": Family(("Gemma3ForCausalLM",), _gemma3, layer=_gemma_layer),
    "gemma3": Family(
        ("Gemma3ForConditionalGeneration",),
        lambda c: replace(_gemma3(c), soft_cap=0.0),  # this class of transformers' applies none
        "model.language_model",
        ("model.vision_tower", "model.multi_modal_projector"),
        layer=_gemma3_layer,
    ),
    "gemma4_text": _gemma4_text(("Gemma4ForCausalLM",)),
    "gemma4": _gemma4_whole(
        ("Gemma4ForConditionalGeneration",), towers=("model.vision_tower", "model.embed_vision")
    ),
    "gemma4_unified_text": _gemma4_text(("Gemma4UnifiedForCausalLM",)),
    "gemma4_unified": _gemma4_whole(
        ("Gemma4UnifiedForConditionalGeneration",), towers=("model.embed_vision",)
    ),
}
