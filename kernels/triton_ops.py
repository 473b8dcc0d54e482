"""Gathers the Triton kernels under the names of their twins, the references in plain torch."""

import os

import torch

from lorafleet.kernels.attention import attend, attend_latent, decode_tile, prefill_tile
from lorafleet.kernels.delta_net import delta_rule, gated_norm
from lorafleet.kernels.embedding import embed
from lorafleet.kernels.expand import expand, expand_silu, rescale
from lorafleet.kernels.experts import combine, expert_lora, expert_matmul, route
from lorafleet.kernels.fp8 import fp8_matmul, round_rows
from lorafleet.kernels.fused import activate, add_norm, gate_heads, rope_store, silu_mul
from lorafleet.kernels.latent import absorbed_lora, latent_store
from lorafleet.kernels.layout import Tiles
from lorafleet.kernels.mamba import gate_then_norm, selective_scan
from lorafleet.kernels.quantized import dequantize, keeps_codes, quantized_matmul
from lorafleet.kernels.recurrent import convolve
from lorafleet.kernels.sampling import cutoff, draw, penalise, weigh
from lorafleet.kernels.shrink import lora_partials, shrink
from lorafleet.kernels.tuning import lora_tile

__all__ = [
    "absorbed_lora", "activate", "add_norm", "attend", "attend_latent", "combine", "convolve",
    "cutoff", "delta_rule", "dequantize", "draw", "embed", "expand", "expand_silu", "expert_lora",
    "expert_matmul", "fp8_matmul", "gate_heads", "gate_then_norm", "gated_norm", "keeps_codes",
    "latent_store", "lora_partials", "penalise", "quantized_matmul", "rescale", "rope_store",
    "round_rows", "route", "selective_scan", "shrink", "silu_mul", "tiles", "weigh",
]  # fmt: skip

# The kernels are tuned with fused multiply-adds, which Triton 3.10 leaves out unless it is asked.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


def tiles(group: int, head_dim: int, dtype: torch.dtype) -> Tiles:
    geometry = group, head_dim, dtype
    return Tiles(lora_tile, prefill_tile(*geometry), decode_tile(*geometry))
