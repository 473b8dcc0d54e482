"""Chooses between the Triton kernels and their twins, the references in plain torch."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch

from lorafleet.kernels import expert_twins, latent_twins, quantized_twins, recurrent_twins, twins

_F = TypeVar("_F", bound=Callable[..., object])
FP8_CAPABILITY = (8, 9)


class Ops:
    """One set of kernels. Both sets have the twins' signatures, so callers need not know which."""

    def __init__(self, triton: bool) -> None:
        def pick(twin: _F) -> _F:
            if not triton:
                return twin
            from lorafleet.kernels import triton_ops

            return cast(_F, getattr(triton_ops, twin.__name__))

        self.tiles = pick(twins.tiles)
        self.lora_partials = pick(twins.lora_partials)
        self.shrink = pick(twins.shrink)
        self.expand = pick(twins.expand)
        self.expand_silu = pick(twins.expand_silu)
        self.rescale = pick(twins.rescale)
        self.embed = pick(twins.embed)
        self.add_norm = pick(twins.add_norm)
        self.rope_store = pick(twins.rope_store)
        self.attend = pick(twins.attend)
        self.gate_heads = pick(twins.gate_heads)
        self.silu_mul = pick(twins.silu_mul)
        self.activate = pick(twins.activate)
        self.penalise = pick(twins.penalise)
        self.weigh = pick(twins.weigh)
        self.cutoff = pick(twins.cutoff)
        self.draw = pick(twins.draw)
        self.route = pick(expert_twins.route)
        self.expert_matmul = pick(expert_twins.expert_matmul)
        self.expert_lora = pick(expert_twins.expert_lora)
        self.combine = pick(expert_twins.combine)
        self.latent_store = pick(latent_twins.latent_store)
        self.absorbed_lora = pick(latent_twins.absorbed_lora)
        self.attend_latent = pick(latent_twins.attend_latent)
        self.convolve = pick(recurrent_twins.convolve)
        self.delta_rule = pick(recurrent_twins.delta_rule)
        self.gated_norm = pick(recurrent_twins.gated_norm)
        self.selective_scan = pick(recurrent_twins.selective_scan)
        self.gate_then_norm = pick(recurrent_twins.gate_then_norm)
        self.keeps_codes = pick(quantized_twins.keeps_codes)
        self.dequantize = pick(quantized_twins.dequantize)
        self.quantized_matmul = pick(quantized_twins.quantized_matmul)
        self.round_rows = pick(twins.round_rows)
        self.fp8_matmul = pick(quantized_twins.fp8_matmul)


def ops_for(device: torch.device) -> Ops:
    """Returns Triton's kernels for a CUDA device, and the twins for any other."""
    return Ops(triton=device.type == "cuda")


def has_fp8(device: torch.device) -> bool:
    """Whether the device converts and multiplies FP8, as cards from Ada on do. A CPU imitates."""
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= FP8_CAPABILITY
