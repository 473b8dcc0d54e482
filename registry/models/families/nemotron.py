"""Nemotron-H, whose layers each have one block: Mamba-2, attention, a dense one or experts."""

from dataclasses import replace
from typing import Any

from lorafleet.registry.errors import SetupError
from lorafleet.registry.models.blocks import Block, LayerSpec, Mamba2, Mixture, PlainMlp, Sublayer
from lorafleet.registry.models.families.family import Family
from lorafleet.registry.models.sites import NormStyle
from lorafleet.registry.models.traits import Experts, Traits

# Earlier versions of transformers have the shorter names.
_ATTENTION, _MAMBA = ("full_attention", "attention"), ("linear_attention", "mamba")


def _nemotron_h(c: Any) -> Traits:
    if not set(_ATTENTION) & set(c.layers_block_type):
        raise SetupError("It has no layer of attention; lorafleet needs one.")
    least, most = c.time_step_limit
    if c.mamba_hidden_act != "silu" or least > 0 or most < 1e38:  # past float32 it is no limit
        raise SetupError("lorafleet computes Mamba-2 with silu, and with no time_step_limit.")
    if c.mamba_num_heads % c.n_groups or c.conv_kernel < 2:
        raise SetupError(
            "Mamba's heads must be a multiple of its groups, and its convolution at least 2 wide."
        )
    experts = Experts(
        tuple(i for i, kind in enumerate(c.layers_block_type) if kind == "moe"),
        c.n_routed_experts,
        c.num_experts_per_tok,
        c.moe_intermediate_size,
        c.norm_topk_prob,
        block="mixer",
        scale=c.routed_scaling_factor,
        groups=c.n_group,
        groups_chosen=c.topk_group,
        sigmoid=True,
        activation="relu2",
        gated=False,
    )
    return Traits(
        (0,) * c.num_hidden_layers,
        experts=experts if experts.layers else None,
        activation="relu2",
        rope=False,
        embedding="embeddings",
        final_norm="norm_f",
    )


def _block(c: Any, kind: str, standard: LayerSpec) -> Block:
    if kind in _ATTENTION:
        return replace(standard.mixer, name="mixer")
    if kind in _MAMBA:
        return Mamba2(
            heads=c.mamba_num_heads,
            head_dim=c.mamba_head_dim,
            state_size=c.ssm_state_size,
            groups=c.n_groups,
            conv_width=c.conv_kernel,
            conv_bias=c.use_conv_bias,
            bias=c.use_bias,
            norm=NormStyle(c.layer_norm_epsilon),
        )
    dense = PlainMlp(name="mixer", inner=c.intermediate_size, bias=c.mlp_bias, activation="relu2")
    if not isinstance(standard.feed_forward, Mixture):
        return dense
    return replace(
        standard.feed_forward,
        shared=replace(dense, name="shared_experts", inner=c.moe_shared_expert_intermediate_size),
        latent=c.moe_latent_size or 0,
        latent_bias=c.mlp_bias,
    )


def _layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    return LayerSpec((Sublayer("norm", _block(c, c.layers_block_type[i], layer)),))


FAMILIES = {
    "nemotron_h": Family(
        ("NemotronHForCausalLM",),
        _nemotron_h,
        unused=("mtp.",),
        layer=_layer,
        eps_key="layer_norm_epsilon",
    )
}
