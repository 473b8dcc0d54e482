"""The Triton kernels, under the names of their twins."""

import torch

from lorafleet.kernels.attention import attend, prefill_tile
from lorafleet.kernels.fused import add_norm, rope_store, silu_mul
from lorafleet.kernels.layout import Tiles
from lorafleet.kernels.lora import TILE, embed, expand, lora_buffers, rescale, shrink

__all__ = [
    "add_norm", "attend", "embed", "expand", "lora_buffers",
    "rescale", "rope_store", "shrink", "silu_mul", "tiles",
]  # fmt: skip


def tiles(group: int, head_dim: int, dtype: torch.dtype) -> Tiles:
    return Tiles(lora=TILE, prefill=prefill_tile(group, head_dim, dtype))
