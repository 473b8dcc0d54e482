"""The kinds of block that layers are made of. Each declares its sites and what it caches.

A block is plain data, so that the planner can read it. replicas/model/blocks/ has the function
that computes each kind, in a file of the same name.
"""

from lorafleet.registry.models.blocks.attention import Attention, LatentAttention, PagedAttention
from lorafleet.registry.models.blocks.feed_forward import (
    ROUTER_BIAS,
    GatedMlp,
    Mixture,
    MlpBesideExperts,
    PerLayerInput,
    PlainMlp,
)
from lorafleet.registry.models.blocks.layer import Block, LayerSpec, Shape, Sublayer
from lorafleet.registry.models.blocks.recurrent import DeltaNet, Mamba2

__all__ = [
    "ROUTER_BIAS", "Attention", "Block", "DeltaNet", "GatedMlp", "LatentAttention", "LayerSpec",
    "Mamba2", "Mixture", "MlpBesideExperts", "PagedAttention", "PerLayerInput", "PlainMlp", "Shape",
    "Sublayer",
]  # fmt: skip
