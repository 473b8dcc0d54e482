"""The released functions that computed a block from the whole model's spec."""

from dataclasses import replace

from torch import Tensor

from lorafleet.registry.models.blocks import Attention, GatedMlp, LatentAttention, Mixture
from lorafleet.registry.models.spec import ModelSpec
from lorafleet.registry.models.traits import Experts
from lorafleet.replicas.model import blocks
from lorafleet.replicas.model.projections import ForwardPass, Sum


def attention(
    run: ForwardPass, spec: ModelSpec, at: str, x: Tensor, cache: Tensor, window: int
) -> Sum:
    block = spec.attention
    assert isinstance(block, Attention)
    return blocks.compute(replace(block, window=window), replace(run, caches={at: cache}), at, x)


def latent_attention(
    run: ForwardPass, spec: ModelSpec, at: str, x: Tensor, cache: Tensor, window: int
) -> Sum:
    assert isinstance(spec.attention, LatentAttention)
    return blocks.compute(spec.attention, replace(run, caches={at: cache}), at, x)


def gated(run: ForwardPass, at: str, x: Tensor) -> Sum:
    inner = run.weights.projections[f"{at}.gate_up_proj"].widths[0]
    return blocks.compute(GatedMlp(inner=inner), run, at, x)


def mixture(run: ForwardPass, experts: Experts, at: str, x: Tensor) -> Sum:
    return blocks.compute(Mixture.of(experts), run, at, x)
