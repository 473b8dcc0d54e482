"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from dataclasses import replace
from typing import Any

from lorafleet.kernels.layout import Clamp
from lorafleet.registry.models.blocks import LayerSpec
from lorafleet.registry.models.families.family import (
    Family,
    full_attention,
    in_every_layer,
    windows_by_layer_type,
)
from lorafleet.registry.models.traits import Traits


def _gpt_oss(c: Any) -> Traits:
    gate = Clamp(getattr(c, "swiglu_alpha", 1.702), getattr(c, "swiglu_limit", 7.0))
    experts = in_every_layer(c, router="router", activation=gate, bias=True, interleaved=True)
    return replace(full_attention(c, experts=experts), windows=windows_by_layer_type(c))


def _layer(c: Any, i: int, layer: LayerSpec) -> LayerSpec:
    return layer.with_mixer(sinks=True)


FAMILIES = {"gpt_oss": Family(("GptOssForCausalLM",), _gpt_oss, layer=_layer)}
